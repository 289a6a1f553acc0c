"""A model that gives each word a tag."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.cells.lookup import take_rows
from seqjax.cells.serialising import register_tuples
from seqjax.interop.linen import Recurrent
from seqjax.layers import Layer, Stack
from seqjax.models.base import Network
from seqjax.models.crf import LinearChainCRF

_CHARACTER_FEATURES = 32
_IMPOSSIBLE = -1e9


class Inputs(NamedTuple):
    """A batch. What a model does not use is `None`."""

    lengths: Any  # [B]
    words: Any  # [B, T]; 0 is the unknown word
    # [B, 2, C]: the words end to end, each spelled forwards and, in the second row, backwards.
    characters: Any = None
    word_ends: Any = None  # [B, T]: the place of each word's last character
    vectors: Any = None  # [B, T, D], pretrained


register_tuples(__name__)


class Tagger(Network):
    """The network of Lample et al. (2016).

    Each word's pretrained vector, its own embedding and a character-level encoding are concatenated for
    the recurrent layers.
    """

    tags: int
    stack: Stack
    vocab_size: int
    embedding_size: int
    character_count: int = 0
    character_cell: Layer | None = None
    crf: bool = False
    dropout: float = 0.0
    word_dropout: float = 0.0
    implementation: str = "auto"

    def setup(self) -> None:
        start = nn.initializers.normal(0.1)
        self.embedding = self.param("embedding", start, (self.vocab_size, self.embedding_size))
        if self.character_cell:
            shape = (self.character_count, _CHARACTER_FEATURES)
            self.character_embedding = self.param("character_embedding", nn.initializers.normal(1.0), shape)
            self.recurrent_spellers = [Recurrent(self.character_cell) for _ in range(2)]
        if self.crf:
            shapes = {"first": (self.tags,), "transitions": (self.tags, self.tags), "last": (self.tags,)}
            self.crf_params = [self.param(name, nn.initializers.zeros, s) for name, s in shapes.items()]
        self.recurrent, self.output, self.drop = (
            Recurrent(self.stack),
            nn.Dense(self.tags),
            nn.Dropout(self.dropout),
        )

    def __call__(self, inputs: Inputs, deterministic: bool = True) -> jax.Array:
        """Logits `[B, T, tags]`."""
        xs = self.drop(self.features(inputs, deterministic), deterministic)
        _, ys = self.recurrent(
            xs, lengths=inputs.lengths, deterministic=deterministic, implementation=self.implementation
        )
        return self.output(self.drop(ys, deterministic))

    def features(self, inputs: Inputs, deterministic: bool = True) -> jax.Array:
        words, parts = inputs.words, [] if inputs.vectors is None else [inputs.vectors]
        if self.word_dropout and not deterministic:
            hidden = jax.random.bernoulli(self.make_rng("dropout"), self.word_dropout, words.shape)
            words = jnp.where(hidden, 0, words)
        parts.append(take_rows(self.embedding, words))
        if self.character_cell:
            # A long word so costs its own letters, and pads no other word.
            none = jnp.zeros(inputs.characters.shape[-1], bool)
            starts = jax.vmap(lambda ends: none.at[ends + 1].set(True, mode="drop"))(inputs.word_ends)
            # One direction ends on the word's last letter, and the other on its first.
            for index, character_encoder in enumerate(self.recurrent_spellers):
                letters = take_rows(self.character_embedding, inputs.characters[:, index])
                _, states = character_encoder(
                    letters, resets=starts, deterministic=deterministic, implementation=self.implementation
                )
                parts.append(jnp.take_along_axis(states, inputs.word_ends[..., None], 1))
        return jnp.concatenate(parts, -1)

    def losses(
        self, logits: jax.Array, lengths: jax.Array, tags: jax.Array, all_known: bool = False
    ) -> jax.Array:
        """`[B]`: each sentence's loss in nats. A tag of -1 stands for any, unless they are `all_known`."""
        mask = _mask(logits, lengths)
        allowed = (tags[..., None] == jnp.arange(self.tags)[None, None]) | (tags[..., None] < 0)
        given = jnp.where(allowed, logits, _IMPOSSIBLE)
        if not self.crf:
            return jnp.sum(jax.nn.logsumexp(logits, -1) - jax.nn.logsumexp(given, -1), 1, where=mask)
        chain = LinearChainCRF(*self.crf_params)
        if all_known:
            return chain.log_partition(logits, mask) - chain.score(logits, mask, tags)
        every, true = jax.vmap(chain.log_partition, (0, None))(jnp.stack([logits, given]), mask)
        return every - true

    def best_tags(self, logits: jax.Array, lengths: jax.Array) -> jax.Array:
        return (
            LinearChainCRF(*self.crf_params).best_tags(logits, _mask(logits, lengths))
            if self.crf
            else logits.argmax(-1)
        )


def _mask(logits: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.arange(logits.shape[1])[None] < lengths[:, None]
