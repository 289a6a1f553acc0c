"""The minimal GRU. It needs nothing of seqjax but `Cell`, so it may be copied as a start."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell


class Params(NamedTuple):
    """The gate z, then the candidate g."""

    w_input: jax.Array  # [D, 2H]
    bias: jax.Array  # [2H]


@dataclasses.dataclass(frozen=True)
class MinGRU(Cell):
    """The minGRU of Feng et al. (2024). Its gate does not see the carry, so the carry's update is linear.

    z = σ(b_z + U_z x)
    h = (1 − z) ⊙ h₋₁ + z ⊙ (b_g + U_g x)
    """

    hidden_size: int

    def init(self, key: jax.Array, input_size: int) -> Params:
        w_input = jax.nn.initializers.lecun_uniform()(key, (input_size, 2 * self.hidden_size), jnp.float32)
        return Params(w_input, jnp.zeros(2 * self.hidden_size, jnp.float32))

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> jax.Array:
        return jnp.zeros((*batch_shape, self.hidden_size), params.bias.dtype)

    def project(self, params: Params, x: jax.Array) -> jax.Array:
        preactivations = x @ params.w_input
        return preactivations + jnp.broadcast_to(params.bias, preactivations.shape)

    def linear_form(self, params: Params, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        z, g = jnp.split(projected, 2, axis=-1)
        gate = jax.nn.sigmoid(z)
        return 1 - gate, gate * g

    def step(self, params: Params, carry: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        decay, drive = self.linear_form(params, projected)
        h = decay * carry + drive
        return h, h

    def gates(self, params: Params, carry: jax.Array, projected: jax.Array) -> dict[str, jax.Array]:
        return {"update": jax.nn.sigmoid(projected[..., : self.hidden_size])}
