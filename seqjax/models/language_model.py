"""A recurrent language model."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from seqjax.cells.base import Carry
from seqjax.cells.gates import GatedCell
from seqjax.cells.lookup import Lookup
from seqjax.evaluators import which_implementation
from seqjax.interop.linen import Recurrent
from seqjax.layers import Stack, dropout
from seqjax.scan import unroll


class LanguageModel(nn.Module):
    """Embedding, recurrent layers and a softmax output. The stack's dropout rate also applies around it.

    With `tie_output` the output layer is the embedding table, behind a linear map if their widths differ.
    """

    vocab_size: int
    embedding_size: int
    stack: Stack
    tie_output: bool = False
    implementation: str = "auto"

    def setup(self) -> None:
        # A table that also makes the logits starts small enough to keep them near zero.
        scale = self.embedding_size**-0.5 if self.tie_output else 1.0
        self.embedding = self.param(
            "embedding", nn.initializers.normal(scale), (self.vocab_size, self.embedding_size)
        )
        self.recurrent = Recurrent(self.stack)
        if not self.tie_output:
            self.output = nn.Dense(self.vocab_size)
            return
        self.output_bias = self.param("output_bias", nn.initializers.zeros, (self.vocab_size,))
        if self.stack.output_size != self.embedding_size:
            self.narrowing = nn.Dense(self.embedding_size, use_bias=False)

    def __call__(
        self, tokens: ArrayLike, carry: Carry | None = None, *, deterministic: bool = True
    ) -> tuple[Carry, jax.Array]:
        """From `tokens` of shape `[..., T]`, the last carry and logits `[..., T, V]` for each next token."""
        carry, states = self.read(tokens, carry, deterministic=deterministic)
        return carry, self.logits(states)

    def losses(
        self, tokens: ArrayLike, targets: ArrayLike, carry: Carry | None = None, *, deterministic: bool = True
    ) -> tuple[Carry, jax.Array]:
        """The last carry, and each target's loss in nats."""
        carry, logits = self(tokens, carry, deterministic=deterministic)
        return carry, optax.softmax_cross_entropy_with_integer_labels(logits, targets)

    def read(
        self, tokens: ArrayLike, carry: Carry | None = None, *, deterministic: bool = True
    ) -> tuple[Carry, jax.Array]:
        """The last carry, and the top layer's output at every step."""
        tokens = jnp.asarray(tokens)
        if (deterministic or not self.stack.dropout) and self._folding_pays(tokens.shape):
            return self._read_folded(tokens, carry)
        xs = self._dropout(jnp.take(self.embedding, tokens, axis=0), deterministic)
        carry, states = self.recurrent(
            xs, carry, deterministic=deterministic, implementation=self.implementation
        )
        return carry, self._dropout(states, deterministic)

    def logits(self, states: jax.Array) -> jax.Array:
        if not self.tie_output:
            return self.output(states)
        if self.stack.output_size != self.embedding_size:
            states = self.narrowing(states)
        return states @ self.embedding.T + jax.lax.broadcast_to_rank(self.output_bias, states.ndim)

    @nn.nowrap
    def fresh_params(self, key: jax.Array) -> Any:
        return self.init(key, jnp.zeros((1, 1), jnp.int32))["params"]

    @nn.nowrap
    def evaluator(self, params: Any, batch_size: int, length: int) -> str:
        """The evaluator that the recurrent layers get on batches of this shape."""
        xs: Any = jax.ShapeDtypeStruct((batch_size, length, self.embedding_size), jnp.float32)
        return which_implementation(
            self.stack, params["recurrent"]["weights"], xs, implementation=self.implementation
        )

    @nn.nowrap
    def initial_carry(self, params: Any, batch_size: int) -> Carry:
        return self.stack.initial_carry(params["recurrent"]["weights"], (batch_size,))

    def _folding_pays(self, shape: tuple[int, ...]) -> bool:
        if self.is_initializing() or 2 * self.vocab_size > math.prod(shape):
            return False
        first, weights = self.stack.layers[0], self.variables["params"]["recurrent"]["weights"][0]
        xs: Any = jax.ShapeDtypeStruct((*shape, self.embedding_size), jnp.float32)
        chosen = which_implementation(first, weights, xs, implementation=self.implementation)
        return isinstance(first, GatedCell) and chosen == "fused"

    def _read_folded(self, tokens: jax.Array, carry: Carry | None) -> tuple[Carry, jax.Array]:
        """Multiplies the embedding by the first input weights once a word, and not once a token."""
        first: Any = self.stack.layers[0]
        weights, *others = self.variables["params"]["recurrent"]["weights"]
        stack = Stack([Lookup(first, self.vocab_size), *self.stack.layers[1:]])
        params = (weights._replace(w_input=self.embedding @ weights.w_input), *others)
        return unroll(stack, params, tokens[..., None], carry, implementation=self.implementation)

    def _dropout(self, x: jax.Array, deterministic: bool) -> jax.Array:
        if deterministic or not self.stack.dropout:
            return x
        return dropout(self.make_rng("dropout"), x, self.stack.dropout)
