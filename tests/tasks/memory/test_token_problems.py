"""The problems on tokens, beside plain Python that solves each row."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

import seqjax
from seqjax.data.datasets.token_problems import MQAR, ModularArithmetic, Parity, SelectiveCopying
from seqjax.errors import UsageError
from seqjax.tasks import memory
from seqjax.training.run_directory import RunDirectory
from tests.arrays import assert_equal


def solve(problem, row):
    """The answers, by step."""
    row = [token for token in row if token >= 0]
    if isinstance(problem, MQAR):
        start = 2 * problem.pairs
        table = dict(zip(row[:start:2], row[1:start:2], strict=True))
        return {step: table.pop(key) for step, key in enumerate(row) if key and step >= start}
    if isinstance(problem, SelectiveCopying):
        start = row.index(problem.vocab_size - 1)
        return dict(enumerate(filter(None, row[:start]), start))
    if isinstance(problem, Parity):
        return {len(row) - 1: row.count(1) % 2}
    words = [*map(str, range(problem.modulus)), "+", "-", "*"]
    return {len(row) - 1: eval(" ".join(words[token] for token in row)) % problem.modulus}


def prepared(path, data=None, **settings):
    return memory.Task(memory.Config(**settings), in_memory=data).prepare(RunDirectory(path))


@pytest.mark.parametrize("length", [12, 13, 40])
@pytest.mark.parametrize(
    "problem",
    [
        MQAR(3, 8),
        MQAR(1, 8191),
        SelectiveCopying(12, 4),
        SelectiveCopying(3, 16),
        Parity(),
        ModularArithmetic(5),
    ],
    ids=repr,
)
def test_answers_and_their_steps(problem, length):
    inputs, targets = drawn = problem.draw(np.random.default_rng(0), 100, length)
    assert inputs.shape == (100, length + problem.extra_steps)
    for row, steps, answers in zip(inputs.tolist(), problem.positions(inputs), targets, strict=True):
        assert [*solve(problem, row).items()] == [*zip(steps, answers, strict=True)]
    assert_equal(problem.examples(drawn, ""), drawn)


def test_mqar_has_the_published_distribution():
    tokens = MQAR(4, 32).draw(np.random.default_rng(0), 4000, 64).inputs
    assert {*tokens[:, :8:2].flat} == {*range(1, 16)} and {*tokens[:, 1:8:2].flat} == {*range(16, 32)}
    assert all(len({*row}) == 8 for row in tokens[:, :8].tolist()) and not tokens[:, 9::2].any()
    law = np.arange(1, 29) ** -0.99
    np.testing.assert_allclose((tokens[:, 8::2] == tokens[:, :1]).mean(0), law / law.sum(), atol=0.02)


@pytest.mark.parametrize(("dataset", "step"), [("parity", 1), ("modular_arithmetic", 2)])
def test_test_rows_are_longer_than_any_in_training(dataset, step, tmp_path):
    def lengths(*parts):
        return {int(n) for part in parts for n in (part.inputs >= 0).sum(1)}

    task = prepared(tmp_path, dataset=dataset, min_length=3, test_length=100)
    assert lengths(*map(task.batch, range(20))) == lengths(task.splits["valid"]) == {*range(3, 41, step)}
    assert lengths(task.splits["test"]) == {*range(41, 101, step)}
    assert lengths(prepared(tmp_path, dataset=dataset, test_length=40).splits["test"]) == {
        *range(1, 41, step)
    }


@pytest.mark.parametrize(("dataset", "extra"), [("adding", 0), ("copying", 20), ("selective_copying", 4)])
def test_any_problem_tests_at_another_length_within_attentions_window(dataset, extra, tmp_path):
    task = prepared(tmp_path, dataset=dataset, length=10, test_length=300, cell="gru,attention")
    assert [split.inputs.shape[1] for split in task.splits.values()] == [10 + extra, 300 + extra]
    assert task.config.make_cells()[1].window == 301 + extra
    given = prepared(tmp_path, dataset=dataset, length=10, cell="attention", cell_options=["window=5"])
    assert given.config.make_cell().window == 5
    assert memory.Config(cell=seqjax.Attention(8)).make_cell().window == 256


def test_only_training_favours_short_rows():
    rng, problem = np.random.default_rng(0), Parity()
    for draw, weights in ((problem.draw_for_training, [1, 2**-0.5, 3**-0.5, 0.5]), (problem.draw, [1] * 4)):
        counts = np.bincount(problem.lengths(draw(rng, 20_000, 4).inputs))[1:]
        np.testing.assert_allclose(counts / 20_000, np.divide(weights, sum(weights)), atol=0.01)


def test_defaults_follow_the_problem_unless_given(tmp_path):
    assert dataclasses.replace(memory.Config(), dataset="parity").length == 40
    config = dataclasses.replace(memory.Config(length=100, batch_size=32), dataset="parity")
    assert (config.length, config.batch_size, config.longest) == (100, 32, 256)
    assert memory.Config(dataset="mqar", cell=seqjax.GRU(7)).hidden_size == 7
    config = prepared(tmp_path, dataset="parity", pairs=9, vocab_size=50).config
    assert (config.pairs, config.vocab_size, config.test_length) == (4, None, 256)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": "mqar", "length": 15}, "--length of at least 16"),
        ({"dataset": "mqar", "vocab_size": 9}, "--vocab_size of at least 10"),
        ({"dataset": "selective_copying", "length": 3}, "--tokens_to_copy=4 is more"),
        ({"dataset": "parity", "min_length": 41}, "no row has a length"),
        ({"test_length": 99}, "at least --length=100"),
        ({"dataset": "modular_arithmetic", "length": 5, "test_length": 6}, "no row is that long"),
    ],
)
def test_impossible_sizes_are_refused(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        prepared(tmp_path, **settings)


def test_every_form_of_mixed_lengths_is_read_alike(tmp_path):
    rows, y = [[1, 0], [1, 1, 0]], [1, 0]
    np.savez(tmp_path / "a.npz", x=[[1, 0, 7], [1, 1, 0]], lengths=[2, 3], targets=y)
    np.savez(tmp_path / "b.npz", tokens=(x := np.array([[1, 0, -1], [1, 1, 0]])), targets=np.c_[y])
    forms = [(x, y), (rows, y), [rows, np.c_[y]], [*zip(rows, np.c_[y], strict=True)], *tmp_path.iterdir()]
    for data in [*forms, pd.DataFrame({"x": rows, "targets": y})]:
        assert [part.tolist() for part in Parity().examples(data, "")] == [x.tolist(), [[1], [0]]]
        assert Parity().inputs(data, "").tolist() == Parity().inputs(rows, "").tolist() == x.tolist()


@pytest.mark.parametrize(
    ("problem", "tokens", "message"),
    [
        (Parity(), [[0, 1], [0, 2]], "row 1: expected whole numbers from 0 to 1"),
        (Parity(), [[0.5, 1]], "whole numbers"),
        (Parity(), [[-1, 1]], "whole numbers"),
        (Parity(), [[-1, -1]], "at least one bit"),
        (Parity(), [[[0], [1]]], r"one array of tokens, of shape \[N, T\]"),
        (Parity(), [["a", "b"]], "should hold one array"),
        (ModularArithmetic(5), [[1, 5]], "operator between"),
        (ModularArithmetic(5), [[1, 2, 3]], "operator between"),
        (MQAR(1, 8), [[1, 5, 1, 1]], "queries among zeros"),
        (MQAR(1, 8), [[1, 5, 1, -1]], "whole numbers"),
        (SelectiveCopying(1, 8), [[1, 0, 0]], "cues"),
    ],
)
def test_a_wrong_file_is_named(problem, tokens, message, tmp_path):
    np.savez(tmp_path / "a.npz", x=tokens)
    with pytest.raises(UsageError, match=f"a.npz.*{message}"):
        problem.inputs(path := tmp_path / "a.npz", str(path))


def test_a_row_is_held_apart_whatever_its_padding(tmp_path):
    data = {"train": ([[1], [0, 1], [1, 1, 1]], [1, 1, 1]), "valid": ([[0, 1]], [1])}
    assert prepared(tmp_path, data, dataset="parity").splits["train"].inputs.tolist() == [
        [1, -1, -1],
        [1, 1, 1],
    ]


@pytest.mark.slow
def test_an_lstm_learns_parity_and_keeps_it_at_greater_lengths(tmp_path, cli):
    config = memory.Config(dataset="parity", length=10, test_length=40, steps=500, learning_rate=0.02)
    result, model = memory.train(config, run := tmp_path / "run"), memory.load(run)
    assert result["valid"]["accuracy"] == 1 and result["test"]["accuracy_33_to_40"] > 0.95

    inputs, targets = Parity().draw(np.random.default_rng(3), 300, 12)
    wrong = (inputs >= 0).sum(1) > 8
    np.savez(tmp_path / "a.npz", x=inputs[wrong], targets=1 - targets[wrong])
    np.savez(tmp_path / "b.npz", x=inputs[~wrong, :8], targets=targets[~wrong])
    scores = json.loads(cli("evaluate", f"--workdir={run}", f"--test={tmp_path}/a.npz,{tmp_path}/b.npz")[1])
    assert [scores[f"accuracy_{span}"] for span in ("3_to_4", "5_to_8", "9_to_12")] == [1, 1, 0]
    assert (scores["accuracy"], scores["examples"]) == (pytest.approx(1 - wrong.mean()), 300)
    printed = cli("predict", f"--workdir={run}", f"--input={tmp_path}/a.npz")[1]
    assert [*map(int, printed.split())] == targets[wrong, 0].tolist()
    assert model.predict([[1, 1, 1], [1, 0, 1, 0]]).tolist() == [[1], [0]]
    assert cli("analyze", f"--workdir={run}", f"--gates={tmp_path}/gates.png")[0] == 0


@pytest.mark.slow
def test_attention_resumes_and_widens_its_window_for_a_longer_problem(tmp_path):
    config = memory.Config(dataset="mqar", cell="attention", length=8, pairs=2, vocab_size=12, steps=1)
    result = memory.train(config, tmp_path / "a")
    assert memory.train(config, tmp_path / "a") == result
    model, (inputs, targets) = memory.load(tmp_path / "a"), config.problem.held_out("test", 8)
    assert model.config.make_cell().window == 9
    assert result["test"]["accuracy"] == np.mean(model.predict(inputs) == targets)
    longer = prepared(tmp_path / "b", init_from=tmp_path / "a", length=20).config
    assert (longer.make_cell().window, longer.problem) == (21, MQAR(4, 12))


def test_an_array_that_may_hold_the_lengths_is_not_ignored(tmp_path):
    rows = {"x": [[1, 0, 1, 0], [0, 1, 1, 0]], "targets": [0, 0]}
    np.savez(path := tmp_path / "rows.npz", **rows, sequence_lengths=[3, 4])
    assert Parity().lengths(Parity().examples(path, "rows").inputs).tolist() == [3, 4]
    np.savez(path, **rows, n_steps=[3, 4])
    with pytest.raises(UsageError, match="if 'n_steps' holds the lengths"):
        Parity().examples(path, "rows")


@pytest.mark.parametrize(
    ("cell", "rate"), [("mamba", 0.01), ("attention", 0.003), ("rglru,attention", 0.003)]
)
def test_attention_gets_a_lower_rate(cell, rate):
    config = memory.Config(dataset="parity", cell=cell, block=True).with_training_defaults(None)
    assert config.learning_rate == rate
