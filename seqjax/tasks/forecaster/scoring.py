"""A forecaster's conformal prediction intervals, and its metrics beside the naive baselines'."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

from seqjax.cells.base import Params
from seqjax.models.forecaster import window_statistics
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.model import Model, forecasts
from seqjax.tasks.forecaster.preprocessor import Preprocessor
from seqjax.tasks.forecaster.scaling import Scale
from seqjax.tasks.forecaster.splits import Split
from seqjax.tasks.forecaster.windows import Steps
from seqjax.training.metrics import Metrics

_MAX_CALIBRATION_ERRORS = 2**21
_CALIBRATION_TRAINING_WINDOWS = 512
# In the training split's standard deviations. A flat history is no promise of a flat future.
_MIN_SCALE = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    config: Config
    preprocessor: Preprocessor
    model: Model
    state: Any

    def forecasts(
        self, params: Params, steps: Steps, origins: np.ndarray
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Some origins, their forecasts, and the scale of their history, which their intervals follow."""
        for part, found in forecasts(self.model, params, steps, origins, self.config):
            past = steps.inputs.targets[steps.history(part, self.config.window[0], self.config.season)]
            _, scale = _statistics(past.astype(np.float32))
            yield part, self.bounded(found, steps.scale_at(part)), np.hypot(scale, _MIN_SCALE)

    def bounded(self, found: np.ndarray, units: Scale) -> np.ndarray:
        """With 0 in place of negative values, for targets such as counts."""
        if not any(nonnegative := self.preprocessor.nonnegative):
            return found
        return np.maximum(found, np.where(nonnegative, units.encode(np.zeros(())), -np.inf))

    def widths(self) -> np.ndarray:
        """`[horizon, targets]`: the intervals' half-widths, in units of the history's scale."""
        return np.asarray(self.state["interval_widths"], np.float64).reshape(self.config.window[1], -1)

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
        widths, horizon, count = self.widths(), self.config.window[1], 0
        seasons = {"last_value": 1, "seasonal_naive": self.config.season or 1} if baselines else {}
        repeated = {name: _latest_by_phase(split.steps, season) for name, season in seasons.items()}
        for origins, found, scale in self.forecasts(params, split.steps, split.origins):
            true, units = split.future_targets(origins, horizon), split.steps.scale_at(origins)
            terms, known, reach = self._errors(found, true, units), ~np.isnan(true), widths * scale
            terms["mse_original"], terms["mae_original"] = (
                terms["mse"] * units.std**2,
                terms["mae"] * units.std,
            )
            if coverage:
                terms["coverage"] = np.abs(found - true) <= reach
            lower = self.bounded(found - reach, units)
            terms["interval_width"] = units.standardised(found + reach) - units.standardised(lower)
            for name, season in seasons.items():
                guesses = repeated[name][origins[:, None] + np.arange(horizon) % season]
                last = np.nan_to_num(repeated["last_value"][origins, None])
                errors = self._errors(np.where(np.isnan(guesses), last, guesses), true, units)
                terms |= {f"{name}_{metric}": term for metric, term in errors.items()}
            for name, term in terms.items():
                sums[name] += float(np.sum(term, where=known))
            count += int(known.sum())
        return {name: total / count for name, total in {"loss": sums["mse"], **sums}.items()}

    def _errors(self, found: np.ndarray, true: np.ndarray, units: Scale) -> dict[str, np.ndarray]:
        errors = np.abs(units.standardised(found) - units.standardised(true))
        terms = {"mse": errors**2, "mae": errors}
        if self.preprocessor.has_ids:
            # A forecast of 0 for a 0 is no error, whatever rounding has left of either.
            sizes = (np.abs(units.decode(found)) + np.abs(units.decode(true))) / units.std
            terms["smape"] = 200 * errors / np.maximum(sizes, 1e-9)
        return terms

    def _scaled_errors(self, params: Params, split: Split, limit: int) -> np.ndarray:
        parts = self.forecasts(params, split.steps, split.thinned(limit).origins)
        horizon = self.config.window[1]
        return np.concatenate(
            [np.abs(found - split.future_targets(at, horizon)) / scale for at, found, scale in parts]
        )


_statistics = jax.jit(window_statistics)


def _latest_by_phase(steps: Steps, season: int) -> np.ndarray:
    """For each step, the latest value a whole number of seasons before it, if there is one."""
    series = np.repeat(np.arange(len(steps.starts) - 1), np.diff(steps.starts))
    phases = series * season + np.arange(len(series)) % season
    return pd.DataFrame(steps.inputs.targets).groupby(phases).shift().groupby(phases).ffill().to_numpy()
