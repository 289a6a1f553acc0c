"""Batches of rows of many lengths, in few shapes."""

from collections.abc import Iterator

import numpy as np

MAX_BUCKETS = 4

_CANDIDATE_WIDTHS = 256
# For a bucket to be worth compiling, it saves this share of an epoch's padded size, and this many steps.
_SMALLEST_SHARE_SAVED = 0.05
_FEWEST_STEPS_SAVED = 10_000
_NARROWEST_SCORING_WIDTH = 16
_STEPS_IN_A_SCORING_BATCH = 2048


class TrainingBuckets:
    """Each batch is a random draw from one of a few wide ranges of length, which take turns at random.

    An epoch shows every row. A bucket's last batch is filled up with any rows that fit its width.
    """

    def __init__(
        self, lengths: np.ndarray, batch_size: int, seed: int, fixed_width: int | None = None
    ) -> None:
        self.batch_size, self._seed = batch_size, seed
        self.widths = [fixed_width] if fixed_width else _choose_widths(lengths, batch_size)
        self._buckets = np.searchsorted(self.widths, lengths)
        self._batch_counts = -(-np.bincount(self._buckets) // batch_size)
        self.steps_per_epoch = int(self._batch_counts.sum())
        self.mean_width = np.dot(self._batch_counts, self.widths) / self.steps_per_epoch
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
                filling = np.resize(rng.permutation(fitting), count * self.batch_size - len(own))
                rows = np.concatenate([rng.permutation(own), filling])
                plan += [(batch, width) for batch in rows.reshape(count, self.batch_size)]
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
        if not cost(best) < cost(widths) - max(_SMALLEST_SHARE_SAVED * cost(widths), _FEWEST_STEPS_SAVED):
            break
        widths = best
    return widths


def scoring_width(lengths: np.ndarray) -> np.ndarray:
    return 2 ** np.ceil(np.log2(np.maximum(lengths, _NARROWEST_SCORING_WIDTH))).astype(int)


def scoring_batches(
    lengths: np.ndarray, max_length: int, fixed_width: bool = False, steps: int = _STEPS_IN_A_SCORING_BATCH
) -> Iterator[tuple[np.ndarray, int, int]]:
    """Rows, how many of them are real, and a width. A row's own length alone decides its batch's shape."""
    widths = scoring_width(lengths)
    widths = np.full_like(widths, max_length) if fixed_width else np.minimum(widths, max_length)
    for width in np.unique(widths).tolist():
        rows, size = np.flatnonzero(widths == width), min(128, max(1, steps // width))
        for start in range(0, len(rows), size):
            real = rows[start : start + size]
            yield np.resize(real, size), len(real), width
