"""The layer-normalised LSTM. It needs nothing of seqjax but `Cell`, so it may be copied as a start."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell


class Params(NamedTuple):
    """Gates in the order i, f, g, o."""

    w_input: jax.Array  # [D, 4H]
    w_hidden: jax.Array  # [H, 4H]
    bias: jax.Array  # [4H]
    input_gain: jax.Array  # [4H]
    hidden_gain: jax.Array  # [4H]
    cell_gain: jax.Array  # [H]
    cell_bias: jax.Array  # [H]


class Carry(NamedTuple):
    h: jax.Array  # [..., H]
    c: jax.Array  # [..., H]


@dataclasses.dataclass(frozen=True)
class LayerNormLSTM(Cell):
    """The LSTM of Ba, Kiros and Hinton (2016). Each LN standardises its features, and has gains of its own.

    i, f, g, o = LN(W h₋₁) + LN(U x) + b
    c = σ(f) ⊙ c₋₁ + σ(i) ⊙ tanh(g)
    h = σ(o) ⊙ tanh(LN(c) + b_c)
    """

    hidden_size: int
    epsilon: float = 1e-5

    def init(self, key: jax.Array, input_size: int) -> Params:
        size, (input_key, hidden_key) = self.hidden_size, jax.random.split(key)
        draw = jax.nn.initializers.glorot_uniform(dtype=jnp.float32)
        return Params(
            w_input=draw(input_key, (input_size, 4 * size)),
            w_hidden=draw(hidden_key, (size, 4 * size)),
            bias=jnp.repeat(jnp.array([0, 1, 0, 0], jnp.float32), size),
            input_gain=jnp.ones(4 * size, jnp.float32),
            hidden_gain=jnp.ones(4 * size, jnp.float32),
            cell_gain=jnp.ones(size, jnp.float32),
            cell_bias=jnp.zeros(size, jnp.float32),
        )

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        return Carry(*(jnp.zeros((*batch_shape, self.hidden_size), params.bias.dtype) for _ in range(2)))

    def project(self, params: Params, x: jax.Array) -> jax.Array:
        normalized = self._normalize(x @ params.w_input, params.input_gain)
        return normalized + jnp.broadcast_to(params.bias, normalized.shape)

    def step(self, params: Params, carry: Carry, projected: jax.Array) -> tuple[Carry, jax.Array]:
        i, f, g, o = self._preactivations(params, carry, projected)
        c = jax.nn.sigmoid(f) * carry.c + jax.nn.sigmoid(i) * jnp.tanh(g)
        shown = self._normalize(c, params.cell_gain) + jnp.broadcast_to(params.cell_bias, c.shape)
        h = jax.nn.sigmoid(o) * jnp.tanh(shown)
        return Carry(h, c), h

    def gates(self, params: Params, carry: Carry, projected: jax.Array) -> dict[str, jax.Array]:
        i, f, _, o = map(jax.nn.sigmoid, self._preactivations(params, carry, projected))
        return {"input": i, "forget": f, "output": o}

    def _preactivations(self, params: Params, carry: Carry, projected: jax.Array) -> list[jax.Array]:
        recurrent_term = self._normalize(carry.h @ params.w_hidden, params.hidden_gain)
        return jnp.split(projected + recurrent_term, 4, axis=-1)

    def _normalize(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        centred = x - x.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + self.epsilon)
        return centred * scale * jnp.broadcast_to(gain, x.shape)
