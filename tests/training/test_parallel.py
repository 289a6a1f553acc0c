"""Several devices, and real processes on the loopback interface."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from seqjax.tasks import lm
from seqjax.training.checkpoints import Checkpoints
from tests.texts import flags, logged, outcome
from tests.training import small
from tests.training.parallel_cases import cases, train_all, write_data

TIMEOUT = 10
ON_TABLES = ["transcriber", "captioner", "answerer"]


@contextlib.contextmanager
def running(commands, devices=1, **environment):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen([sys.executable, "-m", *map(str, command)], env=environment, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def finish(processes, status=0):
    outputs = [process.communicate(timeout=600) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs


def free_address():
    # JAX's collectives listen at the address of the machine's name.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("this machine's name is not on the loopback interface")
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def assert_alike(run, other):
    for ours, theirs in zip(logged(run), logged(other), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3), run
    results = [json.loads((each / "result.json").read_text())["valid"] for each in (run, other)]
    for name, value in results[0].items():
        assert value == pytest.approx(results[1][name], abs=1e-3 if name == "loss" else 1e-2), (run, name)


def without_its_end(run, copy):
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "checkpoints/40")
    (copy / "result.json").unlink()
    return copy


def driver(data, folder, *place, **settings):
    return ["tests.training.parallel_cases", data, folder, json.dumps(settings), *place]


def dumping(folder, names):
    """A program that is loaded from the cache is not dumped."""
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={folder} --xla_dump_hlo_module_re={names}"
    return {"XLA_FLAGS": flags, "JAX_ENABLE_COMPILATION_CACHE": "false"}


def dumped(folder, name=""):
    return [path.read_text() for path in folder.glob(f"*{name}*after_optimizations.txt")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """With a run of each task on one device, in `one`."""
    write_data(folder := tmp_path_factory.mktemp("parallel"))
    train_all(folder, folder / "one")
    return folder


@pytest.mark.slow
def test_every_task_trains_and_validates_alike_on_four_devices(data, tmp_path):
    environment = dumping(tmp_path / "hlo", "train_step|accumulate|jit_evaluate")
    with running([driver(data, tmp_path)], devices=4, **environment) as processes:
        finish(processes)
    for name in cases(data):
        assert_alike(tmp_path / name, data / "one" / name)
        assert json.loads((tmp_path / name / "run.json").read_text())["device_count"] == 4
    steps = dumped(tmp_path / "hlo", "train_step") + dumped(tmp_path / "hlo", "accumulate")
    assert len(steps) == 11 and all("all-reduce" in program for program in steps)
    assert [line for program in steps for line in re.findall(r".* all-(?:gather|to-all)\(.*", program)] == []
    assert sum('custom_call_target="seqjax' in program for program in steps) == 11
    validations = dumped(tmp_path / "hlo", "jit_evaluate")
    assert len(validations) >= len(cases(data))
    assert all("num_partitions=4" in each and not re.search(r" all-\w+\(", each) for each in validations)

    # A checkpoint of four devices, with its padded carry, goes on with one.
    lm.train(cases(data)["words"][1], moved := without_its_end(tmp_path / "words", tmp_path / "moved"))
    assert_alike(moved, data / "one/words")


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_TABLES)
def test_a_task_on_a_table_trains_alike_with_fsdp_in_two_processes(data, tmp_path, name):
    address = free_address()
    with running([driver(data, tmp_path, address, i, fsdp=True, names=[name]) for i in (0, 1)]) as processes:
        finish(processes)
    assert_alike(tmp_path / name, data / "one" / name)


@pytest.mark.slow
def test_every_task_trains_alike_with_fsdp_in_the_processes_of_a_pod(data, tmp_path):
    """The second process has no run directory."""
    without_its_end(data / "one/words", tmp_path / "pod/words")
    address = free_address()
    places = enumerate([tmp_path / "pod", tmp_path / "none"])
    names = [name for name in cases(data) if name not in ON_TABLES]
    with running(
        [driver(data, path, address, i, fsdp=True, names=names) for i, path in places], devices=2
    ) as processes:
        finish(processes)
    for name in names:
        assert_alike(tmp_path / "pod" / name, data / "one" / name)
    assert not (tmp_path / "none").exists()

    for name in ("classifier", "memory"):
        task, config = cases(data)[name]
        task.train(config, moved := without_its_end(tmp_path / "pod" / name, tmp_path / name))
        assert_alike(moved, data / "one" / name)


@pytest.mark.slow
def test_on_four_devices():
    with running([["pytest", "-q", "tests/training/on_four_devices.py"]], devices=4) as processes:
        finish(processes)


@pytest.mark.slow
def test_an_error_in_one_process_is_raised_in_all(tmp_path):
    address = free_address()
    with running([["tests.training.two_processes", tmp_path, address, i] for i in range(2)]) as processes:
        first, second = (json.loads(output.splitlines()[-1]) for output, _ in finish(processes))
    assert first == {
        "validation in 0": "KeyError: 'planted'",
        "validation in 1": "RuntimeError: Unpicklable: planted",
        "a batch of 1": "KeyError: 'planted'",
        "on_log": "SystemExit: planted",
        "opening the log": "KeyError: 'planted'",
        "the curves": "KeyError: 'planted'",
        "scoring": "KeyError: 'planted'",
        "no fault": None,
    }
    assert second == first | {"validation in 1": "Unpicklable: planted"}
    small.train(tmp_path / "alone")  # They validated on many batches, which they took in turns.
    assert_alike(tmp_path / "whole", tmp_path / "alone")


@pytest.fixture
def pair(text_file):
    def commands(workdir, *extra):
        settings = flags(train=text_file, workdir=workdir, steps=400, batch_size=3, checkpoint_every=40)
        place = [f"--coordinator={free_address()}", "--num_processes=2", f"--process_timeout={TIMEOUT}"]
        command = ["seqjax", "train_lm", *settings, *place]
        return running([[*command, "--process_id=0"], [*command, "--process_id=1", *extra]])

    return commands


@pytest.mark.slow
def test_when_one_process_stops_all_do_and_a_restart_resumes(pair, tmp_path):
    def wait_for_a_new_checkpoint(processes):
        before, deadline = checkpoints.steps(), time.monotonic() + 300
        while max(checkpoints.steps(), default=0) <= max(before, default=0):
            assert processes[0].poll() is None and time.monotonic() < deadline, processes[0].communicate()
            time.sleep(0.005)

    with pair(tmp_path / "whole") as processes:
        (result, _), (nothing, _) = finish(processes)
    assert np.isfinite(json.loads(result)["valid"]["loss"]) and nothing == ""

    checkpoints = Checkpoints(tmp_path / "run")
    for victim, number in ((1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)):
        with pair(tmp_path / "run") as processes:
            wait_for_a_new_checkpoint(processes)
            processes[victim].send_signal(number)
            processes[1 - victim].communicate(timeout=3 * TIMEOUT)
            assert processes[1 - victim].returncode != 0
    with pair(tmp_path / "run") as processes:
        wait_for_a_new_checkpoint(processes)
        processes[1].terminate()
        assert "Saved step" in finish(processes, 128 + signal.SIGTERM)[0][1]
    with pair(tmp_path / "run") as processes:
        finish(processes)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_processes_with_different_flags_are_refused(pair, tmp_path):
    with pair(tmp_path / "run", "--seed=1") as processes:
        assert "process 1 differs from process 0 in --seed" in finish(processes, 2)[1][1]
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_crash_outside_any_exchange_ends_both_processes_at_once(tmp_path):
    """Long before their timeouts. They find each other as under srun, which JAX tries before any cloud."""
    (tmp_path / "crashing.py").write_text(
        "import os, sys\n"
        "from seqjax.__main__ import main\n"
        "from seqjax.tasks.memory import Task\n"
        "os.environ['SLURM_PROCID'] = os.environ['SLURM_NODEID'] = sys.argv.pop()\n"
        "if os.environ['SLURM_PROCID'] == '1':\n"
        "    Task.count_tokens = lambda self, index: 1 // (2 - index)\n"
        "sys.exit(main())\n"
    )
    address = free_address()
    srun = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "SLURM_LOCALID": "0",
    }
    srun |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "JAX_COORDINATOR_PORT": address.partition(":")[2]}
    srun |= {
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }
    settings = small.flags(workdir=tmp_path / "run", coordinator="auto", process_timeout=900)
    with running([["crashing", "train_memory", *settings, i] for i in range(2)], **srun) as processes:
        logs = [process.communicate(timeout=200)[1] for process in processes]
    assert [process.returncode for process in processes] == [1, 1], logs
    assert "another process of the run is lost" in logs[0] and "ZeroDivisionError" in logs[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--num_processes=2"], "need --coordinator"),
        (["--coordinator=127.0.0.1"], "expected HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--num_processes=2", "--process_id=2"], "from 0 to 1"),
    ],
)
def test_mistakes_are_named(cli, arguments, message):
    status, _, log = cli("train_lm", *arguments)
    assert status == 2 and message in log
