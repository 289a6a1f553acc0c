"""A call of the kernel: its arrays, and everything about it that is fixed when it is traced."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells import GRU, LSTM, Cell, Elman
from seqjax.cells.lookup import Lookup
from seqjax.kernels.chunks import in_chunks
from seqjax.kernels.fused import library
from seqjax.kernels.interface import Options, Run, Steps

CELL_KINDS = ("tanh", "relu", "gru", "gru_reset_after", "lstm")


def unwrapped(cell: Cell) -> Any:
    return cell.cell if isinstance(cell, Lookup) else cell


def cell_kind(cell: Any) -> str | None:
    """`None` for any other cell, subclasses included, since those may compute something else."""
    cell = unwrapped(cell)
    if type(cell) is Elman:
        return cell.activation
    if type(cell) is GRU:
        return "gru_reset_after" if cell.reset_after else "gru"
    return "lstm" if type(cell) is LSTM else None


class Inputs(NamedTuple):
    """Every array starts with the call's group axes."""

    params: Any
    carry: Any
    xs: Any
    mask: Any
    resets: Any


class Outputs(NamedTuple):
    carry: Any
    ys: Any


@dataclasses.dataclass(frozen=True)
class Call:
    cell: Cell
    fallback: Run
    structure: Any  # of the inputs
    instructions: str
    reverse: bool
    chunk_size: int | None
    # Counted after the group axes. The batch axes are those before it, and those between it and the features.
    time_axis: int
    # Leading axes along which the parameters vary too.
    group_axes: int = 0

    def inputs(self, leaves: Any) -> Inputs:
        return jax.tree.unflatten(self.structure, leaves[: self.structure.num_leaves])

    def by_scan(self, inputs: Inputs) -> Outputs:
        def run(inputs: Inputs) -> Outputs:
            steps = Steps(*jax.tree.map(lambda x: jnp.moveaxis(x, self.time_axis, 0), inputs[2:]))
            scan = functools.partial(self.fallback, self.cell, inputs.params)
            options = Options(self.fallback, self.reverse, self.chunk_size)
            carry, (ys, _) = in_chunks(scan, inputs.carry, steps, options)
            return Outputs(carry, jnp.moveaxis(ys, 0, self.time_axis))

        return functools.reduce(lambda function, _: jax.vmap(function), range(self.group_axes), run)(inputs)

    def step_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """The shape of a mask."""
        return inputs.xs.shape[:-1]

    def sizes(self, inputs: Inputs) -> library.Sizes:
        shape = self.step_shape(inputs)[self.group_axes :]
        steps = shape[self.time_axis]
        return library.Sizes(
            cell=CELL_KINDS.index(cell_kind(self.cell)),
            outer=math.prod(shape[: self.time_axis]),
            steps=steps,
            inner=math.prod(shape[self.time_axis + 1 :]),
            features=inputs.params.w_input.shape[-2],
            hidden=self.cell.hidden_size,
            chunk=self.chunk_size if self.chunk_size and self.chunk_size < steps else 0,
            lookup=isinstance(self.cell, Lookup),
        )

    def saved_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """What the forward pass saves is opaque, but each row's is its own, so rows can be regrouped."""
        sizes = self.sizes(inputs)
        # There may be no rows or no steps here, which the kernel refuses.
        sizes = sizes._replace(outer=1, inner=1, steps=max(1, sizes.steps))
        return (
            *jax.tree.leaves(inputs.carry)[0].shape[:-1],
            library.buffer_sizes(self.instructions, sizes).residuals_per_row,
        )
