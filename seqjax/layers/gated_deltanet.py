"""Gated DeltaNet: linear attention that overwrites by the delta rule, and decays."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.layer import Context, Runner
from seqjax.cells.matrix import LinearAttention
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
from seqjax.cells.shapes import check_size, check_switch
from seqjax.layers.causal_conv import CausalConv, ConvParams
from seqjax.layers.fusing import pointwise, stepwise
from seqjax.layers.sized import SizedLayer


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
class GatedDeltaNet(SizedLayer):
    """The layer of Yang, Kautz and Hatamizadeh (2024). For each head, of size K:

        q, k, v = SiLU(conv(W x)), with q and k scaled to length 1
        a = exp(A softplus(w_Δ · x + b)),  β = σ(w_β · x)
        S = a (I − β k kᵀ) S₋₁ + β k ⊗ v
        y = W_y (RMSNorm(Sᵀ q / √K) ⊙ SiLU(W_z x))

    `negative_eigenvalues` doubles β (Grazzi et al., 2024). A step can then reflect S, as parity needs.
    """

    heads: int | None = None  # by default 4, or as many as keep their size from 8 to 64
    negative_eigenvalues: bool = False
    conv_width: int = 4

    fuses_whole = True

    def __post_init__(self) -> None:
        self.check_sizes("heads", "conv_width")
        check_switch("negative_eigenvalues", self.negative_eigenvalues)

    @property
    def cell(self) -> LinearAttention:
        heads, size = head_shape(self.hidden_size, self.heads)
        return LinearAttention(heads, size, size)

    @property
    def conv(self) -> CausalConv:
        return CausalConv(3 * self.cell.hidden_size, self.conv_width, use_bias=False)

    def init(self, key: jax.Array, input_size: int) -> GatedDeltaNetParams:
        check_size("input_size", input_size)
        heads, channels, keys = self.cell.heads, self.cell.hidden_size, jax.random.split(key, 7)
        return GatedDeltaNetParams(
            uniform(keys[0], (input_size, 3 * channels), input_size),
            ConvParams(uniform(keys[1], (self.conv_width, 3 * channels), self.conv_width)),
            DeltaParams(
                uniform(keys[2], (input_size, 2 * heads), input_size),
                step_size_bias(keys[3], heads),
                jnp.log(jax.random.uniform(keys[4], (heads,), jnp.float32, 0.01, 16)),
                uniform(keys[5], (input_size, channels), input_size),
                jnp.ones(self.cell.value_size, jnp.float32),
                uniform(keys[6], (channels, self.hidden_size), channels),
            ),
        )

    def initial_carry(
        self, params: GatedDeltaNetParams, batch_shape: tuple[int, ...] = ()
    ) -> GatedDeltaNetCarry:
        return GatedDeltaNetCarry(
            self.conv.initial_carry(params.conv, batch_shape),
            self.cell.initial_carry(params.cell.gain, batch_shape),
        )

    def apply_sequence(
        self,
        params: GatedDeltaNetParams,
        carry: GatedDeltaNetCarry,
        xs: jax.Array,
        context: Context,
        run: Runner,
    ) -> tuple[GatedDeltaNetCarry, jax.Array]:
        earlier, form = stepwise(run, self._matrix_form, params, carry.conv, xs)
        state, read = run(self.cell, params.cell.gain, carry.state, form)
        ys = pointwise(run, self._output, params, {"x": xs, "read": read})
        return GatedDeltaNetCarry(earlier, state), ys

    def _matrix_form(
        self, params: GatedDeltaNetParams, carry: jax.Array, xs: jax.Array, context: Context, run: Runner
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        carry, qkv = run(self.conv, params.conv, carry, xs @ params.w_input)
        q, k, v = jnp.split(jax.nn.silu(qkv), 3, -1)
        delta, beta = jnp.split(xs @ params.cell.w_gates, 2, -1)
        delta = jax.nn.softplus(add_bias(delta, params.cell.delta_bias))
        return carry, {
            "query": self._with_length(q, self.cell.key_size**-0.5),
            "key": self._with_length(k, 1),
            "value": v,
            "log_decay": scale(delta, -jnp.exp(params.cell.log_a)),
            "beta": jax.nn.sigmoid(beta) * (2 if self.negative_eigenvalues else 1),
        }

    def _output(self, params: GatedDeltaNetParams, inputs: dict[str, jax.Array]) -> jax.Array:
        h = merge_heads(scale(rms_norm(split_heads(inputs["read"], self.cell.heads)), params.cell.gain))
        return (h * jax.nn.silu(inputs["x"] @ params.cell.w_gate)) @ params.cell.w_output

    def _with_length(self, x: jax.Array, length: float) -> jax.Array:
        x = split_heads(x, self.cell.heads)
        return merge_heads(x * (length * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)))
