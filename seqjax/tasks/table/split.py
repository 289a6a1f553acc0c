"""Encoded rows, and their padded batches."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from seqjax.data.batching import TrainingBuckets, scoring_batches, scoring_width
from seqjax.tasks.table.rows import Rows

_SCORING_STEPS, _SCORING_ROWS = 8192, 32
# Rows that are longer than this, and than twice the median, get smaller batches.
_USUAL_WIDTH = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """The `rows`, and the `arrays` that the task's `encode` made of them.

    In a batch, sequences are padded with zeros, and `<name>_lengths` is added. Rows are batched with others
    whose first sequence is about as long.
    """

    rows: Rows
    arrays: Mapping[str, Any]

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: np.ndarray, widths: Mapping[str, int] | None = None) -> dict[str, np.ndarray]:
        """By default, each sequence is padded to the longest among these rows."""
        batch = {name: each[rows] for name, each in self.arrays.items() if name not in self._lengths}
        for name, lengths in self._lengths.items():
            width = widths[name] if widths else max(1, lengths[rows].max())
            batch |= {name: self.arrays[name].padded(rows, width), f"{name}_lengths": lengths[rows]}
        return batch

    def scoring_batches(
        self, rows: np.ndarray, batch_size: int | None = None
    ) -> Iterator[tuple[np.ndarray, int, dict[str, int]]]:
        """Places in `rows`, how many of them are real, and the widths. They have few shapes to compile."""
        steps, most = batch_size * _USUAL_WIDTH if batch_size else _SCORING_STEPS, batch_size or _SCORING_ROWS
        for places, real, _ in scoring_batches(self._sizes[rows], 2**31, steps=steps, most_rows=most):
            longest = {name: each[rows[places]].max() for name, each in self._lengths.items()}
            yield places, real, {name: int(scoring_width(length)) for name, length in longest.items()}

    @property
    def _lengths(self) -> dict[str, np.ndarray]:
        return {name: each.lengths for name, each in self.arrays.items() if hasattr(each, "padded")}

    @property
    def _sizes(self) -> np.ndarray:
        return next(iter(self._lengths.values()), np.ones(len(self), int))


class Buckets(TrainingBuckets):
    """Attributes:
    widths_of: each sequence's width, by that of the bucket.
    """

    def __init__(self, train: Split, batch_size: int, seed: int) -> None:
        super().__init__(sizes := train._sizes, batch_size, seed, usual_width=_USUAL_WIDTH)
        self.widths_of = {
            width: {name: max(1, int(each[sizes <= width].max())) for name, each in train._lengths.items()}
            for width in self.widths
        }
