import json
import math
import os
import random
import shutil
import string
from pathlib import Path

import pytest

from seqjax.data.datasets.corpora import CORPORA
from seqjax.errors import UsageError
from seqjax.models import ngram
from seqjax.tasks import lm
from seqjax.tasks.lm import scoring
from tests.texts import logged, sentences, snapshot, write


@pytest.fixture(scope="module")
def run(tmp_path_factory, text_file):
    workdir = tmp_path_factory.mktemp("ngram")
    lm.train(lm.Config(train=text_file, test=text_file, model="ngram", tokenizer="word", order=3), workdir)
    return workdir


def test_it_writes_the_usual_directory_and_repeats_from_its_flags(run, finished_run, cli, tmp_path):
    ours, usual = ({path.name.split(".")[0] for path in each.iterdir()} for each in (run, finished_run))
    assert ours == usual - {"texts"}  # Only a network writes samples.
    result, before = json.loads((run / "result.json").read_text()), snapshot(run)
    assert (
        logged(run)[0]["valid_loss"] == result["valid"]["loss"] == pytest.approx(3 * math.log(4) / 5, rel=0.1)
    )
    for workdir in (run, tmp_path):
        status, output, _ = cli("train_lm", f"--flagfile={run}/flags.cfg", f"--workdir={workdir}")
        assert (status, json.loads(output)) == (0, result)
    assert snapshot(run) == before
    assert (
        "--order=3, not --order=2"
        in cli("train_lm", f"--flagfile={run}/flags.cfg", f"--workdir={run}", "--order=2")[2]
    )


def test_a_run_killed_before_its_result_finishes(run, cli, tmp_path):
    (shutil.copytree(run, tmp_path / "copy") / "result.json").unlink()
    assert cli("train_lm", f"--flagfile={run}/flags.cfg", f"--workdir={tmp_path}/copy")[0] == 0
    assert (tmp_path / "copy/result.json").read_text() == (run / "result.json").read_text()
    assert len(logged(tmp_path / "copy")) == 1


def test_the_stored_model_scores_alike_in_pieces_of_any_size(run, text_file, monkeypatch):
    monkeypatch.setattr(scoring, "_NGRAM_TOKENS", 7)
    expected = json.loads((run / "result.json").read_text())["test"]["loss"]
    assert lm.load(run).evaluate(text_file)["loss"] == pytest.approx(expected, rel=1e-12)


def test_it_generates_and_predicts(run):
    model, sampling = lm.load(run), lm.SamplingConfig(length=23, temperature=0.3, num_samples=2)
    samples = model.generate("the owl", sampling)
    assert samples == model.generate("the owl", sampling) and samples[0] != samples[1]
    assert set("".join(samples).splitlines()) <= set(sentences(2000).splitlines())
    (candidates,) = model.predict("the owl", candidates=4).candidates
    assert {token for token, _ in candidates} == {"sees", "hears", "likes", "finds"}


def test_what_needs_weights_is_refused(run, text_file, tmp_path):
    model = lm.load(run)
    for attempt in (
        model.token_vectors,
        lambda: model.states("the"),
        lambda: model.evaluate(text_file, dynamic=lm.DynamicConfig()),
        lambda: lm.train(lm.Config(train=text_file, init_from=run), tmp_path),
    ):
        with pytest.raises(UsageError, match=r"n-gram model|neural model"):
            attempt()


def test_idle_flags_and_limits_are_named(tmp_path, caplog, monkeypatch):
    settings = {"train": write(tmp_path / "a.txt", "abcdefghijklmnopqrst"), "model": "ngram"}
    assert lm.train(lm.Config(**settings, steps=7), tmp_path / "run")["valid"]["loss"] > 0
    assert "Ignored with --model=ngram: --steps=7" in caplog.text
    with pytest.raises(UsageError, match="18 tokens to train on, and --order=18"):
        lm.train(lm.Config(**settings, order=18), tmp_path / "short")
    monkeypatch.setattr(ngram, "_MAX_NGRAMS", 89)
    with pytest.raises(UsageError, match="limit of 89 n-grams"):
        lm.train(lm.Config(**settings), tmp_path / "large")


@pytest.mark.parametrize("tokenizer", ["word", "char"])
def test_unknown_tokens_flatter_no_bits_per_character(text_file, tmp_path, tokenizer):
    settings = {"train": text_file, "model": "ngram", "tokenizer": tokenizer}
    small, large = (
        lm.train(lm.Config(**settings, vocab_size=n), tmp_path / str(n))["valid"] for n in (3, 500)
    )
    assert small["bits_per_character"] > 3 * large["bits_per_character"]
    assert small["unknown_share"] > 0.5 and large["unknown_share"] == 0
    # No code is shorter, on average, than the entropy of letters that are drawn evenly.
    letters = "".join(random.Random(0).choices(string.ascii_lowercase + " ", k=2000))
    scores = lm.load(tmp_path / "3").evaluate(write(tmp_path / "letters.txt", letters))
    assert scores["bits_per_character"] > math.log2(27)


@pytest.mark.slow
def test_penn_treebank_gives_the_published_perplexity(tmp_path):
    if not all(
        (Path(os.environ.get("SEQJAX_DATA", "")) / file.path).exists()
        for (file,) in CORPORA["ptb"].files.values()
    ):
        pytest.skip("SEQJAX_DATA does not hold Penn Treebank")
    assert 138 < lm.train(lm.Config(dataset="ptb", model="ngram"), tmp_path)["test"]["perplexity"] < 146
