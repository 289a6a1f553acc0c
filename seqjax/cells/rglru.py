"""The real-gated linear recurrent unit."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell
from seqjax.cells.marks import no_decay
from seqjax.cells.parts import add_bias, block_diagonal, block_sizes, normal, scale
from seqjax.cells.shapes import check_size

_LARGEST_SLOPE = 1000.0


class RGLRUParams(NamedTuple):
    """Gates in the order r, i."""

    w_gates: tuple[jax.Array, ...]  # [size, 2 * size] for each head
    bias: jax.Array  # [2H]
    log_decay: jax.Array  # [H]: Λ
    w_input: jax.Array | None = None  # [D, H], if the two differ


@dataclasses.dataclass(frozen=True)
class RGLRU(Cell):
    """The recurrence of Hawk and Griffin (De et al., 2024). Each W is block-diagonal, with `heads` blocks.

        r = σ(b_r + W_r x)
        i = σ(b_i + W_i x)
        a = exp(−8 r ⊙ softplus(Λ))
        h = a ⊙ h₋₁ + √(1 − a²) ⊙ i ⊙ x

    An input of another width is first projected to `hidden_size`.
    """

    hidden_size: int
    heads: int = 4

    def __post_init__(self) -> None:
        check_size("hidden_size", self.hidden_size)
        check_size("heads", self.heads)

    def init(self, key: jax.Array, input_size: int) -> RGLRUParams:
        check_size("input_size", input_size)
        size, sizes = self.hidden_size, block_sizes(self.hidden_size, self.heads)
        input_key, decay_key, *keys = jax.random.split(key, 2 + len(sizes))
        radius = jnp.sqrt(jax.random.uniform(decay_key, (size,), jnp.float32, 0.9**2, 0.999**2))
        return RGLRUParams(
            no_decay(tuple(normal(key, (n, 2 * n), 1 / n) for key, n in zip(keys, sizes, strict=True))),
            jnp.zeros(2 * size, jnp.float32),
            jnp.log(1 / radius - 1),
            None if input_size == size else normal(input_key, (input_size, size), 1 / input_size),
        )

    def initial_carry(self, params: RGLRUParams, batch_shape: tuple[int, ...] = ()) -> jax.Array:
        return jnp.zeros((*batch_shape, self.hidden_size), params.bias.dtype)

    def project(self, params: RGLRUParams, x: jax.Array) -> tuple[jax.Array, ...]:
        x = x if params.w_input is None else x @ params.w_input
        return x, *map(add_bias, block_diagonal(x, params.w_gates, 2), jnp.split(params.bias, 2))

    def linear_form(
        self, params: RGLRUParams, projected: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        x, r, i = projected
        log_a = scale(jax.nn.sigmoid(r), -8 * jax.nn.softplus(params.log_decay))
        return jnp.exp(log_a), _sqrt(-jnp.expm1(2 * log_a)) * jax.nn.sigmoid(i) * x

    def step(
        self, params: RGLRUParams, carry: jax.Array, projected: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        a, drive = self.linear_form(params, projected)
        h = a * carry + drive
        return h, h

    def gates(
        self, params: RGLRUParams, carry: jax.Array, projected: tuple[jax.Array, ...]
    ) -> dict[str, jax.Array]:
        return {"recurrence": jax.nn.sigmoid(projected[1]), "input": jax.nn.sigmoid(projected[2])}


@jax.custom_jvp
def _sqrt(x: jax.Array) -> jax.Array:
    """Its slope is capped, or a gate that closes fully would give an infinite gradient."""
    return jnp.sqrt(x)


_sqrt.defjvps(lambda tangent, root, x: tangent / jnp.maximum(2 * root, 1 / _LARGEST_SLOPE))
