"""Bucketing by length, so that batches have little padding and few shapes to compile."""

import math
from collections.abc import Iterator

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
                own, fitting = (
                    np.flatnonzero(self._buckets == bucket),
                    np.flatnonzero(self._buckets <= bucket),
                )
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
    lengths: np.ndarray, max_length: int, fixed_width: bool = False, steps: int = _SCORING_BATCH_STEPS
) -> Iterator[tuple[np.ndarray, int, int]]:
    """Rows, how many of them are real, and a width. A row's own length alone decides its batch's shape."""
    widths = scoring_width(lengths)
    widths = np.full_like(widths, max_length) if fixed_width else np.minimum(widths, max_length)
    for width in np.unique(widths).tolist():
        rows, size = np.flatnonzero(widths == width), min(128, max(1, steps // width))
        for start in range(0, len(rows), size):
            real = rows[start : start + size]
            yield np.resize(real, size), len(real), width
