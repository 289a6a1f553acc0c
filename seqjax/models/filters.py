"""Forecasts by exponential smoothing and by the Kalman filter, each fitted to every target by itself."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, signal

from seqjax.cells.base import Params
from seqjax.cells.kalman import KalmanFilter, KalmanParams
from seqjax.cells.smoothing import ExponentialSmoothing, SmoothingParams
from seqjax.scan import unroll

MAX_LIKELIHOOD_STEPS = 4096
# Of many series, so many fit the few parameters that they share.
MAX_FITTED_SERIES = 32

_log = logging.getLogger(__name__)

_MAX_ITERATIONS = 100
_INITIAL_VARIANCE = 10.0
_SLOPE_UNIT = 0.01
# The likelihood is far more sensitive to a cycle's angle than to the other parameters.
_ANGLE_GAIN = 100.0


@dataclasses.dataclass(frozen=True)
class Smoothing:
    horizon: int
    memory: ClassVar[int] = 1

    def fit(self, series: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The alphas of least squared error a step ahead. It can have several dips, so grids close in."""

        @jax.jit
        def errors(alphas: jax.Array, xs: jax.Array) -> jax.Array:
            def error(alpha: jax.Array) -> jax.Array:
                return jnp.nansum((xs[:, 1:] - self.states({"alpha": alpha}, xs)[:, :-1]) ** 2, (0, 1))

            return jax.lax.map(error, alphas)

        values = _batch(series)
        best, columns = np.full(values.shape[-1], 0.5), np.arange(values.shape[-1])
        for reach in (0.5, 0.05, 0.005, 0.0005):
            grid = np.clip(best + np.linspace(-reach, reach, 21)[:, None], 0, 1)
            best = grid[np.argmin(errors(grid, values), 0), columns]
        return {"alpha": best}

    def states(self, params: Params, values: jax.Array) -> jax.Array:
        return unroll(ExponentialSmoothing(values.shape[-1]), SmoothingParams(params["alpha"]), values)[1]

    def forecast(self, params: Params, states: jax.Array) -> jax.Array:
        return jnp.repeat(states, self.horizon, 1)


@dataclasses.dataclass(frozen=True)
class StateSpace:
    """A series is a sum of parts that each decay and get noise of their own, plus noise in the measurement.

    The first state is a level, and the second its slope. Each further pair is a cycle, and a last odd state
    is a second level. Likelihood fits each part's decay, noise and frequency.
    """

    size: int
    horizon: int
    season: int = 1
    memory: ClassVar[int] = 1

    def fit(self, series: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        @jax.jit
        @jax.value_and_grad
        def loss(free: jax.Array, xs: jax.Array) -> jax.Array:
            cell, matrices = KalmanFilter(self.size), self._matrices(free)
            return -jax.lax.map(lambda x: unroll(cell, matrices, x[:, None])[0].log_likelihood, xs).mean()

        found, bounds = [], np.repeat([(-12, 14), (-18, 6), (0, np.pi * _ANGLE_GAIN)], self.size + 1, 0)
        for index in range(series[0].shape[1]):
            columns = [
                each[: seen[-1] + 1, index]
                for each in series
                if len(seen := np.flatnonzero(~np.isnan(each[:, index])))
            ]
            xs = _batch([each[-MAX_LIKELIHOOD_STEPS:] for each in columns])
            _log.info("Fitting target %d of %d.", index + 1, series[0].shape[1])
            free = optimize.minimize(
                lambda free, xs=xs: jax.device_get(loss(free, xs)),
                self._starting_point(max(columns, key=len)[-MAX_LIKELIHOOD_STEPS:]).ravel(),
                jac=True,
                method="L-BFGS-B",
                bounds=bounds,
                options={"maxiter": _MAX_ITERATIONS},
            ).x
            found.append(self._matrices(free))
        return {name: np.stack(each) for name, *each in zip(KalmanParams._fields, *found, strict=True)}

    def states(self, params: Params, values: jax.Array) -> jax.Array:
        """`[B, T, C, size]`"""

        def filtered(matrices: KalmanParams, xs: jax.Array) -> jax.Array:
            return unroll(KalmanFilter(self.size), matrices, xs[..., None])[1]

        return jax.vmap(filtered, (0, 2), 2)(KalmanParams(*map(params.get, KalmanParams._fields)), values)

    def forecast(self, params: Params, states: jax.Array) -> jax.Array:
        @jax.default_matmul_precision("highest")
        def step(mean: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            value = jnp.einsum("ch,bch->bc", params["observation"][:, 0], mean)
            return jnp.einsum("cij,bcj->bci", params["transition"], mean), value

        return jax.lax.scan(step, states[:, 0], length=self.horizon)[1].swapaxes(0, 1)

    @property
    def _parts(self) -> np.ndarray:
        """For each state, the first state of its part."""
        states = np.arange(self.size)
        return np.where(states < 2, states, states - states % 2)

    def _matrices(self, free: jax.Array) -> KalmanParams:
        """From three rows with a column for each state: decay as a logit, log variance, and angle.

        The last column is the measurement's.
        """
        decay, log_variance, angle = jnp.reshape(free, (3, -1))
        states, parts = np.arange(self.size), self._parts
        first = np.flatnonzero(np.bincount(parts) == 2)
        turn, shrink = (
            jnp.zeros(self.size).at[first].set(angle[first] / _ANGLE_GAIN)[parts],
            jax.nn.sigmoid(decay)[parts],
        )
        transition, sine = jnp.diag(shrink * jnp.cos(turn)), (shrink * jnp.sin(turn))[first]
        transition = transition.at[first, first + 1].set(sine).at[first + 1, first].set(-sine)
        transition = transition.at[0, 1:2].set(_SLOPE_UNIT)
        observation = jnp.asarray((states == parts) & (states != 1), transition.dtype)[None]
        variances = jnp.exp(log_variance)
        return KalmanParams(
            transition,
            observation,
            jnp.diag(variances[parts]),
            variances[-1:],
            _INITIAL_VARIANCE * jnp.eye(self.size),
        )

    def _starting_point(self, xs: np.ndarray) -> np.ndarray:
        """Cycles start at the season, at the strongest other frequency, and at the season's harmonics."""
        known = np.interp(np.arange(len(xs)), np.flatnonzero(~np.isnan(xs)), xs[~np.isnan(xs)])
        frequencies, power = signal.periodogram(known, nfft=8 * len(xs), detrend="linear")
        harmonics = [k / self.season for k in range(1, self.season // 2 + 1)]
        is_new = np.abs(frequencies[:, None] - np.array([0, *harmonics])).min(1) > 2 / len(xs)
        cycles = [*harmonics[:1], frequencies[np.argmax(power * is_new)], *harmonics[1:]]
        cycles += np.linspace(0, 0.5, self.size + 2)[1:-1].tolist()
        change = np.log(np.var(np.diff(known)) + 1e-6)
        start = np.array([[5.0], [change - 6], [0.0]]).repeat(self.size + 1, 1)
        start[1, [0, -1]] = change - 2
        start[2, 2:-1] = 2 * np.pi * _ANGLE_GAIN * np.repeat(cycles, 2)[: max(0, self.size - 2)]
        if self.size > 2 and self.size % 2:
            start[:2, -2] = 0.5, change - 1.5
        return start


def _batch(series: Sequence[np.ndarray]) -> np.ndarray:
    """Some evenly spaced series, padded at their ends with missing values."""
    chosen = series[:: -(-len(series) // MAX_FITTED_SERIES)]
    batch = np.full((len(chosen), max(map(len, chosen)), *chosen[0].shape[1:]), np.nan)
    for row, each in zip(batch, chosen, strict=True):
        row[: len(each)] = each
    return batch
