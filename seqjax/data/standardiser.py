"""Standardising columns of numbers."""

import dataclasses
from typing import Self

import numpy as np

# Standardised values are clipped to this.
_MAX_Z_SCORE = 100.0


@dataclasses.dataclass(frozen=True, eq=False)
class Standardiser:
    """Shifts and scales each column. NaN is left out of the fit, and becomes the mean."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        present = ~np.isnan(values)
        count = np.maximum(present.sum(axis=0), 1)
        mean = values.sum(axis=0, where=present, dtype=np.float64) / count
        std = np.sqrt(np.square(values - mean).sum(axis=0, where=present) / count)
        # In a constant column, the deviation is the mean's rounding error.
        return cls(mean, np.where(std > 1e-12 * np.abs(mean), std, 1.0))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        scaled = np.nan_to_num((values - self.mean) / self.std)
        return scaled.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)
