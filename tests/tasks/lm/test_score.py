"""`score`, against NumPy and against `evaluate`."""

import csv
import io
import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

from seqjax.errors import UsageError
from seqjax.tasks import lm
from seqjax.tasks.lm import likelihood
from tests import reference
from tests.tasks.lm.own_tasks import Bigram
from tests.texts import config, sentences, write

pytestmark = pytest.mark.slow

LINES = ["the owl sees fog", "", "fog the", "the élan likes", " ".join(sentences(40, 1).split())]
RUNS = {
    "lstm": {},
    "gru": {"cell": "gru", "num_layers": 2, "tokenizer": "word"},
    "elman": {"cell": "elman", "tokenizer": "bpe", "document_separator": "rain"},
    "feedforward": {"model": "feedforward", "order": 3, "documents": "lines"},
    "ngram": {"model": "ngram", "order": 3, "tokenizer": "word"},
    "masked": {"objective": "masked", "tokenizer": "word"},
    "own": {},
}


@pytest.fixture(scope="module")
def trained(text_file, tmp_path_factory):
    models = {}

    def get(name):
        if name not in models:
            task, workdir = Bigram if name == "own" else lm.Task, tmp_path_factory.mktemp(name)
            task.train(config(train=text_file, steps=3, **RUNS[name]), workdir)
            models[name] = lm.load(workdir)
        return models[name]

    return get


def oracle(model, tokens):
    """The log-probability of every word, after reading each of `tokens`."""
    params = reference.to_float64(model.params)
    xs = np.vstack([params["embedding"], params.get("embedded_mask_token", params["embedding"][0])])[tokens]
    if model.config.model == "feedforward":
        dense = params["reader"]["hidden_0"]
        states = np.tanh(np.hstack([np.vstack([0 * xs[:1], xs[:-1]]), xs]) @ dense["kernel"] + dense["bias"])
    elif isinstance(model.task, Bigram):
        states = np.sin(xs @ params["reader"]["Dense_0"]["kernel"] + params["reader"]["Dense_0"]["bias"])
    else:
        reader, carry = model.model.reader, model.model.initial_carry(model.params, 1)
        states = reference.unroll(reader.stack, reader.weights(params["reader"]), xs[None], carry)[1][0]
    return log_softmax(states @ params["output_table"].T + params["output_bias"], -1)


def per_token(score, name="log_probability"):
    return [each[name] for each in score["per_token"]]


@pytest.mark.parametrize("name", ["lstm", "gru", "elman", "feedforward", "own"])
def test_each_token_has_the_oracles_log_probability(trained, name):
    model = trained(name)
    lines = [line.replace("rain", "fog") for line in LINES]
    for end in ("\n", ""):
        for line, score in zip(lines, model.score(lines, end_of_line=bool(end), per_token=True), strict=True):
            tokens = model.tokenizer.encode("\n").tolist() + model.tokenizer.encode(line + end).tolist()
            expected = oracle(model, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
            np.testing.assert_allclose(per_token(score), expected, atol=1e-5)
            assert score["log_probability"] == pytest.approx(expected.sum(), rel=1e-6)
            assert (score["text"], score["tokens"], score["spelling"]) == (line, len(expected), 0)


def test_an_ngram_has_no_context_from_the_line_before(trained):
    model = trained("ngram")
    for line, score in zip(LINES, model.score(LINES, per_token=True), strict=True):
        tokens = model.tokenizer.encode(f"\n{line}\n")
        expected = [model.model.distribution(tokens[:n])[tokens[n]] for n in range(1, len(tokens))]
        np.testing.assert_allclose(np.exp(per_token(score)), expected, rtol=1e-6)
    assert model.score([]) == [] and model.score("", end_of_line=False)["log_probability"] == 0


def test_a_masked_model_gives_its_pseudo_log_likelihood(trained):
    model, lines = trained("masked"), [*LINES[:4], "the cat sees rain " * 4]
    for line, score in zip(lines, model.score(lines, per_token=True), strict=True):
        tokens = model.tokenizer.encode(f"\n{line}\n")
        rows = np.where(np.eye(len(tokens), dtype=bool), model.tokenizer.vocab_size, tokens)
        expected = [oracle(model, rows[n])[n, tokens[n]] for n in range(1, len(tokens))]
        np.testing.assert_allclose(per_token(score, "pseudo_log_likelihood"), expected, atol=1e-5)
        assert "log_probability" not in score
    with pytest.raises(UsageError, match="has 5,001 tokens"):
        model.score("fog " * 5000)


@pytest.mark.parametrize("name", ["lstm", "gru", "elman", "feedforward", "ngram"])
def test_a_line_scores_as_evaluate_scores_a_file_of_it(trained, name):
    model = trained(name)
    for line in ("the 字 sees rain the owl  ", " ".join(sentences(130, 2).split())):
        score, metrics = model.score(line), model.evaluate(line + "\n")
        assert (score["tokens"], score["unknown_tokens"]) == (metrics["tokens"], metrics["unknown_tokens"])
        loss = -(score["log_probability"] + score["spelling"]) / score["tokens"]
        assert loss == pytest.approx(metrics["loss"], rel=1e-6)


def test_lines_sum_to_the_code_length_of_a_run_on_lines(trained):
    model, text = trained("feedforward"), sentences(30, 3) + "\nthe 字\n"
    total = sum(each["log_probability"] for each in model.score(text.splitlines()))
    assert -total / math.log(2) / len(text) == pytest.approx(model.evaluate(text)["bits_per_character"])


@pytest.mark.parametrize("name", ["lstm", "gru", "masked"])
def test_other_lines_change_no_digit(trained, name):
    model, lines = trained(name), [*sentences(300, 4).splitlines(), *LINES]
    together = model.score(pd.Series(lines))
    assert model.score(lines[::-1]) == together[::-1]
    assert [model.score(f"{line}\r\n") for line in lines[-9:]] == together[-9:]


def test_lines_of_every_length_need_three_programs(trained):
    likelihood._window_losses.clear_cache()
    trained("lstm").score(["o" * length for length in (*range(200), 999, 3000, 9000)])
    assert likelihood._window_losses._cache_size() == 3


def test_an_unknown_word_pays_for_its_letters(trained):
    model = trained("gru")
    lines = ["the <unk>", "the tac", "the tactac"]
    literal, short, long = model.score(lines, per_token=True)
    words = [word for word in model.tokenizer.tokens() if word not in ("<unk>", "<eos>")]
    letters = "".join(words).encode()
    symbols = len(letters) + len(words) + 257
    cost = sum(math.log(symbols / (1 + n)) for n in (*map(letters.count, b"tac"), len(words)))
    assert [each["unknown_tokens"] for each in (literal, short, long)] == [0, 1, 1]
    assert per_token(short, "spelling") == [0, pytest.approx(cost), 0]
    assert short["log_probability"] == pytest.approx(literal["log_probability"] - cost)
    assert long["log_probability"] < short["log_probability"] == pytest.approx(sum(per_token(short)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lstm", [*" the  字\tfog\n"]),
        ("gru", ["the", "字", "fog", "\n"]),
        ("elman", [" ", "the", " ", " ", "", "", "字", "\t", "f", "og", "\n"]),
    ],
)
def test_tokens_align_with_the_text(trained, name, expected):
    tokens = trained(name).score(line := " the  字\tfog", per_token=True)["per_token"]
    assert [each["token"] for each in tokens] == expected
    assert [f"{line}\n"[each["start"] : each["end"]] for each in tokens] == expected


def test_the_command_writes_a_row_for_each_line(finished_run, cli, tmp_path, monkeypatch):
    lines = ["the élan", "", "=1+1", "a\u2028b", "", "fog"]
    model, workdir = lm.load(finished_run), f"--workdir={finished_run}"
    monkeypatch.setattr("seqjax.tasks.lm.lines._BLOCK_TEXTS", 4)
    path = write(tmp_path / "a.txt", "\ufeff" + "\r\n".join(lines))
    status, output, log = cli("score", workdir, f"--input={path}")
    assert (status, [*map(json.loads, output.splitlines())]) == (0, model.score(lines))
    assert "élan" in output and "not in the vocabulary" in log

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode("utf-16"))))
    assert cli("score", workdir, "--encoding=utf-16")[1] == output
    objects = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"text": line}) for line in lines))
    assert cli("score", workdir, f"--input={objects}")[1] == output

    def written(*flags):
        return cli("score", workdir, f"--input={path}", *flags)[1]

    prefixes = model.score(lines, end_of_line=False, per_token=True)
    numbers = written("--output_format=text", "--noend_of_line").split()
    assert [*map(float, numbers)] == [each["log_probability"] for each in prefixes]
    rows = list(csv.DictReader(io.StringIO(written("--output_format=csv"))))
    assert [row["text"] for row in rows] == [line.replace("=", "'=") for line in lines]
    rows = csv.DictReader(io.StringIO(written("--output_format=csv", "--per_token", "--noend_of_line")))
    assert [(int(row["line"]), float(row["log_probability"])) for row in rows] == [
        (number, value) for number, each in enumerate(prefixes, 1) for value in per_token(each)
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"caf\xe9", "line 1: cannot decode byte 0xe9"),
        ("a.txt", "a\n" + "b" * 300_000, "line 2: longer than the limit"),
        ("a.jsonl", '{"text": "a"}\n{"other": "b"}', 'line 2: expected a string under "text"'),
    ],
    ids=["encoding", "length", "key"],
)
def test_bad_input_is_explained(finished_run, cli, tmp_path, name, content, message):
    path = write(tmp_path / name, content)
    status, output, log = cli("score", f"--workdir={finished_run}", f"--input={path}")
    assert (status, output) == (2, "") and message in log


@pytest.mark.parametrize("tokenizer", ["char", "word", "bpe"])
def test_a_line_break_counts_only_if_training_had_some(tokenizer, tmp_path):
    text = sentences(200, 0)
    for train, expected in ((text, True), (text.replace("\n", " ") + "\n", False)):
        settings, workdir = config(model="ngram", order=2, tokenizer=tokenizer), tmp_path / str(expected)
        lm.train(settings, workdir, data={"train": train, "valid": "fog fog owl the"})
        model = lm.load(workdir)
        assert model.score("the owl") == model.score("the owl", end_of_line=expected)
        assert model.score("the owl") != model.score("the owl", end_of_line=not expected)
