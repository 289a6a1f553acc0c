"""Ridge-regression initialisation of the linear path, so that the network has only the residual to learn."""

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.memory import check_fits
from seqjax.models.forecaster import Forecaster, Inputs, features, forward_fill, linear_gain

_MAX_LAGS = 1024
_MAX_VALUES, _MAX_WINDOWS = 2**24, 2**14
# As a share of an input's mean square.
_RIDGE_PENALTY, _EFFECTS_PENALTY = 0.1, 0.001


def check_size(lookback: int, horizon: int) -> None:
    """Two copies of the map are held at once, in float64."""
    check_fits(16 * lookback * horizon, "the linear path", "--lookback or --horizon, or give --nolinear_path")


def most_windows(steps: int, columns: int) -> int:
    """How many to fit on, if each has so many steps with its horizon."""
    return min(max(1, _MAX_VALUES // (steps * columns)), _MAX_WINDOWS)


def with_ridge_regression(
    params: Params, model: Forecaster, inputs: Inputs, future: np.ndarray, season: int
) -> Params:
    """`params`, with the linear path fitted to these windows, and a network that adds nothing yet."""
    past, lookback = inputs.targets, inputs.targets.shape[1]
    if "effects" in params:
        kernel, effects = _effects(params, inputs, future, min(season, lookback))
        params = {
            **params,
            "effects": {"kernel": kernel},
            "decoder_head": np.zeros_like(params["decoder_head"]),
        }
        past, future = past - effects[:, :lookback], future - effects[:, lookback:]
    values, shift, scale = jax.jit(model.normalised)(past)
    wanted = forward_fill((future - shift) / scale, values[:, -1:])
    xs, ys = (
        np.asarray(each, np.float64).swapaxes(1, 2).reshape(-1, each.shape[1])
        for each in (values[:, -_MAX_LAGS:], wanted)
    )
    xs -= (centre := xs.mean(0))
    products = xs.T @ xs
    products += (_RIDGE_PENALTY * products.diagonal().mean() + 1e-6) * np.eye(len(products))
    weights = np.linalg.solve(products, xs.T @ ys)
    kernel = np.pad(weights, [(lookback - len(weights), 0), (0, 0)]) / linear_gain(lookback)
    linear = {"kernel": kernel, "bias": (ys.mean(0) - centre @ weights) / linear_gain(lookback)}
    silent = {name: np.zeros_like(params[name]) for name in ("head", "head_bias")}
    return {**params, **silent, "linear": jax.tree.map(lambda each: each.astype(np.float32), linear)}


def _effects(params: Params, inputs: Inputs, future: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
    """The future covariates' weights and effects. Changes over a season cancel that and the level."""
    tables = [params[f"future_category_{index}"] for index in range(inputs.future_categories.shape[-1])]
    known = np.asarray(features(inputs.future_covariates, inputs.future_categories, tables))
    xs, ys = (each[:, lag:] - each[:, :-lag] for each in (known, np.concatenate([inputs.targets, future], 1)))
    weights = []
    for changes in np.moveaxis(ys, -1, 0):
        rows = xs[usable := ~np.isnan(changes)].astype(np.float64)
        rows -= rows.sum(0) / max(1, len(rows))
        products = rows.T @ rows + (_EFFECTS_PENALTY * len(rows) + 1) * np.eye(rows.shape[1])
        weights.append(np.linalg.solve(products, rows.T @ changes[usable]))
    kernel = np.stack(weights, 1).astype(np.float32)
    return kernel, known @ kernel
