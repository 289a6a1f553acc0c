"""A model that gives each sequence one label, or one number."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.cells.base import Params
from seqjax.cells.lookup import Lookup, take_rows
from seqjax.cells.serialising import register_tuples
from seqjax.interop.linen import Recurrent
from seqjax.layers import Bidirectional, Stack
from seqjax.models import pooling
from seqjax.models.base import Network
from seqjax.models.feedforward import FeedForward

_EMBEDDING_STD = 0.1
# An n-gram's weight moves only when a row holds it, so it gets a larger effective learning rate.
_NGRAM_GAIN = 6.0
# A standardised number spans less than logits do.
_REGRESSION_NGRAM_GAIN = 1.5


class Inputs(NamedTuple):
    """A batch. What a model does not use is `None`."""

    lengths: Any  # [B]
    tokens: Any = None  # [B, T], rows of the model's own table; 0 is the unknown token
    vectors: Any = None  # [B, T, D]: measurements, or pretrained vectors
    numbers: Any = None  # [B, K]
    categories: Any = None  # [B, M]; 0 is an unknown category
    ngrams: Any = None  # indices and weights, each [B, G]

    @property
    def width(self) -> int:
        return (self.vectors if self.tokens is None else self.tokens).shape[1]


register_tuples(__name__)


class Classifier(Network):
    """Embedding, any recurrent layers, pooling, and a feed-forward network that also sees further columns.

    Given both tokens and vectors, the table holds corrections to the vectors, which start at zero. Given
    n-grams, a linear model of them is a second head. Each head is trained by itself.
    """

    classes: int  # 1 for a number
    pooling: str
    stack: Stack | None = None
    hidden_sizes: tuple[int, ...] = ()
    activation: str = "relu"
    table_size: int = 0
    embedding_size: int | None = (
        None  # `None` for one-hot vectors; a stack may then start with `Lookup` cells
    )
    category_counts: tuple[int, ...] = ()
    ngram_count: int = 0
    reads_text: bool = True
    dropout: float = 0.0
    word_dropout: float = 0.0
    implementation: str = "auto"

    @nn.compact
    def __call__(
        self, inputs: Inputs, perturbation: jax.Array | None = None, *, deterministic: bool = True
    ) -> jax.Array:
        """Each head's logits, as `[B, heads, classes]`.

        `perturbation` is added to the embeddings, in units of their RMS norm in that row (for FGM).
        """
        features = [self._read(inputs, perturbation, deterministic), *self._columns(inputs)]
        network = FeedForward(self.hidden_sizes, self.classes, self.activation, self.dropout, name="network")
        heads = [network(jnp.concatenate(features, -1), deterministic=deterministic)]
        if self.ngram_count:
            heads.append(self._score_ngrams(*inputs.ngrams))
        return jnp.stack(heads, 1)

    @nn.nowrap
    def recurrent_part(self, params: Params, inputs: Inputs) -> tuple[Stack, Params, jax.Array]:
        """The recurrent layers, their parameters, and the vectors `[B, T, D]` that they get of `inputs`."""
        stack, weights = self.stack, params["recurrent"]["weights"]
        assert stack
        if lookup := self._lookup:
            first = Bidirectional(lookup.cell) if isinstance(stack.layers[0], Bidirectional) else lookup.cell
            stack = dataclasses.replace(stack, layers=(first, *stack.layers[1:]))
            return stack, weights, jax.nn.one_hot(inputs.tokens, self.table_size)
        _, sown = self.apply({"params": params}, inputs, mutable="intermediates")
        return stack, weights, sown["intermediates"]["recurrent_inputs"][0]

    @property
    def _lookup(self) -> Lookup | None:
        first = self.stack and self.stack.layers[0]
        cell = first.forward if isinstance(first, Bidirectional) else first
        return cell if isinstance(cell, Lookup) else None

    def _read(self, inputs: Inputs, perturbation: jax.Array | None, deterministic: bool) -> jax.Array:
        tokens, xs = inputs.tokens, inputs.vectors
        shape = (xs if tokens is None else tokens).shape[:2]
        mask = jnp.arange(shape[1])[None] < inputs.lengths[:, None]
        drop = nn.Dropout(self.dropout, deterministic=deterministic)
        if self.word_dropout and not deterministic:
            kept = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.word_dropout, shape)
            tokens = None if tokens is None else jnp.where(kept, tokens, 0)
            xs = None if xs is None else jnp.where(kept[..., None], xs, 0)

        if tokens is not None and self.embedding_size is None:
            if self.stack is None and self.pooling != "concat":
                return pooling.bag(tokens, mask, self.table_size, self.pooling)
            xs = tokens[..., None] if self._lookup else jax.nn.one_hot(tokens, self.table_size)
        elif self.reads_text:
            if tokens is not None:
                start = nn.initializers.normal(_EMBEDDING_STD if xs is None else 0.0)
                table = self.param("embedding", start, (self.table_size, self.embedding_size))
                rows = take_rows(table, tokens)
                xs = rows if xs is None else xs + jnp.where(tokens[..., None] > 0, rows, 0)
            if perturbation is not None:
                norms = jnp.sqrt(pooling.mean(xs**2, mask).sum(-1))[:, None, None]
                xs += perturbation * jax.lax.stop_gradient(norms)
            xs = drop(xs)
        if self.stack is None:
            return self._pool(xs, mask)
        self.sow("intermediates", "recurrent_inputs", xs)
        _, ys = Recurrent(self.stack, name="recurrent")(
            xs, lengths=inputs.lengths, deterministic=deterministic, implementation=self.implementation
        )
        return drop(self._pool(ys, mask))

    def _pool(self, xs: jax.Array, mask: jax.Array) -> jax.Array:
        if self.pooling == "attention":
            keys = jnp.tanh(nn.Dense(max(1, xs.shape[-1] // 2), name="attention_keys")(xs))
            return pooling.attention(
                xs, mask, nn.Dense(1, use_bias=False, name="attention_query")(keys)[..., 0]
            )
        if self.pooling == "last":
            top = self.stack and self.stack.layers[-1]
            return pooling.last(xs, mask, top.backward.output_size if isinstance(top, Bidirectional) else 0)
        return {"mean": pooling.mean, "max": pooling.maximum, "concat": pooling.concatenate}[self.pooling](
            xs, mask
        )

    def _columns(self, inputs: Inputs) -> list[jax.Array]:
        features = [] if inputs.numbers is None else [inputs.numbers]
        for index, count in enumerate(self.category_counts):
            size = min(32, count // 2 + 1)
            table = self.param(f"category_{index}", nn.initializers.normal(0.3), (count, size))
            codes = inputs.categories[:, index]
            features.append(jnp.where(codes[:, None] > 0, jnp.take(table, codes - 1, axis=0), 0))
        return features

    def _score_ngrams(self, indices: jax.Array, weights: jax.Array) -> jax.Array:
        table = self.param("ngram_weights", nn.initializers.zeros, (self.ngram_count, self.classes))
        # At zero, a balanced batch's gradient would be pure rounding, which Adam scales up to a full step.
        bias = self.param("ngram_bias", nn.initializers.constant(1e-3), (self.classes,))
        gain = _NGRAM_GAIN if self.classes > 1 else _REGRESSION_NGRAM_GAIN
        return gain * (jnp.sum(weights[..., None] * jnp.take(table, indices, axis=0), 1) + bias[None])
