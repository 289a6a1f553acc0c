"""`unroll`: a layer over whole sequences. It checks its arguments, makes a plan, and runs the plan.

`_reference` is the definition, which every other implementation must match.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.cells import shapes
from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.shapes import where_rows
from seqjax.kernels import dispatch
from seqjax.kernels.chunks import in_chunks
from seqjax.kernels.interface import Options, Outputs, Run, Steps
from seqjax.layers import Bidirectional, Directions, Layer, Stack, is_one_way
from seqjax.plan import Plan, make_plan, record


def _reference(
    cell: Cell, params: Params, carry: Carry, steps: Steps, options: Options
) -> tuple[Carry, Outputs]:
    initial = cell.initial_carry(params, steps.xs.shape[1:-1])

    def restart(carry: Carry, reset: jax.Array | None) -> Carry:
        return carry if reset is None else where_rows(reset, initial, carry)

    def step(carry: Carry, inputs: Any) -> tuple[Carry, Outputs]:
        x, real, reset = inputs
        carry = carry if options.reverse else restart(carry, reset)
        if real is None:
            carry, y = cell.step(params, carry, cell.project(params, x))
        else:
            # Padding, like the carry that meets it, is replaced and not just ignored: 0 * NaN is NaN.
            x, before = where_rows(real, (x, carry), (jnp.zeros_like(x), initial))
            after, y = cell.step(params, before, cell.project(params, x))
            carry, y = where_rows(real, (after, y), (carry, jnp.zeros_like(y)))
        outputs = Outputs(y, carry if options.return_carries else None)
        return (restart(carry, reset) if options.reverse else carry), outputs

    return jax.lax.scan(step, carry, (steps.xs, steps.mask, steps.resets), reverse=options.reverse)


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
      chunk_size: gradient checkpointing. Saves the state once in this many steps, and recomputes the rest in
        the backward pass.
      return_carries: the first result holds the carry after every step, laid out as the outputs are.
      implementation: "auto" is the fastest that supports the call. "reference" is the definition, a plain
        `lax.scan`. The others are "scan", "fused" and "associative".
    """
    xs = jnp.asarray(xs)
    plan = make_plan(layer, params, xs.shape, implementation, time_major, return_carries)
    record(plan)
    if chunk_size is not None:
        shapes.check_size("chunk_size", chunk_size)
    time_axis = 0 if time_major else xs.ndim - 2
    return _unroll(
        layer,
        plan,
        params,
        xs,
        carry,
        _checked_lengths(lengths, xs, time_axis),
        _checked_flags("mask", mask, xs),
        _checked_flags("resets", resets, xs),
        key,
        Options(_fallback, bool(reverse), chunk_size, bool(return_carries), time_axis),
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
    try:
        values = np.asarray(lengths)
    except jax.errors.TracerArrayConversionError:
        return array
    if (wrong := values[(values < 0) | (values > steps)]).size:
        raise ValueError(f"lengths holds {wrong[0]}; expected 0 to {steps}, the number of steps in xs")
    return array


# Compiled here, so that a call outside `jax.jit` is traced only once as well.
@functools.partial(jax.jit, static_argnames=("layer", "plan", "options"))
def _unroll(
    layer: Layer,
    plan: Plan,
    params: Params,
    xs: jax.Array,
    carry: Carry | None,
    lengths: jax.Array | None,
    mask: jax.Array | None,
    resets: jax.Array | None,
    key: jax.Array | None,
    options: Options,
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
    carry, outputs = _run(layer, plan, params, start, Steps(xs, mask, resets, keys), options)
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
    layer: Layer, plan: Plan, params: Params, carry: Carry, steps: Steps, options: Options
) -> tuple[Carry, Outputs]:
    if options.chunk_size is not None and _is_chunked_whole(layer, plan):
        return in_chunks(functools.partial(_run, layer, plan, params), carry, steps, options)
    if isinstance(layer, Stack):
        return _run_stack(layer, plan, params, carry, steps, options)
    if isinstance(layer, Bidirectional):
        return _run_both_ways(layer, plan, params, carry, steps, options)
    with jax.named_scope(type(layer).__name__):
        return _load(plan)(layer, params, carry, steps, options)


def _is_chunked_whole(layer: Layer, plan: Plan) -> bool:
    """A stack runs each chunk through all its layers, so that it saves none of their outputs."""
    if isinstance(layer, Cell):
        return not dispatch.TABLE[plan].takes_chunk_size
    return isinstance(layer, Stack) and len(layer.layers) > 1 and is_one_way(layer)


def _load(name: str) -> Run:
    return _reference if name == "reference" else dispatch.load(name)


def _fallback(*arguments: Any) -> tuple[Carry, Outputs]:
    return _load(dispatch.fallback())(*arguments)


def _run_stack(
    stack: Stack, plan: Plan, params: Params, carry: Carry, steps: Steps, options: Options
) -> tuple[Carry, Outputs]:
    ys, finals, carries = steps.xs, [], []
    for index, layer in enumerate(stack.layers):
        xs, keys = ys, None
        if steps.keys is not None:
            xs, keys = jax.vmap(functools.partial(stack.enter, index))(xs, steps.keys)
        inputs = steps._replace(xs=xs, keys=keys)
        final, (outputs, layer_carries) = _run(
            layer, plan[index], params[index], carry[index], inputs, options
        )
        ys = stack.leave(index, ys, outputs)
        finals.append(final)
        carries.append(layer_carries)
    return tuple(finals), Outputs(ys, tuple(carries))


def _run_both_ways(
    layer: Bidirectional, plan: Plan, params: Params, carry: Carry, steps: Steps, options: Options
) -> tuple[Carry, Outputs]:
    ahead = behind = steps
    if steps.keys is not None:
        pairs = jax.vmap(jax.random.split)(steps.keys)
        ahead, behind = steps._replace(keys=pairs[:, 0]), steps._replace(keys=pairs[:, 1])
    opposite = dataclasses.replace(options, reverse=not options.reverse)
    forward_carry, forward = _run(layer.forward, plan[0], params.forward, carry.forward, ahead, options)
    backward_carry, backward = _run(
        layer.backward, plan[1], params.backward, carry.backward, behind, opposite
    )
    ys = jnp.concatenate([forward.ys, backward.ys], axis=-1)
    return Directions(forward_carry, backward_carry), Outputs(
        ys, Directions(forward.carries, backward.carries)
    )
