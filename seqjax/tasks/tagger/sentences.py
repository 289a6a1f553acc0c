"""The tagged sentences of a split."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from seqjax.data.io.conll import TaggedFile
from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.row_settings import TagFormat
from seqjax.data.io.schema import Schema
from seqjax.data.io.tables import TableSource, name_of
from seqjax.data.splits import row_keys
from seqjax.errors import UsageError
from seqjax.training.splits import Source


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
        cls, sources: Sequence[TableSource], settings: TagFormat, trained_on: Schema | None = None
    ) -> Self:
        words, tags, origins, schemas = [], [], [], []
        for number, source in enumerate(sources):
            file = TaggedFile(source, settings, trained_on)
            schemas.append(file.schema)
            if not (found := [(each.words, each.tags) for each in file if each.words]):
                raise UsageError(f"{file.name} holds no sentences")
            words += [each for each, _ in found]
            tags += [each for _, each in found]
            origins += [number] * len(found)
        return cls(
            ", ".join(map(name_of, sources)), words, tags, np.array(origins), file_hashes(sources), schemas[0]
        )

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

    def source(self) -> Source:
        return Source(self.name, self.sha256(), self.files)
