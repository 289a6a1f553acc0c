"""Dynamic evaluation, next tokens and states."""

import json

import numpy as np
import pytest

from seqjax.tasks import lm
from tests.arrays import assert_close
from tests.texts import sentences, write


@pytest.mark.slow
def test_dynamic_evaluation_is_reported_apart_and_gains_from_repetition(finished_run, cli, tmp_path):
    arguments = (
        "evaluate",
        f"--workdir={finished_run}",
        f"--test={write(tmp_path / 'a.txt', 'gof god ' * 200)}",
    )
    static, both = (
        json.loads(cli(*arguments, *more)[1]) for more in ([], ["--dynamic", "--dynamic_learning_rate=0.01"])
    )
    assert both.keys() - static.keys() == {"dynamic_loss", "dynamic_perplexity", "dynamic_bits_per_character"}
    assert static.items() <= both.items() and both["dynamic_loss"] < 0.7 * both["loss"]
    assert "need --dynamic" in cli(*arguments, "--dynamic_length=5")[2]


def test_dynamic_evaluation_charges_for_unknown_characters(finished_run, tmp_path):
    scores = lm.load(finished_run).evaluate(write(tmp_path / "a.txt", "the 字"), dynamic=lm.DynamicConfig())
    assert scores["dynamic_bits_per_character"] == pytest.approx(scores["dynamic_loss"] / np.log(2) + 24 / 5)


def test_dynamic_evaluation_scores_each_piece_before_it_learns_from_it(finished_run, tmp_path):
    trained, text = lm.load(finished_run), sentences(3)

    def losses(characters, rate):
        dynamic = lm.DynamicConfig(dynamic_length=20, dynamic_learning_rate=rate)
        metrics = trained.evaluate(write(tmp_path / "a.txt", text[:characters]), dynamic=dynamic)
        return metrics["dynamic_loss"], pytest.approx(metrics["loss"], rel=1e-6)

    for (dynamic, static), same in ((losses(20, 0.1), True), (losses(21, 0.1), False), (losses(47, 0), True)):
        assert (dynamic == static) == same


@pytest.mark.slow
def test_dynamic_decay_goes_back_towards_the_trained_weights(finished_run, tmp_path):
    trained, path = lm.load(finished_run), write(tmp_path / "a.txt", "gof god " * 100)
    losses = [
        trained.evaluate(path, dynamic=lm.DynamicConfig(dynamic_learning_rate=0.01, dynamic_decay=decay))
        for decay in (0, 0.3, 1)
    ]
    assert (
        losses[0]["dynamic_loss"] < losses[1]["dynamic_loss"] < losses[2]["dynamic_loss"] < losses[2]["loss"]
    )


def test_part_of_a_character_is_never_offered(tmp_path):
    text = "".join(np.random.default_rng(0).permutation([chr(0x4E00 + code) for code in range(900)])) + "ab"
    lm.train(
        lm.Config(train=write(tmp_path / "a.txt", text), model="ngram", tokenizer="bpe"), tmp_path / "run"
    )
    trained = lm.load(tmp_path / "run")
    prediction = trained.predict(text[:5], candidates=3)
    assert len(prediction.candidates[0]) == 3 and "\ufffd" not in str(prediction)
    spellings = [trained.tokenizer.decode_token(index) for index in range(trained.tokenizer.vocab_size)]
    assert "\ufffd" not in "".join(spellings) and " " in spellings


def test_predict_adds_the_likeliest_next_token(finished_run, cli, tmp_path):
    trained, path = lm.load(finished_run), write(tmp_path / "in.txt", "the ca\n\n")
    output = cli("predict", f"--workdir={finished_run}", f"--input={path}", "--output_format=jsonl")[1]
    for line, row in zip(["the ca", ""], map(json.loads, output.splitlines()), strict=True):
        logits = np.asarray(
            trained.model.apply({"params": trained.params}, trained.tokenizer.encode(f"\n{line}"))[1][-1]
        )
        shares = dict(zip(trained.tokenizer.tokens(), np.exp(logits) / np.exp(logits).sum(), strict=True))
        best = sorted(shares.keys() - {"\n", "<unk>"}, key=shares.get, reverse=True)[:5]
        assert row["text"] == line + best[0]
        assert row["candidates"] == [
            [{"token": t, "probability": pytest.approx(shares[t], rel=1e-4)} for t in best]
        ]


def test_predict_writes_each_tokens_state(finished_run, cli, tmp_path):
    trained, lines = lm.load(finished_run), ["the owl", "", "§" + "fog " * 20]
    path = write(tmp_path / "in.txt", "\n".join(lines))
    status, output, _ = cli(
        "predict", f"--workdir={finished_run}", f"--input={path}", f"--states={tmp_path}/s.npz"
    )
    assert (status, json.loads(output)["features"]) == (0, 16)
    saved, module = np.load(tmp_path / "s.npz"), trained.model.bind({"params": trained.params})
    assert (
        saved["lengths"].tolist() == [7, 0, 81] and "".join(saved["tokens"]) == "the owl<unk>" + "fog " * 20
    )
    expected = [module.hidden_states(trained.tokenizer.encode(f"\n{line}"))[1][1:] for line in lines]
    assert_close(saved["states"], np.concatenate(expected))


def test_states_replace_only_earlier_states(finished_run, cli, tmp_path):
    np.savez(data := tmp_path / "data.npz", tokens=[1], states=[2], lengths=[3])
    arguments, before = (
        ("predict", f"--workdir={finished_run}", f"--input={tmp_path}/in.txt"),
        data.read_bytes(),
    )
    for line in ("the", "the owl"):
        write(tmp_path / "in.txt", line)
        assert cli(*arguments, f"--states={tmp_path}/s.npz")[0] == 0
        assert np.load(tmp_path / "s.npz")["lengths"].tolist() == [len(line)]
    status, _, log = cli(*arguments, f"--states={data}")
    assert (status, data.read_bytes()) == (2, before) and "data.npz exists" in log


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--candidates=2", "only an --objective=masked run fills in masks"),
        ("--keep_columns=id", "these flags do not apply: --keep_columns=id"),
        ("--states=states.csv", "end in .npz"),
    ],
)
def test_mistakes_with_predict_are_explained(finished_run, cli, tmp_path, flag, message):
    path = write(tmp_path / "in.txt", "the <mask>\n")
    status, output, log = cli("predict", f"--workdir={finished_run}", f"--input={path}", flag)
    assert (status, output) == (2, "") and message in log


@pytest.mark.parametrize(
    ("command", "memory", "message"),
    [
        ("generate --length=1000000 --num_samples=10000", 2**35, "10,000 samples of 1,000,000 tokens would"),
        ("evaluate --test=in.txt --dynamic --dynamic_length=65536", 2**20, "Lower --dynamic_length"),
        ("predict --input=in.txt --states=s.npz", 2**20, "Lower the size of --input"),
    ],
)
@pytest.mark.slow
def test_what_cannot_fit_in_memory_is_refused(
    finished_run, cli, tmp_path, monkeypatch, command, memory, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("seqjax.memory.host_bytes", lambda: memory)
    write(tmp_path / "in.txt", sentences(400))
    status, output, log = cli(*command.split(), f"--workdir={finished_run}")
    assert (status, output) == (2, "") and message in log
