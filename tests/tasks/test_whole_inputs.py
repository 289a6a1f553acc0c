"""A classifier, a tagger and a translator read all of each row, whatever its batch."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import seqjax
from seqjax import memory
from seqjax.errors import UsageError
from seqjax.tasks import classifier, tagger, translator
from seqjax.training import objective, splits
from seqjax.training.run_directory import RunDirectory
from tests import labelled, sequences
from tests.texts import write

STORED = Path(__file__).parents[1] / "formats/1"


def task_of(package, config, tmp_path):
    """What `train` would hand to the loop."""
    task = package.Task(config=config).prepare(RunDirectory(tmp_path / "unused"))
    return dataclasses.replace(task, config=task.default_config())


def batch_of(task, index, fill_to=0):
    count = splits.count_rows(batch := task.batch(index))
    return splits.take(batch, np.arange(max(count, fill_to)) % count)


def long_row_config(name, folder, length, **settings):
    """Short rows, and one of `length` steps."""
    if name == "classifier":
        rows, config, text = labelled.rows(40), labelled.config, labelled.as_csv
        long = ("old " * length, "NA")
    elif name == "tagger":
        rows, config, text = sequences.tagged(40), sequences.tagging, sequences.as_columns
        long = [("met", "O")] * length
    else:
        rows, config, text = sequences.pairs(40), sequences.translating, sequences.as_tsv
        long = ("eins " * (length - 1), "one " * (length - 1))
    valid = [*rows[:2], rows[0][::-1] if name == "tagger" else ("eins eins spy", rows[0][1])]
    train = write(folder / "a.txt", text([*rows, long]))
    return config(train=train, valid=write(folder / "b.txt", text(valid)), **settings)


@pytest.mark.parametrize(
    ("name", "package", "length"),
    [("classifier", classifier, 50_000), ("tagger", tagger, 9_000), ("translator", translator, 4_000)],
)
def test_one_very_long_row_is_trained_on_whole_and_alone(name, package, length, tmp_path):
    task = task_of(package, long_row_config(name, tmp_path, length), tmp_path)
    shapes = set()
    for index in range(12):
        batch = batch_of(task, index)
        lengths = batch.target_lengths if name == "translator" else batch.inputs.lengths
        shapes.add((len(lengths), lengths.max() if lengths.max() > 20 else "short"))
    assert shapes == {(1, length), (task.config.batch_size, "short")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package"), [("classifier", classifier), ("tagger", tagger), ("translator", translator)]
)
def test_the_repeats_that_fill_a_long_batch_for_several_devices_are_idle(name, package, tmp_path):
    task = task_of(package, long_row_config(name, tmp_path, 600, batch_size=3, dropout=0.3), tmp_path)
    index = next(index for index in range(99) if task.count_tokens(index) == 600)
    alone, filled, key = batch_of(task, index), batch_of(task, index, fill_to=4), jax.random.key(0)
    assert [len(jax.tree.leaves(batch)[0]) for batch in (alone, filled)] == [1, 4]
    rng, shapes = np.random.default_rng(0), task._packing.abstract
    packed = jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype(leaf.dtype), shapes)
    loss = jax.jit(lambda batch: objective.loss_of(task, *packed, None, objective.Padded(batch, 1), key)[0])
    assert float(loss(filled)) == pytest.approx(float(loss(alone)), rel=1e-5)


def test_sizes_that_cannot_fit_together_are_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 500_000)
    with pytest.raises(UsageError, match=r"a search among .* Lower --beam_size"):
        task_of(translator, long_row_config("translator", tmp_path, 3, beam_size=256), tmp_path)
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).normal(size=(9, 10, 100)), y=np.arange(9) % 2)
    with pytest.raises(UsageError, match=r"the vectors of a batch .* Lower --batch_size"):
        task_of(classifier, labelled.config(train=tmp_path / "a.npz", batch_size=200), tmp_path)


@pytest.mark.slow
def test_a_classifier_reads_a_text_to_its_end(classifier_run, tmp_path):
    model, filler = classifier.load(classifier_run), "the old one " * 700
    assert model.encode([filler + "spy"]).lengths == [2101]
    spy, tea = model.predict([filler + "spy", filler + "tea"]).probabilities
    assert model.labels[:2] == ("007", "=sum") and spy[0] > tea[0] and spy[1] < tea[1]
    for text in ("a " * 100_001, " ".join(["a" * 4_000_000] * 2)):
        with pytest.raises(UsageError, match=r"b.txt, line 2: .* limit of 100,000 steps.*--max_length"):
            list(model.predict_file(write(tmp_path / "b.txt", f"spy\n{text}\n")))


def test_numeric_rows_may_be_longer_than_any_in_training(tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 9, 1))
    np.savez(tmp_path / "a.npz", x=x[:, :3], y=np.arange(20) % 2)
    np.savez(tmp_path / "b.npz", x=x, y=np.arange(20) % 2)
    for flags, steps in (({}, 9), ({"pooling": "concat"}, 9), ({"max_length": 2}, 2)):
        config = classifier.Config(train=tmp_path / "a.npz", test=tmp_path / "b.npz", **flags)
        assert set(task_of(classifier, config, tmp_path).splits["test"].sequences.lengths) == {steps}


@pytest.mark.slow
def test_concat_refuses_a_row_that_it_has_no_weights_for(table_file, tmp_path):
    classifier.train(labelled.config(train=table_file, model="linear", pooling="concat", steps=1), tmp_path)
    longest = max(len(text.replace(",", " ,").split()) for text, _ in labelled.rows(120))
    assert len(classifier.load(tmp_path).predict(["a " * longest]).labels) == 1
    with pytest.raises(UsageError, match=f"longer than the limit of {longest} steps"):
        classifier.load(tmp_path).predict(["a " * (longest + 1)])


def test_a_stored_classifier_keeps_its_cut_and_passes_on_only_its_blend(tmp_path):
    source = shutil.copytree(STORED / "classifier", tmp_path / "source")
    assert classifier.load(source).encode(["a " * 600]).lengths == [512]
    path = write(tmp_path / "a.csv", labelled.as_csv([("a " * 600, "NA"), ("spy", "007")]))
    config = classifier.Config(train=path, valid=path, init_from=source)
    task = task_of(classifier, config, tmp_path)
    assert task.config.ngrams == 2 and task.preprocessor.ngrams
    assert task.splits["train"].sequences.lengths[0] == 600


@pytest.mark.slow
def test_a_tagger_spells_each_word_whole_and_by_itself(tmp_path):
    task = task_of(tagger, long_row_config("tagger", tmp_path, 3), tmp_path)
    params, preprocessor = task.init(jax.random.key(0)), task.preprocessor
    words = ["Abc", "a" * 9 + "bcde" * 20 + "e" * 9, "d"]
    model = tagger.TrainedModel(task, params, None, 0, RunDirectory(tmp_path))
    features = task.model.bind({"params": params}).features(model.encode([words, ["met"]]))
    assert features.shape[:2] == (2, 3)
    for word, found in zip(words, features[0, :, -16:], strict=True):
        ids = np.array([preprocessor.characters[letter] + 1 for letter in word])
        expected = [
            seqjax.unroll(
                task.model.character_cell,
                params[f"recurrent_spellers_{index}"]["weights"],
                params["character_embedding"][ids[::way]],
                implementation="scan",
            )[1][-1]
            for index, way in enumerate((1, -1))
        ]
        np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-5)
    with pytest.raises(UsageError, match="limit of 200,000 characters"):
        model.predict([["a" * 200_001]])


def test_a_translator_leaves_long_pairs_out_only_when_told_to(tmp_path):
    def prepared(length, **flags):
        return task_of(translator, long_row_config("translator", tmp_path, length, **flags), tmp_path)

    task = prepared(900)
    assert task.describe()["left_out_pairs"] == 0
    assert prepared(5000, max_length=256).describe()["left_out_pairs"] == 1
    with pytest.raises(UsageError, match=r"limit of 4,096 steps.*--max_length"):
        prepared(5000)
    assert task.preprocessor.limits(np.array([900]), task.config.max_length) >= 900


def test_a_translation_may_be_as_long_as_those_of_training(tmp_path):
    path = write(tmp_path / "a.tsv", sequences.as_tsv([("eins", "one " * 700), ("zwei", "two")]))
    task = task_of(translator, sequences.translating(train=path, valid=path), tmp_path)
    assert task.preprocessor.limits(np.array([2]), task.config.max_length) > 700


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("classifier", ["the spy", "", "tea " * 30]),
        ("tagger", ["Abcde met", "", "Cdcdcdcdcdcdcdcdcdcd " * 9]),
        ("translator", [("eins zwei", "two one"), ("", ""), ("drei " * 9, "three " * 20)]),
    ],
)
def test_a_loaded_function_gives_each_row_its_own_result(kind, rows):
    function, params = seqjax.load(STORED / kind)
    together = jax.jit(function)(params, function.encode(rows))
    for row, beside in zip(rows[:2], together, strict=False):
        alone = jax.jit(function)(params, function.encode([row]))[0]
        steps = len(row.split()) if kind == "tagger" else len(alone)
        np.testing.assert_allclose(alone[:steps], beside[:steps], atol=1e-5)


@pytest.mark.slow
def test_a_recurrent_classifier_is_the_network_alone_unless_asked(classifier_run, table_file, tmp_path):
    assert json.loads((classifier_run / "run.json").read_text())["settings"]["ngrams"] == 0
    assert set(classifier.load(classifier_run).params) == {"embedding", "recurrent", "network"}
    result = classifier.train(labelled.config(train=table_file, ngrams=2), tmp_path)
    model = classifier.load(tmp_path)
    assert model.state["blend"].shape == (2,) and model.params["ngram_weights"].any()
    assert result["valid"]["accuracy"] == 1
