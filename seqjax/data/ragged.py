"""Sequences of many lengths, stored end to end."""

import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

_VALUES_AT_ONCE = 2**20


class Ragged:
    def __init__(self, values: np.ndarray, lengths: Sequence[int] | np.ndarray) -> None:
        self.values, self.lengths = values, np.asarray(lengths, np.int32)
        self._starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        values, lengths = zip(*((part.values, part.lengths) for part in parts), strict=True)
        return cls(np.concatenate(values), np.concatenate(lengths))

    @classmethod
    def of(cls, rows: Sequence[Sequence[int] | np.ndarray]) -> Self:
        """From rows of ids."""
        return cls(np.fromiter(itertools.chain.from_iterable(rows), np.int32), list(map(len, rows)))

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self._starts[row] : self._starts[row] + self.lengths[row]]

    def __len__(self) -> int:
        return len(self.lengths)

    def joined(self, rows: np.ndarray) -> np.ndarray:
        """These rows, end to end."""
        lengths = self.lengths[rows]
        shifts = self._starts[rows] - (np.cumsum(lengths) - lengths)
        return self.values[np.repeat(shifts, lengths) + np.arange(lengths.sum())]

    def expanded(self, table: "Ragged") -> "Ragged":
        """With that row of `table` in place of each value."""
        blocks = np.array_split(self.values, 1 + len(self.values) // _VALUES_AT_ONCE)
        ends = np.append(0, np.cumsum(table.lengths[self.values]))
        lengths = ends[self._starts + self.lengths] - ends[self._starts]
        return Ragged(np.concatenate(list(map(table.joined, blocks))), lengths)

    def truncated(self, length: int) -> "Ragged":
        return (
            self
            if (self.lengths <= length).all()
            else Ragged.of([self[row][:length] for row in range(len(self))])
        )

    def padded(self, rows: np.ndarray, width: int) -> np.ndarray:
        """These rows as `[len(rows), width, ...]`, with zeros after each one's end."""
        steps = np.arange(width)
        real = steps < self.lengths[rows, None]
        padded = np.zeros((len(rows), width, *self.values.shape[1:]), self.values.dtype)
        padded[real] = self.values[(self._starts[rows, None] + steps)[real]]
        return padded
