"""The tagger, the translator and the memory task, on data in memory and with a method changed."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import seqjax
from seqjax.data.datasets.memory_problems import adding
from seqjax.errors import UsageError
from seqjax.tasks import memory, tagger, translator
from seqjax.training.run_directory import RunDirectory
from tests import sequences
from tests.arrays import assert_equal
from tests.tasks import own_pair_tasks
from tests.texts import logged, write

pytestmark = pytest.mark.slow

PACKAGES = {"tagger": tagger, "translator": translator, "memory": memory}
SMALL = {"hidden_size": 4, "batch_size": 8, "steps": 4, "checkpoint_every": 2, "learning_rate": 0.05}
each_task = pytest.mark.parametrize("name", PACKAGES)


def rows(name, count, seed):
    if name == "memory":
        return list(zip(*adding(np.random.default_rng(seed), count, 5), strict=True))
    return (sequences.tagged if name == "tagger" else sequences.pairs)(count, seed)


def saved(name, data, path):
    if name == "memory":
        np.savez(path := path.with_suffix(".npz"), x=[x for x, _ in data], targets=[y for _, y in data])
        return path
    return write(path, (sequences.as_columns if name == "tagger" else sequences.as_tsv)(data))


def settings(name, **more):
    own = {
        "tagger": {"embedding_size": 4, "character_size": 0},
        "translator": {"embedding_size": 4, "tokenizer": "word", "beam_size": 1},
        "memory": {"length": 5},
    }
    return SMALL | own[name] | more


def with_files(name, folder):
    """The settings of a run on files, and a file of its test rows."""
    if name == "memory":
        held_out = memory.Config().problem.held_out("test", 5)
        return settings(name), saved(name, list(zip(*held_out, strict=True)), folder / "test")
    test = saved(name, rows(name, 9, 1), folder / "test.txt")
    return settings(name, train=saved(name, rows(name, 60, 0), folder / "train.txt"), test=test), test


def interrupt(run):
    (run / "result.json").unlink()
    shutil.rmtree(max((run / "checkpoints").iterdir()))


@each_task
def test_data_in_memory_gives_the_run_that_its_files_do(name, tmp_path):
    package, data = PACKAGES[name], {"train": rows(name, 60, 0), "test": rows(name, 9, 1)}
    files = {split: saved(name, each, tmp_path / f"{split}.txt") for split, each in data.items()}
    config, run = package.Config(**settings(name)), tmp_path / "memory"

    def train_on_files(workdir):
        if name == "memory":
            return package.train(config, workdir, data=files)
        return package.train(dataclasses.replace(config, **files), workdir)

    result = package.train(config, run, data=data)
    assert train_on_files(tmp_path / "files") == result and logged(tmp_path / "files") == logged(run)
    model = package.load(run)
    assert_equal(model.params, package.load(tmp_path / "files").params)
    assert model.evaluate(data["test"]) == model.evaluate(files["test"])
    assert model.evaluate(data["test"])["loss"] == pytest.approx(result["test"]["loss"], rel=1e-6)
    inputs = [[word for word, _ in row] if name == "tagger" else row[0] for row in data["test"]]
    np.testing.assert_equal(model.predict(data["test"]), model.predict(inputs))

    interrupt(run)
    with pytest.raises(UsageError, match=r"train data.* differs"):
        package.train(config, run, data=data | {"train": data["train"][1:]})
    assert package.train(config, run, data=data) == result
    interrupt(run)
    assert train_on_files(run) == result


def test_a_plain_module_is_scored_in_the_precision_of_its_run(tmp_path):
    config, data = memory.Config(**settings("memory", dtype="bfloat16")), {"test": rows("memory", 9, 1)}
    result = own_pair_tasks.MemoryModel.train(config, tmp_path, data=data)
    assert memory.load(tmp_path).evaluate(data["test"])["mse"] == pytest.approx(result["test"]["mse"])


@each_task
def test_a_subclass_changes_the_loss(name, tmp_path):
    """Plain gradient descent on twice the loss is that at twice the rate."""
    values = with_files(name, tmp_path)[0] | {"optimizer": "sgd", "clip_norm": 0.0, "weight_decay": 0.0}
    config, kind = PACKAGES[name].Config(**values), getattr(own_pair_tasks, f"{name.title()}Loss")
    result = seqjax.train(kind(config), tmp_path / "own")
    expected = PACKAGES[name].train(dataclasses.replace(config, learning_rate=0.1), tmp_path / "stock")
    assert result["valid"]["loss"] == pytest.approx(expected["valid"]["loss"], rel=1e-4)
    own, stock = (logged(tmp_path / each)[-1] for each in ("own", "stock"))
    assert own["grad_norm"] == pytest.approx(2 * stock["grad_norm"], rel=1e-4) and "plain" in own


@each_task
def test_a_subclass_changes_the_model(name, tmp_path, cli):
    (values, test), run = with_files(name, tmp_path), tmp_path / "run"
    kind, package = getattr(own_pair_tasks, f"{name.title()}Model"), PACKAGES[name]
    flags = [f"--task={kind.__module__}:{kind.__name__}", *(f"--{k}={v}" for k, v in values.items())]
    status, output, log = cli("train", *flags, f"--workdir={run}")
    assert status == 0, log
    result, config = json.loads(output), package.Config(**values)
    scores = json.loads(cli("evaluate", f"--workdir={run}", f"--test={test}")[1])
    assert scores["loss"] == pytest.approx(result["test"]["loss"], rel=1e-6)
    assert cli("predict", f"--workdir={run}", f"--input={test}")[0] == 0

    function, params = seqjax.load(run)
    model, inputs = function.trained.model, function.encode(rows(name, 3, 2))
    assert type(model).__module__ == kind.__module__ == type(package.load(run).model).__module__
    assert_equal(function(params, inputs), model.apply({"params": params}, inputs))
    if name != "memory":
        stock = package.Task(config).prepare(RunDirectory(tmp_path / "unused"))
        assert stock.evaluate(params, None, stock.splits["test"])["loss"] != pytest.approx(scores["loss"])

    interrupt(run)
    with pytest.raises(UsageError, match=kind.__name__):
        package.train(config, run)
    assert seqjax.train(kind(config), run) == result
    seqjax.train(kind(config), tmp_path / "next", init_from=run, steps=1, learning_rate=1e-12)
    found = seqjax.load(tmp_path / "next")[1]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), found, params)
