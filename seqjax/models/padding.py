"""Leaving out the rows that pad a batch to a multiple of the devices."""

import math

import jax
import jax.numpy as jnp


def loss_weights(shape: tuple[int, ...], rows: int | None) -> jax.Array:
    """Each element's weight in a mean over the first `rows` rows, or over all."""
    weights = jnp.full(
        shape, 1 / max(1, math.prod(shape if rows is None else (rows, *shape[1:]))), jnp.float32
    )
    if rows is None or rows == shape[0]:
        return weights
    return jnp.where(jax.lax.broadcasted_iota(jnp.int32, shape, 0) < rows, weights, 0)


def token_loss_weights(lengths: jax.Array, width: int, rows: int) -> jax.Array:
    """`[B, width]`: each step's weight in a mean over the real steps of the first `rows` rows."""
    mask = (jnp.arange(width)[None] < lengths[:, None]) & (loss_weights((len(lengths), 1), rows) > 0)
    return mask / jnp.maximum(mask.sum(), 1)


def mean_of_rows(values: jax.Array, rows: int | None) -> jax.Array:
    """The mean over the first `rows` rows, or over all."""
    if rows is None or rows == len(values):
        return jnp.mean(values)
    return jnp.sum(values * loss_weights(values.shape, rows))
