"""`unroll`: a layer over whole sequences. It checks its arguments, makes a plan, and runs the plan.

`_reference` is the definition, which every other implementation must match.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.cells import marks, shapes
from seqjax.cells.base import Carry, Cell, Params, take_step
from seqjax.cells.inputs import Inputs, as_inputs, leading_shape
from seqjax.cells.layer import Context, Layer
from seqjax.cells.shapes import where_rows, zero_padding
from seqjax.execution import all_rows, run_layer
from seqjax.kernels import dispatch
from seqjax.kernels.interface import Options, Outputs, Run, Steps
from seqjax.plan import Plan, exporter, make_plan, record

# The `chunk_size` of a call that names none. Unlike a context variable, it is part of `jax.jit`'s cache key.
default_chunk_size = jax.make_user_context(None)
_observer = contextvars.ContextVar[Callable[..., None] | None]("observer", default=None)


def _reference(
    cell: Cell, params: Params, carry: Carry, steps: Steps, options: Options
) -> tuple[Carry, Outputs]:
    initial = cell.initial_carry(params, leading_shape(steps.xs)[1:])

    def restart(carry: Carry, reset: jax.Array | None) -> Carry:
        return carry if reset is None else where_rows(reset, initial, carry)

    def step(carry: Carry, inputs: Any) -> tuple[Carry, Outputs]:
        x, real, reset, noise = inputs
        carry = carry if options.reverse else restart(carry, reset)
        if real is None:
            carry, y = take_step(cell, params, carry, cell.project(params, x), noise)
        else:
            # Padding, like the carry that meets it, is replaced and not just ignored: 0 * NaN is NaN.
            x, before = zero_padding(real, x), where_rows(real, carry, initial)
            after, y = take_step(cell, params, before, cell.project(params, x), noise)
            carry, y = where_rows(real, after, carry), zero_padding(real, y)
        outputs = Outputs(y, carry if options.return_carries else None)
        return (restart(carry, reset) if options.reverse else carry), outputs

    inputs = (steps.xs, steps.mask, steps.resets, steps.noise)
    return jax.lax.scan(step, carry, inputs, reverse=options.reverse)


def unroll(
    layer: Layer,
    params: Params,
    xs: Inputs,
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
) -> tuple[Carry, Any]:
    """Runs `layer` over sequences, and returns the final carry and every step's output.

    Args:
      layer: a cell, or any other `Layer`.
      params: from `layer.init`.
      xs: `[..., T, D]`, or `[T, ..., D]` if `time_major`; or a dict of such arrays, which differ only in `D`.
      carry: the state to start from; by default `layer.initial_carry`.
      lengths: how many leading steps of each sequence are real; has the batch shape.
      mask: true at real steps; has the shape of `xs` without `D`. A step that `mask` or `lengths` rules out
        keeps its carry and emits zeros, and its input reaches no output and no gradient.
      resets: true where a step starts a new sequence, masked or not; shaped like `mask`. The state on
        crossing that boundary, in either direction, is `layer.initial_carry`.
      reverse: runs right to left. Outputs stay aligned with their inputs.
      time_major: whether time is the first axis of `xs`, `mask`, `resets` and the results.
      key: turns dropout and noise on. Step `t` gets `jax.random.fold_in(key, t)`.
      chunk_size: gradient checkpointing. Saves the state once in this many steps, and recomputes the rest in
        the backward pass. Within a training step, the default is the run's `--chunk_size`.
      return_carries: the first result holds the carry after every step, laid out as the outputs are.
      implementation: for the cells in `layer`. "auto" is the fastest that supports the call. "reference" is
        the definition, a plain `lax.scan`. The others are "scan", "fused", "associative" and "chunkwise".
    """
    xs = as_inputs("xs", xs, has_time=True)
    others = {"lengths": lengths, "mask": mask, "resets": resets, "reverse": reverse, "key": key}
    plan = make_plan(layer, params, xs, implementation, time_major, return_carries, others)
    record(plan)
    chunk_size = default_chunk_size.value if chunk_size is None else chunk_size
    if chunk_size is not None:
        shapes.check_size("chunk_size", chunk_size)
        chunk_size = None if exporter.value else chunk_size  # Inference has no use for it.
    shape = leading_shape(xs)
    time_axis = 0 if time_major else len(shape) - 1
    lengths, mask = _checked_lengths(lengths, shape, time_axis), _checked_flags("mask", mask, shape)
    if observe := _observer.get():
        observe(
            layer,
            {"params": params, "xs": xs, "lengths": lengths, "mask": mask},
            {"time_major": time_major, "reverse": reverse},
        )
    return _unroll(
        layer,
        plan,
        marks.marked(layer, params, xs),
        xs,
        carry,
        lengths,
        mask,
        _checked_flags("resets", resets, shape),
        key,
        Options(_fallback, bool(reverse), chunk_size, bool(return_carries), time_axis),
    )


@contextlib.contextmanager
def observing(observe: Callable[..., None]) -> Iterator[None]:
    """Each call of `unroll` that is traced inside gives `observe` its layer, its arrays and its layout."""
    token = _observer.set(observe)
    try:
        yield
    finally:
        _observer.reset(token)


def _checked_flags(name: str, flags: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if flags is None:
        return None
    array = jnp.asarray(flags, bool)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}, that of xs without D")
    if getattr(flags, "dtype", None) == np.bool_:
        return array
    # As booleans, an additive mask would be inverted, and segment ids would reset at every step.
    with contextlib.suppress(jax.errors.TracerArrayConversionError):
        values, highest = np.asarray(flags), 1 if name == "resets" else np.inf
        if (wrong := values[(values < 0) | (values > highest)]).size:
            raise ValueError(f"{name} holds {wrong[0]}; expected true or false at each step")
    return array


def _checked_lengths(lengths: ArrayLike | None, shape: tuple[int, ...], time_axis: int) -> jax.Array | None:
    if lengths is None:
        return None
    array = jnp.asarray(lengths)
    batch_shape, steps = shape[:time_axis] + shape[time_axis + 1 :], shape[time_axis]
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
    xs: Inputs,
    carry: Carry | None,
    lengths: jax.Array | None,
    mask: jax.Array | None,
    resets: jax.Array | None,
    key: jax.Array | None,
    options: Options,
) -> tuple[Carry, Any]:
    time_axis = options.time_axis
    xs, mask, resets = jax.tree.map(lambda x: jnp.moveaxis(x, time_axis, 0), (xs, mask, resets))
    times = jnp.arange(leading_shape(xs)[0], dtype=jnp.int32)
    within = None
    if lengths is not None:
        within = jax.vmap(lambda time: time < lengths.astype(jnp.int32))(times)
        mask = within if mask is None else mask & within
    # A key a step: dropout and noise then depend on neither padding, chunks nor the order of axes.
    keys = None if key is None else jax.vmap(jax.random.fold_in, (None, 0))(key, times)
    start = _starting_carry(layer, params, xs, carry)
    context = Context(mask, resets, keys, options.reverse, options.return_carries)
    load = (lambda _: exporter.value(_reference, within)) if exporter.value else _load
    with dispatch.plain_jax(plan.is_reference):
        carry, ys = run_layer(plan, load, options, layer, params, start, xs, context)

    def move_time_back(tree: Any) -> Any:
        return jax.tree.map(lambda y: jnp.moveaxis(y, 0, time_axis), tree)

    return (move_time_back(carry) if options.return_carries else carry), move_time_back(ys)


def _starting_carry(layer: Layer, params: Params, xs: Inputs, carry: Carry | None) -> Carry:
    """The carry, with the types that it has after a step, as `lax.scan` demands."""
    batch_shape = leading_shape(xs)[1:]
    initial = layer.initial_carry(params, batch_shape)
    if carry is None:
        carry = initial
    shapes.check_carry(carry, initial)
    rows = all_rows(xs)
    for leaf in jax.tree.leaves((params, carry)):
        rows &= jnp.ones_like(leaf, bool, shape=())

    def settle(leaf: jax.Array, like: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf, like.dtype)
        return where_rows(rows, leaf, leaf) if leaf.shape[: rows.ndim] == batch_shape else leaf

    expected, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, initial))
    return jax.tree.unflatten(structure, map(settle, jax.tree.leaves(carry), expected))


def _load(name: str) -> Run:
    return _reference if name == "reference" else dispatch.load(name)


def _fallback(*arguments: Any) -> tuple[Carry, Outputs]:
    return _load(dispatch.fallback())(*arguments)
