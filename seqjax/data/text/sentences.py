"""The tagged sentences of a split."""

import dataclasses
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from seqjax.data.io import pair_lists
from seqjax.data.io.conll import MAX_WORDS, TaggedFile
from seqjax.data.io.conll_layout import DOCUMENT_START
from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.row_settings import TagFormat
from seqjax.data.io.schema import Schema
from seqjax.data.splits import row_keys
from seqjax.errors import UsageError, shortened

_Tagged = tuple[list[str], list[str]]


@dataclasses.dataclass(frozen=True, eq=False)
class Sentences:
    name: str
    words: list[list[str]]
    tags: list[list[str]]
    origins: np.ndarray  # the number of each sentence's file
    files: dict[str, str]  # the sha256 of each file's bytes
    schema: Schema  # of the first file

    @classmethod
    def read(
        cls, data: Any, settings: TagFormat, trained_on: Schema | None = None, name: str = "the data"
    ) -> Self:
        """From files, DataFrames, dicts or lists. `name` is for what is no file."""
        items, rows = pair_lists.as_items(data, name), []
        if pair_lists.are_tables(items):
            name, schemas = pair_lists.name_of_tables(items, name), []
            for number, source in enumerate(items):
                file = TaggedFile(source, settings, trained_on)
                schemas.append(file.schema)
                if not (found := [(each.words, each.tags, number) for each in file if each.words]):
                    raise UsageError(f"{file.name} holds no sentences")
                rows += found
        else:
            rows, schemas = [(*row, 0) for row in _from_lists(items, name) if row[0]], [Schema()]
        if not rows:
            raise UsageError(f"{name} holds no sentences")
        words, tags, origins = map(list, zip(*rows, strict=True))
        return cls(name, words, tags, np.array(origins), file_hashes(items), schemas[0])

    def keys(self) -> np.ndarray:
        return row_keys(map(" ".join, self.words))

    def answers(self) -> list[tuple[str, ...]]:
        return list(map(tuple, self.tags))

    def classes(self) -> list[list[str]]:
        return self.tags

    def take(self, chosen: np.ndarray, name: str | None = None) -> Self:
        rows = np.flatnonzero(chosen)
        words, tags = [self.words[row] for row in rows], [self.tags[row] for row in rows]
        return dataclasses.replace(
            self, name=name or self.name, words=words, tags=tags, origins=self.origins[rows]
        )

    def sha256(self) -> str:
        return content_hash(map("\t".join, self.words + self.tags))

    def in_pieces(self, length: int) -> tuple[list[list[str]], list[list[str]]]:
        def cut(rows: list[list[str]]) -> list[list[str]]:
            return [row[start : start + length] for row in rows for start in range(0, len(row), length)]

        return cut(self.words), cut(self.tags)


def words_to_tag(data: Any, open_frame: Callable[[pd.DataFrame], TaggedFile]) -> list[list[str]]:
    """From texts, lists of words, or any data in memory that `Sentences` reads. Empty sentences are kept."""
    if isinstance(data, str):
        raise TypeError("sentences is one text; expected a list of them")
    items = pair_lists.as_items(data, name := "the input")
    if items and all(isinstance(each, pd.DataFrame) for each in items):
        # An empty line is a row whose list is empty.
        return [
            each.words for file in map(open_frame, items) for each in file if each.words or not each.lines[-1]
        ]
    rows = [row.split() if isinstance(row, str) else row for row in items]
    if not all(pair_lists.is_list(row) and all(map(pair_lists.is_text, row)) for row in rows):
        return [words for words, _ in _from_lists(items, name)]
    if any(len(row) > MAX_WORDS for row in rows):
        raise UsageError(f"a sentence is longer than the limit of {MAX_WORDS:,} words")
    return [[unicodedata.normalize("NFC", str(word)) for word in row] for row in rows]


def _from_lists(items: Sequence[Any], name: str) -> list[_Tagged]:
    if not items:
        return []
    if all(pair_lists.is_list(row) and len(row) and all(map(_is_one_word, row)) for row in items):
        raise UsageError(f"{name} holds lists of single words; expected sentences, and a tag for each word")
    first = next((row for row in items if not pair_lists.is_list(row) or len(row)), ())
    are_pairs = pair_lists.is_list(first) and all(map(pair_lists.is_pair, first))
    readings = {
        "(words, tags) pairs": pair_lists.by_row(items),
        "sentences of (word, tag) pairs": map(_unzipped, items) if are_pairs else None,
        "(sentences, tags)": pair_lists.by_column(items),
    }
    return pair_lists.only_reading(name, readings, _tagged, ("tokens", "tags"))


def _is_one_word(value: Any) -> bool:
    return pair_lists.is_text(value) and len(str(value).split()) == 1


def _unzipped(sentence: Any) -> tuple[list[Any], list[Any]]:
    pairs = list(map(pair_lists.as_pair, pair_lists.as_list(sentence, "a sentence")))
    return [word for word, _ in pairs], [tag for _, tag in pairs]


def _tagged(words: Any, tags: Any) -> _Tagged:
    words, tags = _fields(words, "word"), _fields(tags, "tag")
    if len(words) != len(tags):
        raise UsageError(f"has {len(words):,} words and {len(tags):,} tags")
    if len(words) > MAX_WORDS:
        raise UsageError(f"is longer than the limit of {MAX_WORDS:,} words")
    kept = [index for index, word in enumerate(words) if word != DOCUMENT_START]
    return [words[index] for index in kept], [tags[index] for index in kept]


def _fields(given: Any, noun: str) -> list[str]:
    """As a file's would be read. A text is split at its spaces."""
    values = given.split() if isinstance(given, str) else pair_lists.as_list(given, f"a list of {noun}s")
    for value in values:
        if not (pair_lists.is_text(value) and str(value)):
            raise UsageError(f"has {shortened(str(value))} in place of a {noun}")
    return [unicodedata.normalize("NFC", text.strip(" ") or " ") for text in map(str, values)]
