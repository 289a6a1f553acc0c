"""Problems whose answer lies far back in the sequence: the two on vectors, and all by name."""

import numpy as np

from seqjax.data.datasets.problem import Examples, Problem
from seqjax.data.datasets.token_problems import MQAR, ModularArithmetic, Parity, SelectiveCopying

_SYMBOLS, _RECALLED = 8, 10
_BLANK, _CUE = _SYMBOLS, _SYMBOLS + 1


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


class Adding(Problem):
    features, draw = 2, staticmethod(adding)

    def labels(self, sequence: np.ndarray) -> list[str]:
        return ["+" if mark == 1 else " " for mark in sequence[:, 1]]


class Copying(Problem):
    features, answers, classes, extra_steps = _CUE + 1, _RECALLED, _SYMBOLS, 2 * _RECALLED
    draw = staticmethod(copying)

    def labels(self, sequence: np.ndarray) -> list[str]:
        return ["01234567 :"[symbol] for symbol in sequence.argmax(-1)]


PROBLEMS: dict[str, type[Problem]] = {
    "adding": Adding,
    "copying": Copying,
    "mqar": MQAR,
    "selective_copying": SelectiveCopying,
    "parity": Parity,
    "modular_arithmetic": ModularArithmetic,
}
