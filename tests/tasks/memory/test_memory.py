import json

import numpy as np
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.tasks import memory
from seqjax.tasks.memory.data import adding, copying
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


def test_no_held_out_row_is_trained_on():
    config = memory.Config(length=5, batch_size=512)
    parts = [config.held_out_examples("valid"), config.held_out_examples("test")]
    parts += [
        memory.Config(length=5, batch_size=512, seed=s).training_examples(i)
        for s in (0, 1, 2)
        for i in (0, 1)
    ]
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


def test_a_longer_problem_can_start_from_a_shorter_one(adder, tmp_path):
    memory.train(memory.Config(init_from=adder, length=14, steps=1, learning_rate=1e-6), tmp_path)
    assert logged(tmp_path)[0]["loss"] < 0.03 and memory.load(tmp_path).config.cell == "gru"


@pytest.mark.slow
def test_copying_is_scored_on_the_recalled_symbols(tmp_path):
    config = memory.Config(dataset="copying", length=2, steps=30)
    result, (inputs, targets) = memory.train(config, tmp_path / "run"), config.held_out_examples("test")
    model = memory.load(tmp_path / "run")
    assert result["test"]["accuracy"] == np.mean(model.predict(inputs) == targets)
    assert result["test"]["loss"] == pytest.approx(np.log(8), abs=0.2)
    np.savez(tmp_path / "a.npz", inputs=inputs, targets=targets + 1)
    with pytest.raises(UsageError, match="from 0 to 7"):
        model.evaluate(tmp_path / "a.npz")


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
