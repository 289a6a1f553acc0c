import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest
import soundfile

import seqjax
from seqjax.experiments import transcriber
from tests import media
from tests.tasks.test_table import prepared

pytestmark = pytest.mark.slow


def edits(reference, hypothesis):
    """Levenshtein's distance."""
    row = list(range(len(hypothesis) + 1))
    for count, wanted in enumerate(reference, 1):
        above, row = row, [count]
        for index, found in enumerate(hypothesis):
            row.append(min(above[index] + (wanted != found), above[index + 1] + 1, row[index] + 1))
    return row[-1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    media.recordings(folder, 120)
    media.recordings(folder, 20, 1, "test")
    return folder


def trained(folder, workdir, **settings):
    config = transcriber.Config(
        train=folder / "speech.csv", test=folder / "test.csv", **media.TINY | settings
    )
    return transcriber.train(config, workdir), transcriber.load(workdir)


def test_it_learns_and_hears_the_same_at_any_rate_and_volume(folder, tmp_path):
    result, model = trained(folder, tmp_path / "run", steps=400, spec_augment=False, dropout=0)
    assert result["test"]["wer"] < 0.05
    words = ["fa", "do", "do", "mí"]
    for rate, gain in (8000, 1), (44_100, 0.01), (48_000, 3):
        soundfile.write(
            tmp_path / f"{rate}.wav", np.stack([media.tones(words, rate) * gain] * 2, 1), rate, "FLOAT"
        )
    soundfile.write(tmp_path / "0.wav", [0.0], 8000)
    assert model.predict(sorted(tmp_path.glob("*.wav"))) == ["", *["fa do do mí"] * 3]


@pytest.mark.parametrize("tokenizer", ["char", "word", "bpe"])
def test_the_error_rates_are_of_what_predict_prints(folder, tmp_path, cli, tokenizer):
    result, _ = trained(folder, tmp_path, steps=1, learning_rate=1e-6, tokenizer=tokenizer)
    lines = cli("predict", f"--workdir={tmp_path}", f"--input={folder}/test.csv")[1].split("\n")[:-1]
    references = pd.read_csv(folder / "test.csv")["text"]
    for name, units in ("wer", str.split), ("cer", list):
        errors = sum(edits(*map(units, pair)) for pair in zip(references, lines, strict=True))
        assert result["test"][name] == pytest.approx(errors / sum(len(units(each)) for each in references))
    scores = json.loads(cli("evaluate", f"--workdir={tmp_path}", f"--test={folder}/test.csv")[1])
    assert any(lines) and scores == result["test"] | {"examples": 20}


def test_the_loss_sums_over_every_alignment(folder, tmp_path):
    task = prepared(
        transcriber.Task,
        tmp_path,
        train=folder / "speech.csv",
        hidden_size=4,
        subsampling=10,
        tokenizer="word",
    )
    lengths = task.splits["train"].arrays["text"].lengths
    batch = task.splits["train"].batch(np.array([list(lengths).index(count) for count in (1, 2, 4)]))
    params, blank = task.init(jax.random.key(0)), task.tokenizer.end_id
    (logits, steps), losses = jax.jit(task.predict)(params, batch), jax.jit(task.loss)(params, batch, None)
    for row in (0, 1):
        shares, text = np.asarray(jax.nn.softmax(logits[row]), float), batch["text"][row, : row + 1].tolist()
        total = sum(
            shares[range(len(path)), path].prod()
            for path in itertools.product(range(shares.shape[1]), repeat=int(steps[row]))
            if [token for token, _ in itertools.groupby(path) if token != blank] == text
        )
        assert losses[row] == pytest.approx(-np.log(total) / len(text), 1e-4)


@pytest.mark.parametrize("cell", ["lstm", "mamba,attention", "tests.own_cells:Leaky"])
def test_a_stream_gives_the_transcript_of_the_whole(folder, tmp_path, cell):
    _, model = trained(folder, tmp_path / "run", bidirectional=False, cell=cell, steps=1)
    rng = np.random.default_rng(0)
    samples = (rng.normal(size=(60, 5000)) * 10 ** rng.uniform(-5, 0, (60, 1))).ravel()
    samples *= np.linspace(0.01, 1, len(samples))
    soundfile.write(tmp_path / "a.wav", samples, 22_050, "DOUBLE")
    # With its logits centred, it writes at most steps, so any difference shows.
    batch = model.encode([{"audio": tmp_path / "a.wav", "text": "do"}])
    model.params["output"]["bias"] -= model.as_function()(model.params, batch)[0].mean((0, 1))
    (whole,) = model.predict(tmp_path / "a.wav")
    for size in (177, 5000, len(samples)):
        texts = list(model.stream(np.split(samples, range(size, len(samples), size)), 22_050))
        assert texts[-1] == whole and len(whole) > 20
        assert all(map(str.startswith, texts[1:], texts))
        assert size == len(samples) or len(set(texts)) > 5


def test_a_bidirectional_model_cannot_stream(folder, tmp_path):
    with pytest.raises(seqjax.UsageError, match="--nobidirectional"):
        trained(folder, tmp_path, steps=1)[1].stream([], 8000)


def test_a_repeated_token_needs_a_further_step(folder, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.ones(2400), 16_000)  # 16 frames

    def read(text):
        valid = media.table(tmp_path / "valid.csv", [{"audio": "a.wav", "text": text}])
        prepared(
            transcriber.Task,
            tmp_path,
            train=folder / "speech.csv",
            valid=valid,
            tokenizer="char",
            subsampling=4,
        )

    read("dore")
    with pytest.raises(seqjax.UsageError, match=r"line 2: .*CTC needs 5 steps, and has 4"):
        read("door")
