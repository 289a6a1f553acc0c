"""Attention over a band of earlier steps, a block of queries at a time. Memory grows as T, and not as T²."""

import jax
import jax.numpy as jnp

from seqjax.cells.parts import merge_heads, split_heads
from seqjax.kernels import dispatch

_BLOCK = 64


def attend(q: jax.Array, k: jax.Array, v: jax.Array, reach: jax.Array, heads: int) -> jax.Array:
    """`q` is `[..., T, E]`, and `k` and `v` are `[..., W + T, E]`.

    Query t sees its own key, at W + t, and the `reach[..., t]` keys before it. That is fewer than W. It is 0
    where a sequence starts, and otherwise at most one more than the query before has.
    """
    if not dispatch.runs_by_rows((q, k, v)):
        return _in_blocks(q, k, v, reach, heads)

    def definition(carry: None, xs: tuple[jax.Array, ...], *flags: None) -> tuple[None, jax.Array]:
        return None, _in_blocks(xs[0], xs[1], xs[2], xs[3], heads)

    (steps, features), xs = q.shape[-2:], (q, k, v, reach.astype(jnp.int32))
    sizes = steps, k.shape[-2] - steps, heads, features // heads
    return dispatch.load_row_kernels()("attention", sizes, definition, features, None, xs, None, None).ys


def _in_blocks(q: jax.Array, k: jax.Array, v: jax.Array, reach: jax.Array, heads: int) -> jax.Array:
    """The definition of `attend`."""
    steps, axis = q.shape[-2], q.ndim - 2
    window = k.shape[-2] - steps
    size = _BLOCK if jax.export.is_symbolic_dim(steps) else max(min(_BLOCK, steps), 1)
    blocks = (steps + size - 1) // size
    padding = [(0, 0)] * axis + [(0, blocks * size - steps), (0, 0)]
    q, k, v, reach = (jnp.pad(x, padding) for x in (q, k, v, reach[..., None]))

    @jax.checkpoint
    def block(first: jax.Array) -> jax.Array:
        queries, reaches = (jax.lax.dynamic_slice_in_dim(x, first, size, axis) for x in (q, reach))
        keys, values = (jax.lax.dynamic_slice_in_dim(x, first, window + size, axis) for x in (k, v))
        distance = jnp.arange(size)[:, None] + window - jnp.arange(window + size)[None]
        distance = jax.lax.broadcast_to_rank(distance, q.ndim)
        return _softmax_attention(queries, keys, values, (distance >= 0) & (distance <= reaches), heads)

    if blocks == 0:
        return q
    ys = jnp.moveaxis(jax.lax.map(block, jnp.arange(blocks) * size), 0, axis)
    return ys.reshape(q.shape)[..., :steps, :]


def one_query(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, heads: int) -> jax.Array:
    """`q` is `[..., E]`, `k` and `v` are `[..., W, E]`, and `visible` is `[..., W]`."""
    q, k, v = (split_heads(x, heads) for x in (q[..., None, :], k, v))
    visible = visible[..., None]
    scores = jnp.where(visible, jnp.sum(q * k, -1) * q.shape[-1] ** -0.5, -jnp.inf)
    return merge_heads(jnp.sum(jax.nn.softmax(scores, -2)[..., None] * v, -3))


def _softmax_attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, heads: int) -> jax.Array:
    # A weight of 0 times NaN is NaN. So a bad step is zeroed, and spoils only the queries that see it.
    is_bad = ~(jnp.isfinite(k) & jnp.isfinite(v)).all(-1, keepdims=True)
    q, k, v = (split_heads(x, heads) for x in (q, jnp.where(is_bad, 0, k), jnp.where(is_bad, 0, v)))
    scores = jnp.einsum("...thk,...shk->...hts", q * q.shape[-1] ** -0.5, k)
    weights = jax.nn.softmax(jnp.where(visible[..., None, :, :], scores, -jnp.inf))
    ys = merge_heads(jnp.einsum("...hts,...shk->...thk", weights, v))
    return jnp.where((visible & is_bad.mT).any(-1, keepdims=True), jnp.nan, ys)
