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
    resets: np.ndarray | None = None  # [B, T]: where the target starts a document


@dataclasses.dataclass(frozen=True)
class TrainingWindows:
    """Batches for truncated BPTT (backpropagation through time), as a function of the seed and the step.

    The text is a ring. In each epoch the rows start evenly spaced around it, and move on by one window a
    step. If `shifted` they start from a random offset, so that window boundaries, and the few tokens that an
    epoch leaves out, keep changing. A token that `starts` a document has `start_id` as its input.
    """

    tokens: np.ndarray
    batch_size: int
    length: int
    seed: int
    shifted: bool = True
    start_id: int = 0
    starts: np.ndarray | None = None

    @property
    def steps_per_epoch(self) -> int:
        return max(1, len(self.tokens) // (self.batch_size * self.length))

    def batch(self, step: int, rows: np.ndarray | None = None) -> TrainingBatch:
        """These rows of a step's batch, or all."""
        epoch, window = divmod(step, self.steps_per_epoch)
        count = len(self.tokens)
        offset = np.random.default_rng([self.seed, epoch]).integers(count) if self.shifted else 0
        rows = np.arange(self.batch_size) if rows is None else rows
        firsts = offset + rows * count // self.batch_size + window * self.length
        positions = (firsts[:, None] + np.arange(self.length + 1)) % count
        tokens = self.tokens[positions].astype(np.int32)
        resets = None if self.starts is None else self.starts[positions[:, 1:]]
        inputs = tokens[:, :-1] if resets is None else np.where(resets, self.start_id, tokens[:, :-1])
        return TrainingBatch(inputs, tokens[:, 1:], np.bool_(window > 0), resets)


class ScoringBatch(NamedTuple):
    inputs: np.ndarray  # [B, T]
    targets: np.ndarray  # [B, T]
    mask: np.ndarray  # [B, T]: false at padding and in warm-up
    resets: np.ndarray | None = None  # [B, T]: where the target starts a document


def scoring_windows(
    tokens: np.ndarray, start_id: int, streams: int, length: int, starts: np.ndarray | None = None
) -> Iterator[ScoringBatch]:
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
        resets = None if starts is None else starts[positions]
        is_first = positions == 0 if resets is None else resets
        inputs = np.where(is_first, start_id, tokens[positions - 1].astype(np.int32))
        yield ScoringBatch(inputs, tokens[positions].astype(np.int32), mask, resets)
