"""The scalar-memory cell of xLSTM."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Cell
from seqjax.cells.parts import add_bias, block_diagonal, block_sizes, normal
from seqjax.cells.shapes import check_size


class SLSTMParams(NamedTuple):
    """Gates in the order i, f, z, o."""

    w_input: jax.Array  # [D, 4H]
    w_hidden: tuple[jax.Array, ...]  # [size, 4 * size] for each head
    bias: jax.Array  # [4H]


class SLSTMCarry(NamedTuple):
    """Each is `[..., H]`."""

    h: jax.Array
    c: jax.Array
    n: jax.Array  # the normaliser, which is 0 only before the first step
    m: jax.Array  # the stabiliser


@dataclasses.dataclass(frozen=True)
class SLSTM(Cell):
    """The sLSTM of Beck et al. (2024), with an exponential input gate. R has `heads` diagonal blocks.

    i, f, z, o = W x + R h₋₁ + b
    m = max(log σ(f) + m₋₁, i), and m = i at the first step
    F = exp(log σ(f) + m₋₁ − m),  I = exp(i − m)
    c = F ⊙ c₋₁ + I ⊙ tanh(z)
    n = F ⊙ n₋₁ + I
    h = σ(o) ⊙ c / n
    """

    hidden_size: int
    heads: int = 4

    def __post_init__(self) -> None:
        check_size("hidden_size", self.hidden_size)
        check_size("heads", self.heads)

    def init(self, key: jax.Array, input_size: int) -> SLSTMParams:
        check_size("input_size", input_size)
        size, sizes = self.hidden_size, block_sizes(self.hidden_size, self.heads)
        forget_bias = np.concatenate([5 - 12 * np.linspace(0, 1, n) ** 0.3 for n in sizes])
        return SLSTMParams(
            normal(key, (input_size, 4 * size), 2 / (5 * input_size)),
            tuple(jnp.zeros((n, 4 * n), jnp.float32) for n in sizes),
            jnp.asarray(np.pad(forget_bias, (size, 2 * size)), jnp.float32),
        )

    def initial_carry(self, params: SLSTMParams, batch_shape: tuple[int, ...] = ()) -> SLSTMCarry:
        return SLSTMCarry(*(jnp.zeros((*batch_shape, self.hidden_size), params.bias.dtype) for _ in range(4)))

    def project(self, params: SLSTMParams, x: jax.Array) -> jax.Array:
        return add_bias(x @ params.w_input, params.bias)

    def step(
        self, params: SLSTMParams, carry: SLSTMCarry, projected: jax.Array
    ) -> tuple[SLSTMCarry, jax.Array]:
        m, input_gate, forget_gate, z, output_gate = self._activations(params, carry, projected)
        c = forget_gate * carry.c + input_gate * z
        n = forget_gate * carry.n + input_gate
        h = output_gate * c / n
        return SLSTMCarry(h, c, n, m), h

    def gates(self, params: SLSTMParams, carry: SLSTMCarry, projected: jax.Array) -> dict[str, jax.Array]:
        _, input_gate, forget_gate, _, output_gate = self._activations(params, carry, projected)
        return {"input": input_gate, "forget": forget_gate, "output": output_gate}

    def _activations(
        self, params: SLSTMParams, carry: SLSTMCarry, projected: jax.Array
    ) -> tuple[jax.Array, ...]:
        i, f, z, o = map(jnp.add, jnp.split(projected, 4, -1), block_diagonal(carry.h, params.w_hidden, 4))
        # At the first step this makes m equal to i, and F multiplies only zeros.
        log_f = jnp.where(carry.n == 0, i, jax.nn.log_sigmoid(f) + carry.m)
        m = jnp.where(log_f > i, log_f, i)
        return m, jnp.exp(i - m), jnp.exp(log_f - m), jnp.tanh(z), jax.nn.sigmoid(o)
