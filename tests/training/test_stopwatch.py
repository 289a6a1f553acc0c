"""What `seconds` and the speed count, by a clock that only the task moves."""

import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.training import stopwatch
from seqjax.training.checkpoints import Checkpoints
from tests.training.small import Stop, stop_at

CLOCK = types.SimpleNamespace(now=0.0, monotonic=lambda: CLOCK.now)


@pytest.fixture(autouse=True)
def fake_clock(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", CLOCK)


def spend(seconds, result=None):
    CLOCK.now += seconds
    return result


def compile_slowly():
    """A new function each time, with another nested in it."""
    inner = jax.jit(lambda x: spend(100, x + 1))
    return jax.jit(lambda x: spend(100, inner(x)))(0.0)


@dataclasses.dataclass(frozen=True)
class Slow(seqjax.Task):
    """Reading a batch takes a second. All else takes far longer, and every third batch has a new shape."""

    def data(self):
        return {"valid": np.ones((4, 1))}

    def batch(self, index):
        if index == 4:
            compile_slowly()
        return spend(1, np.ones((4, 1 + index // 3)))

    def init(self, key):
        return jnp.ones(())

    def loss(self, params, batch, key):
        return spend(100, (params * batch.mean(1)) ** 2)

    def validate(self, params, state, step):
        return spend(100, super().validate(params, state, step))


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
def test_only_the_steps_count_in_a_fresh_run_and_a_resumed_one(tmp_path, monkeypatch, accumulation):
    save = Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", lambda *arguments: spend(100, save(*arguments)))
    flags = {"steps": 6, "batch_size": 4, "log_every": 2, "eval_every": 4, "checkpoint_every": 3}
    flags |= {"optimizer": "sgd", "accumulation_steps": accumulation}
    with pytest.raises(Stop):
        seqjax.train(Slow(), tmp_path, on_log=stop_at(4), **flags)
    seqjax.train(Slow(), tmp_path, on_log=lambda row: spend(100), **flags)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    found = [(row["step"], row["seconds"], row["examples_per_second"]) for row in rows]
    assert found == [(step, step * accumulation, 4) for step in (0, 2, 4, 6)]


def test_work_that_a_device_has_queued_counts_and_is_not_hidden_by_compiling():
    watch, queued = stopwatch.Stopwatch(), types.SimpleNamespace(block_until_ready=lambda: spend(3))
    with watch.running(10):
        watch.pending = queued
        compile_slowly()
        assert watch.seconds == 13
        watch.pending = queued
    compile_slowly()
    assert watch.seconds == 16


@dataclasses.dataclass(frozen=True)
class Fitted(seqjax.Task):
    def data(self):
        return {"train": np.ones(2), "valid": np.ones(2)}

    def fit(self):
        return spend(2, ({"w": compile_slowly()}, None))

    def evaluate(self, params, state, split):
        return spend(100, {"loss": 1.0})


def test_a_fit_is_timed_without_its_compiling_and_its_scoring(tmp_path):
    seqjax.train(Fitted(), tmp_path)
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["seconds"] == 2
