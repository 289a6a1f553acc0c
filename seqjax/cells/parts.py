"""Small pieces that several layers share: weights, normalisation and heads."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.shapes import check_size

_LARGEST_DEFAULT_HEAD, _SMALLEST_DEFAULT_HEAD = 64, 8


def normal(key: jax.Array, shape: tuple[int, ...], variance: float) -> jax.Array:
    return variance**0.5 * jax.random.normal(key, shape, jnp.float32)


def uniform(key: jax.Array, shape: tuple[int, ...], fan_in: int) -> jax.Array:
    """As PyTorch's `Linear` and `Conv1d` start."""
    return jax.random.uniform(key, shape, jnp.float32, -(fan_in**-0.5), fan_in**-0.5)


def step_size_bias(key: jax.Array, size: int) -> jax.Array:
    """Mamba's: its softplus is log-uniform from 0.001 to 0.1."""
    step = jnp.exp(jax.random.uniform(key, (size,), jnp.float32, math.log(0.001), math.log(0.1)))
    return jnp.log(jnp.expm1(step))


# These two broadcast by hand, so that layers work where rank promotion is an error.
def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    return x + jax.lax.broadcast_to_rank(bias, x.ndim)


def scale(x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * jax.lax.broadcast_to_rank(gain, x.ndim)


def rms_norm(x: jax.Array, epsilon: float = 1e-6) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


def head_shape(features: int, heads: int | None, multiple: int = 1) -> tuple[int, int]:
    """The number of heads and their size, which is rounded up to hold `features` and to a `multiple`.

    By default there are 4, or more or fewer so that each has from 8 to 64 features.
    """
    if heads is None:
        heads = max(math.ceil(features / _LARGEST_DEFAULT_HEAD), min(4, features // _SMALLEST_DEFAULT_HEAD))
    check_size("heads", heads)
    return heads, math.ceil(features / (heads * multiple)) * multiple


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def merge_heads(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def block_sizes(features: int, heads: int) -> list[int]:
    """For a block-diagonal matrix. They differ by one at most, so that any width works."""
    return [len(part) for part in np.array_split(range(features), min(heads, features))]


def block_diagonal(x: jax.Array, blocks: Sequence[jax.Array], gates: int) -> list[jax.Array]:
    """Each gate's product. A block is `[size, gates * size]`."""
    parts = jnp.split(x, list(itertools.accumulate(map(len, blocks[:-1]))), -1)
    products = (jnp.split(part @ block, gates, -1) for part, block in zip(parts, blocks, strict=True))
    return [jnp.concatenate(gate, -1) for gate in zip(*products, strict=True)]
