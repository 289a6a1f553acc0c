"""Parallel over time within a chunk of steps, and a loop over chunks. Only a chunk's first carry is kept.

A `MatrixCell` becomes GEMMs (Yang et al., 2024). A cell with a `linear_form` gets a parallel scan a chunk.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Params
from seqjax.cells.inputs import leading_shape
from seqjax.cells.matrix import MatrixCell, MatrixForm
from seqjax.cells.parts import merge_heads, split_heads
from seqjax.cells.shapes import where_rows, zero_padding
from seqjax.kernels import associative, dispatch
from seqjax.kernels.chunks import in_chunks
from seqjax.kernels.interface import Options, Outputs, Steps

_STEPS = 32
# Its exponential is zero, and a sum of such numbers is not NaN.
_LEAST_LOG_DECAY = -128.0


def run(cell: Any, params: Params, carry: Carry, inputs: Steps, options: Options) -> tuple[Carry, Outputs]:
    if not isinstance(cell, MatrixCell):
        in_a_chunk = functools.partial(associative.run, cell, params)
        return in_chunks(in_a_chunk, carry, inputs, dataclasses.replace(options, chunk_size=_STEPS))
    mask, resets = inputs.mask, inputs.resets
    initial = None if resets is None else cell.initial_carry(params, leading_shape(inputs.xs)[1:])
    projected = cell.project(params, zero_padding(mask, inputs.xs))
    form = cell.checked_form(params, carry, projected)
    if not options.return_carries and dispatch.runs_matrix_state(carry, form):
        carry, read = _in_the_kernel(carry, initial, form, mask, resets, options.reverse)
        carries = None
    else:
        size = 1 if options.return_carries else _STEPS
        carry, read, carries = _by_xla(carry, initial, form, mask, resets, options.reverse, size)
    ys = zero_padding(mask, cell.output(params, projected, read))
    return carry, Outputs(ys, carries if options.return_carries else None)


def _in_the_kernel(
    carry: jax.Array, initial: Any, form: MatrixForm, mask: Any, resets: Any, reverse: bool
) -> tuple[jax.Array, jax.Array]:
    """It takes the batch axes first, and the heads merged."""
    steps, (heads, _, value_size) = len(form.key), carry.shape[-3:]

    def definition(carry: jax.Array, xs: Any, *flags: Any) -> tuple[jax.Array, jax.Array]:
        form = jax.tree.map(lambda x: split_heads(jnp.moveaxis(x, -2, 0), heads), xs[0])
        mask, resets = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), flags)
        carry, read, _ = _by_xla(carry, xs[1], form, mask, resets, reverse, _STEPS)
        return carry, jnp.moveaxis(merge_heads(read), 0, -2)

    options = form.beta is not None, reverse, mask is not None, resets is not None
    carry, read = dispatch.load_row_kernels()(
        "chunkwise",
        (steps, *carry.shape[-3:], *options),
        definition,
        heads * value_size,
        carry,
        (jax.tree.map(lambda x: jnp.moveaxis(merge_heads(x), 0, -2), form), initial),
        *jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), (mask, resets)),
    )
    return carry, split_heads(jnp.moveaxis(read, -2, 0), heads)


def _by_xla(
    carry: jax.Array, initial: Any, form: MatrixForm, mask: Any, resets: Any, reverse: bool, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The last state, each step's Sᵀq, and the state after each chunk."""
    steps, direction, crossed = form.key.shape[0], -1 if reverse else 1, resets
    size = size if jax.export.is_symbolic_dim(steps) else max(1, min(size, steps))
    chunks = (steps + size - 1) // size
    if resets is not None and reverse:  # A reset is then crossed on leaving its step.
        crossed = jnp.concatenate([resets, jnp.zeros_like(resets[:1])])[1:]

    def to_chunks(x: jax.Array) -> jax.Array:
        """`[chunks, ..., heads, steps of a chunk, features]`. A step of zeros changes nothing."""
        x = jnp.pad(x[::direction], [(0, chunks * size - steps)] + [(0, 0)] * (x.ndim - 1))
        return jnp.moveaxis(x.reshape(chunks, size, *x.shape[1:]), 1, -2)

    @jax.checkpoint
    def advance(state: jax.Array, chunk: Any) -> Any:
        state, read = _chunk(state, initial, *chunk)
        return state, (jnp.moveaxis(read, -2, 0), state)

    inputs = zero_padding(mask, form), None if crossed is None else crossed[..., None, None]
    carry, (reads, carries) = jax.lax.scan(advance, carry, jax.tree.map(to_chunks, inputs))
    read = reads.reshape(chunks * size, *reads.shape[2:])[:steps][::direction]
    if resets is not None and reverse:
        carry = where_rows(resets[:1].any(0), initial, carry)
    return carry, zero_padding(mask, read), carries[::direction]


def _chunk(state: jax.Array, initial: Any, form: MatrixForm, resets: Any) -> tuple[jax.Array, jax.Array]:
    """The last state and each step's Sᵀq. Here t is a step that reads, and s one that wrote."""
    t = jax.lax.broadcast_to_rank(jnp.arange(form.key.shape[-2])[:, None], state.ndim)
    sequence = 0 * t if resets is None else jnp.cumsum(resets, -2)
    sees, continues = (t >= t.mT) & (sequence == sequence.mT), sequence == 0

    # A weight of 0 times NaN is NaN. So what is not finite is zeroed, and spoils only the steps that see it.
    form = form._replace(log_decay=jnp.maximum(form.log_decay, _LEAST_LOG_DECAY))
    is_bad = ~jnp.isfinite(sum(x.sum(-1, keepdims=True) for x in jax.tree.leaves(form)))
    has_bad_state = ~jnp.isfinite(state.sum((-2, -1), keepdims=True))
    is_spoiled = (sees & is_bad.mT).any(-1, keepdims=True) | continues & has_bad_state
    q, k, v, log_decay, beta = jax.tree.map(lambda x: jnp.where(is_bad, 0, x), form)
    state = jnp.where(has_bad_state, 0, state)

    # Sums of the coarse parts are exact, so that their differences lose nothing after a strong decay.
    coarse = jax.lax.stop_gradient(jnp.round(log_decay * 64) / 64)
    sums = [jnp.matmul(sees.astype(x.dtype), x, precision="highest") for x in (coarse, log_decay - coarse)]
    spans = sum(x[..., :, None, :] - x[..., None, :, :] for x in sums)
    decay = jnp.exp(jnp.where(sees[..., None], spans, -jnp.inf))  # [t, s, 1 or K]
    from_start = jnp.exp(sum(sums))

    def scores(x: jax.Array) -> jax.Array:
        if decay.shape[-1] == 1:
            return x @ k.mT * decay[..., 0]
        return jnp.sum(x[..., :, None, :] * decay * k[..., None, :, :], -1)

    def from_state(x: jax.Array) -> jax.Array:
        x *= from_start
        return x @ state if resets is None else jnp.where(continues, x @ state, x @ initial)

    if beta is not None:
        v = _inverse(jnp.where(t > t.mT, beta * scores(k), 0)) @ (beta * (v - from_state(k)))
    read = from_state(q) + scores(q) @ v
    start = state if resets is None else jnp.where(continues[..., -1:, :], state, initial)
    state = from_start[..., -1:, :].mT * start + (k * decay[..., -1, :, :]).mT @ v
    return jnp.where(is_spoiled[..., -1:, :], jnp.nan, state), jnp.where(is_spoiled, jnp.nan, read)


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """(I + L)⁻¹ for a strictly lower triangle L, by block substitution: diagonal blocks double each round."""
    t = jax.lax.broadcast_to_rank(jnp.arange(lower.shape[-1])[:, None], lower.ndim)
    level = t ^ t.mT  # Its highest bit is the size of the two blocks that an element joins.
    inverse = (level == 0) - jnp.where(level == 1, lower, 0)
    for bit in range(1, (lower.shape[-1] - 1).bit_length()):
        inverse -= _sandwich(inverse, jnp.where(level >> bit == 1, lower, 0))
    return inverse


def _sandwich(outer: jax.Array, inner: jax.Array) -> jax.Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision="highest"), outer, precision="highest")


_inverse.defjvps(lambda tangent, inverse, lower: -_sandwich(inverse, tangent))
