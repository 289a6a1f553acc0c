"""Gated DeltaNet: linear attention that overwrites by the delta rule, and decays."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.layer import Context, Layer, Runner
from seqjax.cells.matrix import MatrixCell, MatrixForm
from seqjax.cells.parts import (
    add_bias,
    head_shape,
    merge_heads,
    rms_norm,
    scale,
    split_heads,
    step_size_bias,
    uniform,
)
from seqjax.cells.shapes import check_size
from seqjax.layers.causal_conv import CausalConv, ConvParams


class DeltaParams(NamedTuple):
    """E is the number of heads times their size."""

    w_gates: jax.Array  # [D, 2 * heads]: for Δ, then for β
    delta_bias: jax.Array  # [heads]
    log_a: jax.Array  # [heads]: A = −exp(log_a)
    w_gate: jax.Array  # [D, E]
    gain: jax.Array  # [size]
    w_output: jax.Array  # [E, H]


class GatedDeltaNetParams(NamedTuple):
    w_input: jax.Array  # [D, 3E]: q, k and v
    conv: ConvParams
    cell: DeltaParams


class GatedDeltaNetCarry(NamedTuple):
    conv: jax.Array  # [..., conv_width - 1, 3E]
    state: jax.Array  # [..., heads, size, size]


@dataclasses.dataclass(frozen=True)
class GatedDeltaNet(Layer):
    """The layer of Yang, Kautz and Hatamizadeh (2024). For each head, of size K:

        q, k, v = SiLU(conv(W x)), with q and k scaled to length 1
        a = exp(A softplus(w_Δ · x + b)),  β = σ(w_β · x)
        S = a (I − β k kᵀ) S₋₁ + β k ⊗ v
        y = W_y (RMSNorm(Sᵀ q / √K) ⊙ SiLU(W_z x))

    `negative_eigenvalues` doubles β (Grazzi et al., 2024). A step can then reflect S, as parity needs.
    """

    hidden_size: int
    heads: int | None = None  # by default the fewest of size 64 at most
    negative_eigenvalues: bool = False
    conv_width: int = 4

    def __post_init__(self) -> None:
        check_size("hidden_size", self.hidden_size)
        check_size("conv_width", self.conv_width)
        head_shape(self.hidden_size, self.heads)

    @property
    def output_size(self) -> int:
        return self.hidden_size

    @property
    def is_stochastic(self) -> bool:
        return False

    @property
    def fuses_whole(self) -> bool:
        return True

    @property
    def cell(self) -> "DeltaRule":
        return DeltaRule(
            self.hidden_size, *head_shape(self.hidden_size, self.heads), self.negative_eigenvalues
        )

    @property
    def conv(self) -> CausalConv:
        return CausalConv(3 * self.cell.heads * self.cell.head_size, self.conv_width, use_bias=False)

    def init(self, key: jax.Array, input_size: int) -> GatedDeltaNetParams:
        check_size("input_size", input_size)
        channels, keys = self.conv.hidden_size, jax.random.split(key, 3)
        return GatedDeltaNetParams(
            uniform(keys[0], (input_size, channels), input_size),
            ConvParams(uniform(keys[1], (self.conv_width, channels), self.conv_width)),
            self.cell.init(keys[2], {"x": input_size, "qkv": channels}),
        )

    def initial_carry(
        self, params: GatedDeltaNetParams, batch_shape: tuple[int, ...] = ()
    ) -> GatedDeltaNetCarry:
        return GatedDeltaNetCarry(
            self.conv.initial_carry(params.conv, batch_shape),
            self.cell.initial_carry(params.cell, batch_shape),
        )

    def apply_sequence(
        self,
        params: GatedDeltaNetParams,
        carry: GatedDeltaNetCarry,
        xs: jax.Array,
        context: Context,
        run: Runner,
    ) -> tuple[GatedDeltaNetCarry, jax.Array]:
        earlier, qkv = run(self.conv, params.conv, carry.conv, xs @ params.w_input)
        state, ys = run(self.cell, params.cell, carry.state, {"x": xs, "qkv": qkv})
        return GatedDeltaNetCarry(earlier, state), ys


@dataclasses.dataclass(frozen=True)
class DeltaRule(MatrixCell):
    """All of `GatedDeltaNet` after its convolution."""

    hidden_size: int
    heads: int
    head_size: int
    negative_eigenvalues: bool

    def init(self, key: jax.Array, input_size: dict[str, int]) -> DeltaParams:
        features, channels, keys = input_size["x"], self.heads * self.head_size, jax.random.split(key, 5)
        return DeltaParams(
            uniform(keys[0], (features, 2 * self.heads), features),
            step_size_bias(keys[1], self.heads),
            jnp.log(jax.random.uniform(keys[2], (self.heads,), jnp.float32, 0.01, 16)),
            uniform(keys[3], (features, channels), features),
            jnp.ones(self.head_size, jnp.float32),
            uniform(keys[4], (channels, self.hidden_size), channels),
        )

    def initial_carry(self, params: DeltaParams, batch_shape: tuple[int, ...] = ()) -> jax.Array:
        return jnp.zeros((*batch_shape, self.heads, self.head_size, self.head_size), params.gain.dtype)

    def project(self, params: DeltaParams, x: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {"qkv": x["qkv"], "gates": x["x"] @ params.w_gates, "z": x["x"] @ params.w_gate}

    def matrix_form(self, params: DeltaParams, projected: dict[str, jax.Array]) -> MatrixForm:
        q, k, v = (split_heads(jax.nn.silu(x), self.heads) for x in jnp.split(projected["qkv"], 3, -1))
        delta, beta = jnp.split(projected["gates"], 2, -1)
        log_a = scale(jax.nn.softplus(add_bias(delta, params.delta_bias)), -jnp.exp(params.log_a))
        beta = jax.nn.sigmoid(beta) * (2 if self.negative_eigenvalues else 1)
        return MatrixForm(_unit(q) * self.head_size**-0.5, _unit(k), v, log_a[..., None], beta[..., None])

    def output(self, params: DeltaParams, projected: dict[str, jax.Array], read: jax.Array) -> jax.Array:
        return (
            merge_heads(scale(rms_norm(read), params.gain)) * jax.nn.silu(projected["z"])
        ) @ params.w_output


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)
