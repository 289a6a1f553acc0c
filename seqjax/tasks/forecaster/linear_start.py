"""Ridge-regression initialisation of the linear path, so that the network has only the residual to learn."""

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.memory import check_fits
from seqjax.models.forecaster import Forecaster, forward_fill, linear_gain
from seqjax.tasks.forecaster.preprocessor import windows
from seqjax.tasks.forecaster.splits import Split

_MAX_LAGS = 1024
_MAX_VALUES = 2**24
# As a share of an input's mean square.
_RIDGE_PENALTY = 0.1


def check_size(lookback: int, horizon: int) -> None:
    """Two copies of the map are held at once, in float64."""
    check_fits(16 * lookback * horizon, "the linear path", "--lookback or --horizon, or give --nolinear_path")


def with_ridge_regression(params: Params, model: Forecaster, train: Split, lookback: int) -> Params:
    """`params`, with the linear path fitted to the training split, and a network that adds nothing yet."""
    limit = max(1, _MAX_VALUES // ((lookback + model.horizon) * sum(each.shape[1] for each in train.steps)))
    origins = train.spread_origins(limit)
    values, shift, scale = jax.jit(model.normalised)(windows(train.steps, origins, lookback).targets)
    wanted = forward_fill((train.future_targets(origins, model.horizon) - shift) / scale, values[:, -1:])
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
