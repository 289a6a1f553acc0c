"""Preventing leakage: the rows that a run has trained or validated on, which are never scored again."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from seqjax.data.series.fingerprint import Fingerprint
from seqjax.data.series.reader import Id, SeriesTable


class Rows(NamedTuple):
    """The first rows of one series in one file."""

    fingerprint: Fingerprint
    id: Id
    trained: int  # so many of them; the rest validated
    has_dates: bool  # and not step numbers
    inherited: bool = False  # from the run that --init_from named


@dataclasses.dataclass(frozen=True, eq=False)
class Seen:
    series: tuple[Rows, ...] = ()

    @classmethod
    def of(cls, table: SeriesTable, targets: Sequence[str], trained: np.ndarray, season: int) -> Self:
        """`trained` marks those of the table's rows that did not validate."""
        counts = np.add.reduceat(trained, table.starts[:-1], dtype=int).tolist()
        has_dates = table.times.digits is None
        return cls(
            tuple(
                Rows(Fingerprint.of(values, times, season), key, count, has_dates)
                for (key, values, times), count in zip(_by_series(table, targets), counts, strict=True)
            )
        )

    def __add__(self, other: "Seen") -> "Seen":
        return Seen(self.series + other.series)

    def in_training(self) -> "Seen":
        return Seen(
            tuple(rows._replace(fingerprint=rows.fingerprint.head(rows.trained)) for rows in self.series)
        )

    def inherited(self) -> "Seen":
        return Seen(tuple(rows for rows in self.series if rows.inherited))

    def handed_on(self) -> "Seen":
        return Seen(tuple(rows._replace(inherited=True) for rows in self.series))

    def repeated_in(self, table: SeriesTable, targets: Sequence[str]) -> np.ndarray:
        """`[rows, targets]`. Where most of a row's values are repeated, the rest count as revised.

        A series is compared with those of its id. One without an id may be any of them.
        """
        by_id, parts = collections.defaultdict(list), []
        for rows in self.series:
            by_id[rows.id].append(rows)
        for key, values, times in _by_series(table, targets):
            parts.append(np.zeros(values.shape, bool))
            for rows in by_id[key] + by_id[()] if key else self.series:
                are_comparable = rows.has_dates == (table.times.digits is None)
                parts[-1] |= rows.fingerprint.repeated_in(values, times if are_comparable else times * np.nan)
        found = np.concatenate(parts)
        return found | (found.mean(1, keepdims=True) > 0.5)

    def arrays(self) -> dict[str, np.ndarray]:
        """The series' arrays are joined, since an archive with some for each of thousands is slow."""
        arrays = {"roles": np.frombuffer(json.dumps([rows[1:] for rows in self.series]).encode(), np.uint8)}
        for field in dataclasses.fields(Fingerprint):
            parts = [getattr(rows.fingerprint, field.name) for rows in self.series]
            arrays |= {field.name: np.concatenate(parts), f"{field.name}_ends": np.cumsum([*map(len, parts)])}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        names = (field.name for field in dataclasses.fields(Fingerprint))
        prints = map(Fingerprint, *(np.split(arrays[name], arrays[f"{name}_ends"][:-1]) for name in names))
        roles = json.loads(arrays["roles"].tobytes())
        return cls(
            tuple(Rows(each, tuple(key), *rest) for each, (key, *rest) in zip(prints, roles, strict=True))
        )


def _by_series(table: SeriesTable, targets: Sequence[str]) -> Iterator[tuple[Id, np.ndarray, np.ndarray]]:
    """Each id with its rows' values and times, by which the rows of two files can be paired."""
    values, times = table.numbers(targets), table.times.instants / 10 ** (table.times.digits or 0)
    times = times if table.has_times else times * np.nan
    for key, (first, stop) in zip(table.ids, itertools.pairwise(table.starts), strict=True):
        yield key, values[first:stop], times[first:stop]
