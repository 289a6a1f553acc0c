"""--dry_run."""

import json

import jax
import pytest

import seqjax
from seqjax import memory
from seqjax.training.paths import by_path
from seqjax.training.run_directory import RunDirectory
from tests import texts
from tests.own_tasks import Ridge
from tests.training.small import flags
from tests.training.test_sizing import built_in

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_tells_what_the_run_then_is(cli, tmp_path):
    status, output, log = cli("train_memory", *flags(optimizer="adamw"), "--dry_run")
    assert status == 0 and not [*tmp_path.iterdir()], log
    cli("train_memory", *flags(optimizer="adamw", workdir="run"))
    found, record, params = json.loads(output), RunDirectory("run").record(), seqjax.load("run")[1]
    for name in ("parameters", "implementation", "settings"):
        assert found[name] == record[name]
    assert "dry_run" not in found["settings"] and (found["steps"], found["epochs"]) == (4, None)
    shapes = {path: list(leaf.shape) for path, leaf in by_path(params).items()}
    assert {each["path"]: each["shape"] for each in found["layers"]} == shapes
    assert all(path in log for path in shapes)
    sizes, weights = found["memory"], sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert sizes["weights"] == sizes["gradients"] == weights and sizes["fits"]
    assert 2 * weights <= sizes["optimizer"] < 3 * weights < sizes["step"]

    before = texts.snapshot(tmp_path)
    status, output, log = cli("train_memory", *flags(hidden_size=4, workdir="run"), "--dry_run")
    assert status == 0 and "would stop" in log and json.loads(output)["parameters"] == 4 * 7 + 5
    assert texts.snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("sizes", "has_step"),
    [({"hidden_size": 16384, "num_layers": 16}, False), ({"hidden_size": 512, "batch_size": 4096}, True)],
    ids=str,
)
def test_what_cannot_fit_is_described(cli, monkeypatch, sizes, has_step):
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**30)
    status, output, log = cli("train_memory", *flags(length=1000, **sizes), "--dry_run")
    assert status == 0 and "does not fit in the 1.0 GiB" in log, log
    found = json.loads(output)["memory"]
    assert not found["fits"] and bool(found["step"]) == has_step


def test_epochs_count_accumulated_batches(tmp_path):
    found = seqjax.train(Ridge(), dry_run=True, steps=6, batch_size=4, accumulation_steps=2)
    assert (found["parameters"], found["epochs"]) == (4, 6 * 2 * 4 / 12) and not [*tmp_path.iterdir()]


@pytest.mark.parametrize("name", ["lm", "classifier", "forecaster"])
def test_each_task_has_its_own_epochs(name, tmp_path):
    task = built_in(name, hidden_size=4, cell="elman", epochs=3, batch_size=4)
    found = type(task).train(task.config, "run", data=task.in_memory, dry_run=True)
    assert found["epochs"] == 3 and found["parameters"] == sum(each["parameters"] for each in found["layers"])
    assert not [*tmp_path.iterdir()]


def test_a_fit_is_not_made():
    found = seqjax.train(built_in("lm", model="ngram"), dry_run=True)
    assert (found["parameters"], found["steps"], found["layers"]) == (None, None, [])


@pytest.mark.slow
def test_an_accumulated_step_holds_the_sums_too(cli):
    def step(batches):
        output = cli("train_memory", *flags(hidden_size=256, accumulation_steps=batches), "--dry_run")[1]
        return json.loads(output)["memory"]

    assert step(2)["step"] >= step(1)["step"] + step(1)["gradients"] / 2
