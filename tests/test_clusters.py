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
STAND_INS = {
    "srun": """
        tasks=${1#--ntasks=}; while [[ $1 == --* ]]; do shift; done
        for ((id = 0; id < tasks; id++)); do SLURM_PROCID=$id "$@" & echo $! >>pids; done
        status=0; for pid in $(tail -n "$tasks" pids); do wait "$pid" || status=$?; done; exit $status""",
    "scancel": "kill -TERM $(cat pids)",
    "scontrol": 'if [[ $1 == show ]]; then printf "127.0.0.1\\n127.0.0.1\\n"; else echo "$@" >>requeued; fi',
    "gcloud": """
        case $4 in
          describe) echo "$WORKERS" ;;
          scp) cp "$5" "${6#*:}" ;;
          ssh) echo "$7" >>workers; bash -c "${8#--command=}" ;;
        esac""",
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
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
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
    assert "Saved step" in job.communicate()[1] and job.returncode == 128 + signal.SIGTERM
    job = submit()
    output, log = job.communicate()
    assert job.returncode == 0 and "Resuming" in log and json.loads(output)["step"] > 0
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert json.loads((run / "run.json").read_text())["process_count"] == 2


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


@pytest.mark.skipif(not (LAUNCH.parent / ".git").exists(), reason="it needs a clone")
def test_a_tpu_gets_the_checkout_and_its_extras(start, tmp_path):
    write_script(tmp_path / "seqjax/.venv/bin/pip", "")
    write_script(tmp_path / "seqjax/.venv/bin/python", STAND_INS["echo_arguments"])
    (tmp_path / "seqjax/.venv/lib/python3/site-packages").mkdir(parents=True)
    job = start("tpu_vm.sh", "name", "zone", "install")
    assert f"{tmp_path}/seqjax[tpu,sweep]" in job.communicate()[1] and job.returncode == 0
    assert (tmp_path / "seqjax/seqjax/scan.py").exists()
