"""Orbax handles many arrays at once, and one failure races with the rest. Each case runs many times."""

import gc
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from seqjax.experiments import command
from seqjax.training.checkpoints import Checkpoints, Progress
from seqjax.training.step import TrainState

REPEATS = 25


def state():
    rng = np.random.default_rng(0)
    arrays = {f"w{i}": rng.random(size, np.float32) for i, size in enumerate([10, 3_000, 300_000] * 4)}
    return TrainState(arrays, arrays)


def save_without_room(run):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    Checkpoints(run).save(state(), Progress(1))


def read_a_truncated_checkpoint(run):
    Checkpoints(run).save(state(), Progress(1))
    max(run.glob("checkpoints/1/params/*/d/*"), key=lambda path: path.stat().st_size).write_bytes(b"")
    Checkpoints(run).best(None)


def repeat(action, folder):
    for number in range(REPEATS):
        (run := Path(folder, str(number))).mkdir()
        command.run([], lambda _, run=run: action(run))
    time.sleep(0.5)  # for the abandoned arrays to end
    gc.collect()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "cause"),
    [("save_without_room", "File too large"), ("read_a_truncated_checkpoint", "cannot read the checkpoint")],
)
def test_a_failure_is_one_line_that_names_its_cause(tmp_path, action, cause):
    program = f"from {__name__} import *; repeat({action}, sys.argv[1])"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=root, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    assert len(lines) == REPEATS and all(cause in line for line in lines), done.stderr
