"""Cutting a stream of tokens into batches of windows."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_WARM_UP = 128


class TrainingBatch(NamedTuple):
    inputs: np.ndarray  # [B, T]
    targets: np.ndarray  # [B, T]
    continues: np.bool_  # whether each row picks up where it ended in the previous batch


@dataclasses.dataclass(frozen=True)
class TrainingWindows:
    """Batches for truncated BPTT (backpropagation through time), as a function of the seed and the step.

    The text is a ring. In each epoch the rows start evenly spaced around it, and move on by one window a
    step. If `shifted` they start from a random offset, so that window boundaries, and the few tokens that an
    epoch leaves out, keep changing.
    """

    tokens: np.ndarray
    batch_size: int
    length: int
    seed: int
    shifted: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return max(1, len(self.tokens) // (self.batch_size * self.length))

    def batch(self, step: int, rows: np.ndarray | None = None) -> TrainingBatch:
        """These rows of a step's batch, or all."""
        epoch, window = divmod(step, self.steps_per_epoch)
        count = len(self.tokens)
        offset = np.random.default_rng([self.seed, epoch]).integers(count) if self.shifted else 0
        rows = np.arange(self.batch_size) if rows is None else rows
        starts = offset + rows * count // self.batch_size + window * self.length
        tokens = self.tokens[(starts[:, None] + np.arange(self.length + 1)) % count].astype(np.int32)
        return TrainingBatch(tokens[:, :-1], tokens[:, 1:], np.bool_(window > 0))


class ScoringBatch(NamedTuple):
    inputs: np.ndarray  # [B, T]
    targets: np.ndarray  # [B, T]
    mask: np.ndarray  # [B, T]: false at padding and in warm-up


def scoring_windows(tokens: np.ndarray, start_id: int, streams: int, length: int) -> Iterator[ScoringBatch]:
    """Consecutive windows over `streams` parts of the text. Every token is a real target exactly once.

    Each part but the first starts by reading the end of the part before it, to warm its state up.
    """
    count = len(tokens)
    stride = max(0, -(-(count - _WARM_UP) // streams))
    span = min(count, stride + _WARM_UP)
    rows = np.arange(streams)[:, None]
    for first in range(0, span, length):
        columns = first + np.arange(length)
        positions = rows * stride + columns
        mask = (columns < span) & (positions < count) & ((rows == 0) | (columns >= _WARM_UP))
        positions = np.minimum(positions, count - 1)
        inputs = np.where(positions > 0, tokens[positions - 1].astype(np.int32), start_id)
        yield ScoringBatch(inputs, tokens[positions].astype(np.int32), mask)
