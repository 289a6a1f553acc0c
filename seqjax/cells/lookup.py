"""A built-in cell on tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.gates import GatedCell
from seqjax.cells.parts import add_bias


def take_rows(table: ArrayLike, ids: ArrayLike) -> jax.Array:
    """`table[ids]`, with NaN for an id that is negative or too large, since compiled code cannot raise."""
    return jnp.asarray(table).at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Lookup(Cell):
    """`cell` on one-hot vectors, given by their indices as `[..., 1]`. Its input matmul becomes a gather.

    An embedding table times the input weights is such a cell's input weights, so one small product can stand
    in for one at every step.
    """

    cell: GatedCell
    vocab_size: int

    @property
    def hidden_size(self) -> int:  # type: ignore[override]
        return self.cell.hidden_size

    def init(self, key: jax.Array, input_size: int) -> Params:
        return self.cell.init(key, self.vocab_size)

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        return self.cell.initial_carry(params, batch_shape)

    def project(self, params: Params, x: jax.Array) -> jax.Array:
        return add_bias(take_rows(params.w_input, x[..., 0]), params.bias)

    def step(self, params: Params, carry: Carry, projected: jax.Array) -> tuple[Carry, jax.Array]:
        return self.cell.step(params, carry, projected)
