"""A layer as a cell, so that the fused kernel can run all of it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell
from seqjax.cells.inputs import Inputs, Sizes
from seqjax.cells.layer import Carry, Layer, Params


@dataclasses.dataclass(frozen=True)
class Stepwise(Cell):
    """Its carry is the layer's, and a zero if that is empty, since the kernel needs one."""

    layer: Layer

    @property
    def hidden_size(self) -> int:  # type: ignore[override]
        return sum(jax.tree.leaves(self.layer.output_size))

    def init(self, key: jax.Array, input_size: Sizes) -> Params:
        return self.layer.init(key, input_size)

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        return self.wrap(self.layer.initial_carry(params, batch_shape), jnp.ones(batch_shape, bool))

    def wrap(self, carry: Carry, rows: jax.Array) -> Carry:
        return carry, None if jax.tree.leaves(carry) else jnp.zeros_like(rows, jnp.float32)

    def project(self, params: Params, x: Inputs) -> Inputs:
        return x

    def step(self, params: Params, carry: Carry, projected: Inputs) -> tuple[Carry, Any]:
        after, y = self.layer.apply_step(params, carry[0], projected, None)
        return (after, carry[1]), y
