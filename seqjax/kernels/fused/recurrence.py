"""From `unroll`'s arguments to the kernel's primitive."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.shapes import where_rows, zero_padding
from seqjax.kernels.fused import library
from seqjax.kernels.fused.adapted import Compiled, compile_cell
from seqjax.kernels.fused.call import Call, Inputs
from seqjax.kernels.fused.compiler import complex_numbers
from seqjax.kernels.fused.lowering import CpuCall
from seqjax.kernels.fused.primitives import apply
from seqjax.kernels.interface import Options, Outputs, Request, Steps


def unsupported_step(request: Request) -> str | None:
    return compile_cell(request).reason


def run(cell: Cell, params: Params, carry: Carry, steps: Steps, options: Options) -> tuple[Carry, Outputs]:
    compiled = compile_cell(Request(cell, params, steps.xs, steps.noise, options.return_carries))
    call = functools.partial(CpuCall, instructions=library.instruction_set())
    return bind(call, compiled, params, carry, steps, options)


def bind(
    make_call: Callable[..., Call],
    compiled: Compiled,
    params: Params,
    carry: Carry,
    steps: Steps,
    options: Options,
) -> tuple[Carry, Outputs]:
    """Time goes back to the caller's axis, so that the two moves cancel and copy nothing."""
    if compiled.step is None:
        raise ValueError(f"the fused kernel cannot run {compiled.cell.cell}: {compiled.reason}")
    time_axis, sequences = options.time_axis, (steps.xs, steps.noise, steps.mask, steps.resets)
    xs, noise, mask, resets = jax.tree.map(lambda x: jnp.moveaxis(x, 0, time_axis), sequences)
    if compiled.cell.projected:
        xs = compiled.cell.inputs(params, zero_padding(mask, xs))
    inputs = Inputs(params, complex_numbers.split(carry), complex_numbers.split(xs), noise, mask, resets)
    call = make_call(
        compiled.cell,
        compiled.step,
        options.fallback,
        options.reverse,
        options.chunk_size,
        structure=jax.tree.structure(inputs),
        time_axis=time_axis,
    )
    final, outputs = complex_numbers.join(apply(call, inputs))
    ys, carries = jax.tree.map(lambda y: jnp.moveaxis(y, time_axis, 0), outputs)
    if carries is not None and steps.mask is not None:
        initial = complex_numbers.join(compiled.cell.initial_carry(params, steps.mask.shape[1:]))
        carries = _through_padding(carries, carry, initial, steps, options.reverse)
    return final, Outputs(ys, carries)


def _through_padding(carries: Carry, given: Carry, initial: Carry, steps: Steps, reverse: bool) -> Carry:
    """The kernel skips a padded step, whose carry is the one that the last real step or reset left."""
    assert steps.mask is not None
    real, resets, carries = jax.tree.map(
        lambda x: x[:: -1 if reverse else 1], (steps.mask, steps.resets, carries)
    )
    times = jnp.cumsum(jnp.ones_like(real, jnp.int32), axis=0) - 1
    if resets is None:
        resets = jnp.zeros_like(real)
    elif reverse:  # A reset is then crossed on leaving its step.
        resets = jnp.roll(resets, 1, axis=0) & (times > 0)
    last_real, last_reset = (jax.lax.cummax(jnp.where(flags, times, -1), axis=0) for flags in (real, resets))

    def fill(each: jax.Array, given: Any, initial: Any) -> jax.Array:
        index = jnp.expand_dims(jnp.maximum(last_real, 0), range(real.ndim, each.ndim))
        kept = where_rows(last_real < 0, given[None], jnp.take_along_axis(each, index, axis=0))
        return where_rows(last_reset > last_real, initial[None], kept)[:: -1 if reverse else 1]

    return jax.tree.map(fill, carries, given, initial)
