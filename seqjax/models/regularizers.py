"""Variational dropout (Gal and Ghahramani, 2016), and AWD-LSTM's regularisers (Merity et al., 2018)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.layers import dropout
from seqjax.models.softmax import are_equal, element_weights


@dataclasses.dataclass(frozen=True)
class Regularizers:
    """Rates and strengths. Sequences are `[..., T, features]`."""

    embedding_dropout: float = 0.0
    input_dropout: float = 0.0
    hidden_dropout: float = 0.0
    output_dropout: float = 0.0
    weight_dropout: float = 0.0
    locked_dropout: bool = False
    activation_penalty: float = 0.0
    temporal_penalty: float = 0.0

    def drop_words(self, key: jax.Array, xs: jax.Array, tokens: jax.Array, vocab_size: int) -> jax.Array:
        """Embedding dropout: drops the embeddings `xs` of `tokens` whole, at every occurrence of a word."""
        if not self.embedding_dropout:
            return xs
        return xs * dropout(key, jnp.ones(vocab_size, xs.dtype), self.embedding_dropout)[tokens, None]

    def drop_features(self, key: jax.Array, xs: jax.Array, rate: float) -> jax.Array:
        """Dropout which, if it is locked (variational), has one mask for all steps of a sequence."""
        if not rate:
            return xs
        if not self.locked_dropout:
            return dropout(key, xs, rate)
        return xs * dropout(key, jnp.ones_like(xs[..., :1, :]), rate)

    def penalty(self, states: jax.Array, dropped: jax.Array, weights: Any, resets: Any = None) -> jax.Array:
        """AR on the last layer's outputs after dropout, and TAR on their differences before it.

        `weights` are the rows' shares. The difference across a reset counts as zero.
        """

        def mean(values: jax.Array) -> jax.Array:
            if are_equal(weights):
                return values.mean()
            return jnp.sum(values * element_weights(values.shape, weights))

        total = jnp.zeros((), states.dtype)
        if self.activation_penalty:
            total += self.activation_penalty * mean(dropped**2)
        if self.temporal_penalty and states.shape[-2] > 1:
            changes = jnp.diff(states, axis=-2)
            changes = changes if resets is None else jnp.where(resets[..., 1:, None], 0, changes)
            total += self.temporal_penalty * mean(changes**2)
        return total
