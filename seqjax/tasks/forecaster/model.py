"""The model that a run's settings describe, and its forecasts."""

import functools
from collections.abc import Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.memory import check_fits
from seqjax.models.autoregression import Autoregression
from seqjax.models.filters import Smoothing, StateSpace
from seqjax.models.forecaster import Forecaster, Inputs
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.preprocessor import Preprocessor
from seqjax.tasks.forecaster.windows import Steps
from seqjax.training.devices import in_float64
from seqjax.training.evaluation import map_batches

Classic: TypeAlias = Autoregression | Smoothing | StateSpace
Model: TypeAlias = Forecaster | Classic

_BATCH_ELEMENTS = 2**19
_MAX_BATCH_SIZE = 256


def make_model(config: Config, preprocessor: Preprocessor) -> Model:
    assert config.horizon and config.season
    if config.model == "ses":
        return Smoothing(config.horizon)
    if config.model == "ar":
        assert config.order
        return Autoregression(config.order, config.horizon)
    if config.model == "kalman":
        assert config.hidden_size
        return StateSpace(config.hidden_size, config.horizon, config.season)
    assert config.patch_length
    counts = {name: len(known) for name, known in preprocessor.categories.items()}
    return Forecaster(
        stack=config.make_stack(config.make_cells(), config.dropout),
        horizon=config.horizon,
        patch_length=config.patch_length,
        embedding_size=config.embedding_size,
        normalization=config.normalization,
        rescale=config.rescale,
        stepwise=config.decoding == "stepwise",
        linear_path=config.linear_path,
        mix_targets=config.mix_targets,
        category_counts=tuple(counts[name] for name in counts if name not in preprocessor.future),
        future_category_counts=tuple(counts[name] for name in counts if name in preprocessor.future),
        dropout=config.dropout,
        implementation=config.implementation,
        dtype=config.dtype,
    )


def check_states(model: Model, steps: Steps) -> None:
    """The Kalman filter keeps its states for every step of every series."""
    if isinstance(model, StateSpace):
        count, targets = steps.inputs.targets.shape
        size = 8 * model.size * 2 ** count.bit_length() * targets
        what = f"the states of {targets:,} series over {count:,} steps"
        check_fits(size, what, "--hidden_size, or give fewer rows or --target_columns")


def init_params(model: Forecaster, preprocessor: Preprocessor, config: Config, key: jax.Array) -> Params:
    (lookback, horizon), known = config.window, len({*preprocessor.covariates} & {*preprocessor.future})
    inputs = Inputs(
        jnp.zeros((1, lookback, len(preprocessor.targets)), jnp.float32),
        jnp.zeros((1, lookback, len(preprocessor.covariates) - known), jnp.float32),
        jnp.zeros((1, lookback, len(model.category_counts)), jnp.int32),
        jnp.zeros((1, lookback + horizon, known), jnp.float32),
        jnp.zeros((1, lookback + horizon, len(model.future_category_counts)), jnp.int32),
    )
    return model.init(key, inputs)["params"]


def apply(model: Model, params: Params, inputs: Inputs) -> jax.Array:
    """From windows to `[B, horizon, targets]`."""
    if isinstance(model, Forecaster):
        return jnp.asarray(model.apply({"params": params}, inputs))
    params = jax.tree.map(jnp.asarray, params)
    return model.forecast(params, model.states(params, jnp.asarray(inputs.targets))[:, -model.memory :])


def forecasts(
    model: Model, params: Params, steps: Steps, origins: np.ndarray, config: Config
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of the origins at a time, with their forecasts. A filter remembers the series from its start."""
    size = max(1, _BATCH_ELEMENTS // (sum(config.window) * sum(array.shape[1] for array in steps.inputs)))
    size = min(size, _MAX_BATCH_SIZE, len(origins))
    parts = [origins[start : start + size] for start in range(0, len(origins), size)]
    if isinstance(model, Forecaster):
        found = map_batches(
            _apply, model, params, parts, lambda part: (steps.windows(np.resize(part, size), config),)
        )
        yield from ((part, np.asarray(values, np.float64)[: len(part)]) for part, values in found)
        return
    check_states(model, steps)
    states = np.concatenate([_filtered(model, params, each) for each in steps.targets_by_series()])
    for part in parts:
        latest = states[steps.history(np.resize(part, size), model.memory, config.season)]
        with in_float64():
            values = np.asarray(_forecast(model, params, latest))
        yield part, values[: len(part)]


def _filtered(model: Classic, params: Params, values: np.ndarray) -> np.ndarray:
    # To a power of two, so that few lengths are compiled.
    padded = np.pad(
        values, [(0, 2 ** len(values).bit_length() - len(values)), (0, 0)], constant_values=np.nan
    )
    with in_float64():
        return np.asarray(_states(model, params, padded[None]))[0, : len(values)]


_apply = jax.jit(apply, static_argnames="model")


@functools.partial(jax.jit, static_argnames="model")
def _states(model: Classic, params: Params, values: jax.Array) -> jax.Array:
    return model.states(params, values)


@functools.partial(jax.jit, static_argnames="model")
def _forecast(model: Classic, params: Params, states: jax.Array) -> jax.Array:
    return model.forecast(params, states)
