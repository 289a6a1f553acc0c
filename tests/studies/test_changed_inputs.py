"""A sweep ranks no trials whose starting weights, cell code or data have changed in between."""

import shutil
import sys
from pathlib import Path

import pytest

from seqjax.errors import UsageError
from seqjax.studies import SweepConfig, sweep
from seqjax.tasks import memory
from seqjax.training.run import train
from tests import own_cells
from tests.texts import sentences, snapshot, write

TINY = {"length": 2, "steps": 1, "hidden_size": 2, "batch_size": 2}
RATES = {"learning_rate": [0.01, 0.02]}
NGRAM = {"model": "ngram", "order": 1}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("swept", None)


def grid(command, settings, vary, trials):
    return sweep(command, settings, vary, SweepConfig(search="grid", trials=trials), "sweep")


def assert_refused(message, *arguments):
    before = snapshot(Path("sweep"))
    for trials in (1, 2):
        with pytest.raises(UsageError, match=message):
            grid(*arguments, trials)
    assert snapshot(Path("sweep")) == before


@pytest.mark.slow
def test_other_starting_weights(monkeypatch):
    for seed, name in enumerate(["base", "other"]):
        memory.train(memory.Config(**TINY, seed=seed), name)
    arguments = "train_memory", TINY | {"init_from": "base"}, RATES
    assert grid(*arguments, 1) == grid(*arguments, 1)

    def replacing_the_source(task, workdir, **options):
        if task.config.learning_rate == 0.02:
            shutil.rmtree("base")
            Path("other").rename("base")
        return train(task, workdir, **options)

    monkeypatch.setattr("seqjax.studies.trials.train", replacing_the_source)
    with pytest.raises(UsageError, match="base has changed since trial-001"):
        grid(*arguments, 2)
    assert_refused("base holds others", *arguments)


@pytest.mark.slow
def test_edited_code():
    write(Path("swept.py"), code := Path(own_cells.__file__).read_text())
    grid(*(arguments := ("train_memory", TINY | {"cell": "swept:Leaky"}, RATES)), 1)
    write(Path("swept.py"), code.replace("jnp.tanh", "jnp.sin"))
    del sys.modules["swept"]
    assert_refused("swept:Leaky.* has changed since", *arguments)


@pytest.mark.slow
def test_data_that_only_a_later_trial_read():
    files = [str(write(Path(name).absolute(), sentences(20 + n))) for n, name in enumerate("ab")]
    grid(*(arguments := ("train_lm", NGRAM, {"train": files})), 2)
    write(Path("b"), sentences(30))
    assert_refused("trial 2 does not repeat.*b, differs", *arguments)


def test_data_that_changes_under_a_worker(monkeypatch):
    def rewriting(task, workdir, **options):
        write(Path("a"), sentences(20 + task.config.order))
        return train(task, workdir, **options)

    monkeypatch.setattr("seqjax.studies.trials.train", rewriting)
    with pytest.raises(UsageError, match="the data has changed since trial-001"):
        grid("train_lm", NGRAM | {"train": "a"}, {"order": [1, 2]}, 2)
