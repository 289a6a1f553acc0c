"""Parallel over time within a chunk of steps, and a loop over chunks. Only a chunk's first carry is kept.

A `MatrixCell` becomes GEMMs (Yang et al., 2024). A cell with a `linear_form` gets a parallel scan a chunk.
"""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Params
from seqjax.cells.inputs import leading_shape
from seqjax.cells.matrix import MatrixCell, MatrixForm
from seqjax.cells.shapes import where_rows, zero_padding
from seqjax.kernels import associative
from seqjax.kernels.chunks import in_chunks
from seqjax.kernels.interface import Options, Outputs, Steps

_STEPS = int(os.environ.get("CS", 32))
# Its exponential is zero, and a sum of such numbers is not NaN.
_LEAST_LOG_DECAY = -128.0


def run(cell: Any, params: Params, carry: Carry, inputs: Steps, options: Options) -> tuple[Carry, Outputs]:
    if not isinstance(cell, MatrixCell):
        in_a_chunk = functools.partial(associative.run, cell, params)
        return in_chunks(in_a_chunk, carry, inputs, dataclasses.replace(options, chunk_size=_STEPS))
    steps, *batch_shape = leading_shape(inputs.xs)
    mask, resets, direction = inputs.mask, inputs.resets, -1 if options.reverse else 1
    initial = cell.initial_carry(params, tuple(batch_shape))
    projected = cell.project(params, zero_padding(mask, inputs.xs))
    form = zero_padding(mask, cell.matrix_form(params, projected))
    if resets is not None and options.reverse:  # A reset is then crossed on leaving its step.
        resets = jnp.concatenate([resets, jnp.zeros_like(resets[:1])])[1:]
    size = 1 if options.return_carries else max(1, min(_STEPS, steps))

    def to_chunks(x: jax.Array) -> jax.Array:
        """`[chunks, ..., heads, steps of a chunk, features]`. A step of zeros changes nothing."""
        x = jnp.pad(x[::direction], [(0, -steps % size)] + [(0, 0)] * (x.ndim - 1))
        return jnp.moveaxis(x.reshape(len(x) // size, size, *x.shape[1:]), 1, -2)

    @jax.checkpoint
    def advance(carry: Carry, chunk: Any) -> Any:
        carry, read = _chunk(carry, initial, *chunk)
        return carry, (
            jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), read),
            carry if options.return_carries else None,
        )

    chunks = jax.tree.map(to_chunks, (form, None if resets is None else resets[..., None, None]))
    carry, (reads, carries) = jax.lax.scan(advance, carry, chunks)
    read = jax.tree.map(lambda x: x.reshape(len(x) * size, *x.shape[2:])[:steps][::direction], reads)
    if inputs.resets is not None and options.reverse:
        carry = where_rows(inputs.resets[:1].any(0), initial, carry)
    ys = zero_padding(mask, cell.output(params, projected, zero_padding(mask, read)))
    return carry, Outputs(ys, jax.tree.map(lambda x: x[::direction], carries))


def _chunk(carry: Carry, initial: Carry, form: MatrixForm, resets: jax.Array | None) -> tuple[Carry, Any]:
    """The last state and each step's Sᵀq. Here t is a step that reads, and s one that wrote."""
    t = jax.lax.broadcast_to_rank(jnp.arange(form.key.shape[-2])[:, None], form.key.ndim)
    sequence = 0 * t if resets is None else jnp.cumsum(resets, -2)
    sees, continues = (t >= t.mT) & (sequence == sequence.mT), sequence == 0

    # A weight of 0 times NaN is NaN. So what is not finite is zeroed, and spoils only the steps that see it.
    is_bad = ~jnp.isfinite(sum(x.sum(-1, keepdims=True) for x in jax.tree.leaves(_clipped(form))))
    has_bad_state = ~jnp.isfinite(sum(x.sum((-2, -1), keepdims=True) for x in jax.tree.leaves(carry)))
    is_spoiled = (sees & is_bad.mT).any(-1, keepdims=True) | continues & has_bad_state
    q, k, value, log_decay, beta = jax.tree.map(lambda x: jnp.where(is_bad, 0, x), _clipped(form))

    # Sums of the coarse parts are exact, so that their differences lose nothing after a strong decay.
    coarse = jax.lax.stop_gradient(jnp.round(log_decay * 64) / 64)
    weights = sees.astype(log_decay.dtype)
    sums = [jnp.matmul(weights, x, precision="highest") for x in (coarse, log_decay - coarse)]
    spans = sum(x[..., :, None, :] - x[..., None, :, :] for x in sums)
    decay = jnp.exp(jnp.where(sees[..., None], spans, -jnp.inf))  # [t, s, 1 or K]
    from_start = jnp.exp(sum(sums))

    def scores(x: jax.Array) -> jax.Array:
        if decay.shape[-1] == 1:
            return x @ k.mT * decay[..., 0]
        return jnp.sum(x[..., :, None, :] * decay * k[..., None, :, :], -1)

    attention = scores(q)
    inverse = None if beta is None else _inverse(jnp.where(t > t.mT, beta * scores(k), 0))

    def advance(state: jax.Array, initial: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        def recall(x: jax.Array) -> jax.Array:
            x *= from_start
            return x @ state if resets is None else jnp.where(continues, x @ state, x @ initial)

        state = jnp.where(has_bad_state, 0, state)
        u = v if beta is None else inverse @ (beta * (v - recall(k)))
        start = jnp.where(continues[..., -1:, :], state, initial)
        last = from_start[..., -1:, :].mT * start + (k * decay[..., -1, :, :]).mT @ u
        read = recall(q) + attention @ u
        return jnp.where(is_spoiled[..., -1:, :], jnp.nan, last), jnp.where(is_spoiled, jnp.nan, read)

    return jax.tree.transpose(
        jax.tree.structure(carry), jax.tree.structure((0, 0)), jax.tree.map(advance, carry, initial, value)
    )


def _clipped(form: MatrixForm) -> MatrixForm:
    return form._replace(log_decay=jnp.maximum(form.log_decay, _LEAST_LOG_DECAY))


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
