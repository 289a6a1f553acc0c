"""Masked pooling over time, from `[B, T, D]` to `[B, D]`. Padding never counts, and an empty row gives 0."""

import jax
import jax.numpy as jnp


def mean(xs: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.sum(xs, 1, where=mask[..., None]) / jnp.maximum(mask.sum(1, keepdims=True), 1)


def maximum(xs: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask[:, :1], jnp.max(xs, 1, where=mask[..., None], initial=-jnp.inf), 0)


def concatenate(xs: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask[..., None], xs, 0).reshape(xs.shape[0], -1)


def last(xs: jax.Array, mask: jax.Array, backward_features: int = 0) -> jax.Array:
    """The state after the whole row. The last `backward_features` run in reverse, so end at step 0."""
    final = jnp.take_along_axis(xs, mask.sum(1)[:, None, None] - 1, 1)[:, 0]
    split = xs.shape[-1] - backward_features
    return jnp.where(mask[:, :1], jnp.concatenate([final[:, :split], xs[:, 0, split:]], -1), 0)


def attention(xs: jax.Array, mask: jax.Array, scores: jax.Array) -> jax.Array:
    """The mean under the softmax of `scores`, of shape `[B, T]`."""
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min))
    return jnp.sum(weights[..., None] * xs, 1, where=mask[..., None])


def bag(tokens: jax.Array, mask: jax.Array, size: int, pooling: str) -> jax.Array:
    """Bag of words: the mean or maximum of one-hot vectors, without making them."""
    counts = jax.vmap(lambda row, ones: jnp.zeros(size).at[row].add(ones))(tokens, mask.astype(jnp.float32))
    return jnp.minimum(counts, 1) if pooling == "max" else counts / jnp.maximum(mask.sum(1, keepdims=True), 1)
