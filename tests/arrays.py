"""Random trees and comparisons, for tests."""

import dataclasses

import jax
import numpy as np

from seqjax.cells.slstm import SLSTMCarry
from seqjax.kernels.tuning import default_platform
from seqjax.layers.attention import Cache

# A TPU's tanh, exp and log keep about 12 bits. `tests/like_a_tpu.py` stands in for that.
TPU_TOLERANCE = 2e-3


def random_like(tree, seed, scale=0.5):
    """Every array random: zero biases and zero carries hide faults."""
    rng = np.random.default_rng(seed)

    def draw(x):
        return (scale * rng.standard_normal(x.shape)).astype(np.float32)

    return jax.tree.map(lambda x: draw(x) + 1j * draw(x) if np.iscomplexobj(x) else draw(x), tree)


def assert_close(actual, expected, tolerance=2e-5):
    if tolerance and default_platform() == "tpu":
        tolerance = max(tolerance, TPU_TOLERANCE)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_equal(actual, expected):
    assert_close(actual, expected, tolerance=0)


def inner(a, b):
    """The inner product of two trees, of NumPy or JAX arrays. It conjugates nothing, like `jax.grad`."""
    return sum((x * y).sum().real for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


@dataclasses.dataclass
class Problem:
    params: object
    xs: np.ndarray
    carry: object
    mask: np.ndarray
    resets: np.ndarray

    @property
    def inputs(self):
        return self.params, self.xs, self.carry


def problem(layer, batch=4, steps=7, features=3, seed=0, scale=0.5):
    """Random arguments for `unroll`. With four rows or more, one is empty and one starts with a reset."""
    params = jax.eval_shape(lambda: layer.init(jax.random.key(0), features))
    carry = jax.eval_shape(lambda p: layer.initial_carry(p, (batch,)), params)
    rng = np.random.default_rng(seed)
    mask, resets = rng.random((batch, steps)) < 0.75, rng.random((batch, steps)) < 0.2
    if batch >= 4 and steps:
        mask[1], resets[1], resets[2, 0], resets[3] = False, False, True, False
    xs = jax.tree.map(lambda size: rng.standard_normal((batch, steps, size)).astype(np.float32), features)
    carry = jax.tree.map(
        _reachable, random_like(carry, seed + 2), is_leaf=lambda x: isinstance(x, SLSTMCarry | Cache)
    )
    return Problem(random_like(params, seed + 1, scale), xs, carry, mask, resets)


def _reachable(carry):
    """Not every array is a state that a sequence can lead to."""
    if isinstance(carry, SLSTMCarry):
        return carry._replace(n=1 + np.abs(carry.n))
    if isinstance(carry, Cache):
        # Some rings are full. The position is a float, so that `jax.grad` takes it; `unroll` casts it.
        window = carry.keys.shape[-2]
        position = np.floor(np.abs(carry.position) * 1000) % (2 * window)
        filled = (np.arange(window) < position[:, None])[..., None]
        return Cache(carry.keys * filled, carry.values * filled, position)
    return carry


def assert_an_unread_carry_does_not_matter(unroll, cell):
    """Row 1 has no real step, and row 2 is reset before its first."""
    p = problem(cell)
    p.mask[2, :3], p.resets[2, :3] = False, [False, False, True]
    unread = np.isin(np.arange(4), [1, 2])

    @jax.jit
    def run(carry):
        ys, pull = jax.vjp(
            lambda *inputs: unroll(cell, *inputs, mask=p.mask, resets=p.resets)[1], p.params, p.xs, carry
        )
        return ys, pull(ys)

    for junk in (np.nan, np.inf):
        spoiled = jax.tree.map(lambda x, junk=junk: np.where(unread, junk, x.T).T, p.carry)
        assert_equal(run(spoiled), run(p.carry))
