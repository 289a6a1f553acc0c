"""The gated recurrent unit."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.gates import GatedCell, init_gates
from seqjax.cells.parts import add_bias
from seqjax.cells.shapes import check_switch


class GRUParams(NamedTuple):
    """Gates in the order r, z, g."""

    w_input: jax.Array  # [D, 3H]
    w_hidden: jax.Array  # [H, 3H]
    bias: jax.Array  # [3H]
    hidden_bias: jax.Array | None = None  # [H]: b_hg, which only `reset_after` has


@dataclasses.dataclass(frozen=True)
class GRU(GatedCell):
    """The gated recurrent unit of Cho et al. (2014).

        r = σ(b_r + W_r h₋₁ + U_r x)
        z = σ(b_z + W_z h₋₁ + U_z x)
        g = tanh(b_g + W_g (r ⊙ h₋₁) + U_g x)
        h = z ⊙ h₋₁ + (1 − z) ⊙ g

    `reset_after=True` gives the form of PyTorch, cuDNN and Flax Linen, which is a different function:

        g = tanh(b_g + r ⊙ (W_g h₋₁ + b_hg) + U_g x)
    """

    reset_after: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_switch("reset_after", self.reset_after)

    def init(self, key: jax.Array, input_size: int) -> GRUParams:
        gates = init_gates(key, input_size, self.hidden_size, gates=3)
        return GRUParams(*gates, jnp.zeros(self.hidden_size, jnp.float32) if self.reset_after else None)

    def step(self, params: GRUParams, carry: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        x_r, x_z, x_g = jnp.split(projected, 3, axis=-1)
        if self.reset_after:
            assert params.hidden_bias is not None
            h_r, h_z, h_g = jnp.split(self._matmul(carry, params.w_hidden), 3, axis=-1)
            recurrent_term = jax.nn.sigmoid(x_r + h_r) * add_bias(h_g, params.hidden_bias)
        else:
            w_gates, w_g = jnp.split(params.w_hidden, [2 * self.hidden_size], axis=-1)
            h_r, h_z = jnp.split(self._matmul(carry, w_gates), 2, axis=-1)
            recurrent_term = self._matmul(jax.nn.sigmoid(x_r + h_r) * carry, w_g)
        z = jax.nn.sigmoid(x_z + h_z)
        h = z * carry + (1 - z) * jnp.tanh(x_g + recurrent_term)
        return h, h

    def gates(self, params: GRUParams, carry: jax.Array, projected: jax.Array) -> dict[str, jax.Array]:
        r, z, _ = jnp.split(jax.nn.sigmoid(projected + self._matmul(carry, params.w_hidden)), 3, axis=-1)
        return {"reset": r, "update": z}
