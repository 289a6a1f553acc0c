"""Batches of sequences, bucketed by length so that they have little padding and few shapes to compile."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

MAX_BUCKETS = 4

_CANDIDATE_WIDTHS = 256
# For a bucket to be worth compiling, it saves this share of an epoch's padded size, and this many steps.
_MIN_FRACTION_SAVED = 0.05
_MIN_STEPS_SAVED = 10_000
# Outliers share a bucket within this factor of length.
_OUTLIER_RANGE = 4
_MIN_SCORING_WIDTH = 16
_SCORING_BATCH_STEPS = 2048
_VALUES_AT_ONCE = 2**20


@dataclasses.dataclass(frozen=True)
class LazyRows:
    """Rows that are made on demand. `read` takes their numbers, and gives a pytree of arrays."""

    count: int
    read: Callable[[np.ndarray], Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: np.ndarray) -> Any:
        return self.read(rows)


class Ragged:
    """Sequences of many lengths, stored end to end."""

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


class TrainingBuckets:
    """Each batch is a random draw from one of a few wide ranges of length, which take turns at random.

    An epoch shows every row. A bucket's last batch is filled up with any rows that fit its width.

    Rows of more than `usual_width` steps and twice the median are outliers. They get further buckets, whose
    batches have fewer rows, so that they take about the memory of a batch of that width.

    Attributes:
      sizes: the rows in a batch, by its width.
      mean_width: a batch's padded steps over `batch_size`, on average.
      peak_width: the same, at most.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        batch_size: int,
        seed: int,
        fixed_width: int | None = None,
        usual_width: int | None = None,
    ) -> None:
        self.batch_size, self._seed = batch_size, seed
        usual = fixed_width or (
            max(usual_width, 2 * int(np.median(lengths))) if usual_width else lengths.max()
        )
        widths = [fixed_width] if fixed_width else _choose_widths(lengths[lengths <= usual], batch_size)
        self.sizes = dict.fromkeys(widths, batch_size) | _outlier_sizes(lengths, int(usual), batch_size)
        self.widths, sizes = list(self.sizes), np.array(list(self.sizes.values()))
        self._buckets = np.searchsorted(self.widths, lengths)
        self._batch_counts = -(-np.bincount(self._buckets) // sizes)
        self.steps_per_epoch = int(self._batch_counts.sum())
        shares = sizes * self.widths / batch_size
        self.mean_width = np.dot(self._batch_counts, shares) / self.steps_per_epoch
        self.peak_width = math.ceil(shares.max())
        self._epoch, self._plan = -1, list[tuple[np.ndarray, int]]()

    def batch(self, step: int) -> tuple[np.ndarray, int]:
        """The rows, and the width to pad them to. They depend only on the seed and `step`."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            rng, plan = np.random.default_rng([self._seed, epoch]), []
            for bucket, (count, width) in enumerate(zip(self._batch_counts, self.widths, strict=True)):
                own = np.flatnonzero(self._buckets == bucket)
                fitting = np.flatnonzero(self._buckets <= bucket)
                filling = np.resize(rng.permutation(fitting), count * self.sizes[width] - len(own))
                rows = np.concatenate([rng.permutation(own), filling])
                plan += [(batch, width) for batch in rows.reshape(count, self.sizes[width])]
            self._epoch, self._plan = epoch, [plan[i] for i in rng.permutation(len(plan))]
        return self._plan[index]


def _choose_widths(lengths: np.ndarray, batch_size: int) -> list[int]:
    """Adds the width that saves the most padding, for as long as one saves enough."""
    ordered = np.sort(np.maximum(lengths, 1))
    distinct = np.unique(ordered)
    candidates = set(distinct[:: -(-len(distinct) // _CANDIDATE_WIDTHS)].tolist())

    def cost(widths: list[int]) -> int:
        counts = np.diff(np.searchsorted(ordered, widths, "right"), prepend=0)
        return batch_size * np.dot(-(-counts // batch_size), widths)

    widths = [int(ordered[-1])]
    while len(widths) < MAX_BUCKETS and (others := sorted(candidates - set(widths))):
        best = min((sorted([*widths, width]) for width in others), key=cost)
        if not cost(best) < cost(widths) - max(_MIN_FRACTION_SAVED * cost(widths), _MIN_STEPS_SAVED):
            break
        widths = best
    return widths


def _outlier_sizes(lengths: np.ndarray, usual: int, batch_size: int) -> dict[int, int]:
    sizes, floor = {}, usual
    while floor < lengths.max():
        if len(own := lengths[(lengths > floor) & (lengths <= floor * _OUTLIER_RANGE)]):
            width = int(own.max())
            sizes[width] = min(len(own), max(1, batch_size * usual // width))
        floor *= _OUTLIER_RANGE
    return sizes


def scoring_width(lengths: np.ndarray) -> np.ndarray:
    return 2 ** np.ceil(np.log2(np.maximum(lengths, _MIN_SCORING_WIDTH))).astype(int)


def scoring_batches(
    lengths: np.ndarray,
    max_length: int,
    fixed_width: bool = False,
    steps: int = _SCORING_BATCH_STEPS,
    most_rows: int = 128,
) -> Iterator[tuple[np.ndarray, int, int]]:
    """Rows, how many of them are real, and a width. A row's own length alone decides its batch's shape."""
    widths = scoring_width(lengths)
    widths = np.full_like(widths, max_length) if fixed_width else np.minimum(widths, max_length)
    for width in np.unique(widths).tolist():
        rows, size = np.flatnonzero(widths == width), min(most_rows, max(1, steps // width))
        for start in range(0, len(rows), size):
            real = rows[start : start + size]
            yield np.resize(real, size), len(real), width
