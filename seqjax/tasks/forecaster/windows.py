"""Series as a model reads them, and the windows that are cut from them."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from seqjax.models.forecaster import Inputs
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.scaling import Scale


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """Series end to end. An origin is the first step to forecast, and may be the one after a series' last."""

    inputs: Inputs  # [steps, columns]
    starts: np.ndarray  # each series' first step, and then the number of steps
    scales: Scale  # [series, targets]

    @classmethod
    def of(cls, series: Sequence[tuple[Inputs, Scale]]) -> Self:
        inputs, scales = zip(*series, strict=True)
        starts = np.cumsum([0, *(len(each.targets) for each in inputs)])
        return cls(
            Inputs(*map(np.concatenate, zip(*inputs, strict=True))),
            starts,
            Scale(*map(np.stack, zip(*scales, strict=True))),
        )

    def targets_by_series(self) -> list[np.ndarray]:
        return np.split(self.inputs.targets, self.starts[1:-1])

    def scale_at(self, origins: np.ndarray) -> Scale:
        """`[origins, 1, targets]`"""
        return Scale(*(each[self._series_of(origins), None] for each in self.scales))

    def history(self, origins: np.ndarray, length: int, season: int | None) -> np.ndarray:
        """The steps before each origin. A series that is too short repeats its first season backwards."""
        first, steps = self.starts[self._series_of(origins), None], origins[:, None] + np.arange(-length, 0)
        if (steps[:, :1] >= first).all():
            return steps
        period = np.minimum(season or 1, origins[:, None] - first)
        return np.where(steps < first, first + (steps - first) % period, steps)

    def windows(self, origins: np.ndarray, config: Config) -> Inputs:
        """Only the future covariates reach into the horizon."""
        past = self.history(origins, config.window[0], config.season)
        ahead = origins[:, None] + np.arange(config.window[1] if config.future_covariates else 0)
        whole = np.concatenate([past, ahead], 1)
        parts = (each[steps] for each, steps in zip(self.inputs, [past] * 3 + [whole] * 2, strict=True))
        return Inputs(*(each.astype(np.float32) if each.dtype.kind == "f" else each for each in parts))

    def _series_of(self, origins: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, origins) - 1
