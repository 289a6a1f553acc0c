"""Standardising labels that are numbers, however huge or tiny."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from seqjax.errors import UsageError

# Fine-tuning keeps the units of a model's outputs while new labels lie within this factor of them.
_MAX_CHANGE = 4.0


@dataclasses.dataclass(frozen=True)
class LabelScale:
    """The training labels' mean and deviation, and those by which the model's outputs are standardised."""

    mean: float
    std: float
    output_mean: float
    output_std: float

    @classmethod
    def fit(cls, labels: np.ndarray, name: str, earlier: Self | None = None) -> Self:
        """`earlier` is that of the run whose weights this one starts from."""
        if labels.min() == labels.max():
            raise UsageError(
                f"every training row of {name} has the label {labels[0]:g}, so there is nothing to learn"
            )
        mean = exact_mean(labels)
        std = rms(labels - mean)
        if earlier:
            spread, shift = std / earlier.output_std, abs(mean - earlier.output_mean) / earlier.output_std
            if spread > 1 / _MAX_CHANGE and max(spread, shift) < _MAX_CHANGE:
                return dataclasses.replace(earlier, mean=mean, std=std)
        return cls(mean, std, mean, std)

    def standardised(self, labels: np.ndarray) -> np.ndarray:
        return (labels - self.output_mean) / self.output_std

    def restored(self, outputs: Any) -> Any:
        return self.output_mean + self.output_std * outputs


def exact_mean(values: np.ndarray) -> float:
    """From an exact sum, and without rounding for values that are all alike."""
    return min(max(math.fsum(values) / len(values), float(values.min())), float(values.max()))


def rms(values: np.ndarray) -> float:
    """Scaled first, since the squares of huge or tiny numbers are out of range."""
    largest = float(np.abs(values).max())
    return largest and largest * math.sqrt(exact_mean((values / largest) ** 2))
