"""Exported runs of the built-in tasks, in a process without seqjax, against the runs' own predictions."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.numpy

import seqjax
from seqjax import audio, images
from seqjax.experiments import answerer, captioner, transcriber
from seqjax.interop.signature import named
from seqjax.tasks import classifier, forecaster, lm, memory, tagger, translator
from tests import labelled, media, sequences, standalone, texts
from tests.arrays import assert_close, assert_equal
from tests.formats.test_formats import HERE as STORED
from tests.formats.test_formats import RUNS

PROMPTS = ["the cat", "", "the élan sees rain\nthe owl hears ☃"]
QUICK = {"eval_every": 1000, "checkpoint_every": 1000}


def both(run, function, *arguments):
    """The result of a function of `standalone`, for each format."""
    folders = [seqjax.export(run, each, f"{run}-{each}")["folder"] for each in ("onnx", "stablehlo")]
    return standalone.in_another_process([(function, folder, *arguments) for folder in folders])


def operators(run):
    return {node.op_type for node in onnx.load(f"{run}-onnx/model.onnx").graph.node}


def variants(**settings):
    return pytest.mark.parametrize("settings", settings.values(), ids=settings)


@pytest.mark.slow
@variants(
    lstm={"num_layers": 2},
    gru={"cell": "gru", "tokenizer": "word", "tie_output": True, "implementation": "fused"},
    elman={"cell": "elman", "tokenizer": "bpe", "vocab_size": 270, "chunk_size": 4},
    hybrid={"cell": "mamba,attention", "num_layers": 2, "block": True, "embedding_size": 16},
    feedforward={"model": "feedforward", "order": 4},
)
def test_a_language_model_writes_what_generate_does(settings, text_file, tmp_path):
    config = texts.config(train=text_file, steps=60, learning_rate=0.02, **QUICK, **settings)
    lm.train(config, run := tmp_path / "run")
    found = lm.load(run).continuations(PROMPTS, lm.SamplingConfig(temperature=0, length=25))
    expected = [each["continuation"] for each in found]
    assert len(set(expected)) > 1 and min(len(set(each)) for each in expected) > 3

    def words(text):
        return text.replace("\n", " <eos> ").split() if config.tokenizer == "word" else text

    for written in both(run, "generate", PROMPTS, 25):
        assert list(map(words, written)) == list(map(words, expected))
    if kind := {"lstm": "LSTM", "gru": "GRU", "elman": "RNN"}.get(config.model == "rnn" and config.cell):
        assert kind in operators(run) and "Loop" not in operators(run)


@pytest.mark.slow
@variants(masked={"objective": "masked"}, bfloat16={"dtype": "bfloat16"}, documents={"documents": "lines"})
def test_a_language_models_logits(settings, text_file, tmp_path):
    lm.train(texts.config(train=text_file, **QUICK, **settings), run := tmp_path / "run")
    function, params = seqjax.load(run)
    inputs = function.encode(["the cat sees", "", "the"])
    expected, is_real = (
        function(params, inputs)[1],
        np.arange(inputs.tokens.shape[1]) < inputs.lengths[:, None],
    )
    for found in both(run, "run", {"tokens": inputs.tokens, "lengths": inputs.lengths}):
        assert_close(found["logits"][is_real], np.asarray(expected)[is_real])


@pytest.mark.slow
def test_the_weights_give_the_runs_logits(finished_run, tmp_path):
    folder = seqjax.export(finished_run, "safetensors", tmp_path)["folder"]
    function, params = seqjax.load(finished_run)
    tokens = function.encode(["the cat sees"]).tokens
    (found,) = standalone.in_another_process([("lstm_logits", folder, tokens[0])])
    assert_close(found, function(params, tokens)[1][0, -1])


@pytest.mark.slow
@variants(
    default={},
    ngrams={"ngrams": 3, "cell": "gru", "pooling": "attention", "num_layers": 2},
    linear={"model": "linear"},
    mlp={"model": "mlp", "tokenizer": "bpe", "vocab_size": 40},
    one_hot={"one_hot": True, "tokenizer": "char", "pooling": "last", "cell": "elman", "max_length": 12},
    bag={"model": "linear", "one_hot": True, "ngrams": 0},
    concat={"pooling": "concat", "max_length": 5},
    vectors={"vectors": "vectors.txt", "pooling": "mean"},
    columns={"numeric_columns": ["size"], "category_columns": ["shade"]},
    regression={"regression": True, "label_column": "number"},
)
def test_a_classifier_gives_what_predict_does(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts.write(Path("vectors.txt"), "spy 0.5 -1.0\ntea -0.25 0.75\nthe 0.1 0.2\nunseen 1.0 1.0\n")
    rows = pd.DataFrame(labelled.rows(90), columns=["text", "label"])
    rows = rows.assign(
        size=1000 + rows.index % 7, shade=["dark", "light"] * 45, number=rows.text.str.len() * 3.5
    )
    config = labelled.config(**{"text_column": "text", "label_column": "label", "steps": 30} | settings)
    classifier.train(config, "run", data={"train": rows})
    new = [
        "The old old old SPY, the big, old one is an unseen agent",
        "tea",
        "",
        "a big, old one a big, café",
    ]
    frame = pd.DataFrame(
        {"text": new, "size": [1003, np.nan, 990, 1000], "shade": ["light", "new", "dark", "dark"]}
    )
    expected = classifier.load("run").predict(frame if "numeric_columns" in settings else new)
    columns = {"numbers": np.float32(frame[["size"]]), "categories": np.int32([[2], [0], [1], [1]])}
    for found, labels in both("run", "classify", new, columns):
        if config.regression:
            assert_close(found["prediction"], np.array(expected.labels))
        else:
            assert_close(found["probabilities"], expected.probabilities)
            assert [labels[index] for index in found["logits"].argmax(1)] == expected.labels
    assert "Loop" not in operators("run") or classifier.load("run").config.ngrams


@pytest.mark.slow
def test_a_classifier_of_numeric_sequences(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal([50, -3], [10, 0.1], (40, 6, 2))
    np.savez(tmp_path / "rows.npz", x=x, y=x[:, :, 0].mean(1) > 50)
    classifier.train(labelled.config(train=tmp_path / "rows.npz", steps=30), run := tmp_path / "run")
    expected = classifier.load(run).predict([x[0], x[1, :2]])
    x[1, 2:] = np.nan
    for found in both(run, "run", {"vectors": np.float32(x[:2]), "lengths": np.int32([6, 2])}):
        assert_close(found["probabilities"], expected.probabilities)


@pytest.mark.slow
@variants(crf={}, cut={"crf": False, "word_length": 3, "vectors": "vectors.txt"}, words={"character_size": 0})
def test_a_tagger_gives_what_predict_does(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts.write(Path("vectors.txt"), "met 0.5 -1.0\nada -0.25 0.75\n")
    texts.write(Path("tagged.txt"), sequences.as_columns(sequences.tagged(60)))
    tagger.train(sequences.tagging(train="tagged.txt", steps=30, **settings), "run")
    sentences = [["Ada", "Bcdea", "met", "ß", "saw", "Eeeeeeee", "42"], ["Aabcd"], ["#", "abcde"]]
    function, params = seqjax.load("run")
    expected = function(params, function.encode(sentences))
    for tags, logits in both("run", "tag", sentences):
        assert tags == function.trained.predict(sentences)
        for row, words in enumerate(sentences):
            assert_close(logits[row, : len(words)], expected[row, : len(words)])


@pytest.mark.slow
@variants(words={}, subwords={"tokenizer": "bpe", "vocab_size": 280, "beam_size": 2, "cell": "gru"})
def test_a_translator_gives_what_predict_does(settings, tmp_path):
    texts.write(path := tmp_path / "pairs.tsv", sequences.as_tsv(sequences.pairs(300)))
    translator.train(sequences.translating(train=path, steps=100, **settings), run := tmp_path / "run")
    sources = ["eins zwei drei vier fünf", "drei", "zwei sieben eins"]
    expected = translator.load(run).predict(sources)
    assert len(set(expected)) == 3
    assert both(run, "translate", sources) == [expected, expected]


def bounds(forecasts):
    return {
        name: np.stack([getattr(each, field) for each in forecasts])
        for name, field in (("forecast", "values"), ("lower", "lower"), ("upper", "upper"))
    }


@pytest.mark.slow
@variants(
    direct={}, stepwise={"decoding": "stepwise", "patch_length": 2, "normalization": "mean", "rescale": True}
)
def test_a_forecaster_gives_what_predict_does(settings, tmp_path):
    table = sequences.series(120)
    forecaster.train(
        sequences.forecasting(steps=20, linear_path=False, **settings),
        run := tmp_path / "run",
        data={"train": table},
    )
    histories = np.stack([table[["wave", "drift"]][start : start + 20] for start in (0, 33, 70)])
    histories[1, -3, 0] = histories[2, :12] = np.nan
    expected = bounds(list(map(forecaster.load(run).predict, histories)))
    for found in both(run, "run", {"targets": np.float32(histories)}):
        assert_close(found, expected)
    for found in both(run, "run", {"targets": np.float32(histories[2:, 12:])}):
        assert_close(found, {name: x[2:] for name, x in expected.items()})


@pytest.mark.slow
def test_a_forecaster_of_many_series_with_covariates(tmp_path):
    def shop(n):
        table = sequences.series(90, n).assign(
            shop=f"shop {n}", holiday=lambda t: np.where(t.index % 9, "no", "yes")
        )
        return table.assign(wave=(table.wave - 6.2).clip(lower=0.01) * 10**n, price=table.index % 4 + n)

    options = {"id_column": "shop", "target_columns": ["wave"], "future_covariates": ["holiday", "price"]}
    shops = [shop(n) for n in range(3)]
    config = sequences.forecasting(steps=20, log_transform=True, **options)
    forecaster.train(config, run := tmp_path / "run", data={"train": pd.concat(shops)})
    later = [each.assign(wave=each.wave[:-5]) for each in shops[::-1]]
    expected = {each.id: each for each in forecaster.load(run).predict(pd.concat(later)).series}
    facts = seqjax.export(run, "onnx", f"{run}-onnx")
    columns = {"targets": ["wave"], "covariates": ["drift"], "future_covariates": ["price"]}
    assert facts["columns"] == columns | {"future_categories": ["holiday"]}
    inputs = {
        name: np.float32([each[names][: None if "future" in name else -5] for each in later])
        for name, names in columns.items()
    }
    codes = [each.holiday.map(facts["categories"]["holiday"].index) + 1 for each in later]
    inputs |= {"future_categories": np.int32(codes)[..., None], "series": np.int32([2, 1, 0])}
    for found in both(run, "run", inputs):
        assert_close(found, bounds([expected[tuple(facts["series"][index])] for index in (2, 1, 0)]), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["adding", "copying", "selective_copying", "mqar", "parity"])
def test_a_memory_model_on_longer_sequences(dataset, tmp_path):
    memory.train(
        memory.Config(dataset=dataset, hidden_size=8, steps=2, batch_size=4), run := tmp_path / "run"
    )
    function, params = seqjax.load(run)
    config = function.trained.config
    inputs = jax.device_get(
        jax.numpy.asarray(config.problem.draw(np.random.default_rng(0), 3, config.length + 8).inputs)
    )
    for found in both(run, "run", {"inputs": inputs}):
        assert_close(*found.values(), function(params, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("bidirectional", [True, False])
def test_a_transcriber_gives_its_logits_whole_or_in_pieces(bidirectional, tmp_path):
    path = media.recordings(tmp_path, 12)
    config = transcriber.Config(train=path, steps=3, bidirectional=bidirectional, num_layers=1, **media.TINY)
    transcriber.train(config, run := tmp_path / "run")
    function, params = seqjax.load(run)
    logits, steps = jax.device_get(function(params, batch := function.encode(path)))
    inputs = {"frames": np.float32(batch["frames"]), "frames_lengths": np.int32(batch["frames_lengths"])}
    assert inputs["frames"].shape[2] == audio.MEL_BANDS and len(set(steps)) > 1
    is_real = np.arange(logits.shape[1]) < steps[:, None]
    for found in both(run, "run", inputs):
        assert_close([found["logits"][is_real], found["steps"]], [logits[is_real], steps])
    if not bidirectional:
        model, pieces = standalone.Export(f"{run}-onnx"), []
        carry = model.carry(len(steps))
        for start in range(0, inputs["frames"].shape[1], 12):
            lengths = np.clip(inputs["frames_lengths"] - start, 0, 12)
            found = model(frames=inputs["frames"][:, start : start + 12], frames_lengths=lengths, **carry)
            carry, pieces = {name: found[f"next_{name}"] for name in carry}, [*pieces, found["logits"]]
        assert_close(np.concatenate(pieces, 1)[is_real], logits[is_real])


@pytest.mark.slow
def test_a_captioner_gives_what_predict_does(tmp_path):
    options = {
        "image_size": 64,
        "image_channels": [8],
        "tokenizer": "word",
        "embedding_size": 16,
        "steps": 150,
    }
    captioner.train(
        captioner.Config(train=media.pictures(tmp_path, 40), **options, **media.TINY), run := tmp_path / "run"
    )
    paths = [tmp_path / f"pictures/{number}.png" for number in range(8)]
    expected = captioner.load(run).predict(paths)
    assert len(set(expected)) > 1
    assert (
        both(run, "write", {"image": np.stack([images.read_picture(path, 64) for path in paths])})
        == [expected] * 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("about", ["stories", "pictures"])
def test_an_answerer_gives_what_predict_does(about, tmp_path):
    media.write_all(tmp_path, 12)
    config = answerer.Config(train=(path := tmp_path / f"{about}.csv"), steps=5, **media.TINY)
    answerer.train(config, run := tmp_path / "run")
    model = answerer.load(run)
    expected = model.predict_rows(path)
    batch = jax.device_get(jax.tree.map(jax.numpy.asarray, model.encode(path)))
    for found in both(run, "run", batch):
        answers = np.array(standalone.Export(f"{run}-onnx").json("answers.json"))
        assert answers[found["logits"].argmax(1)].tolist() == [row["answer"] for row in expected]
        assert_close(
            jax.nn.softmax(found["logits"]).max(1), np.array([row["probability"] for row in expected])
        )


@pytest.mark.slow
@pytest.mark.parametrize("run", [run for run in RUNS if "own" not in run.name], ids=str)
def test_every_stored_run_is_exported_or_refused_by_name(run, tmp_path, cli):
    settings = json.loads((STORED / run / "run.json").read_text())["settings"]
    whole = "stablehlo" if "lru" in settings["cell"] else "onnx"
    for format in ("safetensors", whole):
        status, _, log = cli(
            "export", f"--workdir={STORED / run}", f"--format={format}", f"--output={tmp_path / format}"
        )
        if settings.get("model") in ("ngram", "ar", "ses", "kalman"):
            assert status == 2 and f"--model={settings['model']}, which is no neural network" in log
            return
        assert status == 0, log
    weights = safetensors.numpy.load_file(tmp_path / "safetensors/model.safetensors")
    expected = named(seqjax.load(STORED / run)[1])
    assert_equal({name: weights[name] for name in weights if not name.startswith("_state")}, expected)
    standalone.open_model(tmp_path / f"{whole}/model.{whole}")


@pytest.mark.slow
def test_a_loaded_function_takes_symbolic_shapes_and_serialises(finished_run, classifier_run):
    for run in (finished_run, classifier_run):
        function, params = seqjax.load(run)
        inputs = function.encode(["the cat sees", "tea"])
        specs = jax.export.symbolic_args_specs(
            inputs, jax.tree.map(lambda x: "B, T"[: 3 * x.ndim - 2], inputs)
        )
        content = jax.export.export(jax.jit(function))(params, specs).serialize()
        inputs = function.encode(["the", "a spy", "the old dog likes snow"])
        assert_close(jax.export.deserialize(content).call(params, inputs), function(params, inputs))


def test_the_command_writes_the_model_and_what_it_needs_and_no_more(
    classifier_run, tmp_path, monkeypatch, cli
):
    monkeypatch.chdir(tmp_path)
    before = texts.snapshot(classifier_run)
    status, output, log = cli("export", f"--workdir={classifier_run}", "--format=onnx")
    assert status == 0 and "input  tokens: int32 [B, T]" in output, log
    folder = Path(f"exports/{classifier_run.name}-onnx")
    names = {path.name for path in folder.iterdir()}
    assert names == {"model.onnx", "export.json", "tokenizer.json", "labels.json"}
    assert not any(str(classifier_run.parent).encode() in path.read_bytes() for path in folder.iterdir())
    assert texts.snapshot(classifier_run) == before


@pytest.mark.slow
def test_only_an_earlier_export_to_the_same_file_is_replaced(finished_run, classifier_run, tmp_path):
    seqjax.export(classifier_run, "safetensors", path := tmp_path / "mine.safetensors")
    texts.write(tmp_path / "notes.txt", "mine")
    seqjax.export(finished_run, "safetensors", path)
    assert {each.name for each in tmp_path.iterdir()} == {
        path.name,
        "export.json",
        "tokenizer.json",
        "notes.txt",
    }
    before = texts.snapshot(tmp_path)
    with pytest.raises(seqjax.UsageError, match=r"export.json exists"):
        seqjax.export(classifier_run, "safetensors", tmp_path / "other.safetensors")
    with pytest.raises(seqjax.UsageError, match=r"ends in \.onnx, and the format is safetensors"):
        seqjax.export(classifier_run, "safetensors", tmp_path / "other.onnx")
    with pytest.raises(seqjax.UsageError, match=r"cannot write .*notes.txt"):
        seqjax.export(classifier_run, "safetensors", tmp_path / "notes.txt")
    assert texts.snapshot(tmp_path) == before
    (tmp_path / "export.json").unlink()
    with pytest.raises(seqjax.UsageError, match=r"mine.safetensors exists"):
        seqjax.export(finished_run, "safetensors", path)
    copy = shutil.copytree(finished_run, tmp_path / "run")
    with pytest.raises(seqjax.UsageError, match="the run's own directory"):
        seqjax.export(copy, "safetensors", copy)
