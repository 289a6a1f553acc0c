"""An encoder and a decoder, with or without attention."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells.lookup import take_rows
from seqjax.cells.serialising import register_tuples
from seqjax.decoding import AttentionDecoder, Memory
from seqjax.interop.linen import Recurrent
from seqjax.layers import Bidirectional, Stack
from seqjax.models import pooling, softmax


class Inputs(NamedTuple):
    source: Any  # tokens [B, S], or vectors [B, S, D]
    source_lengths: Any  # [B]
    target: Any = None  # [B, T], each row closed by the end token
    target_lengths: Any = None


register_tuples(__name__)


class Translator(AttentionDecoder):
    """The decoder, with a bidirectional encoder of the same cells, whose last state is the summary."""

    source_vocab_size: int = 0  # 0 if the source is vectors

    def setup(self) -> None:
        size, start = self.embedding_size, nn.initializers.normal(self.embedding_size**-0.5)
        if self.source_vocab_size:
            self.source_embedding = self.param("source_embedding", start, (self.source_vocab_size, size))
        else:
            self.source_projection = nn.Dense(size)
        super().setup()
        self.recurrent_encoder = Recurrent(self.encoder_stack)
        self.memory, self.memory_norm, self.summary = nn.Dense(size), nn.LayerNorm(), nn.Dense(size)

    @property
    def encoder_stack(self) -> Stack:
        return Stack([Bidirectional(cell) for cell in self.cells], self.dropout, self.residual)

    def __call__(self, inputs: Inputs) -> jax.Array:  # type: ignore[override]
        """The logits `[B, T, V]` for each target token, given those before it."""
        return self.output().logits(self.teacher_forcing(inputs)[0])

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
        return self.attend(self.encode(inputs, deterministic), inputs.target, deterministic)
