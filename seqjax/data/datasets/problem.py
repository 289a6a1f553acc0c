"""What every memory problem has, and reading a user's examples in its form."""

import dataclasses
import os
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from seqjax.data.io.npz import read_archive
from seqjax.errors import UsageError, described


class Examples(NamedTuple):
    inputs: np.ndarray  # [N, T, D], or tokens [N, T]
    targets: np.ndarray  # [N, answers]


@dataclasses.dataclass(frozen=True)
class Problem:
    """A subclass's fields are the settings that size it."""

    features: ClassVar[Any]  # of each step, or the size of the vocabulary
    answers: ClassVar[Any] = 1
    classes: ClassVar[Any] = None  # `None` where an answer is a number
    extra_steps: ClassVar[Any] = 0  # besides the length
    held_out_rows: ClassVar[int] = 512
    axes: ClassVar[tuple[str, ...]] = ("N", "T", "D")

    @property
    def bytes_to_draw_a_step(self) -> int:
        """As float32, beside the numbers that it is made from."""
        return 4 * (self.features + 1)

    def draw(self, rng: np.random.Generator, count: int, length: int) -> Examples:
        raise NotImplementedError

    def draw_for_training(self, rng: np.random.Generator, count: int, length: int) -> Examples:
        return self.draw(rng, count, length)

    def labels(self, sequence: np.ndarray) -> list[str]:
        """A short text for each step."""
        raise NotImplementedError

    def check_length(self, length: int) -> None:
        """Refuses one that cannot hold the problem."""

    def held_out(self, split: str, length: int, trained_length: int | None = None) -> Examples:
        """The same for every seed. Where lengths are mixed, they are above any shorter `trained_length`."""
        return self.draw(held_out_rng(split), self.held_out_rows, length)

    def lengths(self, inputs: Any) -> Any:
        """Each row's, without its padding."""
        return np.full(len(inputs), inputs.shape[1])

    def rows(self, inputs: np.ndarray) -> list[np.ndarray]:
        return [row[:length] for row, length in zip(inputs, self.lengths(inputs), strict=True)]

    def inputs(self, data: Any, name: str) -> np.ndarray:
        """From sequences of any length, or from whatever `examples` takes."""
        return self._checked(self._parts(data, name)[0], name)

    def examples(self, data: Any, name: str) -> Examples:
        """From `(inputs, targets)`, a list of such pairs, a dict that has "targets", or a .npz file."""
        sequences, given = self._parts(data, name)
        inputs, targets = self._checked(sequences, name), as_numbers(given)
        shape = (len(inputs), self.answers)
        if not (targets.shape == shape or (*targets.shape, 1) == shape) or not np.isfinite(targets).all():
            found = f". Its shape is {targets.shape}" if targets.ndim and targets.shape != shape else ""
            raise UsageError(f"{name} has no array 'targets' of finite numbers, of shape {shape}{found}")
        if self.classes and not np.isin(targets, range(self.classes)).all():
            raise UsageError(f"{name}: 'targets' should hold whole numbers from 0 to {self.classes - 1}")
        return Examples(inputs, targets.reshape(shape).astype(np.int32 if self.classes else np.float32))

    def _checked(self, sequences: Any, name: str) -> np.ndarray:
        inputs = self._stacked(sequences)
        if not inputs.ndim:
            raise UsageError(
                f"{name} holds {described(sequences)}; expected numbers of shape {self._shape}. For "
                "sequences of several lengths, give each length by itself"
            )
        step = (self.features,)[: len(self.axes) - 2]
        if not (inputs.ndim > 1 and inputs.shape[2:] == step and len(inputs)) or (
            inputs.shape[1] < self.answers
        ):
            raise UsageError(
                f"{name} has shape {inputs.shape}; expected {self._shape.replace('D', str(self.features))}, "
                f"with T at least {self.answers}"
            )
        if not np.isfinite(inputs).all():
            raise UsageError(f"{name} holds NaN or infinity")
        return inputs

    @property
    def _shape(self) -> str:
        return f"[{', '.join(self.axes)}]"

    def _stacked(self, sequences: Any) -> np.ndarray:
        return as_numbers(sequences)

    def _read(self, path: str) -> Any:
        arrays = read_archive(path)
        return {key: x for key, x in arrays.items() if isinstance(x, list) or key.casefold() == "targets"}

    def _parts(self, data: Any, name: str) -> tuple[Any, Any]:
        """The sequences, and their targets or `None`. Ranks tell the forms apart."""
        if isinstance(data, str | os.PathLike):
            data = self._read(os.fspath(data))
        if hasattr(data, "keys"):
            arrays = {str(key).casefold(): data[key] for key in data}
            targets = arrays.pop("targets", None)
            if len(arrays) != 1:
                raise UsageError(
                    f"{name} should hold one array of shape {self._shape} besides 'targets', and holds "
                    f"{len(arrays)}"
                )
            return *arrays.values(), targets
        if not (isinstance(data, tuple | list) and data):
            return data, None
        is_pair = len(data) == 2 and self._stacked(data[0]).ndim == len(self.axes)
        # Two examples of tokens may look like a pair too.
        if not (is_pair and isinstance(data, tuple)) and all(map(self._is_example, data)):
            return [inputs for inputs, _ in data], [targets for _, targets in data]
        return (data[0], data[1]) if is_pair else (data, None)

    def _is_example(self, row: Any) -> bool:
        return (
            isinstance(row, tuple | list) and len(row) == 2 and as_numbers(row[0]).ndim == len(self.axes) - 1
        )


def held_out_rng(split: str) -> np.random.Generator:
    return np.random.default_rng({"valid": 1, "test": 2}[split])


def as_numbers(values: Any) -> np.ndarray:
    """A NaN for what is no array of them."""
    try:
        array = np.asarray(values.tolist() if isinstance(values, pd.Series) else values)
    except ValueError:  # Its rows differ in length.
        return np.array(np.nan)
    return array.astype(np.float32, copy=False) if array.dtype.kind in "biuf" else np.array(np.nan)
