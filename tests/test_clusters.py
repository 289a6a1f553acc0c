"""The cluster scripts, against stand-ins for the programs of Slurm and Google Cloud."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.texts import flags
from tests.training.test_parallel import free_address

LAUNCH = Path(__file__).parents[1] / "launch"
# As Slurm 22.05 was seen to behave: srun passes SIGUSR1 on, and kills its tasks on SIGTERM.
STAND_INS = {
    "srun": """
        echo "$@" >srun; tasks=${1#--ntasks=}; pids=(); while [[ $1 == --* ]]; do shift; done
        trap 'kill -USR1 "${pids[@]}"' USR1; trap 'kill -KILL "${pids[@]}"' TERM
        for ((id = 0; id < tasks; id++)); do SLURM_PROCID=$id setsid "$@" & pids+=($!); done
        for pid in "${pids[@]}"; do while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done; done
        status=0; for pid in "${pids[@]}"; do wait "$pid" || status=$?; done; exit $status""",
    "scontrol": """
        case "$1 $2" in
          "show hostnames") printf "127.0.0.1\\n127.0.0.1\\n" ;;
          "show job") echo "JobState=${STATE:-RUNNING} PreemptTime=${PREEMPTED:-None}" ;;
          *) echo "$@" >>requeued ;;
        esac""",
    # After a lost connection, gcloud sends its command again.
    "gcloud": """
        case $4 in
          describe) echo "${WORKERS:-1}" ;;
          scp) cp "$5" "${6#*:}" ;;
          ssh) echo "$7" >>workers
            if [[ -n $DROPS ]]; then
              setsid bash -c "${8#--command=}" >/dev/null &
              until [[ -e $MARK ]]; do sleep 0.01; done; kill -HUP -- -$!; wait
            fi
            bash -c "${8#--command=}" ;;
        esac""",
    "saves_when_signalled": """
        trap 'sleep 0.2; echo saved >&2; exit 143' TERM USR1; echo started >>"$MARK"
        for _ in {1..600}; do sleep 0.05; done""",
    "echo_arguments": 'printf "%s\\n" "$@"',
    "real_seqjax": f'exec "{sys.executable}" -m seqjax "$@"',
}


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def start(tmp_path):
    for name, text in STAND_INS.items():
        write_script(tmp_path / "bin" / name, text)

    def start(script, *arguments, seqjax="echo_arguments", **variables):
        variables |= {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "SEQJAX": f"{tmp_path}/bin/{seqjax}"}
        variables["MARK"] = str(tmp_path / "started")
        options = {"start_new_session": True}
        options |= {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([LAUNCH / script, *arguments], env=os.environ | variables, **options)

    return start


@pytest.mark.slow
def test_a_job_on_two_nodes_saves_and_is_requeued_before_its_time_limit(start, tmp_path, text_file):
    def submit():
        job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "node[1-2]"}
        job |= {"SEQJAX_PORT": free_address().partition(":")[2], "JAX_PLATFORMS": "cpu"}
        return start("slurm.sh", "train_lm", *flags(train=text_file, steps=300), seqjax="real_seqjax", **job)

    job, run = submit(), tmp_path / "runs/train_lm-7"
    while not (run / "checkpoints").exists():
        assert job.poll() is None, job.communicate()
        time.sleep(0.01)
    job.send_signal(signal.SIGUSR1)
    assert "Saved step" in job.communicate()[1] and job.returncode == 128 + signal.SIGUSR1
    job = submit()
    output, log = job.communicate()
    assert job.returncode == 0 and "Resuming" in log and json.loads(output)["step"] > 0
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert json.loads((run / "run.json").read_text())["process_count"] == 2


def wait_for(path):
    deadline = time.monotonic() + 30
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("variables", "is_requeued"),
    [({}, False), ({"PREEMPTED": "2026"}, True), ({"PREEMPTED": "2026", "STATE": "COMPLETING"}, False)],
)
def test_sigterm_to_the_whole_script_lets_the_run_save(start, tmp_path, variables, is_requeued):
    variables |= {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    job = start("slurm.sh", "train_lm", seqjax="saves_when_signalled", **variables)
    wait_for(tmp_path / "started")
    os.killpg(job.pid, signal.SIGTERM)
    assert "saved" in job.communicate()[1] and job.returncode == 143
    assert (tmp_path / "requeued").exists() == is_requeued
    assert "--cpus-per-task=8" in (tmp_path / "srun").read_text()


def test_the_jobs_of_an_array_share_a_sweep(start):
    arguments = ["sweep", "train_lm", "--train=my $(book).txt"]
    output, _ = start("slurm.sh", *arguments, SLURM_JOB_ID="9", SLURM_ARRAY_JOB_ID="8").communicate()
    assert output.splitlines() == [*arguments, "--workdir=runs/sweep-8"]
    refused = start("slurm.sh", "train_lm", SLURM_JOB_ID="9", SLURM_ARRAY_JOB_ID="8")
    assert "is for seqjax sweep" in refused.communicate()[1] and refused.returncode == 2


@pytest.mark.parametrize(("workers", "added"), [("1", []), ("4", ["--coordinator=auto"])])
def test_arguments_reach_a_tpu_as_they_were_typed(start, tmp_path, workers, added):
    write_script(tmp_path / "seqjax/.venv/bin/seqjax", STAND_INS["echo_arguments"])
    arguments = ["train_lm", "--train=it's my $(book); *.txt"]
    output, _ = start("tpu_vm.sh", "name", "zone", *arguments, WORKERS=workers).communicate()
    assert output.splitlines() == [*arguments, "--platform=tpu", *added]
    assert (tmp_path / "workers").read_text() == "--worker=all\n"


def test_a_report_reads_worker_0_and_leaves_the_tpu_alone(start, tmp_path):
    write_script(tmp_path / "seqjax/.venv/bin/seqjax", 'echo "$JAX_PLATFORMS" "$@"')
    job = start("tpu_vm.sh", "name", "zone", "report", "runs", WORKERS="4", JAX_PLATFORMS="tpu")
    assert job.communicate()[0] == "cpu report runs\n"
    assert (tmp_path / "workers").read_text() == "--worker=0\n"


def test_a_job_on_a_tpu_outlives_its_connection(start, tmp_path):
    def run(*arguments):
        job = start("tpu_vm.sh", "name", "zone", *arguments)
        return *job.communicate(), job.returncode

    write_script(tmp_path / "seqjax/.venv/bin/seqjax", STAND_INS["saves_when_signalled"])
    with start("tpu_vm.sh", "name", "zone", "train_lm") as connection:
        wait_for(tmp_path / "started")
        os.killpg(connection.pid, signal.SIGKILL)
    assert "running already" in run("train_lm")[1]
    assert run("stop") == ("", "saved\n", 0)
    assert run("follow") == ("", "saved\n", 143)
    assert "No job is running" in run("stop")[1]


def test_a_command_that_gcloud_sends_again_starts_no_second_job(start, tmp_path):
    write_script(tmp_path / "seqjax/.venv/bin/seqjax", 'echo started >>"$MARK"; sleep 1; echo result; exit 3')
    job = start("tpu_vm.sh", "name", "zone", "train_lm", DROPS="yes")
    assert job.communicate()[0] == "result\n" and job.returncode == 3
    assert (tmp_path / "started").read_text() == "started\n"


@pytest.mark.skipif(not (LAUNCH.parent / ".git").exists(), reason="it needs a clone")
def test_a_tpu_gets_a_newer_python_the_checkout_and_its_extras(start, tmp_path):
    """The system's Python is too old for anything but fetching uv."""
    write_script(tmp_path / "ready/bin/pip", "")
    write_script(tmp_path / "ready/bin/python", STAND_INS["echo_arguments"])
    (tmp_path / "ready/lib/python3/site-packages").mkdir(parents=True)
    write_script(tmp_path / "uv/bin/uv", f'[[ $* == *--python=3.12* ]] && cp -r {tmp_path}/ready "${{!#}}"')
    write_script(
        tmp_path / "bin/python3",
        f'[[ $* =~ --target=(.*)\\ uv$ ]] && cp -r {tmp_path}/uv "${{BASH_REMATCH[1]}}"',
    )
    job = start("tpu_vm.sh", "name", "zone", "install")
    assert f"{tmp_path}/seqjax[tpu,sweep]" in job.communicate()[1] and job.returncode == 0
    assert (tmp_path / "seqjax/seqjax/scan.py").exists()
