"""The linear recurrent unit."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell
from seqjax.cells.marks import no_decay
from seqjax.cells.parts import normal, scale
from seqjax.cells.shapes import check_size


class LRUParams(NamedTuple):
    nu: jax.Array  # [N]
    theta: jax.Array  # [N]
    log_gamma: jax.Array  # [N]
    b_real: jax.Array  # [D, N]
    b_imag: jax.Array
    c_real: jax.Array  # [N, H]
    c_imag: jax.Array
    d: jax.Array  # [H], or [D, H] if the two differ


@dataclasses.dataclass(frozen=True)
class LRU(Cell):
    """The linear recurrent unit of Orvieto et al. (2023). Its carry is `state_size` complex numbers.

        λ = exp(−exp(ν) + i exp(θ))
        h = λ ⊙ h₋₁ + γ ⊙ B x
        y = Re(C h) + D x

    λ starts uniformly on the ring from `r_min` to `r_max`, at phases up to `max_phase`.
    """

    hidden_size: int
    state_size: int | None = None  # by default `hidden_size`
    r_min: float = 0.0
    r_max: float = 0.999
    max_phase: float = 2 * math.pi

    def __post_init__(self) -> None:
        check_size("hidden_size", self.hidden_size)
        if self.state_size is not None:
            check_size("state_size", self.state_size)
        if not (0 <= self.r_min <= self.r_max and 0 < self.r_max < 1):
            raise ValueError(
                f"r_min is {self.r_min} and r_max {self.r_max}; expected 0 <= r_min <= r_max < 1"
            )
        if not self.max_phase > 0:
            raise ValueError(f"max_phase is {self.max_phase}; expected more than 0")

    def init(self, key: jax.Array, input_size: int) -> LRUParams:
        check_size("input_size", input_size)
        size, states, keys = self.hidden_size, self.state_size or self.hidden_size, jax.random.split(key, 4)
        u, v = jax.random.uniform(keys[0], (2, states), jnp.float32, 1e-6)  # A zero has no logarithm.
        squared_radius = self.r_min**2 + u * (self.r_max**2 - self.r_min**2)
        b_real, b_imag = no_decay(tuple(normal(keys[1], (2, input_size, states), 1 / (2 * input_size))))
        c_real, c_imag = normal(keys[2], (2, states, size), 1 / states)
        d_shape, d_variance = ((size,), 1.0) if input_size == size else ((input_size, size), 1 / input_size)
        return LRUParams(
            jnp.log(-0.5 * jnp.log(squared_radius)),
            jnp.log(self.max_phase * v),
            0.5 * jnp.log1p(-squared_radius),
            b_real,
            b_imag,
            c_real,
            c_imag,
            normal(keys[3], d_shape, d_variance),
        )

    def initial_carry(self, params: LRUParams, batch_shape: tuple[int, ...] = ()) -> jax.Array:
        return jnp.zeros((*batch_shape, len(params.nu)), jnp.result_type(params.nu, jnp.complex64))

    def project(self, params: LRUParams, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        gamma = jnp.exp(params.log_gamma)
        # Real products take half the arithmetic of complex ones, here and in `step`.
        real, imag = (x @ scale(b, gamma) for b in (params.b_real, params.b_imag))
        return _complex(real, imag), scale(x, params.d) if params.d.ndim == 1 else x @ params.d

    def linear_form(self, params: LRUParams, projected: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        return jnp.exp(_complex(-jnp.exp(params.nu), jnp.exp(params.theta))), projected[0]

    def step(
        self, params: LRUParams, carry: jax.Array, projected: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        decay, drive = self.linear_form(params, projected)
        h = scale(carry, decay) + drive
        return h, h.real @ params.c_real - h.imag @ params.c_imag + projected[1]


def _complex(real: jax.Array, imag: jax.Array) -> jax.Array:
    dtype = jnp.result_type(real, jnp.float32)  # No complex type is narrower.
    return jax.lax.complex(real.astype(dtype), imag.astype(dtype))
