"""`unroll`: a layer over whole sequences. This file is the definition that every evaluator must match."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.cells import shapes
from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.shapes import where_rows
from seqjax.evaluators import choose, which_implementation
from seqjax.kernels import associative, fused, tuning
from seqjax.kernels.blocks import scan_in_blocks
from seqjax.kernels.deferred import deferred_scan
from seqjax.layers import Bidirectional, Directions, Layer, Stack, is_one_way


class _Steps(NamedTuple):
    """Everything that has a time axis, time first."""

    xs: jax.Array
    mask: jax.Array | None
    resets: jax.Array | None
    keys: jax.Array | None


class _Outputs(NamedTuple):
    ys: jax.Array
    carries: Carry | None


@dataclasses.dataclass(frozen=True)
class _Options:
    reverse: bool
    chunk_size: int | None
    return_carries: bool = False
    implementation: str = "scan"
    time_axis: int = 0  # in the caller's arrays


def unroll(
    layer: Layer,
    params: Params,
    xs: ArrayLike,
    carry: Carry | None = None,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    key: jax.Array | None = None,
    chunk_size: int | None = None,
    return_carries: bool = False,
    implementation: str = "auto",
) -> tuple[Carry, jax.Array]:
    """Runs `layer` over sequences, and returns the final carry and every step's output.

    Args:
      layer: a cell, `Stack` or `Bidirectional`.
      params: from `layer.init`.
      xs: `[..., T, D]`, or `[T, ..., D]` if `time_major`.
      carry: the state to start from; by default `layer.initial_carry`.
      lengths: how many leading steps of each sequence are real; has the batch shape.
      mask: true at real steps; has the shape of `xs` without `D`. A step that `mask` or `lengths` rules out
        keeps its carry and emits zeros, and its input reaches no output and no gradient.
      resets: true where a step starts a new sequence, masked or not; shaped like `mask`. The state on
        crossing that boundary, in either direction, is `layer.initial_carry`.
      reverse: runs right to left. Outputs stay aligned with their inputs.
      time_major: whether time is the first axis of `xs`, `mask`, `resets` and the results.
      key: turns dropout on.
      chunk_size: saves the state once in this many steps and recomputes the rest in the backward pass.
      return_carries: the first result holds the carry after every step, laid out as the outputs are.
      implementation: the evaluator. "scan" is the definition; "auto" is the fastest that supports the call.
    """
    xs = jnp.asarray(xs)
    chosen = which_implementation(
        layer, params, xs, implementation=implementation, time_major=time_major, return_carries=return_carries
    )
    if chunk_size is not None:
        shapes.check_size("chunk_size", chunk_size)
    time_axis = 0 if time_major else xs.ndim - 2
    return _unroll(
        layer,
        params,
        xs,
        carry,
        _checked_lengths(lengths, xs, time_axis),
        _checked_flags("mask", mask, xs),
        _checked_flags("resets", resets, xs),
        key,
        _Options(bool(reverse), chunk_size, bool(return_carries), chosen, time_axis),
    )


def _checked_flags(name: str, flags: ArrayLike | None, xs: jax.Array) -> jax.Array | None:
    if flags is None:
        return None
    flags = jnp.asarray(flags, bool)
    if flags.shape != xs.shape[:-1]:
        raise ValueError(f"{name} has shape {flags.shape}; expected {xs.shape[:-1]}, that of xs without D")
    return flags


def _checked_lengths(lengths: ArrayLike | None, xs: jax.Array, time_axis: int) -> jax.Array | None:
    if lengths is None:
        return None
    array = jnp.asarray(lengths)
    batch_shape, steps = xs.shape[:time_axis] + xs.shape[time_axis + 1 : -1], xs.shape[time_axis]
    if array.shape != batch_shape:
        raise ValueError(f"lengths has shape {array.shape}; expected {batch_shape}, the batch shape of xs")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"lengths has type {array.dtype}; expected integers")
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(lengths)):
        values = np.asarray(lengths)
        if (wrong := values[(values < 0) | (values > steps)]).size:
            raise ValueError(f"lengths holds {wrong[0]}; expected 0 to {steps}, the number of steps in xs")
    return array


# Compiled here, so that a call outside `jax.jit` is traced only once as well.
@functools.partial(jax.jit, static_argnames=("layer", "options"))
def _unroll(
    layer: Layer,
    params: Params,
    xs: jax.Array,
    carry: Carry | None,
    lengths: jax.Array | None,
    mask: jax.Array | None,
    resets: jax.Array | None,
    key: jax.Array | None,
    options: _Options,
) -> tuple[Carry, jax.Array]:
    time_axis = options.time_axis
    xs, mask, resets = jax.tree.map(lambda x: jnp.moveaxis(x, time_axis, 0), (xs, mask, resets))
    times = jnp.arange(xs.shape[0], dtype=jnp.int32)
    if lengths is not None:
        within = jax.vmap(lambda time: time < lengths.astype(jnp.int32))(times)
        mask = within if mask is None else mask & within
    # A key a step: dropout then depends on neither padding, chunks nor the order of axes.
    keys = None if key is None else jax.vmap(jax.random.fold_in, (None, 0))(key, times)
    start = _starting_carry(layer, params, xs, carry)
    carry, outputs = _run(layer, params, start, _Steps(xs, mask, resets, keys), options)
    ys, carries = jax.tree.map(lambda y: jnp.moveaxis(y, 0, time_axis), outputs)
    return (carries if options.return_carries else carry), ys


def _starting_carry(layer: Layer, params: Params, xs: jax.Array, carry: Carry | None) -> Carry:
    """The carry, with the types that it has after a step, as `lax.scan` demands."""
    batch_shape = xs.shape[1:-1]
    initial = layer.initial_carry(params, batch_shape)
    if carry is None:
        carry = initial
    shapes.check_carry(carry, initial)
    # All true, but sharded as the batch is and varying over the mesh axes that any input varies over.
    rows = jnp.ones_like(xs, bool).all(axis=(0, -1))
    for leaf in jax.tree.leaves((params, carry)):
        rows &= jnp.ones_like(leaf, bool, shape=())

    def settle(leaf: jax.Array, like: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf, like.dtype)
        return where_rows(rows, leaf, leaf) if leaf.shape[: rows.ndim] == batch_shape else leaf

    expected, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, initial))
    return jax.tree.unflatten(structure, map(settle, jax.tree.leaves(carry), expected))


def _run(
    layer: Layer, params: Params, carry: Carry, steps: _Steps, options: _Options
) -> tuple[Carry, _Outputs]:
    evaluator = _evaluator(layer, params, steps, options) if isinstance(layer, Cell) else None
    if isinstance(layer, Cell) and evaluator == "fused":
        with jax.named_scope(type(layer).__name__):
            return _run_fused(layer, params, carry, steps, options)
    # A stack runs a chunk through all its layers, so that it saves none of their outputs.
    is_wrapper = isinstance(layer, Stack) and len(layer.layers) == 1
    if options.chunk_size is not None and is_one_way(layer) and not is_wrapper:
        whole = dataclasses.replace(options, chunk_size=None, time_axis=0)
        run_chunk = jax.checkpoint(lambda carry, chunk: _run(layer, params, carry, chunk, whole))
        return scan_in_blocks(run_chunk, carry, steps, options.chunk_size, options.reverse)
    if isinstance(layer, Stack):
        return _run_stack(layer, params, carry, steps, options)
    if isinstance(layer, Bidirectional):
        return _run_both_ways(layer, params, carry, steps, options)
    with jax.named_scope(type(layer).__name__):
        if evaluator == "associative":
            carry, ys, carries = associative.run(layer, params, carry, *steps[:3], options.reverse)
            return carry, _Outputs(ys, carries if options.return_carries else None)
        return _run_cell(layer, params, carry, steps._replace(keys=None), options)


def _run_stack(
    stack: Stack, params: Params, carry: Carry, steps: _Steps, options: _Options
) -> tuple[Carry, _Outputs]:
    ys, finals, carries = steps.xs, [], []
    for index, layer in enumerate(stack.layers):
        xs, keys = ys, None
        if steps.keys is not None:
            xs, keys = jax.vmap(functools.partial(stack.enter, index))(xs, steps.keys)
        inputs = steps._replace(xs=xs, keys=keys)
        final, (outputs, layer_carries) = _run(layer, params[index], carry[index], inputs, options)
        ys = stack.leave(index, ys, outputs)
        finals.append(final)
        carries.append(layer_carries)
    return tuple(finals), _Outputs(ys, tuple(carries))


def _run_both_ways(
    layer: Bidirectional, params: Params, carry: Carry, steps: _Steps, options: _Options
) -> tuple[Carry, _Outputs]:
    ahead = behind = steps
    if steps.keys is not None:
        pairs = jax.vmap(jax.random.split)(steps.keys)
        ahead, behind = steps._replace(keys=pairs[:, 0]), steps._replace(keys=pairs[:, 1])
    opposite = dataclasses.replace(options, reverse=not options.reverse)
    forward_carry, forward = _run(layer.forward, params.forward, carry.forward, ahead, options)
    backward_carry, backward = _run(layer.backward, params.backward, carry.backward, behind, opposite)
    ys = jnp.concatenate([forward.ys, backward.ys], axis=-1)
    return Directions(forward_carry, backward_carry), _Outputs(
        ys, Directions(forward.carries, backward.carries)
    )


def _evaluator(cell: Cell, params: Params, steps: _Steps, options: _Options) -> str:
    implementation = "auto" if "+" in options.implementation else options.implementation
    return choose(cell, params, steps.xs.shape, implementation, options.return_carries)


def _run_fused(
    cell: Cell, params: Params, carry: Carry, steps: _Steps, options: _Options
) -> tuple[Carry, _Outputs]:
    inputs = fused.Inputs(params, carry, steps.xs, steps.mask, steps.resets)
    carry, ys = fused.run(cell, inputs, _definition, options.reverse, options.chunk_size, options.time_axis)
    return carry, _Outputs(ys, None)


def _definition(
    cell: Cell, inputs: fused.Inputs, reverse: bool, chunk_size: int | None
) -> tuple[Carry, jax.Array]:
    """What the kernel computes, for the transformations that it has no pass for."""
    steps = _Steps(inputs.xs, inputs.mask, inputs.resets, None)
    carry, outputs = _run(cell, inputs.params, inputs.carry, steps, _Options(reverse, chunk_size))
    return carry, outputs.ys


def _run_cell(
    cell: Cell, params: Params, carry: Carry, steps: _Steps, options: _Options
) -> tuple[Carry, _Outputs]:
    initial = cell.initial_carry(params, steps.xs.shape[1:-1])

    def step(carry: Carry, projected: Any, flags: tuple[jax.Array | None, ...]) -> tuple[Carry, _Outputs]:
        real, reset = flags
        if reset is not None and not options.reverse:
            carry = where_rows(reset, initial, carry)
        after, y = cell.step(params, carry if real is None else where_rows(real, carry, initial), projected)
        if real is not None:
            after, y = where_rows(real, (after, y), (carry, jnp.zeros_like(y)))
        outputs = _Outputs(y, after if options.return_carries else None)
        if reset is not None and options.reverse:
            after = where_rows(reset, initial, after)
        return after, outputs

    # Padding, like the carry that meets it, is replaced and not just ignored: zero times NaN is still NaN.
    xs = steps.xs if steps.mask is None else where_rows(steps.mask, steps.xs, jnp.zeros_like(steps.xs))
    flags, plan = (steps.mask, steps.resets), tuning.plan_scan(cell, params, xs)
    return deferred_scan(cell.project, step, params, carry, xs, flags, reverse=options.reverse, plan=plan)
