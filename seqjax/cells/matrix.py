"""Cells whose carry is a matrix for each head, as in linear attention."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.parts import merge_heads


class MatrixForm(NamedTuple):
    """What one step writes and reads. None of it depends on the carry."""

    query: jax.Array  # [..., heads, K]
    key: jax.Array  # [..., heads, K]
    value: Any  # [..., heads, V], or a tree of such arrays, each with a matrix of its own in the carry
    log_decay: jax.Array  # [..., heads, 1], or [..., heads, K] for a decay of each key's own; at most 0
    beta: jax.Array | None = None  # [..., heads, 1], for the delta rule


class MatrixCell(Cell):
    """A cell whose carry is S, of shape `[..., heads, K, V]`. It can run "chunkwise".

        S = diag(a) S₋₁ + k ⊗ u,  where a = exp(log_decay)
        u = v, or by the delta rule u = β (v − (diag(a) S₋₁)ᵀ k)
        y = output(Sᵀ q)

    A subclass supplies `init`, `initial_carry`, `project` and `matrix_form`, and no `step`.
    """

    @abc.abstractmethod
    def matrix_form(self, params: Params, projected: Any) -> MatrixForm:
        """The step's query, key, value and gates."""

    def output(self, params: Params, projected: Any, read: Any) -> Any:
        """The step's output, from Sᵀq of shape `[..., heads, V]`. By default the heads lie side by side."""
        return jax.tree.map(merge_heads, read)

    def step(self, params: Params, carry: Carry, projected: Any) -> tuple[Carry, Any]:
        q, k, value, log_decay, beta = self.matrix_form(params, projected)

        def write(state: jax.Array, v: jax.Array) -> jax.Array:
            state = jnp.exp(log_decay)[..., None] * state
            u = v if beta is None else beta * (v - _read(k, state))
            return state + k[..., None] * u[..., None, :]

        carry = jax.tree.map(write, carry, value)
        return carry, self.output(params, projected, jax.tree.map(functools.partial(_read, q), carry))


def _read(x: jax.Array, state: jax.Array) -> jax.Array:
    """Not a matmul, which mixed precision would round the state for."""
    return jnp.sum(x[..., None] * state, -2)
