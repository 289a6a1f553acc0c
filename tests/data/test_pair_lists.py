"""Tagged sentences and pairs that are given in Python."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqjax.data.io.conll import TaggedFile
from seqjax.data.io.row_settings import FileFormat, TagFormat
from seqjax.data.text.pairs import Pairs, sources_in_memory
from seqjax.data.text.sentences import Sentences, words_to_tag
from seqjax.errors import UsageError
from tests import sequences
from tests.texts import write

TAGGED = [*sequences.tagged(6), [("Cafe\u0301", "B-LOC"), ('"', "O"), (",", "O"), ("NA", "O")]]
WORDS, TAGS = ([[pair[side] for pair in each] for each in TAGGED] for side in (0, 1))
DICTS = [{"id": n, "tokens": words, "ner_tags": TAGS[n]} for n, words in enumerate(WORDS)]
TAGGED_FORMS = {
    "pairs": list(zip(WORDS, TAGS, strict=True)),
    "sentences": TAGGED,
    "columns": (WORDS, TAGS),
    "texts": (list(map(" ".join, WORDS)), TAGS),
    "arrays": (pd.Series(list(map(np.array, WORDS))), list(map(np.array, TAGS))),
    "dicts": DICTS,
    "dict": {"words": WORDS, "tags": TAGS},
    "frame": pd.DataFrame(DICTS),
    "word rows": pd.DataFrame(
        [(n, *pair) for n, each in enumerate(TAGGED) for pair in each], columns=["sentence", "word", "tag"]
    ),
}

PAIRS = [*sequences.pairs(6), (" Cafe\u0301 ", "NA")]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
PAIR_FORMS = {
    "pairs": PAIRS,
    "columns": (SOURCES, TARGETS),
    "series": (pd.Series(SOURCES, index=range(7, 0, -1)), np.array(TARGETS)),
    "dicts": [{"target": target, "source": source} for source, target in PAIRS],
    "nested": [{"translation": {"de": source, "en": target}} for source, target in PAIRS],
    "dict": {"de": SOURCES, "en": TARGETS},
    "frame": pd.DataFrame(PAIRS),
    "token ids beside": pd.DataFrame({"de": SOURCES, "en": TARGETS, "input_ids": [[1, 2]] * 7}),
}


def to_tag(frame):
    return TaggedFile(frame, TagFormat(), known_tags={"O"})


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_sentences_are_those_of_the_file(form, tmp_path):
    data, path = TAGGED_FORMS[form], write(tmp_path / "a.txt", sequences.as_columns(TAGGED))
    before, expected = repr(copy.deepcopy(data)), Sentences.read(path, TagFormat())
    found = Sentences.read(data, TagFormat())
    assert (found.words, found.tags, found.sha256()) == (expected.words, TAGS, expected.sha256())
    assert words_to_tag(data, to_tag) == expected.words and repr(data) == before


@pytest.mark.parametrize("form", PAIR_FORMS)
def test_pairs_are_those_of_the_file(form, tmp_path):
    data, path = PAIR_FORMS[form], write(tmp_path / "a.tsv", sequences.as_tsv(PAIRS))
    before, expected = repr(copy.deepcopy(data)), Pairs.read(path, FileFormat())
    found = Pairs.read(data, FileFormat())
    assert (found.sources, found.targets, found.sha256()) == (expected.sources, TARGETS, expected.sha256())
    assert sources_in_memory(data) == expected.sources and repr(data) == before


@pytest.mark.parametrize("shape", [(7, 3), (7, 2), (7, 4, 3)], ids=str)
def test_vectors_are_those_of_the_file(shape, tmp_path):
    np.savez(tmp_path / "a.npz", x=(x := np.random.default_rng(0).random(shape, "f")), targets=TARGETS)
    expected, frame = Pairs.read(tmp_path / "a.npz", FileFormat()), pd.DataFrame({"x": [*x], "y": TARGETS})
    dicts = [{"id": n, "source": x[n].tolist(), "target": TARGETS[n]} for n in range(7)]
    for data in [(x, TARGETS), list(zip(x, TARGETS, strict=True)), dicts, frame, {"x": x, "y": TARGETS}]:
        found = Pairs.read(data, FileFormat())
        assert found.sha256() == expected.sha256()
        np.testing.assert_array_equal(sources_in_memory(data, lambda own=found.schema: own), expected.sources)
    assert frame["x"][0].shape == shape[1:]


def test_iterators_and_whole_numbers_are_read():
    assert Pairs.read(zip(range(3), "abc", strict=True), FileFormat()).sources == ["0", "1", "2"]
    rows = [(["-DOCSTART-"], [0]), (["a", "b", "c"], np.array([0, 1, 2])), ([], [])]
    assert Sentences.read(iter(rows), TagFormat()).tags == [["0", "1", "2"]]


def test_each_row_to_predict_keeps_its_place():
    words = [[], ["a", "b"], [], ["c"]]
    for data in (words, pd.DataFrame({"tokens": words}), [{"tokens": each} for each in words]):
        assert words_to_tag(data, to_tag) == words
    frame = pd.DataFrame({"source": ["a", "", None, "b"]})
    assert sources_in_memory(frame) == ["a", "", "", "b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[("a", "X"), ("b", "Y")]] * 3, r"may be \(words, tags\) pairs or sentences of .*\"tokens\""),
        ([[["a", "b", "c"], ["X", "Y", "Z"]]] * 2, r"may be \(words, tags\) pairs or \(sentences, tags\)"),
        ([[("a", "X")] * 3] * 2, r"may be sentences of \(word, tag\) pairs or \(sentences, tags\)"),
        ([*TAGGED_FORMS["pairs"], (["a"], [])], "row 7 has 1 words and 0 tags"),
        ([*TAGGED, [("a", None)]], "row 7 has 'None' in place of a tag"),
        ([*TAGGED, [("", "O")]], "row 7 has '' in place of a word"),
        ([*TAGGED, [("a", "DT", "O")]], "row 7 has 3 items in place of a pair"),
        ([[("a", "DT", "O")] * 3] * 3, "has no form that can be read"),
        ((WORDS, TAGS[1:]), "unequal lengths, 7 and 6"),
        ([(["a"] * 10_001, ["O"] * 10_001)], "limit of 10,000 words"),
        (TAGGED[0], "single words"),
        (WORDS, "single words"),
        ({"tokens": WORDS, "tags": TAGS[1:]}, "lists of one length"),
        ([{"tokens": ["a", "b"], "tags": ["O"]}], "row 0: expected a token and its tag"),
        ([], "holds no sentences"),
        (None, "is None; expected"),
    ],
)
def test_sentences_with_no_single_reading_are_refused(data, message):
    with pytest.raises(UsageError, match=message):
        Sentences.read(data, TagFormat())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PAIRS[:2], r"may be \(source, target\) pairs or \(sources, targets\). Give .*\"source\""),
        ([*PAIRS, ("a", None)], "row 7 has the target 'None'"),
        ([*PAIRS, (np.nan, "a")], "row 7 has the source 'nan'"),
        ([(["eins", "zwei"], "one two")] * 3, "row 0 has the source"),
        ((np.full((3, 4), np.inf), TARGETS[:3]), "finite numbers"),
        ((SOURCES, TARGETS[1:]), "unequal lengths, 7 and 6"),
        (np.zeros((5, 3)), "has no form that can be read"),
        ([Path("a.de"), TARGETS], "has no form"),
        ([("", "")], "holds no pairs"),
    ],
)
def test_pairs_with_no_single_reading_are_refused(data, message):
    with pytest.raises(UsageError, match=message):
        Pairs.read(data, FileFormat())


def test_lists_of_words_are_not_taken_for_sources_and_targets():
    with pytest.raises(UsageError, match=r"sources\[0\] is not a text"):
        sources_in_memory([["eins", "zwei", "drei"], ["vier", "vier", "eins"]])
