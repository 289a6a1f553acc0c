"""The fused evaluator: the built-in cells' whole time loop, forward and backward, in C++ on a CPU."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.lookup import Lookup
from seqjax.kernels import tuning
from seqjax.kernels.fused import library
from seqjax.kernels.fused.call import Call, Inputs, cell_kind, unwrapped
from seqjax.kernels.fused.primitives import forward_p

__all__ = ["Inputs", "installation_fault", "obstacle", "run"]

_log = logging.getLogger(__name__)


def obstacle(cell: Cell, params: Params, shape: tuple[Any, ...]) -> str | None:
    """Why the kernel cannot run `cell` on inputs of this shape, whether or not it is installed."""
    if (platform := tuning.default_platform()) != "cpu":
        return f"it runs only on a CPU, and the default device is a {platform}"
    if cell_kind(cell) is None:
        return f"it has only Elman, GRU and LSTM, and not {type(cell).__name__}"
    types = {str(jax.typeof(leaf).dtype) for leaf in jax.tree.leaves(params)} | {
        str(unwrapped(cell).dtype or "float32")
    }
    if types != {"float32"}:
        return f"it computes only in float32, and this call has {', '.join(sorted(types - {'float32'}))}"
    if any(map(jax.export.is_symbolic_dim, shape)):
        return "it needs sizes that are known"
    return None


def installation_fault(announce: bool) -> str | None:
    """Why the kernel cannot run anything here. If `announce`, that is logged, once in a process."""
    try:
        library.instruction_set()
    except library.Unavailable as fault:
        if announce:
            _announce(str(fault))
        return str(fault)
    return None


@functools.cache
def _announce(fault: str) -> None:
    _log.warning("seqjax is using the scan, which is slower than its fused kernel: %s.", fault)


def run(
    cell: Cell,
    inputs: Inputs,
    definition: Callable[..., Any],
    reverse: bool,
    chunk_size: int | None,
    time_axis: int,
) -> tuple[Carry, jax.Array]:
    """Runs time-major `inputs`. If they were moved from `time_axis`, the moves cancel and copy nothing."""
    inputs = inputs._replace(xs=inputs.xs.astype(jnp.int32 if isinstance(cell, Lookup) else jnp.float32))
    inputs = _within_the_table(inputs) if isinstance(cell, Lookup) else inputs
    steps = jax.tree.map(lambda x: jnp.moveaxis(x, 0, time_axis), inputs[2:])
    leaves, structure = jax.tree.flatten(Inputs(*inputs[:2], *steps))
    # Inside `shard_map`, the gradient of an array that all devices share is summed by the transpose of this.
    varying = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in leaves))
    leaves = [
        jax.lax.pcast(leaf, tuple(varying - jax.typeof(leaf).mat.varying), to="varying") for leaf in leaves
    ]
    call = Call(cell, definition, structure, library.instruction_set(), reverse, chunk_size, time_axis)
    outputs = len(jax.tree.leaves(inputs.carry)) + 1
    *states, ys = forward_p.bind(*leaves, call=call, used_outputs=(True,) * outputs + (False,))
    return jax.tree.unflatten(jax.tree.structure(inputs.carry), states), jnp.moveaxis(ys, time_axis, 0)


def _within_the_table(inputs: Inputs) -> Inputs:
    """The kernel refuses an id out of range, so it gets a further row, of the NaN that the scan gives."""
    table, ids = inputs.params.w_input, inputs.xs
    return inputs._replace(
        params=inputs.params._replace(w_input=jnp.pad(table, [(0, 1), (0, 0)], constant_values=jnp.nan)),
        xs=jnp.where((ids < 0) | (ids >= len(table)), len(table), ids),
    )
