"""A forecaster's conformal prediction intervals, and its metrics beside the naive baselines'."""

import collections
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

from seqjax.cells.base import Params
from seqjax.models.forecaster import Inputs, window_statistics
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.model import Model, forecasts
from seqjax.tasks.forecaster.preprocessor import Preprocessor, windows
from seqjax.tasks.forecaster.splits import Split
from seqjax.training.task import Metrics

_MAX_CALIBRATION_ERRORS = 2**21
_CALIBRATION_TRAINING_WINDOWS = 512
# In the training split's standard deviations. A flat history is no promise of a flat future.
_MIN_SCALE = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    config: Config
    preprocessor: Preprocessor
    model: Model

    def forecasts(
        self, params: Params, steps: Inputs, origins: np.ndarray
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Some origins, their forecasts, and the scale of their history, which their intervals follow."""
        for part, found in forecasts(self.model, params, steps, origins, self.config):
            _, scale = _statistics(windows(steps, part, self.config.window[0]).targets)
            yield part, found, np.hypot(scale, _MIN_SCALE)

    def widths(self, params: Params) -> np.ndarray:
        """`[horizon, targets]`: the intervals' half-widths, in units of the history's scale."""
        return np.asarray(params["interval_widths"], np.float64).reshape(self.config.window[1], -1)

    def fit_widths(self, params: Params, train: Split, valid: Split) -> np.ndarray:
        """Training's errors give their growth over the horizon, and validation's a factor for each target."""
        limit = max(1, _MAX_CALIBRATION_ERRORS // (self.config.window[1] * len(self.preprocessor.targets)))
        errors = self._scaled_errors(params, train, min(limit, _CALIBRATION_TRAINING_WINDOWS))
        growth = np.nansum(errors, 0) / np.maximum(1, np.sum(~np.isnan(errors), 0))
        growth = np.maximum(growth, 0.1 * growth.mean(0)) + 1e-12
        factors = []
        for held_out, trained in zip(
            (self._scaled_errors(params, valid, limit) / growth).T, (errors / growth).T, strict=True
        ):
            ratios = next(
                (found for each in (held_out, trained) if (found := each[~np.isnan(each)]).size), np.ones(1)
            )
            # The rank of split conformal prediction, which allows for a small sample.
            rank = min(len(ratios), int(np.ceil((len(ratios) + 1) * self.config.coverage)))
            factors.append(np.partition(ratios, rank - 1)[rank - 1])
        # A little more, so that rounding cannot leave out the very error that set the factor.
        return (growth * factors * 1.0001).astype(np.float32).ravel()

    def score(self, params: Params, split: Split, baselines: bool = True, coverage: bool = True) -> Metrics:
        """Means over every window, step and target whose true value is known.

        `coverage` is no measurement on rows that fitted the intervals.
        """
        sums: dict[str, float] = collections.defaultdict(float)
        std, widths, horizon, count = (
            self.preprocessor.target_scale.std,
            self.widths(params),
            self.config.window[1],
            0,
        )
        seasons = {"last_value": 1, "seasonal_naive": self.config.season or 1} if baselines else {}
        repeated = {name: _latest_by_phase(split.steps.targets, season) for name, season in seasons.items()}
        for origins, found, scale in self.forecasts(params, split.steps, split.origins):
            true = split.future_targets(origins, horizon)
            errors, known = np.abs(found - true), ~np.isnan(true)
            terms = {
                "mse": errors**2,
                "mae": errors,
                "mse_original": (errors * std) ** 2,
                "mae_original": errors * std,
            }
            if coverage:
                terms["coverage"] = errors <= widths * scale
            terms["interval_width"] = 2 * widths * scale
            for name, season in seasons.items():
                guesses = repeated[name][origins[:, None] + np.arange(horizon) % season]
                last = np.nan_to_num(repeated["last_value"][origins, None])
                errors = np.abs(np.where(np.isnan(guesses), last, guesses) - true)
                terms |= {f"{name}_mse": errors**2, f"{name}_mae": errors}
            for name, term in terms.items():
                sums[name] += float(np.sum(term, where=known))
            count += int(known.sum())
        return {name: total / count for name, total in {"loss": sums["mse"], **sums}.items()}

    def _scaled_errors(self, params: Params, split: Split, limit: int) -> np.ndarray:
        parts = self.forecasts(params, split.steps, split.spread_origins(limit))
        horizon = self.config.window[1]
        return np.concatenate(
            [np.abs(found - split.future_targets(at, horizon)) / scale for at, found, scale in parts]
        )


_statistics = jax.jit(window_statistics)


def _latest_by_phase(values: np.ndarray, season: int) -> np.ndarray:
    """For each step, the latest value a whole number of seasons before it, if there is one."""
    earlier = pd.DataFrame(values).shift(season)
    return earlier.groupby(np.arange(len(values)) % season).ffill().to_numpy()
