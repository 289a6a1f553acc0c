"""The matrix-memory layer of xLSTM."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.layer import Context, Runner
from seqjax.cells.matrix import LinearAttention
from seqjax.cells.parts import (
    add_bias,
    head_shape,
    merge_heads,
    normal,
    rms_norm,
    scale,
    split_heads,
    uniform,
)
from seqjax.cells.shapes import check_size, zero_padding
from seqjax.layers.causal_conv import CausalConv, ConvParams
from seqjax.layers.fusing import pointwise, stepwise
from seqjax.layers.sized import SizedLayer

_BLOCK = 4  # the size of the diagonal blocks of W_q, W_k and W_v


class MemoryParams(NamedTuple):
    gain: jax.Array  # [E]
    skip: jax.Array  # [E]
    w_output: jax.Array  # [E, H]


class MLSTMParams(NamedTuple):
    """E is the number of heads times their size."""

    w_input: jax.Array  # [D, E]
    w_gate: jax.Array  # [D, E]
    conv: ConvParams
    w_qkv: jax.Array  # [3, E / 4, 4, 4]
    w_gates: jax.Array  # [3E, 2 * heads]: from q, k and v to i and f
    bias: jax.Array  # [2 * heads]
    cell: MemoryParams


class MLSTMCarry(NamedTuple):
    conv: jax.Array  # [..., conv_width - 1, E]
    state: jax.Array  # [..., heads, size, size + 1]: S, with n as its last column
    m: jax.Array  # [..., heads]


@dataclasses.dataclass(frozen=True)
class MLSTM(SizedLayer):
    """The mLSTM layer of Beck et al. (2024), which is `expansion` times as wide inside. For a head of size K:

    u = W_u x,  c = SiLU(conv(u))
    q = W_q c,  k = W_k c / √K,  v = W_v u,  and the numbers i and f are affine in all heads' q, k and v
    m = max(log σ(f) + m₋₁, i),  F = exp(log σ(f) + m₋₁ − m),  I = exp(i − m)
    S = F S₋₁ + I k ⊗ v,  n = F n₋₁ + I k
    h = Sᵀ q / max(|n · q|, exp(−m))
    y = W_y ((LayerNorm(h) + d ⊙ c) ⊙ SiLU(W_z x))
    """

    heads: int | None = None  # by default 4, or as many as keep their size from 8 to 64
    expansion: int = 2
    conv_width: int = 4

    fuses_whole = True

    def __post_init__(self) -> None:
        self.check_sizes("heads", "expansion", "conv_width")

    @property
    def cell(self) -> LinearAttention:
        """n is the memory of one more value, which is always 1."""
        heads, size = head_shape(self.expansion * self.hidden_size, self.heads, _BLOCK)
        return LinearAttention(heads, size, size + 1)

    @property
    def conv(self) -> CausalConv:
        return CausalConv(self.cell.heads * self.cell.key_size, self.conv_width)

    def init(self, key: jax.Array, input_size: int) -> MLSTMParams:
        check_size("input_size", input_size)
        channels, heads, keys = self.conv.hidden_size, self.cell.heads, jax.random.split(key, 7)
        w_input, w_gate = (normal(key, (input_size, channels), 2 / (5 * input_size)) for key in keys[:2])
        kernel = uniform(keys[2], (self.conv_width, channels), self.conv_width)
        return MLSTMParams(
            w_input,
            w_gate,
            ConvParams(kernel, uniform(keys[3], (channels,), self.conv_width)),
            normal(keys[4], (3, channels // _BLOCK, _BLOCK, _BLOCK), 2 / (5 * self.hidden_size)),
            jnp.zeros((3 * channels, 2 * heads), jnp.float32),
            jnp.concatenate([normal(keys[5], (heads,), 0.01), jnp.linspace(3, 6, heads, dtype=jnp.float32)]),
            MemoryParams(
                jnp.ones(channels, jnp.float32),
                jnp.ones(channels, jnp.float32),
                # The paper's deviation is 2 / √H over the number of blocks, which is taken to be four.
                normal(keys[6], (channels, self.hidden_size), 1 / (4 * self.hidden_size)),
            ),
        )

    def initial_carry(self, params: MLSTMParams, batch_shape: tuple[int, ...] = ()) -> MLSTMCarry:
        return MLSTMCarry(
            self.conv.initial_carry(params.conv, batch_shape),
            self.cell.initial_carry(params.bias, batch_shape),
            jnp.zeros((*batch_shape, self.cell.heads), params.bias.dtype),
        )

    def apply_sequence(
        self, params: MLSTMParams, carry: MLSTMCarry, xs: jax.Array, context: Context, run: Runner
    ) -> tuple[MLSTMCarry, jax.Array]:
        (earlier, m), (form, others) = stepwise(run, self._matrix_form, params, (carry.conv, carry.m), xs)
        state, read = run(self.cell, params.bias, carry.state, form)
        ys = pointwise(run, self._output, params, others | {"x": xs, "read": read})
        return MLSTMCarry(earlier, state, m), ys

    def _matrix_form(
        self, params: MLSTMParams, carry: Any, xs: jax.Array, context: Context, run: Runner
    ) -> Any:
        us = xs @ params.w_input
        earlier, cs = run(self.conv, params.conv, carry[0], us)
        cs = jax.nn.silu(cs)
        q, k, v = map(_block_diagonal, (cs, cs, us), params.w_qkv)
        i, f = jnp.split(add_bias(jnp.concatenate([q, k, v], -1) @ params.w_gates, params.bias), 2, -1)
        log_f = jax.nn.log_sigmoid(f)
        before, m = _stabilisers(carry[1], log_f, i, context)
        input_gate = jnp.exp(zero_padding(context.mask, i - m[1:]))
        k, v = (split_heads(x, self.cell.heads) for x in (k, v))
        form = {
            "query": q,
            "key": merge_heads(k * (input_gate * self.cell.key_size**-0.5)[..., None]),
            "value": merge_heads(jnp.concatenate([v, jnp.ones_like(v[..., :1])], -1)),
            "log_decay": log_f + before - m[1:],
        }
        return (earlier, m[1:] if context.return_carries else m[-1]), (form, {"c": cs, "m": m[1:]})

    def _output(self, params: MLSTMParams, inputs: dict[str, jax.Array]) -> jax.Array:
        read, n = jnp.split(split_heads(inputs["read"], self.cell.heads), [self.cell.key_size], -1)
        floor = jnp.exp(jnp.minimum(-inputs["m"], 40))[..., None]  # Its square must not overflow.
        h = read * (1 / (jnp.maximum(jnp.abs(n), floor) + 1e-6))
        h = merge_heads(rms_norm(h - h.mean(-1, keepdims=True), 1e-5))
        y = scale(h, params.cell.gain) + scale(inputs["c"], params.cell.skip)
        return (y * jax.nn.silu(inputs["x"] @ params.w_gate)) @ params.cell.w_output


def _block_diagonal(x: jax.Array, blocks: jax.Array) -> jax.Array:
    """A sum over the matrix's seven diagonals. Its blocks are too small for a GEMM."""
    row, column = np.indices((1, _BLOCK, _BLOCK))[1:]
    terms = (
        scale(jnp.roll(x, shift, -1), jnp.where(column - row == shift, blocks, 0).sum(1).ravel())
        for shift in range(1 - _BLOCK, _BLOCK)
    )
    return functools.reduce(jnp.add, terms)


def _stabilisers(
    m: jax.Array, log_f: jax.Array, i: jax.Array, context: Context
) -> tuple[jax.Array, jax.Array]:
    """m before each step; and m at the start and after each step. It needs only the gates, so no loop.

    A span of steps maps m to `max(m + total, best)`, or to `best` alone if it holds a reset.
    """
    real, starts = (
        jnp.zeros_like(i, bool) | (default if flags is None else flags[..., None])
        for flags, default in ((context.mask, True), (context.resets, False))
    )
    total, best = jnp.where(real, log_f, 0), jnp.where(real, i, -jnp.inf)
    spans = total, jnp.where(starts, jnp.maximum(total, best), best), starts
    first = jnp.zeros_like(m), m, jnp.ones_like(m, bool)

    def join(earlier: Any, later: Any) -> Any:
        best = jnp.where(later[2], later[1], jnp.maximum(earlier[1] + later[0], later[1]))
        return earlier[0] + later[0], best, earlier[2] | later[2]

    spans = jax.tree.map(lambda head, rest: jnp.concatenate([head[None], rest]), first, spans)
    if jax.export.is_symbolic_dim(i.shape[0]):  # A parallel scan needs its length.
        after = jax.lax.scan(lambda earlier, span: (both := join(earlier, span), both[1]), first, spans)[1]
    else:
        after = jax.lax.associative_scan(join, spans)[1]
    return jnp.where(starts, 0, after[:-1]), after
