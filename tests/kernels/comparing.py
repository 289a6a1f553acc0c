"""What the tests of the CPU's kernel and the GPU's share."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from tests.arrays import random_like


@dataclasses.dataclass(frozen=True)
class Function(seqjax.Cell):
    """`function(carry, x)` is the whole step."""

    hidden_size: int
    function: object
    start: object = lambda shape: jnp.zeros(shape, jnp.float32)
    before: object = lambda x: x

    def init(self, key, input_size):
        return ()

    def initial_carry(self, params, batch_shape=()):
        return self.start((*batch_shape, self.hidden_size))

    def project(self, params, x):
        return self.before(x)

    def step(self, params, carry, projected):
        return self.function(carry, projected)


def with_gradients(cell, inputs, **options):
    def run(inputs):
        result = seqjax.unroll(cell, *inputs, **options)
        floats = [leaf for leaf in jax.tree.leaves(result) if jnp.issubdtype(leaf.dtype, jnp.floating)]
        return sum(jnp.sum(x * w) for x, w in zip(floats, random_like(floats, 1), strict=True)), result

    return jax.jit(jax.grad(run, has_aux=True, allow_int=True))(inputs)


def error(found, expected):
    """The largest over the arrays, relative to their norms."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    arrays = [np.array(pair, np.float64) for pair in pairs if pair[0].dtype != jax.dtypes.float0]
    return np.max([np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 0.1) for ours, theirs in arrays])
