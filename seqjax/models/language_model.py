"""A neural language model."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.cells.base import Carry
from seqjax.cells.lookup import take_rows
from seqjax.models import softmax
from seqjax.models.backbones import RecurrentBackbone
from seqjax.models.base import Network
from seqjax.models.regularizers import Regularizers

# Of the tokens to predict, most become the mask token, some a random token, and the rest stay as they are.
_MASK_FRACTION, _RANDOM_FRACTION = 0.8, 0.1


class LanguageModel(Network):
    """An embedding, a backbone (`reader`) and a softmax output.

    Any module with the members of `FeedForwardBackbone` can be the backbone.
    With `tie_output` (weight tying) the output layer is the embedding, behind a projection if widths differ.
    With `has_mask_token` the token `vocab_size` may be read, and is never predicted. Any other token
    that is out of range makes NaN of all that depends on it.
    """

    vocab_size: int
    embedding_size: int
    # Flax seeds a submodule's weights and dropout from its name, so "reader" and "narrowing" are fixed.
    reader: Any
    tie_output: bool = False
    has_mask_token: bool = False
    regularizers: Regularizers = Regularizers()
    softmax_samples: int = 0
    implementation: str = "auto"

    def setup(self) -> None:
        size, width = self.embedding_size, self.reader.output_size
        # A table that also makes the logits starts small enough to keep them near zero.
        start = nn.initializers.normal(size**-0.5 if self.tie_output else 1.0)
        self.embedding = self.param("embedding", start, (self.vocab_size, size))
        if self.has_mask_token:
            self.embedded_mask_token = self.param("embedded_mask_token", start, (size,))
        if not self.tie_output:
            start = nn.initializers.normal(width**-0.5)
            self.output_table = self.param("output_table", start, (self.vocab_size, width))
        elif width != size:
            self.projection = nn.Dense(size, use_bias=False, name="narrowing")
        self.output_bias = self.param("output_bias", nn.initializers.zeros, (self.vocab_size,))

    def __call__(self, tokens: ArrayLike, carry: Carry | None = None) -> tuple[Carry, jax.Array]:
        """From `tokens` of shape `[..., T]`, the last carry and logits `[..., T, V]`."""
        carry, states = self.hidden_states(tokens, carry)
        return carry, self.logits(states)

    def hidden_states(
        self,
        tokens: ArrayLike,
        carry: Carry | None = None,
        *,
        deterministic: bool = True,
        lengths: Any = None,
        resets: Any = None,
    ) -> tuple[Carry, jax.Array]:
        """The last carry, and the backbone's output at every step, before any dropout on it.

        `lengths` and `resets` are those of `unroll`.
        """
        tokens, table = jnp.asarray(tokens), self.embedding
        regularizers = None if deterministic else self.regularizers
        no_dropout = not regularizers or not (
            regularizers.embedding_dropout
            or regularizers.input_dropout
            or regularizers.hidden_dropout
            or regularizers.weight_dropout
        )
        foldable = isinstance(self.reader, RecurrentBackbone) and no_dropout
        if foldable and not self.has_mask_token and self.reader.can_fold(table, tokens.shape):
            return self.reader.folded(table, tokens, carry, lengths=lengths, resets=resets)
        is_masked = (tokens.astype(jnp.int32) == self.vocab_size) & self.has_mask_token
        words = jnp.where(is_masked, 0, tokens)
        xs = take_rows(table, words)
        if regularizers:
            xs = regularizers.drop_words(self.make_rng("dropout"), xs, words, self.vocab_size)
        if self.has_mask_token:
            xs = jnp.where(is_masked[..., None], jnp.broadcast_to(self.embedded_mask_token, xs.shape), xs)
        if regularizers:
            xs = regularizers.drop_features(self.make_rng("dropout"), xs, regularizers.input_dropout)
        return self.reader(xs, carry, regularizers, lengths, resets)

    def logits(self, states: jax.Array) -> jax.Array:
        return self._output().logits(self._projected(states))

    def losses(self, states: jax.Array, targets: ArrayLike) -> jax.Array:
        """Each target's loss in nats, for scoring: it has no gradient."""
        return softmax.token_losses(
            self._output(), self._projected(states), jnp.asarray(targets), self.implementation
        )

    def mean_loss(self, states: jax.Array, targets: ArrayLike) -> jax.Array:
        return softmax.mean_loss(
            self._output(), self._projected(states), jnp.asarray(targets), self.implementation
        )

    def training_loss(
        self,
        states: jax.Array,
        targets: ArrayLike,
        weights: Any,
        positions: jax.Array | None = None,
        *,
        deterministic: bool = False,
        resets: Any = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The mean loss at all steps or at `positions`, and the penalty. `weights` are the rows' shares."""
        regularizers, output, targets = self.regularizers, self._output(), jnp.asarray(targets)
        dropped, rate = states, regularizers.output_dropout
        if not deterministic:
            dropped = regularizers.drop_features(self.make_rng("dropout"), states, rate)
        penalty = regularizers.penalty(states, dropped, weights, resets)
        if positions is not None:
            dropped = jnp.take_along_axis(dropped, positions[..., None], -2)
            targets = jnp.take_along_axis(targets, positions, -1)
        if self.softmax_samples and not deterministic:
            key = self.make_rng("dropout")
            rows = int(np.count_nonzero(weights)) if isinstance(weights, np.ndarray) else None
            output, targets = softmax.sample_words(key, output, targets, self.softmax_samples, rows)
        loss = softmax.mean_loss(output, self._projected(dropped), targets, self.implementation, weights)
        return loss, penalty

    @nn.nowrap
    def init_params(self, key: jax.Array) -> Any:
        return self.init(key, jnp.zeros((1, 1), jnp.int32))["params"]

    @nn.nowrap
    def initial_carry(self, params: Any, batch_size: int) -> Carry:
        return self.reader.initial_carry(params.get("reader"), batch_size, self.embedding_size)

    def _output(self) -> softmax.Output:
        return softmax.Output(self.embedding if self.tie_output else self.output_table, self.output_bias)

    def _projected(self, states: jax.Array) -> jax.Array:
        return (
            self.projection(states) if self.tie_output and states.shape[-1] != self.embedding_size else states
        )


def corrupt(key: jax.Array, tokens: jax.Array, rate: float, vocab_size: int) -> tuple[jax.Array, jax.Array]:
    """The corrupted `tokens` `[B, T]`, and the positions `[B, rate * T]` to predict, as in BERT."""
    place_key, kind_key, swap_key = jax.random.split(key, 3)
    # Here and below, top_k and put_along_axis would make each device gather the whole batch.
    shuffled = jnp.argsort(-jax.random.uniform(place_key, tokens.shape))
    positions = shuffled[:, : max(1, round(rate * tokens.shape[1]))]
    kind = jax.random.uniform(kind_key, positions.shape)
    swapped = jax.random.randint(swap_key, positions.shape, 0, vocab_size)
    shown = jnp.where(
        kind < _MASK_FRACTION + _RANDOM_FRACTION, swapped, jnp.take_along_axis(tokens, positions, 1)
    )
    shown = jnp.where(kind < _MASK_FRACTION, vocab_size, shown).astype(tokens.dtype)
    return jax.vmap(lambda row, at, values: row.at[at].set(values))(tokens, positions, shown), positions
