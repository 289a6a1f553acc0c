"""Generated problems whose answer lies far back in the sequence."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

HELD_OUT_ROWS = 512

_SYMBOLS, _RECALLED = 8, 10
_BLANK, _CUE = _SYMBOLS, _SYMBOLS + 1


class Examples(NamedTuple):
    inputs: np.ndarray  # [N, T, D]
    targets: np.ndarray  # [N, answers]: what is asked for at the last steps


def adding(rng: np.random.Generator, count: int, length: int) -> Examples:
    """Uniform numbers, with one marked in each half. Their sum is asked for (Hochreiter and Schmidhuber)."""
    inputs, rows = np.zeros((count, length, 2), np.float32), np.arange(count)[:, None]
    inputs[..., 0] = rng.random((count, length), np.float32)
    marked = rng.integers([0, length // 2], [length // 2, length], (count, 2))
    inputs[rows, marked, 1] = 1
    return Examples(inputs, inputs[rows, marked, 0].sum(axis=1, keepdims=True))


def copying(rng: np.random.Generator, count: int, length: int) -> Examples:
    """Ten symbols, and a cue `length` steps after the last, on which to repeat them (Arjovsky et al.)."""
    tokens = np.full((count, length + 2 * _RECALLED), _BLANK, np.int32)
    tokens[:, :_RECALLED] = rng.integers(_SYMBOLS, size=(count, _RECALLED))
    tokens[:, -_RECALLED - 1] = _CUE
    return Examples(np.eye(_CUE + 1, dtype=np.float32)[tokens], tokens[:, :_RECALLED])


@dataclasses.dataclass(frozen=True)
class Problem:
    draw: Callable[[np.random.Generator, int, int], Examples]
    features: int
    answers: int
    classes: int | None = None  # `None` where an answer is a number
    extra_steps: int = 0  # besides the length

    def held_out(self, split: str, length: int) -> Examples:
        """The same for every seed."""
        return self.draw(np.random.default_rng({"valid": 1, "test": 2}[split]), HELD_OUT_ROWS, length)


PROBLEMS = {
    "adding": Problem(adding, 2, 1),
    "copying": Problem(copying, _CUE + 1, _RECALLED, _SYMBOLS, 2 * _RECALLED),
}
