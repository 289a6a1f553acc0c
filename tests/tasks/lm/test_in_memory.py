"""Text that is given from Python, against the same text in files."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from seqjax.errors import UsageError
from seqjax.tasks import lm
from seqjax.training.run_directory import RunDirectory
from tests.texts import config, outcome, sentences, write

BOOK, VALID = sentences(100) + "\n" + sentences(3, seed=2), sentences(30, seed=1)
FORMS = {
    "string": str,
    "CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "lines": str.splitlines,
    "lines with ends": lambda text: tuple(text.splitlines(keepends=True)),
    "generator": lambda text: iter(text.splitlines()),
    "array": lambda text: np.array(text.splitlines()),
    "arrow": lambda text: pa.array(text.splitlines()),
    "series": lambda text: pd.Series(text.splitlines()[::-1], dtype="string")[::-1],
    "categories": lambda text: pd.Series(text.splitlines(), dtype="category"),
    "frame": lambda text: pd.DataFrame({"text": text.splitlines()}),
}


def prepared(tmp_path, data=None, **settings):
    task = lm.Task(config(**settings), in_memory=data).prepare(RunDirectory(tmp_path / "run"))
    splits = {name: task.preprocessor.decode(text.tokens.tolist()) for name, text in task.splits.items()}
    return splits, task.describe(), {name: source.sha256 for name, source in task.sources().items()}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_splits_of_a_file(form, tmp_path):
    book, valid = write(tmp_path / "book.txt", BOOK), write(tmp_path / "valid.txt", VALID)
    assert prepared(tmp_path, {"train": FORMS[form](BOOK)}) == prepared(tmp_path, train=book)
    expected = prepared(tmp_path, train=book, test=valid)
    assert prepared(tmp_path, {"test": FORMS[form](VALID)}, train=book) == expected
    assert prepared(tmp_path, {"train": book, "test": [valid]}) == expected


def test_held_out_text_is_kept_from_training(tmp_path):
    assert prepared(tmp_path, {"train": BOOK + VALID, "valid": VALID.splitlines()})[0]["train"] == BOOK
    with pytest.raises(UsageError, match="holds nothing but the text of --valid"):
        prepared(tmp_path, {"train": BOOK, "valid": BOOK.splitlines()})


@pytest.mark.slow
def test_it_is_the_run_of_a_file_and_resumes_by_content(finished_run, text_file, tmp_path):
    lines = text_file.read_text(encoding="utf-8").splitlines()
    frame = pd.DataFrame({"text": lines})
    result = lm.train(config(), tmp_path, data={"train": frame})
    assert outcome(tmp_path) == outcome(finished_run) and frame["text"].tolist() == lines
    assert json.loads((tmp_path / "run.json").read_text())["data_files"] == {}
    assert lm.train(config(train=text_file), tmp_path) == result
    with pytest.raises(UsageError, match=r'data\["train"\], differs'):
        lm.train(config(), tmp_path, data={"train": lines[1:]})


def test_a_trained_model_takes_it_too(finished_run, text_file, tmp_path):
    trained = lm.load(finished_run)
    expected = trained.evaluate(str(write(tmp_path / "valid.txt", VALID)))
    assert all(trained.evaluate(form(VALID)) == expected for form in FORMS.values())
    grown = text_file.read_text(encoding="utf-8") + VALID
    assert trained.evaluate(grown) == trained.evaluate(write(tmp_path / "grown.txt", grown))
    assert trained.predict(pd.Series(["the ca", ""])) == [trained.predict("the ca"), trained.predict("")]
    for names, message in (("the cat", "end it with a line break"), (["a", "b"], "cannot read a")):
        with pytest.raises(UsageError, match=message):
            trained.evaluate(names)


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        (np.arange(99), "takes no tokens or ids"),
        (jnp.zeros((9, 9), int), "takes no tokens or ids"),
        ([["the", "cat"]], "takes no tokens or ids"),
        (pd.Series(["the", None]), r'data\["valid"\], item 1, is missing'),
        (pd.DataFrame({"id": [1], "text": ["the"]}), "has the columns 'id', 'text'; expected one"),
        (b"the cat", "expected a string, or a list"),
        ({"the", "cat"}, "expected a string, or a list"),
        (None, "is None"),
        ("the \ud800", "which is not text"),
        ("valid.txt", "is the name of a file"),
        ([], "is empty"),
        ([" ", ""], "is empty, but for white space"),
    ],
)
def test_what_is_not_text_is_refused(valid, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        prepared(tmp_path, {"train": BOOK, "valid": valid})
