"""A short convolution over time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.layer import Context, Runner
from seqjax.cells.parts import add_bias, scale
from seqjax.cells.shapes import check_switch
from seqjax.layers.sized import SizedLayer


class ConvParams(NamedTuple):
    kernel: jax.Array  # [width, H]; the last row meets the current input
    bias: jax.Array | None = None  # [H]


@dataclasses.dataclass(frozen=True)
class CausalConv(SizedLayer):
    """A depthwise convolution of `hidden_size` features over the last `width` real steps.

        y = b + w[0] ⊙ x₋₃ + w[1] ⊙ x₋₂ + w[2] ⊙ x₋₁ + w[3] ⊙ x, for a width of 4

    The carry `[..., width - 1, H]` holds the earlier inputs, oldest first, and starts at zero.
    """

    width: int = 4
    use_bias: bool = True

    def __post_init__(self) -> None:
        self.check_sizes("width")
        check_switch("use_bias", self.use_bias)

    def init(self, key: jax.Array, input_size: int) -> ConvParams:
        if input_size != self.hidden_size:
            raise ValueError(
                f"input_size is {input_size}; expected {self.hidden_size}, as {self} is depthwise"
            )
        kernel = jax.nn.initializers.lecun_uniform()(key, (self.width, self.hidden_size), jnp.float32)
        return ConvParams(kernel, jnp.zeros(self.hidden_size, jnp.float32) if self.use_bias else None)

    def initial_carry(self, params: ConvParams, batch_shape: tuple[int, ...] = ()) -> jax.Array:
        return jnp.zeros((*batch_shape, self.width - 1, self.hidden_size), jnp.result_type(params.kernel))

    def apply_step(
        self, params: ConvParams, carry: jax.Array, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        window = jnp.concatenate([carry, x[..., None, :]], -2, dtype=jnp.result_type(params.kernel))
        return window[..., 1:, :], _weighted_sum(params, jnp.unstack(window, axis=-2))

    def apply_sequence(
        self, params: ConvParams, carry: jax.Array, xs: jax.Array, context: Context, run: Runner
    ) -> tuple[jax.Array, jax.Array]:
        """The carry is a shift register. Each of its slots is found for all steps, from the slot before."""
        mask, resets = context.mask, context.resets
        source = None if mask is None else _last_change(mask if resets is None else mask | resets)
        window = [xs.astype(carry.dtype)]
        slots: list[jax.Array] = []
        for slot in jnp.unstack(carry, axis=-2)[::-1]:
            # What the slot holds at the start, and then after each step.
            held = jnp.concatenate([slot[None], window[0]])
            if source is not None:
                held = jnp.take_along_axis(held, source[..., None], 0, mode="promise_in_bounds")
            # Zero at padding too, where a carry of NaN would reach the kernel's gradient.
            before = held[:-1] if mask is None else jnp.where(mask[..., None], held[:-1], 0)
            window.insert(0, before if resets is None else jnp.where(resets[..., None], 0, before))
            slots.insert(0, held[1:] if context.return_carries else held[-1])
        if slots:
            carry = jnp.stack(slots, -2)
        elif context.return_carries:
            carry = jax.lax.broadcast(carry, xs.shape[:1])
        return carry, _weighted_sum(params, window)


def _last_change(changes: jax.Array) -> jax.Array:
    """After each of 0 to T steps, the last step that changed the carry. Steps count from 1; 0 is none."""
    changes = jnp.pad(changes, [(1, 0)] + [(0, 0)] * (changes.ndim - 1))
    return jax.lax.cummax(jnp.where(changes, jax.lax.broadcasted_iota(jnp.int32, changes.shape, 0), 0))


def _weighted_sum(params: ConvParams, window: Sequence[jax.Array]) -> jax.Array:
    y = functools.reduce(jnp.add, map(scale, window, params.kernel))
    return y if params.bias is None else add_bias(y, params.bias)
