import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.tasks import classifier
from seqjax.tasks.classifier.splits import make_split, read_given
from seqjax.training.run_directory import RunDirectory
from tests.labelled import as_csv, config, rows
from tests.tasks.classifier.test_training import outcome
from tests.texts import write

ROWS = rows(120)
TEXTS, LABELS = map(list, zip(*ROWS, strict=True))
FORMS = {
    "frame": pd.DataFrame({"text": TEXTS, "label": LABELS}, index=range(500, 380, -1)),
    "lists": (TEXTS, LABELS),
    "listed lists": [TEXTS, LABELS],
    "arrays": (np.array(TEXTS), np.array(LABELS)[:, None]),
    "series": (pd.Series(TEXTS, index=range(120, 0, -1)), pd.Series(LABELS, dtype="category")),
    "frame and labels": (pd.DataFrame({"text": TEXTS, "id": range(120)}, index=range(120, 0, -1)), LABELS),
    "pairs": ROWS,
    "array of pairs": np.array(ROWS),
    "dicts": [{"label": label, "text": text} for text, label in ROWS],
    "columns": {"review": TEXTS, "label": LABELS},
}
X, LENGTHS = np.random.default_rng(0).normal(size=(30, 4, 2)).astype("f"), np.arange(30) % 4 + 1


def checksum(data=None, **settings):
    return read_given(classifier.Config(**settings), data)[0]["train"].sha256()


def split(data, **settings):
    settings = classifier.Config(**settings)
    return make_split(read_given(settings, data)[0], settings, RunDirectory("unused"), None).rows


@pytest.mark.parametrize("form", FORMS)
def test_texts_in_any_form_are_the_rows_of_their_file(form, table_file):
    before = copy.deepcopy(FORMS[form])
    assert checksum({"train": FORMS[form]}) == checksum(train=table_file)
    assert repr(before) == repr(FORMS[form])


def test_an_iterator_a_path_and_named_columns_serve_too(table_file):
    expected = checksum(train=table_file)
    assert checksum({"train": zip(TEXTS, LABELS, strict=True)}) == checksum({"train": table_file}) == expected
    assert checksum({"train": ROWS}, text_column="review", label_column="mood") == expected


@pytest.mark.parametrize("regression", [False, True])
def test_arrays_in_any_form_are_the_rows_of_their_archive(tmp_path, regression):
    y = X[:, 0, 0] if regression else np.arange(30) % 2
    np.savez(tmp_path / "whole.npz", x=X, y=y)
    np.savez(tmp_path / "padded.npz", x=X, y=y, lengths=LENGTHS)
    cut = [row[:length] for row, length in zip(X, LENGTHS, strict=True)]
    forms = {
        "whole.npz": [(X, y), (jnp.asarray(X), jnp.asarray(y)), (X.tolist(), list(y)), {"x": X, "y": y}],
        "padded.npz": [(cut, y), list(zip(cut, y, strict=True)), {"x": X, "y": y, "lengths": LENGTHS}],
    }
    for name, each in forms.items():
        found = {checksum({"train": data}, regression=regression) for data in each}
        assert found == {checksum(train=tmp_path / name, regression=regression)}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((TEXTS, LABELS[1:]), "differ in their number of rows: 'text' has 120, 'label' has 119"),
        (TEXTS, "holds texts that name no file"),
        ([], "has no rows"),
        (([], []), "has no rows"),
        (7, "expected a DataFrame"),
        (X, "expected a DataFrame"),
        ((TEXTS, LABELS, LABELS), "expected a DataFrame"),
        ({"text": TEXTS, "label": "x"}, "'label' is a value of type str; expected a value for each row"),
        ([*ROWS[:3], ("a", None)], "row 3: the row has no label"),
        ((X[..., 0], LENGTHS), r"row 0: .* finite numbers of shape \[T, D\]"),
        ((X * np.nan, LENGTHS), "row 0: NaN or infinity"),
        ((X, np.eye(30)), "row 0: the field 'label' .* expected text or a number"),
        ([([[1], [1, 2]], 0)] * 3, "row 0: the field 'text'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_faulty_data_gets_a_message_that_names_its_split(data, message):
    with pytest.raises(UsageError, match=rf'data\["valid"\].*{message}'):
        read_given(classifier.Config(), {"train": ROWS, "valid": data})


def test_held_out_rows_leave_training_unless_one_object_is_both(tmp_path):
    made = [(f"row {index}", index % 2) for index in range(100)]
    for found in (
        split({"train": made, "valid": made[:30]}),
        split({"train": made}, valid=write(tmp_path / "a.csv", as_csv(made[:30]))),
        split({"valid": made[:30]}, train=write(tmp_path / "b.csv", as_csv(made))),
    ):
        assert found["train"].frame["sequence"].tolist() == [text for text, _ in made[30:]]
    assert len(split({"train": made, "valid": made})["train"].frame) == 100
    with pytest.raises(UsageError, match="too few others"):
        split({"train": made, "valid": list(made)})


@pytest.mark.slow
def test_the_run_is_that_of_the_file_and_resumes_by_content(classifier_run, table_file, tmp_path):
    result = classifier.train(config(), tmp_path, data={"train": ROWS})
    assert outcome(tmp_path) == outcome(classifier_run)
    assert json.loads((tmp_path / "run.json").read_text())["data_files"] == {}
    assert classifier.train(config(), tmp_path, data={"train": FORMS["frame"]}) == result
    assert classifier.train(config(train=table_file), tmp_path) == result
    with pytest.raises(UsageError, match=r"--train data.*differs"):
        classifier.train(config(), tmp_path, data={"train": ROWS[1:]})


@pytest.mark.slow
def test_a_run_scores_and_labels_rows_in_memory(classifier_run, table_file):
    (function, params), model = seqjax.load(classifier_run), classifier.load(classifier_run)
    assert all(model.evaluate(data) == model.evaluate(table_file) for data in FORMS.values())
    expected = model.predict(TEXTS).probabilities
    for data in (FORMS["frame"], FORMS["dicts"], {"text": TEXTS}, FORMS["series"][0], iter(TEXTS)):
        assert (model.predict(data).probabilities == expected).all()
    logits = function(params, function.encode(FORMS["frame"]))
    np.testing.assert_allclose(jax.nn.softmax(logits), expected, atol=1e-5)
