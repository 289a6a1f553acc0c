"""Mamba: a selective state-space model."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell
from seqjax.cells.layer import Context, Runner
from seqjax.cells.marks import no_decay
from seqjax.cells.parts import add_bias, scale, step_size_bias, uniform
from seqjax.cells.shapes import check_size
from seqjax.layers.causal_conv import CausalConv, ConvParams
from seqjax.layers.sized import SizedLayer


class SSMParams(NamedTuple):
    w_select: jax.Array  # [E, R + 2N]: Δ's low-rank input, B and C
    w_delta: jax.Array  # [R, E]
    delta_bias: jax.Array  # [E]
    log_a: jax.Array  # [N, E]: A = −exp(log_a)
    d: jax.Array  # [E]
    w_output: jax.Array  # [E, H]


class MambaParams(NamedTuple):
    w_input: jax.Array  # [D, E]
    w_gate: jax.Array  # [D, E]
    conv: ConvParams
    ssm: SSMParams


class MambaCarry(NamedTuple):
    conv: jax.Array  # [..., conv_width - 1, E]
    state: jax.Array  # [..., N, E]


@dataclasses.dataclass(frozen=True)
class Mamba(SizedLayer):
    """The Mamba layer of Gu and Dao (2023), with E = `expansion` × H channels of N = `state_size` states.

    u = SiLU(conv(W_u x))
    Δ = softplus(W_Δ W_r u + b)
    S = exp(Δ ⊙ A) ⊙ S₋₁ + W_B u ⊗ (Δ ⊙ u)
    y = W_y ((Sᵀ W_C u + d ⊙ u) ⊙ SiLU(W_z x))
    """

    state_size: int = 16
    expansion: int = 2
    conv_width: int = 4
    delta_rank: int | None = None  # by default H / 16, rounded up

    fuses_whole = True

    def __post_init__(self) -> None:
        self.check_sizes("state_size", "expansion", "conv_width", "delta_rank")

    @property
    def conv(self) -> CausalConv:
        return CausalConv(self.expansion * self.hidden_size, self.conv_width)

    @property
    def ssm(self) -> "SelectiveSSM":
        rank = self.delta_rank or math.ceil(self.hidden_size / 16)
        return SelectiveSSM(self.hidden_size, self.state_size, rank)

    def init(self, key: jax.Array, input_size: int) -> MambaParams:
        check_size("input_size", input_size)
        channels, keys = self.conv.hidden_size, jax.random.split(key, 4)
        w_input, w_gate = (uniform(key, (input_size, channels), input_size) for key in keys[:2])
        conv = self.conv.init(keys[2], channels)._replace(
            kernel=uniform(keys[2], (self.conv_width, channels), self.conv_width)
        )
        return MambaParams(w_input, w_gate, conv, self.ssm.init(keys[3], {"u": channels, "z": channels}))

    def initial_carry(self, params: MambaParams, batch_shape: tuple[int, ...] = ()) -> MambaCarry:
        return MambaCarry(
            self.conv.initial_carry(params.conv, batch_shape), self.ssm.initial_carry(params.ssm, batch_shape)
        )

    def apply_sequence(
        self, params: MambaParams, carry: MambaCarry, xs: jax.Array, context: Context, run: Runner
    ) -> tuple[MambaCarry, jax.Array]:
        earlier, us = run(self.conv, params.conv, carry.conv, xs @ params.w_input)
        state, ys = run(self.ssm, params.ssm, carry.state, {"u": us, "z": xs @ params.w_gate})
        return MambaCarry(earlier, state), ys


@dataclasses.dataclass(frozen=True)
class SelectiveSSM(Cell):
    """All of `Mamba` after its convolution. "u" and "z" come before their SiLU."""

    hidden_size: int
    state_size: int
    delta_rank: int

    def init(self, key: jax.Array, input_size: dict[str, int]) -> SSMParams:
        channels, states, rank = input_size["u"], self.state_size, self.delta_rank
        keys = jax.random.split(key, 4)
        return SSMParams(
            uniform(keys[0], (channels, rank + 2 * states), channels),
            uniform(keys[1], (rank, channels), rank),
            step_size_bias(keys[2], channels),
            no_decay(jnp.log(1 + jax.lax.broadcasted_iota(jnp.float32, (states, channels), 0))),
            jnp.ones(channels, jnp.float32),
            uniform(keys[3], (channels, self.hidden_size), channels),
        )

    def initial_carry(self, params: SSMParams, batch_shape: tuple[int, ...] = ()) -> jax.Array:
        return jnp.zeros((*batch_shape, *params.log_a.shape), params.log_a.dtype)

    def project(self, params: SSMParams, x: dict[str, jax.Array]) -> dict[str, jax.Array]:
        u = jax.nn.silu(x["u"])
        r, b, c = jnp.split(u @ params.w_select, [self.delta_rank, self.delta_rank + self.state_size], -1)
        delta = jax.nn.softplus(add_bias(r @ params.w_delta, params.delta_bias))
        return {"u": u, "delta": delta, "b": b, "c": c, "z": x["z"]}

    def linear_form(self, params: SSMParams, projected: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, u, b = (projected[name] for name in ("delta", "u", "b"))
        decay = jnp.exp(scale(delta[..., None, :], -jnp.exp(params.log_a)))
        return decay, b[..., None] * (delta * u)[..., None, :]

    def step(
        self, params: SSMParams, carry: jax.Array, projected: dict[str, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        decay, drive = self.linear_form(params, projected)
        state = decay * carry + drive
        y = jnp.sum(projected["c"][..., None] * state, -2) + scale(projected["u"], params.d)
        return state, (y * jax.nn.silu(projected["z"])) @ params.w_output
