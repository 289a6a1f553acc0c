"""AR(p): each value is a constant plus a weighted sum of the p before it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.models.forecaster import forward_fill

_CHUNK_ELEMENTS = 2**22
_MIN_ROWS_PER_WEIGHT = 5


@dataclasses.dataclass(frozen=True)
class Autoregression:
    order: int
    horizon: int

    def fit(self, series: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """For each column of series `[T, C]`, by least squares. The weights start with the last value's."""
        # As in a forecast, a series starts from its mean, which is 0.
        values = np.concatenate(series)
        firsts = np.cumsum([0, *map(len, series[:-1])])
        started = values.copy()
        started[firsts] = np.nan_to_num(values[firsts])
        known = np.asarray(forward_fill(jnp.asarray(started)[None]))[0]
        # No run of steps may span two series.
        inside = np.concatenate([np.arange(len(each)) for each in series])[self.order :] >= self.order
        if not inside.any():
            raise UsageError(f"--order={self.order}: no series has more training steps than that")
        solutions = np.stack([self._solve(*pair, inside) for pair in zip(values.T, known.T, strict=True)])
        return {"constant": solutions[:, 0], "weights": solutions[:, :0:-1]}

    def states(self, params: Params, values: jax.Array) -> jax.Array:
        """What each step of `[B, T, C]` adds to the past."""
        return forward_fill(values)

    @property
    def memory(self) -> int:
        """The last states that `forecast` needs."""
        return self.order

    def forecast(self, params: Params, states: jax.Array) -> jax.Array:
        """`[B, horizon, C]`, with each forecast fed back in."""

        def step(lags: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            value = params["constant"][None] + jnp.sum(lags * params["weights"][None], -1)
            return jnp.concatenate([value[..., None], lags[..., :-1]], -1), value

        return jax.lax.scan(step, states[:, ::-1].swapaxes(1, 2), length=self.horizon)[1].swapaxes(0, 1)

    def _solve(self, values: np.ndarray, known: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """From the runs of steps that miss no value or, if they are too few, with the gaps filled."""
        size, missing = self.order + 1, np.append(0, np.cumsum(np.isnan(values)))
        rows = np.flatnonzero(inside & (missing[size:] == missing[:-size]))
        if len(rows) < _MIN_ROWS_PER_WEIGHT * size:
            rows = np.flatnonzero(inside & ~np.isnan(values[self.order :]))
        runs, products = np.lib.stride_tricks.sliding_window_view(known, size), np.zeros((size + 1, size + 1))
        for part in np.array_split(rows, 1 + len(rows) * size // _CHUNK_ELEMENTS):
            block = np.column_stack([np.ones(len(part)), runs[part]])
            products += block.T @ block
        return np.linalg.lstsq(products[:-1, :-1], products[:-1, -1], rcond=1e-12)[0]
