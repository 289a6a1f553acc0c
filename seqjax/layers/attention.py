"""Causal self-attention over a sliding window, as a layer whose carry is its cache."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.layer import Context, Runner
from seqjax.cells.parts import head_shape, merge_heads, scale, split_heads, uniform
from seqjax.cells.shapes import check_size
from seqjax.kernels import attention
from seqjax.layers.fusing import pointwise
from seqjax.layers.sized import SizedLayer


class AttentionParams(NamedTuple):
    """E is the number of heads times their size."""

    w_query: jax.Array  # [D, E]
    w_key: jax.Array  # [D, E]
    w_value: jax.Array  # [D, E]
    w_output: jax.Array  # [E, H]


class Cache(NamedTuple):
    """A ring buffer: the step at position p is in slot `p % window`."""

    keys: jax.Array  # [..., window, E], after their rotation
    values: jax.Array  # [..., window, E]
    position: jax.Array  # [...]: the number of real steps since the sequence began


@dataclasses.dataclass(frozen=True)
class Attention(SizedLayer):
    """Multi-head attention (Vaswani et al., 2017) to the last `window` real steps, the current one included.

        q = R(p) W_q x,  k = R(p) W_k x,  v = W_v x
        y = W_y Σ softmax(q · k / √K) v,  for each head of size K

    R(p) is the rotary embedding (Su et al., 2021) of the position p, which counts real steps. It turns
    features j and j + K/2 by the angle p / `rotary_base`^(2j / K).
    """

    heads: int | None = None  # by default 4, or as many as keep their size from 8 to 64
    window: int = 256
    rotary_base: float = 10_000.0

    def __post_init__(self) -> None:
        self.check_sizes("heads", "window")
        if not self.rotary_base >= 1:
            raise ValueError(f"rotary_base is {self.rotary_base}; expected 1 or more")

    @property
    def head_shape(self) -> tuple[int, int]:
        return head_shape(self.hidden_size, self.heads, multiple=2)

    def init(self, key: jax.Array, input_size: int) -> AttentionParams:
        check_size("input_size", input_size)
        channels, keys = int(np.prod(self.head_shape)), jax.random.split(key, 4)
        w_query, w_key, w_value = (uniform(key, (input_size, channels), input_size) for key in keys[:3])
        return AttentionParams(
            w_query, w_key, w_value, uniform(keys[3], (channels, self.hidden_size), channels)
        )

    def initial_carry(self, params: AttentionParams, batch_shape: tuple[int, ...] = ()) -> Cache:
        shape, dtype = (*batch_shape, self.window, len(params.w_output)), params.w_output.dtype
        return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(batch_shape, jnp.int32))

    def apply_step(
        self, params: AttentionParams, carry: Cache, x: jax.Array, key: jax.Array | None
    ) -> tuple[Cache, jax.Array]:
        position = jnp.asarray(carry.position)
        q, *new = self._project(params, {"x": x, "position": position[..., None]})
        write = jnp.vectorize(lambda ring, slot, x: ring.at[slot].set(x), signature="(w,e),(),(e)->(w,e)")
        keys, values = (write(ring, position % self.window, x) for ring, x in zip(carry, new, strict=False))
        filled = jax.lax.broadcast_to_rank(jnp.arange(self.window), x.ndim) <= position[..., None]
        y = attention.one_query(q, keys, values, filled, self.head_shape[0])
        return Cache(keys, values, position + 1), self._output(params, y)

    def apply_sequence(
        self, params: AttentionParams, carry: Cache, xs: jax.Array, context: Context, run: Runner
    ) -> tuple[Cache, jax.Array]:
        """Here time is the axis before the features."""
        window, slots = self.window, jax.lax.broadcast_to_rank(jnp.arange(self.window), xs.ndim - 1)
        real, resets = (
            jnp.moveaxis(jnp.full_like(xs[..., 0], default, bool) if flags is None else flags, 0, -1)
            for flags, default in ((context.mask, True), (context.resets, False))
        )
        # These three are at the start, and then after each step. `start` is -1 before any reset.
        count = _after_zero(jnp.cumsum(real, -1, jnp.int32))
        start = jax.lax.cummax(_after_zero(jnp.where(resets, count[..., :-1] + 1, 0)), real.ndim - 1) - 1
        positions = jnp.where(start < 0, count + carry.position[..., None], count - start)

        own = jnp.where(real, positions[..., 1:] - 1, 0)[..., None]
        projected = pointwise(run, self._project, params, {"x": xs, "position": jnp.moveaxis(own, -2, 0)})
        q, k, v = (jnp.moveaxis(x, 0, -2) for x in projected)
        if context.mask is not None:  # With its real steps at the front, a row's window is a band.
            order = jnp.argsort(~real, -1, stable=True)
            q, k, v, own = (_take(x, order) for x in (q, k, v, own))
        oldest_first = (carry.position[..., None] + slots) % window
        k, v = (
            jnp.concatenate([_take(ring, oldest_first), x], -2)
            for ring, x in zip(carry, (k, v), strict=False)
        )
        ys = attention.attend(q, k, v, jnp.minimum(own[..., 0], window - 1), self.head_shape[0])
        if context.mask is not None:
            ys = _take(ys, jnp.argsort(order, -1))

        def cache(count: jax.Array, start: jax.Array, position: jax.Array) -> Cache:
            age = (position[..., None] - 1 - slots) % window
            is_empty = ((start >= 0)[..., None] & (age >= position[..., None]))[..., None]
            index = count[..., None] + window - 1 - age
            keys, values = (jnp.where(is_empty, 0, _take(x, index)) for x in (k, v))
            return Cache(keys, values, position)

        if context.return_carries:
            after = jax.vmap(cache, -1)(count[..., 1:], start[..., 1:], positions[..., 1:])
        else:
            after = cache(count[..., -1], start[..., -1], positions[..., -1])
        return after, pointwise(run, self._output, params, jnp.moveaxis(ys, -2, 0))

    def _project(self, params: AttentionParams, inputs: dict[str, jax.Array]) -> list[jax.Array]:
        (heads, size), x, dtype = self.head_shape, inputs["x"], params.w_output.dtype
        # Angles are fixed-point fractions of a turn, which wrap exactly. Floats would blur late positions.
        turns = self.rotary_base ** (-np.arange(0, size, 2) / size) / (2 * np.pi)
        angles = scale(inputs["position"][..., None], jnp.asarray(np.rint(turns * 2**32), jnp.int32))
        angles = angles.astype(jnp.result_type(dtype, jnp.float32)) * (2 * np.pi / 2**32)
        cos, sin = jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)

        def rotate(x: jax.Array) -> jax.Array:
            a, b = jnp.split(split_heads(x, heads), 2, -1)
            return merge_heads(jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1))

        q, k, v = ((x @ w).astype(dtype) for w in params[:3])
        return [rotate(q), rotate(k), v]

    def _output(self, params: AttentionParams, ys: jax.Array) -> jax.Array:
        return ys @ params.w_output


def _after_zero(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 0)])


def _take(xs: jax.Array, steps: jax.Array) -> jax.Array:
    return jnp.take_along_axis(xs, steps[..., None], -2, mode="promise_in_bounds")
