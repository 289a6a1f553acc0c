"""From `unroll`'s arguments to the kernel's primitive."""

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.lookup import Lookup
from seqjax.kernels.fused import library
from seqjax.kernels.fused.call import Call, Inputs
from seqjax.kernels.fused.primitives import forward_p
from seqjax.kernels.interface import Options, Outputs, Steps


def run(cell: Cell, params: Params, carry: Carry, steps: Steps, options: Options) -> tuple[Carry, Outputs]:
    """Time goes back to the caller's axis, so that the two moves cancel and copy nothing."""
    xs, time_axis = steps.xs.astype(jnp.int32 if isinstance(cell, Lookup) else jnp.float32), options.time_axis
    if isinstance(cell, Lookup):
        params, xs = _within_the_table(params, xs)
    moved = jax.tree.map(lambda x: jnp.moveaxis(x, 0, time_axis), (xs, steps.mask, steps.resets))
    leaves, structure = jax.tree.flatten(Inputs(params, carry, *moved))
    # Inside `shard_map`, the gradient of an array that all devices share is summed by the transpose of this.
    varying = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in leaves))
    leaves = [
        jax.lax.pcast(leaf, tuple(varying - jax.typeof(leaf).mat.varying), to="varying") for leaf in leaves
    ]
    instructions = library.instruction_set()
    call = Call(
        cell, options.fallback, structure, instructions, options.reverse, options.chunk_size, time_axis
    )
    outputs = len(jax.tree.leaves(carry)) + 1
    *states, ys = forward_p.bind(*leaves, call=call, used_outputs=(True,) * outputs + (False,))
    return jax.tree.unflatten(jax.tree.structure(carry), states), Outputs(jnp.moveaxis(ys, time_axis, 0))


def _within_the_table(params: Params, ids: jax.Array) -> tuple[Params, jax.Array]:
    """The kernel refuses an id out of range, so it gets a further row, of the NaN that the scan gives."""
    table = params.w_input
    padded = params._replace(w_input=jnp.pad(table, [(0, 1), (0, 0)], constant_values=jnp.nan))
    return padded, jnp.where((ids < 0) | (ids >= len(table)), len(table), ids)
