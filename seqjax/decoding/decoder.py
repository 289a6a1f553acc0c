"""A recurrent decoder that attends over an encoder's outputs."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Params
from seqjax.cells.lookup import take_rows
from seqjax.decoding.search import SearchResult, beam_search
from seqjax.interop.linen import Recurrent
from seqjax.layers import Layer, Stack
from seqjax.models import softmax
from seqjax.models.base import Network

# The scale of the skip connection from the attention context to the layer's output.
_CONTEXT_SKIP_SCALE = 0.25


class Memory(NamedTuple):
    """An encoder's outputs, for the decoder."""

    states: jax.Array  # [B, S, E]
    mask: jax.Array  # [B, S]
    summary: jax.Array  # [B, 1, E]


class AttentionDecoder(Network):
    """A Linen module, whose input at each step is the previous token plus the memory's summary.

    Attention (Luong, Pham and Manning, 2015) follows each layer and feeds only the one above. So every layer
    is a plain `unroll`, of any cell. The embedding is also the output layer.
    """

    cells: tuple[Layer, ...]
    target_vocab_size: int
    end_id: int  # which also starts each target
    embedding_size: int
    attention: bool = True
    residual: bool = False
    dropout: float = 0.0
    implementation: str = "auto"

    def setup(self) -> None:
        size, start = self.embedding_size, nn.initializers.normal(self.embedding_size**-0.5)
        self.target_embedding = self.param("target_embedding", start, (self.target_vocab_size, size))
        self.output_bias = self.param("output_bias", nn.initializers.zeros, (self.target_vocab_size,))
        self.recurrent_decoder = [Recurrent(cell) for cell in self.cells]
        self.query = [nn.Dense(size) for _ in self.cells]
        self.mixer = [nn.Dense(size) for _ in self.cells]
        self.norm = [nn.LayerNorm() for _ in self.cells]
        self.drop = nn.Dropout(self.dropout)

    def __call__(self, memory: Memory, target: jax.Array, deterministic: bool = True) -> Any:
        """Under teacher forcing: each target token's logits `[B, T, V]`, and the attention `[B, T, S]`."""
        states, weights = self.attend(memory, target, deterministic)
        return self.output().logits(states), weights

    def output(self) -> softmax.Output:
        return softmax.Output(self.target_embedding, self.output_bias)

    def attend(
        self, memory: Memory, target: jax.Array, deterministic: bool = True
    ) -> tuple[jax.Array, jax.Array | None]:
        """As a call, but with the top layer's states in place of the logits."""
        xs, weights = self.shifted_targets(memory, target, deterministic), None
        for index, recurrent in enumerate(self.recurrent_decoder):
            _, ys = recurrent(xs, deterministic=deterministic, implementation=self.implementation)
            xs, weights = self._after_layer(index, xs, ys, memory, deterministic)
        return xs, weights

    def shifted_targets(self, memory: Memory, target: jax.Array, deterministic: bool = True) -> jax.Array:
        """The first layer's inputs under teacher forcing."""
        previous = jnp.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=self.end_id)
        return self._decoder_inputs(previous, memory, deterministic)

    def initial_carry(self, batch_shape: tuple[int, ...]) -> Carry:
        return Stack(self.cells).initial_carry(self._decoder_weights(), batch_shape)

    def step(self, memory: Memory, carry: Carry, tokens: jax.Array) -> tuple[Carry, jax.Array]:
        """From the last token of `K` hypotheses for each source, `[B, K]`, the next one's logits."""
        xs, carries = self._decoder_inputs(tokens, memory, True), []
        for index, (cell, weights) in enumerate(zip(self.cells, self._decoder_weights(), strict=True)):
            after, ys = cell(weights, carry[index], xs)
            xs, _ = self._after_layer(index, xs, ys, memory, True)
            carries.append(after)
        return tuple(carries), self.output().logits(xs)

    def _decoder_weights(self) -> list[Any]:
        return [recurrent.get_variable("params", "weights") for recurrent in self.recurrent_decoder]

    def _decoder_inputs(self, tokens: jax.Array, memory: Memory, deterministic: bool) -> jax.Array:
        xs = take_rows(self.target_embedding, tokens) * self.embedding_size**0.5
        return self.drop(xs, deterministic) + memory.summary

    def _after_layer(
        self, index: int, xs: jax.Array, ys: jax.Array, memory: Memory, deterministic: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        context, weights = memory.summary, None
        if self.attention:
            scores = jnp.einsum("bte,bse->bts", self.query[index](ys), memory.states)
            scores = jnp.where(memory.mask[:, None], scores * self.embedding_size**-0.5, -1e30)
            weights = jax.nn.softmax(scores)
            context = jnp.einsum("bts,bse->bte", weights, memory.states)
        context = jnp.broadcast_to(context, xs.shape)
        mixed = jnp.tanh(self.mixer[index](jnp.concatenate([ys, context], -1)))
        mixed += context * _CONTEXT_SKIP_SCALE if self.attention else 0
        mixed += xs if index and self.residual else 0
        return self.drop(self.norm[index](mixed), deterministic), weights


def decode(
    decoder: AttentionDecoder,
    params: Params,
    memory: Memory,
    limits: jax.Array,
    *,
    beams: int,
    width: int,
    length_penalty: float,
) -> SearchResult:
    """`beam_search` with a decoder and its own `params`, from each row of `memory`."""
    call = functools.partial(decoder.apply, {"params": params})
    step: Any = functools.partial(call, memory, method="step")
    carry = call((limits.shape[0], beams), method="initial_carry")
    return beam_search(
        step, carry, limits, beams=beams, width=width, end_id=decoder.end_id, length_penalty=length_penalty
    )
