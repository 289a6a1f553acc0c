"""Problems whose answer lies far back in the sequence, and the form that their examples have."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from seqjax.data.io.npz import read_archive
from seqjax.errors import UsageError, described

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

    def inputs(self, data: Any, name: str) -> np.ndarray:
        """From sequences `[N, T, D]` of any length, or from whatever `examples` takes."""
        return self._checked(_parts(data, name)[0], name)

    def examples(self, data: Any, name: str) -> Examples:
        """From `(inputs, targets)`, a list of such pairs, a dict that has "targets", or a .npz file."""
        sequences, given = _parts(data, name)
        inputs, targets = self._checked(sequences, name), _numbers(given)
        shape = (len(inputs), self.answers)
        if not (targets.shape == shape or (*targets.shape, 1) == shape) or not np.isfinite(targets).all():
            raise UsageError(f"{name} has no array 'targets' of finite numbers, of shape {shape}")
        if self.classes and not np.isin(targets, range(self.classes)).all():
            raise UsageError(f"{name}: 'targets' should hold whole numbers from 0 to {self.classes - 1}")
        return Examples(inputs, targets.reshape(shape).astype(np.int32 if self.classes else np.float32))

    def _checked(self, sequences: Any, name: str) -> np.ndarray:
        inputs = _numbers(sequences)
        if not inputs.ndim:
            raise UsageError(
                f"{name} holds {described(sequences)}; expected numbers of shape [N, T, D]. For sequences of "
                "several lengths, give each length by itself"
            )
        fits = inputs.ndim == 3 and inputs.shape[1] >= self.answers and inputs.shape[2] == self.features
        if not (fits and len(inputs)):
            raise UsageError(
                f"{name} has shape {inputs.shape}; expected [N, T, {self.features}], "
                f"with T at least {self.answers}"
            )
        if not np.isfinite(inputs).all():
            raise UsageError(f"{name} holds NaN or infinity")
        return inputs


def _parts(data: Any, name: str) -> tuple[Any, Any]:
    """The sequences, and their targets or `None`. Ranks tell the forms apart."""
    if isinstance(data, str | os.PathLike):
        arrays = read_archive(os.fspath(data))
        data = {key: x for key, x in arrays.items() if isinstance(x, list) or key.casefold() == "targets"}
    if hasattr(data, "keys"):
        arrays = {str(key).casefold(): data[key] for key in data}
        targets = arrays.pop("targets", None)
        if len(arrays) != 1:
            raise UsageError(
                f"{name} should hold one array of shape [N, T, D] besides 'targets', and holds {len(arrays)}"
            )
        return *arrays.values(), targets
    if isinstance(data, tuple | list) and len(data) == 2 and _numbers(data[0]).ndim == 3:
        return data[0], data[1]
    if isinstance(data, tuple | list) and data and all(map(_is_example, data)):
        return [inputs for inputs, _ in data], [targets for _, targets in data]
    return data, None


def _is_example(row: Any) -> bool:
    return isinstance(row, tuple | list) and len(row) == 2 and _numbers(row[0]).ndim == 2


def _numbers(values: Any) -> np.ndarray:
    """A NaN for what is no array of them."""
    try:
        array = np.asarray(values.tolist() if isinstance(values, pd.Series) else values)
    except ValueError:  # Its rows differ in length.
        return np.array(np.nan)
    return array.astype(np.float32, copy=False) if array.dtype.kind in "biuf" else np.array(np.nan)


PROBLEMS = {
    "adding": Problem(adding, 2, 1),
    "copying": Problem(copying, _CUE + 1, _RECALLED, _SYMBOLS, 2 * _RECALLED),
}
