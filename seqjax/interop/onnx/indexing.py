"""ONNX for slices, gathers, scatters and sorting.

XLA's gather and scatter are more general than ONNX's. Both become a lookup of rows in a flattened table.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from seqjax.interop.onnx.graph import Graph, Rule, Unsupported, Value, onnx_type, operator
from seqjax.interop.onnx.rules import in_jax


class _Rows(NamedTuple):
    order: list[int]  # of the operand's axes: those that are flattened, then those of a row
    table: jax.Array
    indices: jax.Array  # into the table
    is_inside: jax.Array  # like `indices`, which are clipped
    window_axes: list[int]  # where the window's axes are in `table[indices]`


def _rows(
    x: jax.Array, starts: jax.Array, numbers: lax.GatherDimensionNumbers, sizes: Sequence[Any]
) -> _Rows:
    batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    window = [axis for axis in range(x.ndim) if axis not in (*numbers.collapsed_slice_dims, *batched)]
    whole = [axis for axis in window if axis not in numbers.start_index_map and sizes[axis] == x.shape[axis]]
    partial, flattened = ([axis for axis in axes if axis not in whole] for axes in (window, range(x.ndim)))
    rank = starts.ndim - 1
    grid = (*starts.shape[:-1], *(sizes[axis] for axis in partial))
    counted = batched | {axis: rank + place for place, axis in enumerate(partial)}
    indices, is_inside = jnp.zeros(grid, np.int32), jnp.ones(grid, bool)
    for axis in flattened:
        indices *= x.shape[axis]
        if axis in counted:
            indices += lax.broadcasted_iota(np.int32, grid, counted[axis])
        if axis in numbers.start_index_map:
            start = lax.index_in_dim(starts, numbers.start_index_map.index(axis), rank, keepdims=False)
            start = lax.expand_dims(start.astype(np.int32), range(rank, len(grid)))
            clipped = jnp.clip(start, 0, x.shape[axis] - sizes[axis])
            indices, is_inside = indices + clipped, is_inside & (start == clipped)
    shape = (math.prod(x.shape[axis] for axis in flattened), *(x.shape[axis] for axis in whole))
    places = [rank + (partial + whole).index(axis) for axis in window]
    return _Rows(flattened + whole, x.transpose(flattened + whole).reshape(shape), indices, is_inside, places)


def _gather(
    x: jax.Array,
    starts: jax.Array,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> jax.Array:
    rows = _rows(x, starts, dimension_numbers, slice_sizes)
    shape = rows.indices.shape + rows.table.shape[1:]
    (found,) = operator("Gather", [rows.table, rows.indices], [(shape, x.dtype)])
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        is_inside = lax.expand_dims(rows.is_inside, range(rows.indices.ndim, found.ndim))
        found = jnp.where(is_inside, found, np.array(fill_value, x.dtype))
    return jnp.moveaxis(found, rows.window_axes, dimension_numbers.offset_dims)


def _scatter(reduction: str) -> Rule:
    def scatter(
        x: jax.Array, starts: jax.Array, updates: jax.Array, dimension_numbers: Any, mode: Any, **params: Any
    ) -> jax.Array:
        if reduction == "none" and params["update_jaxpr"] is not None:
            raise Unsupported("a scatter that applies a function")
        numbers = lax.GatherDimensionNumbers(*dimension_numbers)
        single = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        widths = (updates.shape[axis] for axis in numbers.offset_dims)
        rows = _rows(x, starts, numbers, [1 if axis in single else next(widths) for axis in range(x.ndim)])
        # A further row takes the updates that are dropped.
        count, is_kept = rows.table.shape[0], rows.is_inside | (mode == lax.GatherScatterMode.CLIP)
        table = jnp.concatenate([rows.table, jnp.zeros((1, *rows.table.shape[1:]), x.dtype)])
        indices = jnp.where(is_kept, rows.indices, count)[..., None]
        (indices,) = operator("Cast", [indices], [(indices.shape, np.int64)], to=onnx_type(np.int64))
        updates = jnp.moveaxis(updates, numbers.offset_dims, rows.window_axes)
        (table,) = operator(
            "ScatterND", [table, indices, updates], [(table.shape, x.dtype)], reduction=reduction
        )
        table = lax.slice_in_dim(table, 0, count).reshape([x.shape[axis] for axis in rows.order])
        return table.transpose(np.argsort(rows.order))

    return in_jax(scatter)


def _update_slice(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(range(x.ndim))
    return lax.scatter(x, jnp.stack(starts), update, lax.ScatterDimensionNumbers(axes, (), axes), mode="clip")


def _slice(graph: Graph, out: Any, x: Value, start_indices: Any, limit_indices: Any, strides: Any) -> str:
    bounds = start_indices, limit_indices, range(out.ndim), strides or [1] * out.ndim
    return graph.node("Slice", x, *map(graph.sizes, bounds))


def _dynamic_slice(graph: Graph, out: Any, x: Value, *starts: Value, slice_sizes: Any) -> str:
    def bounds(*starts: jax.Array) -> tuple[jax.Array, jax.Array]:
        sizes = jnp.array(slice_sizes, np.int32)
        first = jnp.clip(jnp.stack(starts).astype(np.int32), 0, jnp.array(x.shape, np.int32) - sizes)
        return first, first + sizes

    return graph.node("Slice", x, *graph.call(bounds, *starts))


def _reverse(graph: Graph, out: Any, x: Value, dimensions: Any) -> str:
    last, before_the_first = ([value] * len(dimensions) for value in (-1, -(2**63)))
    return graph.node("Slice", x, *map(graph.sizes, (last, before_the_first, dimensions, last)))


def _top_k(graph: Graph, out: Any, x: Value, k: Any, axis: int = -1, **_: Any) -> list[str]:
    values, indices = graph.nodes("TopK", x, graph.sizes([k]), results=2, axis=axis)
    return [values, graph.cast(indices, np.int32)]


def _sort(graph: Graph, out: Any, *operands: Value, dimension: int, num_keys: int, **_: Any) -> list[str]:
    """ONNX's TopK is stable."""
    if num_keys > 1:
        raise Unsupported("sorting by several keys")
    keys = graph.cast(operands[0], np.int32) if operands[0].dtype == bool else operands[0]
    _values, order = graph.nodes(
        "TopK", keys, graph.sizes([out[0].shape[dimension]]), results=2, axis=dimension, largest=0
    )
    return [graph.node("GatherElements", x, order, axis=dimension) for x in operands]


RULES: dict[str, Rule] = {
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": in_jax(_update_slice),
    "rev": _reverse,
    "gather": in_jax(_gather),
    "scatter": _scatter("none"),
    **{f"scatter-{name}": _scatter(name) for name in ("add", "mul", "max", "min")},
    "top_k": _top_k,
    "sort": _sort,
}
