"""Standardising columns of numbers."""

import dataclasses
from typing import Any, Self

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

    def __call__(self, values: Any) -> Any:
        """For NumPy's or JAX's arrays."""
        mean, std = (each.reshape(*[1] * (values.ndim - 1), -1) for each in (self.mean, self.std))
        scaled = values.__array_namespace__().nan_to_num((values - mean) / std)
        return scaled.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)
