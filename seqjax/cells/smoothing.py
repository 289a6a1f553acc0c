"""Simple exponential smoothing."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell


class SmoothingParams(NamedTuple):
    alpha: jax.Array  # [H]


class SmoothingCarry(NamedTuple):
    level: jax.Array  # [..., H]
    started: jax.Array  # [..., H]: 1 after a series' first value


@dataclasses.dataclass(frozen=True)
class ExponentialSmoothing(Cell):
    """Smooths each of `hidden_size` series. The output is the forecast of every later value.

        h = α x + (1 − α) h₋₁

    A series starts at its first value, and NaN leaves it as it is.
    """

    hidden_size: int

    def init(self, key: jax.Array, input_size: int) -> SmoothingParams:
        if input_size != self.hidden_size:
            raise ValueError(
                f"the input has {input_size} features; expected {self.hidden_size}, the hidden_size"
            )
        return SmoothingParams(jnp.full(self.hidden_size, 0.5, jnp.float32))

    def initial_carry(self, params: SmoothingParams, batch_shape: tuple[int, ...] = ()) -> SmoothingCarry:
        shape, dtype = (*batch_shape, self.hidden_size), jnp.result_type(params.alpha)
        return SmoothingCarry(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def project(self, params: SmoothingParams, x: jax.Array) -> jax.Array:
        return x

    def step(
        self, params: SmoothingParams, carry: SmoothingCarry, projected: jax.Array
    ) -> tuple[SmoothingCarry, jax.Array]:
        seen = ~jnp.isnan(projected)
        alpha = jnp.where(carry.started > 0, jnp.broadcast_to(params.alpha, projected.shape), 1)
        level = carry.level + alpha * (jnp.where(seen, projected, carry.level) - carry.level)
        return SmoothingCarry(level, jnp.where(seen, 1, carry.started)), level
