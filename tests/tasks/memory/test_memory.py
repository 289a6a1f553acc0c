import json

import numpy as np
import pandas as pd
import pytest

import seqjax
from seqjax.data.datasets.memory_problems import adding, copying
from seqjax.errors import UsageError
from seqjax.tasks import memory
from seqjax.training.run_directory import RunDirectory
from tests.arrays import assert_equal
from tests.texts import logged


@pytest.mark.parametrize("length", [2, 7, 200])
def test_adding_marks_one_number_in_each_half(length):
    inputs, targets = adding(np.random.default_rng(0), 4000, length)
    values, marks = inputs[..., 0], inputs[..., 1]
    assert (marks[:, : length // 2].sum(1) == 1).all() and (marks[:, length // 2 :].sum(1) == 1).all()
    assert marks.any(0).all()
    np.testing.assert_allclose(targets[:, 0], (values * marks).sum(1), rtol=1e-6)
    assert np.mean((targets - 1) ** 2) == pytest.approx(1 / 6, abs=0.01)


def test_copying_asks_for_the_first_ten_symbols():
    inputs, targets = copying(np.random.default_rng(0), 50, 3)
    for row, target in zip(inputs.argmax(-1).tolist(), targets.tolist(), strict=True):
        assert row == [*target, 8, 8, 9, *[8] * 10]
    assert set(targets.ravel()) == set(range(8))


def test_no_held_out_row_is_trained_on(tmp_path):
    tasks = [
        memory.Task(memory.Config(length=5, batch_size=512, seed=seed)).prepare(RunDirectory(tmp_path))
        for seed in (0, 1, 2)
    ]
    parts = [*tasks[0].splits.values(), *(task.batch(index) for task in tasks for index in (0, 1))]
    assert len({row.tobytes() for part in parts for row in part.inputs}) == 8 * 512


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("adder")
    memory.train(memory.Config(cell="gru", length=12, hidden_size=16, steps=600), workdir)
    return workdir


@pytest.mark.slow
def test_a_gru_learns_to_add(adder, cli, tmp_path):
    assert json.loads((adder / "result.json").read_text())["test"]["mse"] < 0.01
    inputs, targets = adding(np.random.default_rng(5), 9, 14)
    np.savez(tmp_path / "a.npz", inputs=inputs, targets=targets[:, 0])
    sums = np.array(cli("predict", f"--workdir={adder}", f"--input={tmp_path}/a.npz")[1].split(), float)
    scores = json.loads(cli("evaluate", f"--workdir={adder}", f"--test={tmp_path}/a.npz")[1])
    assert (scores["mse"], scores["examples"]) == (
        pytest.approx(np.mean((sums - targets[:, 0]) ** 2), 1e-3),
        9,
    )
    function, params = seqjax.load(adder)
    np.testing.assert_allclose(function(params, function.encode(inputs))[:, 0, 0], sums, atol=1e-5)


@pytest.mark.slow
def test_a_longer_problem_can_start_from_a_shorter_one(adder, tmp_path):
    memory.train(memory.Config(init_from=adder, length=14, steps=1, learning_rate=1e-6), tmp_path)
    assert logged(tmp_path)[0]["loss"] < 0.03 and memory.load(tmp_path).config.cell == "gru"


@pytest.mark.slow
def test_copying_is_scored_on_the_recalled_symbols(tmp_path):
    config = memory.Config(dataset="copying", length=2, steps=30)
    result, (inputs, targets) = memory.train(config, tmp_path / "run"), config.problem.held_out("test", 2)
    model = memory.load(tmp_path / "run")
    assert result["test"]["accuracy"] == np.mean(model.predict(inputs) == targets)
    assert result["test"]["loss"] == pytest.approx(np.log(8), abs=0.2)
    np.savez(tmp_path / "a.npz", inputs=inputs, targets=targets + 1)
    with pytest.raises(UsageError, match="from 0 to 7"):
        model.evaluate(tmp_path / "a.npz")


def test_every_form_of_data_in_memory_is_read_alike():
    problem, (x, y) = memory.Config().problem, adding(np.random.default_rng(0), 2, 2)
    pairs, frame = list(zip(x, y[:, 0], strict=True)), pd.DataFrame({"x": list(x), "targets": y[:, 0]})
    for data in [(x, y), [x.tolist(), y[:, 0].tolist()], pairs, {"inputs": x, "targets": y}, frame]:
        assert_equal(tuple(problem.examples(data, "")), (x, y))
    for data in [x, x.tolist(), list(x), (x, y)]:
        assert_equal(problem.inputs(data, ""), x)
    for data, message in [(x, "no array 'targets'"), ((x * np.nan, y), "NaN"), (None, "expected numbers")]:
        with pytest.raises(UsageError, match=message):
            problem.examples(data, "")


def test_given_sequences_are_held_apart_and_served_in_epochs(tmp_path):
    def prepared(data, **settings):
        return memory.Task(memory.Config(**settings), in_memory=data).prepare(RunDirectory(tmp_path))

    def rows(*parts):
        return {(x.tobytes(), y.item()) for part in parts for x, y in zip(*part, strict=True)}

    x, y = adding(np.random.default_rng(0), 230, 7)
    task = prepared({"train": (x, y)}, epochs=2, batch_size=8)
    train, valid = task.splits.values()
    assert rows(train, valid) == rows((x, y)) and len(train.inputs) + len(valid.inputs) == 230
    steps = -(-len(train.inputs) // 8)
    assert task.default_config().steps == 2 * steps and task.count_tokens(0) == 8 * 7
    assert rows(*map(task.batch, range(steps))) == rows(train)
    task = prepared({"train": (x[:200], y[:200]), "valid": (x[180:], y[180:])})
    assert rows(task.splits["train"]) == rows((x[:180], y[:180]))
    task = prepared({"test": (x, y)}, length=3)
    assert task.batch(0).inputs.shape == (32, 3, 2) and rows(task.splits["test"]) == rows((x, y))
    with pytest.raises(UsageError, match="drawn without end"):
        prepared({}, epochs=1).default_config()


def test_the_layers_are_probed_on_a_file(adder, tmp_path):
    np.savez(tmp_path / "a.npz", x=(x := adding(np.random.default_rng(0), 3, 9).inputs))
    probe = memory.load(adder).probe_inputs(None, str(tmp_path / "a.npz"))
    assert_equal(probe.xs, x)
    assert [label == "+" for label in probe.labels] == (x[0, :, 1] == 1).tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((2, 4, 3)), "targets": np.zeros(2)}, r"expected \[N, T, 2\]"),
        ({"x": np.zeros((2, 4, 2))}, "no array 'targets'"),
        ({"x": np.zeros((2, 4, 2)), "targets": np.zeros(3)}, r"of shape \(2, 1\)"),
        ({"x": np.zeros((2, 4, 2)), "targets": np.zeros(2), "lengths": [4, 3]}, "several lengths"),
    ],
)
def test_a_wrong_file_is_named(adder, tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UsageError, match=f"a.npz.*{message}"):
        memory.load(adder).evaluate(tmp_path / "a.npz")
