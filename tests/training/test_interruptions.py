"""Real processes, real signals."""

import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from seqjax.tasks import lm
from seqjax.training.checkpoints import Checkpoints
from tests.texts import config, flags, outcome

pytestmark = pytest.mark.slow

SETTINGS = {"steps": 600, "eval_every": 100, "checkpoint_every": 35, "log_every": 8, "num_layers": 2}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, text_file):
    workdir = tmp_path_factory.mktemp("uninterrupted")
    lm.train(config(train=text_file, **SETTINGS), workdir)
    return outcome(workdir)


@pytest.fixture
def start(text_file, tmp_path):
    """Starts the run in `tmp_path / "my run"`, by a relative path, and returns once `ready` holds."""
    processes = []

    def start(ready):
        arguments = flags(train=text_file, workdir="my run", **SETTINGS)
        command = [sys.executable, "-m", "seqjax", "train_lm", *arguments]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
        deadline = time.monotonic() + 180
        while not ready():
            assert processes[-1].poll() is None, processes[-1].stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")
def test_the_short_drill():
    drill = Path(__file__).parents[2] / "launch/drill.py"
    done = subprocess.run([sys.executable, drill, "--kills=4"], capture_output=True, text=True)
    assert done.returncode == 0 and "4 of 4 kills" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_says_how_to_resume(start, uninterrupted, cli, tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    process = start(Checkpoints(tmp_path / "my run").steps)
    process.send_signal(number)
    log = process.communicate()[1]
    assert process.returncode == 128 + number and "Traceback" not in log
    assert f"Saved step {Checkpoints(tmp_path / 'my run').latest().step} of 600" in log
    program, *arguments = shlex.split(log.splitlines()[-1])
    assert shutil.which(program) and cli(*arguments[arguments.index("train_lm") :])[0] == 0
    assert outcome(tmp_path / "my run") == uninterrupted


def test_a_busy_directory_can_be_read_but_not_trained_in(start, cli, text_file, tmp_path):
    workdir = tmp_path / "my run"
    start(Checkpoints(workdir).steps).send_signal(signal.SIGSTOP)
    status, _, log = cli("train_lm", *flags(train=text_file, workdir=workdir, **SETTINGS))
    assert status == 2 and "in use by another run" in log
    status, text, _ = cli("generate", f"--workdir={workdir}", "--length=9")
    assert (status, len(text)) == (0, 10)
