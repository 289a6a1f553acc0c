"""The pairs of a split."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.pairs import are_parallel, read_columns, read_parallel
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.schema import Schema
from seqjax.data.io.tables import TableSource, name_of
from seqjax.data.splits import row_keys
from seqjax.errors import UsageError


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    name: str
    sources: list[Any]  # texts, or arrays [S, D]
    targets: list[str]
    files: dict[str, str]  # the sha256 of each file's bytes
    origins: np.ndarray  # the number of each pair's file

    def __len__(self) -> int:
        return len(self.targets)

    def keys(self) -> np.ndarray:
        """Of the sources, since one with several translations would otherwise be on both sides."""
        return row_keys(self.sources)

    def answers(self) -> list[str]:
        return self.targets

    def classes(self) -> list[tuple[bool, ...]]:
        """Training needs a pair with both its sides."""
        return [(True,) if whole else () for whole in self.have_both_sides()]

    def have_both_sides(self) -> np.ndarray:
        return np.array([bool(len(s) and t) for s, t in zip(self.sources, self.targets, strict=True)])

    def take(self, chosen: np.ndarray, name: str | None = None) -> Self:
        rows = np.flatnonzero(chosen)
        sources, targets = [self.sources[row] for row in rows], [self.targets[row] for row in rows]
        return dataclasses.replace(
            self, name=name or self.name, sources=sources, targets=targets, origins=self.origins[rows]
        )

    def sha256(self) -> str:
        return content_hash([*self.sources, *self.targets])


def read_pairs(
    files: Sequence[TableSource], settings: FileFormat, trained_on: Schema | None = None
) -> tuple[Pairs, Schema]:
    """The pairs of two parallel files, or of tables, and the first one's schema."""
    if are_parallel(files, settings):
        tables = [(Schema("lines"), list(zip(*read_parallel(files, settings), strict=True)))]
    else:
        tables = []
        for file in files:
            schema, pairs = read_columns(file, settings, trained_on or Schema())
            tables.append((schema, list(pairs)))
            # A later table may have the same languages in another order.
            trained_on = trained_on or (schema if schema.header else None)
    name = ", ".join(map(name_of, files))
    rows = [(*row, number) for number, (_, each) in enumerate(tables) for row in each if any(map(len, row))]
    if not rows:
        raise UsageError(f"{name} holds no pairs")
    sources, targets, origins = map(list, zip(*rows, strict=True))
    return Pairs(name, sources, targets, file_hashes(files), np.array(origins)), tables[0][0]
