"""An encoder and a decoder, with or without attention."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells.base import Carry
from seqjax.cells.lookup import take_rows
from seqjax.interop.linen import Recurrent
from seqjax.layers import Bidirectional, Layer, Stack
from seqjax.models import pooling, softmax
from seqjax.models.base import Network

# The scale of the skip connection from the attention context to the layer's output.
_CONTEXT_SKIP_SCALE = 0.25


class Inputs(NamedTuple):
    source: Any  # tokens [B, S], or vectors [B, S, D]
    source_lengths: Any  # [B]
    target: Any = None  # [B, T], each row closed by the end token
    target_lengths: Any = None


class Memory(NamedTuple):
    """The encoder's outputs, for the decoder."""

    states: jax.Array  # [B, S, E]
    mask: jax.Array  # [B, S]
    summary: jax.Array  # [B, 1, E]


class Translator(Network):
    """A bidirectional encoder, and a decoder whose input is the previous token plus the encoder's last state.

    Attention (Luong, Pham and Manning, 2015) follows each decoder layer and feeds only the one above. So
    every layer is a plain `unroll`, of any cell. The target embedding is also the output layer.
    """

    cells: tuple[Layer, ...]
    source_vocab_size: int  # 0 if the source is vectors
    target_vocab_size: int
    end_id: int  # which also starts each target
    embedding_size: int
    attention: bool = True
    residual: bool = False
    dropout: float = 0.0
    implementation: str = "auto"

    def setup(self) -> None:
        size, start = self.embedding_size, nn.initializers.normal(self.embedding_size**-0.5)
        if self.source_vocab_size:
            self.source_embedding = self.param("source_embedding", start, (self.source_vocab_size, size))
        else:
            self.source_projection = nn.Dense(size)
        self.target_embedding = self.param("target_embedding", start, (self.target_vocab_size, size))
        self.output_bias = self.param("output_bias", nn.initializers.zeros, (self.target_vocab_size,))
        self.recurrent_encoder = Recurrent(self.encoder_stack)
        self.recurrent_decoder = [Recurrent(cell) for cell in self.cells]
        self.memory, self.memory_norm, self.summary = nn.Dense(size), nn.LayerNorm(), nn.Dense(size)
        self.query = [nn.Dense(size) for _ in self.cells]
        self.mixer = [nn.Dense(size) for _ in self.cells]
        self.norm = [nn.LayerNorm() for _ in self.cells]
        self.drop = nn.Dropout(self.dropout)

    @property
    def encoder_stack(self) -> Stack:
        return Stack([Bidirectional(cell) for cell in self.cells], self.dropout, self.residual)

    def __call__(self, inputs: Inputs) -> jax.Array:
        """The logits `[B, T, V]` for each target token, given those before it."""
        return self.output().logits(self.teacher_forcing(inputs)[0])

    def output(self) -> softmax.Output:
        return softmax.Output(self.target_embedding, self.output_bias)

    def losses(self, inputs: Inputs) -> jax.Array:
        """`[B, T]`: each target token's loss in nats, for scoring. It has no gradient."""
        states, _ = self.teacher_forcing(inputs)
        return softmax.token_losses(self.output(), states, inputs.target, self.implementation)

    def embed(self, source: ArrayLike) -> jax.Array:
        if not self.source_vocab_size:
            return self.source_projection(jnp.asarray(source))
        return take_rows(self.source_embedding, source) * self.embedding_size**0.5

    def encode(self, inputs: Inputs, deterministic: bool = True) -> Memory:
        xs, lengths = self.drop(self.embed(inputs.source), deterministic), inputs.source_lengths
        mask = jnp.arange(xs.shape[1])[None] < lengths[:, None]
        _, ys = self.recurrent_encoder(
            xs, lengths=lengths, deterministic=deterministic, implementation=self.implementation
        )
        ys = self.drop(ys, deterministic)
        summary = self.summary(pooling.last(ys, mask, self.cells[-1].output_size))[:, None]
        # With its own embedding in each state, a rare word can be translated by itself.
        states = self.memory_norm(self.memory(ys) + xs) if self.attention else xs
        return Memory(states, mask, summary)

    def teacher_forcing(
        self, inputs: Inputs, deterministic: bool = True
    ) -> tuple[jax.Array, jax.Array | None]:
        """With the gold tokens as its inputs: the decoder's states, and its top attention `[B, T, S]`."""
        memory, weights = self.encode(inputs, deterministic), None
        xs = self.shifted_targets(inputs, memory, deterministic)
        for index, recurrent in enumerate(self.recurrent_decoder):
            _, ys = recurrent(xs, deterministic=deterministic, implementation=self.implementation)
            xs, weights = self._after_layer(index, xs, ys, memory, deterministic)
        return xs, weights

    def shifted_targets(self, inputs: Inputs, memory: Memory, deterministic: bool = True) -> jax.Array:
        """The first decoder layer's inputs under teacher forcing."""
        previous = jnp.pad(inputs.target[:, :-1], [(0, 0), (1, 0)], constant_values=self.end_id)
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
