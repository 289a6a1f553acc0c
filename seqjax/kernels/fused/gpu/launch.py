"""From the graph's arrays to the kernel's, and back. Each device runs the kernel on its own rows."""

import functools
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.errors import UsageError
from seqjax.kernels.fused.call import automatic_devices
from seqjax.kernels.fused.compiler.graph import Node
from seqjax.kernels.fused.gpu import kernel, operations
from seqjax.kernels.fused.gpu.hoisted import Values
from seqjax.kernels.fused.gpu.placement import WGMMA_LANES, Placement

# The interpreter's memory is global.
_interpreting = threading.Lock()


def run_loop(
    placement: Placement,
    state: Mapping[Node, jax.Array],
    values: Values,
    reverse: bool,
    mesh: Any,
    interpret: Any,
) -> dict[Node, jax.Array]:
    """Gives the final state, and adds to `values` the nodes that the loop writes out."""
    (steps, batch_size), devices = values.shape, automatic_devices(mesh)
    placement = placement.for_batch(math.ceil(batch_size / devices))
    rows = batch_size + -batch_size % (placement.rows * devices)

    def side_by_side(tiles: Sequence[jax.Array]) -> jax.Array:
        return _padded(jnp.concatenate([_spread(placement, tile) for tile in tiles], -1), rows, -2)

    def tiles_of(array: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
        parts = jnp.split(array[..., :batch_size, :], len(widths), -1)
        return [_collect(placement, part, width) for part, width in zip(parts, widths, strict=True)]

    places, (groups, scalars) = (
        [tile.data for tile in placement.loop.updates],
        kernel.grouped_streams(placement),
    )
    inputs = kernel.Inputs(
        side_by_side([state[node][:, offset : offset + size] for node, offset, size, *_ in places]),
        [side_by_side([values.at_every_step(tile.data) for tile in group]) for group in groups],
        [_padded(values.at_every_step(tile.data)[..., 0], rows) for tile in scalars],
        [_spread(placement, values[tile.data][0, 0]) for tile in placement.tiles("vector")],
        [_stack(placement, values, *stack) for stack in placement.stacks],
    )
    run = functools.partial(
        kernel.run, placement=placement, steps=steps, reverse=reverse, interpret=interpret
    )
    outputs = _on_each_device(_interpreted(run, placement) if interpret else run, mesh)(inputs)
    for (node, refs), array in zip(placement.loop.stores.items(), outputs.stores, strict=True):
        values.known[node] = jnp.concatenate(tiles_of(array, [ref.size for ref in refs]), -1)
    final = list(zip(places, tiles_of(outputs.state, [place.size for place in places]), strict=True))
    return {
        node: jnp.concatenate([tile for place, tile in final if place.node is node], -1) for node in state
    }


def _spread(placement: Placement, tile: jax.Array) -> jax.Array:
    """Along the last axis, to the kernel's places."""
    *shape, width = tile.shape
    if width == 1:
        return jnp.broadcast_to(tile, (*shape, placement.workers * WGMMA_LANES))
    by_worker = _padded(tile, placement.lanes).reshape(*shape, placement.workers, placement.units)
    return _padded(by_worker, WGMMA_LANES).reshape(*shape, -1)


def _collect(placement: Placement, places: jax.Array, width: int) -> jax.Array:
    by_worker = places.reshape(*places.shape[:-1], placement.workers, WGMMA_LANES)
    return by_worker[..., : placement.units].reshape(*places.shape[:-1], -1)[..., :width]


def _padded(array: jax.Array, size: int, axis: int = -1) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def _stack(placement: Placement, values: Values, dtype: Any, depth: int) -> jax.Array:
    blocks = []
    for view, rows, columns in placement.stacks[dtype, depth]:
        block = values.matrices[view][rows.start : rows.stop, columns.start : columns.stop]
        by_worker = _spread(placement, _padded(block, depth, 0)).reshape(
            depth, placement.workers, WGMMA_LANES
        )
        blocks.append(jnp.moveaxis(by_worker[..., : placement.units], 0, -1))
    stack = _padded(jnp.concatenate(blocks, 1), placement.stack_height(len(blocks)), 1)
    return operations.to_tf32(stack) if dtype == np.float32 else stack.astype(dtype)


def _on_each_device(run: Callable[[kernel.Inputs], kernel.Outputs], mesh: Any) -> Any:
    if automatic_devices(mesh) == 1:
        return run
    axes = mesh.auto_axes
    rows, steps, shared = jax.P(axes), jax.P(None, axes), jax.P()
    return jax.shard_map(
        run,
        mesh=mesh,
        in_specs=(kernel.Inputs(rows, steps, steps, shared, shared),),  # type: ignore[arg-type]
        out_specs=kernel.Outputs(rows, steps),  # type: ignore[arg-type]
        axis_names=set(axes),
        check_vma=False,
    )


def _interpreted(run: Any, placement: Placement) -> Any:
    """In a callback, since the interpreter has side effects and the primitives do not."""
    # Each worker, and each device's callback, may block one of XLA's threads.
    meets = placement.scope != "grid" and placement.workers > 1
    needed = 1 + jax.local_device_count() + placement.workers * meets
    if int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1) < needed:
        raise UsageError(f"the interpreter could deadlock; set PJRT_NPROC={needed} or more before JAX starts")

    def on_host(inputs: kernel.Inputs) -> Any:
        with _interpreting:
            return jax.device_get(compiled(inputs))

    compiled = jax.jit(run)
    return lambda inputs: jax.pure_callback(
        on_host, jax.eval_shape(run, inputs), inputs, vmap_method="sequential"
    )
