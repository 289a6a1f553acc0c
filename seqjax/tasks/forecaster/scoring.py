"""A task's forecasts, their conformal prediction intervals, and their metrics beside the baselines'."""

import collections
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from seqjax.cells.base import Params
from seqjax.data.series.scaling import Scale
from seqjax.memory import check_fits
from seqjax.models.filters import StateSpace
from seqjax.models.forecaster import window_statistics
from seqjax.tasks.forecaster.windows import Split, Steps
from seqjax.training.devices import in_float64
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics

if TYPE_CHECKING:
    from seqjax.tasks.forecaster.task import Task

_BATCH_ELEMENTS, _MAX_BATCH_SIZE = 2**19, 256
_MAX_CALIBRATION_ERRORS = 2**21
_CALIBRATION_TRAINING_WINDOWS = 512
# In the training split's standard deviations. A flat history is no promise of a flat future.
_MIN_SCALE = 0.25


@jax.jit
def history_scale(past: jax.Array) -> jax.Array:
    """`[B, 1, targets]`: the unit of the intervals' widths."""
    return jnp.hypot(window_statistics(past)[1], _MIN_SCALE)


def forecasts(task: "Task", params: Params, steps: Steps, origins: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """Some origins at a time, their forecasts, the scale that intervals follow, and their past targets."""
    config, columns = task.config, sum(array.shape[1] for array in steps.inputs)
    size = min(max(1, _BATCH_ELEMENTS // (sum(config.window) * columns)), _MAX_BATCH_SIZE, len(origins))
    parts = [origins[start : start + size] for start in range(0, len(origins), size)]
    if task.takes_steps:
        batches = map_batches(
            task.compiled, None, params, parts, lambda part: (steps.windows(np.resize(part, size), config),)
        )
    else:
        batches = _classic_forecasts(task, params, steps, parts)
    for part, found in batches:
        past = steps.inputs.targets[steps.history(part, config.window[0], config.season)]
        found = task.preprocessor.bounded(
            np.asarray(found, np.float64)[: len(part)], steps.scale_at(part), past
        )
        yield part, found, np.asarray(history_scale(past.astype(np.float32))), past


def check_states(model: Any, steps: Steps) -> None:
    """The Kalman filter keeps its states for every step of every series."""
    if isinstance(model, StateSpace):
        count, targets = steps.inputs.targets.shape
        size = 8 * model.size * 2 ** count.bit_length() * targets
        what = f"the states of {targets:,} series over {count:,} steps"
        check_fits(size, what, "--hidden_size, or give fewer rows or --target_columns")


def widths_of(state: Any, horizon: int) -> np.ndarray:
    """`[horizon, targets]`: the intervals' half-widths, in units of the history's scale."""
    return np.asarray(state["interval_widths"], np.float64).reshape(horizon, -1)


def fit_widths(task: "Task", params: Params, train: Split, valid: Split) -> np.ndarray:
    """Training's errors give their growth over the horizon, and validation's a factor for each target."""
    horizon = task.config.window[1]
    limit = max(1, _MAX_CALIBRATION_ERRORS // (horizon * len(task.preprocessor.targets)))

    def scaled_errors(split: Split, limit: int) -> np.ndarray:
        parts = forecasts(task, params, split.steps, split.thinned(limit).origins)
        return np.concatenate(
            [np.abs(found - split.future_targets(at, horizon)) / scale for at, found, scale, _ in parts]
        )

    errors = scaled_errors(train, min(limit, _CALIBRATION_TRAINING_WINDOWS))
    growth = np.nansum(errors, 0) / np.maximum(1, np.sum(~np.isnan(errors), 0))
    growth = np.maximum(growth, 0.1 * growth.mean(0)) + 1e-12
    factors = []
    for both in zip((scaled_errors(valid, limit) / growth).T, (errors / growth).T, strict=True):
        ratios = next((found for each in both if (found := each[~np.isnan(each)]).size), np.ones(1))
        # The rank of split conformal prediction, which allows for a small sample.
        rank = min(len(ratios), int(np.ceil((len(ratios) + 1) * task.config.coverage)))
        factors.append(np.partition(ratios, rank - 1)[rank - 1])
    # A little more, so that rounding cannot leave out the very error that set the factor.
    return (growth * factors * 1.0001).astype(np.float32).ravel()


def score(
    task: "Task", params: Params, state: Any, split: Split, baselines: bool = False, coverage: bool = False
) -> Metrics:
    """Means over every window, step and target whose true value is known."""
    sums: dict[str, float] = collections.defaultdict(float)
    horizon, has_ids, count = task.config.window[1], task.preprocessor.has_ids, 0
    seasons = {"last_value": 1, "seasonal_naive": task.config.season or 1} if baselines else {}
    repeated = {name: _latest_by_phase(split.steps, season) for name, season in seasons.items()}
    for origins, found, scale, past in forecasts(task, params, split.steps, split.origins):
        true, units = split.future_targets(origins, horizon), split.steps.scale_at(origins)
        terms, reach = _errors(found, true, units, has_ids), widths_of(state, horizon) * scale
        terms |= {"mse_original": terms["mse"] * units.std**2, "mae_original": terms["mae"] * units.std}
        lower = task.preprocessor.bounded(found - reach, units, past)
        if coverage:
            terms["coverage"] = (np.abs(found - true) <= reach) & ((true >= lower) | np.isclose(true, lower))
        terms["interval_width"] = units.standardised(found + reach) - units.standardised(lower)
        for name, season in seasons.items():
            guesses = repeated[name][origins[:, None] + np.arange(horizon) % season]
            last = np.nan_to_num(repeated["last_value"][origins, None])
            errors = _errors(np.where(np.isnan(guesses), last, guesses), true, units, has_ids)
            terms |= {f"{name}_{metric}": term for metric, term in errors.items()}
        known = ~np.isnan(true)
        for name, term in terms.items():
            sums[name] += float(np.sum(term, where=known))
        count += int(known.sum())
    return {name: total / count for name, total in {"loss": sums["mse"], **sums}.items()}


def _errors(found: np.ndarray, true: np.ndarray, units: Scale, smape: bool) -> dict[str, np.ndarray]:
    errors = np.abs(units.standardised(found) - units.standardised(true))
    terms = {"mse": errors**2, "mae": errors}
    if smape:
        # A forecast of 0 for a 0 is no error, whatever rounding has left of either.
        sizes = (np.abs(units.decode(found)) + np.abs(units.decode(true))) / units.std
        terms["smape"] = 200 * errors / np.maximum(sizes, 1e-9)
    return terms


def _latest_by_phase(steps: Steps, season: int) -> np.ndarray:
    """For each step, the latest value a whole number of seasons before it, if there is one."""
    series = np.repeat(np.arange(len(steps.starts) - 1), np.diff(steps.starts))
    phases = series * season + np.arange(len(series)) % season
    return pd.DataFrame(steps.inputs.targets).groupby(phases).shift().groupby(phases).ffill().to_numpy()


def _classic_forecasts(task: "Task", params: Params, steps: Steps, parts: list[np.ndarray]) -> Iterator[Any]:
    """A filter remembers each series from its start."""
    check_states(model := task.model, steps)
    filtered = []
    for values in steps.targets_by_series():
        # To a power of two, so that few lengths are compiled.
        padding = [(0, 2 ** len(values).bit_length() - len(values)), (0, 0)]
        padded = np.pad(values, padding, constant_values=np.nan)
        filtered.append(_in_float64(model, "states", params, padded[None])[0, : len(values)])
    states = np.concatenate(filtered)
    for part in parts:
        latest = states[steps.history(np.resize(part, len(parts[0])), model.memory, task.config.season)]
        yield part, _in_float64(model, "forecast", params, latest)


def _in_float64(model: Any, method: str, params: Params, inputs: np.ndarray) -> np.ndarray:
    with in_float64():
        return np.asarray(_call(model, method, params, inputs))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call(model: Any, method: str, params: Params, inputs: jax.Array) -> jax.Array:
    return getattr(model, method)(params, inputs)
