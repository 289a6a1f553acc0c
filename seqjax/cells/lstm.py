"""Long short-term memory."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.gates import GatedCell, GateParams, init_gates


class LSTMCarry(NamedTuple):
    h: jax.Array  # [..., H]
    c: jax.Array  # [..., H]


@dataclasses.dataclass(frozen=True)
class LSTM(GatedCell):
    """The LSTM of Hochreiter and Schmidhuber (1997), with a forget gate and no peepholes.

        i, f, o = σ(b + W h₋₁ + U x), each with its own weights
        g = tanh(b_g + W_g h₋₁ + U_g x)
        c = f ⊙ c₋₁ + i ⊙ g
        h = o ⊙ tanh(c)

    Gates are in the order i, f, g, o. `forget_bias` is where `init` starts b_f; nothing is added at run time.
    """

    forget_bias: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not math.isfinite(self.forget_bias):
            raise ValueError(f"forget_bias is {self.forget_bias}; expected a finite number")

    def init(self, key: jax.Array, input_size: int) -> GateParams:
        size = self.hidden_size
        params = init_gates(key, input_size, size, gates=4)
        return params._replace(bias=params.bias.at[size : 2 * size].set(self.forget_bias))

    def initial_carry(self, params: GateParams, batch_shape: tuple[int, ...] = ()) -> LSTMCarry:
        # Two buffers, so that a caller can donate both.
        return LSTMCarry(
            super().initial_carry(params, batch_shape), super().initial_carry(params, batch_shape)
        )

    def step(self, params: GateParams, carry: LSTMCarry, projected: jax.Array) -> tuple[LSTMCarry, jax.Array]:
        i, f, g, o = self._preactivations(params, carry, projected)
        c = jax.nn.sigmoid(f) * carry.c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return LSTMCarry(h, c), h

    def gates(self, params: GateParams, carry: LSTMCarry, projected: jax.Array) -> dict[str, jax.Array]:
        i, f, _, o = map(jax.nn.sigmoid, self._preactivations(params, carry, projected))
        return {"input": i, "forget": f, "output": o}

    def _preactivations(self, params: GateParams, carry: LSTMCarry, projected: jax.Array) -> list[jax.Array]:
        return jnp.split(projected + self._matmul(carry.h, params.w_hidden), 4, axis=-1)
