import json

import numpy as np
import pytest
import sacrebleu
from scipy.special import log_softmax

import seqjax
from seqjax.data.text import bleu
from seqjax.errors import UsageError
from seqjax.pictures import to_bytes
from seqjax.tasks import translator
from tests.sequences import NUMBERS, as_tsv, pairs, translating
from tests.texts import write

TEST = pairs(40, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    files = {
        name: write(folder / f"{name}.tsv", as_tsv(rows))
        for name, rows in (("train", pairs(900)), ("test", TEST))
    }
    translator.train(
        translating(**files, steps=700, hidden_size=32, embedding_size=32, learning_rate=0.01), folder / "run"
    )
    return folder / "run"


def test_it_learns_to_reverse_and_evaluate_repeats_the_result(run, cli):
    result = json.loads((run / "result.json").read_text())["test"]
    scores = json.loads(cli("evaluate", f"--workdir={run}", f"--test={run.parent}/test.tsv")[1])
    assert result["bleu"] > 90 and scores == result | {"examples": 40}


@pytest.mark.slow
def test_the_metrics_are_those_of_the_logits_and_the_printed_translations(run, cli, tmp_path):
    rows = [(source, target.replace("two", "one").replace("four", "five")) for source, target in TEST]
    paths = [
        write(tmp_path / name, "\n".join(side))
        for name, side in zip("ab", zip(*rows, strict=True), strict=True)
    ]
    scores = json.loads(cli("evaluate", f"--workdir={run}", f"--test={paths[0]},{paths[1]}")[1])
    written = cli("predict", f"--workdir={run}", f"--input={paths[0]}")[1].splitlines()
    references = [[target for _, target in rows]]
    assert scores["bleu"] == sacrebleu.corpus_bleu(written, references).score < 80
    assert scores["chrf"] == sacrebleu.corpus_chrf(written, references).score
    function, params = seqjax.load(run)
    inputs = function.encode(rows)
    log_p = np.take_along_axis(log_softmax(function(params, inputs), -1), inputs.target[..., None], -1)[
        ..., 0
    ]
    assert inputs.target_lengths.tolist() == [len(target.split()) + 1 for _, target in rows]
    real = np.arange(log_p.shape[1]) < inputs.target_lengths[:, None]
    assert scores["loss"] == pytest.approx(-log_p[real].mean(), abs=1e-5)


@pytest.mark.slow
def test_a_source_is_scored_against_all_its_references(run, tmp_path):
    sources, right = map(list, zip(*dict(TEST).items(), strict=True))
    others = [f"{target} four five" if index % 3 else None for index, target in enumerate(right)]
    right = [target.replace("two", "one") for target in right]
    rows = [row for side in (others, right) for row in zip(sources, side, strict=True) if row[1]]
    path, model = write(tmp_path / "a.tsv", as_tsv(rows)), translator.load(run)
    scores, written = model.evaluate(path), model.predict(sources)
    for name, scorer in (("bleu", sacrebleu.BLEU()), ("chrf", sacrebleu.CHRF())):
        assert scores[name] == pytest.approx(scorer.corpus_score(written, [others, right]).score)
        assert scores[f"{name}_signature"] == str(scorer.get_signature())

    logged, search = [], translator.SearchConfig(beam_size=1)
    settings = {"init_from": run, "steps": 1, "learning_rate": 1e-12, "select_by": "bleu"}
    config = translator.Config(train=run.parent / "train.tsv", valid=path, **settings)
    result = translator.train(config, tmp_path / "run", on_log=logged.append)["valid"]
    assert result == pytest.approx({name: scores[name] for name in result}) and "bleu_signature" in result
    assert logged[-1]["valid_bleu"] == model.evaluate(path, search=search)["bleu"]


@pytest.mark.slow
def test_predict_keeps_the_lines_and_draws_the_attention(run, cli, tmp_path):
    path = write(tmp_path / "a.txt", "\n$x$ eins zwei\tignored\n\ndrei\n")
    status, output, _ = cli(
        "predict", f"--workdir={run}", f"--input={path}", "--beam_size=1", f"--plot={tmp_path}/a.png"
    )
    assert (status, output) == (0, "\ntwo one =six\n\nthree\n")
    alignment = translator.load(run).alignment("$x$ eins zwei", search=translator.SearchConfig(beam_size=1))
    assert alignment[:2] == (["$x$", "eins", "zwei", "<eos>"], ["two", "one", "=six", "<eos>"])
    assert alignment.weights[:3].argmax(1).tolist() == [2, 1, 0]
    assert (tmp_path / "a.png").read_bytes() == to_bytes(alignment.draw(), ".png", "seqjax predict --plot")


@pytest.mark.slow
def test_no_validation_source_is_trained_on(tmp_path):
    rows = [(f"s{index // 3}", f"t{index}") for index in range(90)]
    translator.train(
        translating(train=write(tmp_path / "a.tsv", as_tsv(rows)), beam_size=1), tmp_path / "run"
    )
    assert json.loads((tmp_path / "run/run.json").read_text())["examples"] == {"train": 84, "valid": 6}
    assert translator.load(tmp_path / "run").preprocessor.source.vocab_size == 28 + 2


@pytest.mark.slow
@pytest.mark.parametrize("frames", [False, True], ids=["vectors", "frames"])
def test_sources_of_numbers(tmp_path, frames):
    """A vector says two words at once, and a frame says one."""
    rng, words = np.random.default_rng(0), np.array(list(NUMBERS.values()))
    ids = rng.integers(6, size=(300, 2))
    lengths = rng.integers(1, 3, 300) if frames else np.full(300, 2)
    sources = 100 + 9 * np.eye(6)[ids] + rng.normal(size=(300, 2, 6))
    np.savez(
        tmp_path / "a.npz",
        **{"x": sources, "lengths": lengths} if frames else {"x": sources.reshape(300, 12)},
    )
    targets = [" ".join(words[row[:length]]) for row, length in zip(ids, lengths, strict=True)]
    files = tmp_path / "a.npz", write(tmp_path / "a.txt", "\n".join(targets))
    config = translating(train=files, steps=250, attention=frames, tokenizer="bpe", cell="gru")
    assert translator.train(config, tmp_path / "run")["valid"]["chrf"] > 90
    model = translator.load(tmp_path / "run")
    assert np.mean([a == b for (_, a), b in zip(model.predict_file(files[0]), targets, strict=True)]) > 0.9
    with pytest.raises(UsageError, match="holds text, and the model takes vectors of"):
        model.predict(["eins"])

    # What `analyze` looks at is the encoder on the first frames, or the decoder on a lone vector.
    first = sources[0] if frames else sources[0].ravel()
    np.savez(tmp_path / "b.npz", x=first[None])
    stack, weights, xs, labels, _ = model.probe_inputs(None, str(tmp_path / "b.npz"))
    inputs, name = model.encode([(first, *model.predict([first]))]), "encoder" if frames else "decoder_0"
    _, seen = model.model.apply({"params": model.params}, inputs, capture_intermediates=True)
    expected = seen["intermediates"][f"recurrent_{name}"]["__call__"][0][1]
    np.testing.assert_allclose(seqjax.unroll(stack, weights, xs)[1], expected, atol=1e-5)
    assert len(labels) == xs.shape[1] > 1
    with pytest.raises(UsageError, match=r"Name a \.npz file"):
        model.probe_inputs(None)


@pytest.mark.slow
def test_another_run_is_a_start_and_bleu_can_select(run, tmp_path):
    train = write(tmp_path / "a.tsv", as_tsv([*pairs(99, 2), ("eins " * 300, "one"), ("", "one")]))
    config = translator.Config(
        train=train,
        valid=run.parent / "test.tsv",
        init_from=run,
        steps=1,
        learning_rate=1e-6,
        select_by="bleu",
    )
    rows = []
    translator.train(config, tmp_path / "run", on_log=rows.append)
    assert rows[0]["valid_bleu"] > 90
    assert json.loads((tmp_path / "run/run.json").read_text())["left_out_pairs"] == 1


def test_without_sacrebleu_there_is_a_loss_and_advice(run, cli, monkeypatch):
    monkeypatch.setattr(bleu, "has_sacrebleu", lambda: False)
    _, output, log = cli("evaluate", f"--workdir={run}", f"--test={run.parent}/test.tsv")
    assert "loss" in output and "bleu" not in output and "pip install sacrebleu" in log


def test_a_text_past_the_limit_is_refused(run):
    with pytest.raises(UsageError, match="longer than the limit of 4,096"):
        translator.load(run).predict(["eins " * 5000])
