"""A language model's backbone: the layers between its embedding and its output layer."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from seqjax.cells import GRU, LSTM, Elman
from seqjax.cells.base import Carry, Params
from seqjax.cells.lookup import Lookup
from seqjax.interop.linen import Recurrent, has_recurrent_weights
from seqjax.layers import Stack
from seqjax.models.regularizers import Regularizers
from seqjax.plan import which_implementation
from seqjax.scan import unroll


class RecurrentBackbone(nn.Module):
    """The layers of `stack`, one after another. All dropout masks are drawn outside their loops over time."""

    stack: Stack
    implementation: str = "auto"

    def setup(self) -> None:
        self.recurrent = [Recurrent(layer) for layer in self.stack.layers]

    @property
    def output_size(self) -> int:
        return self.stack.output_size

    def __call__(
        self,
        xs: jax.Array,
        carry: Carry | None,
        regularizers: Regularizers | None,
        lengths: jax.Array | None = None,
        resets: jax.Array | None = None,
    ) -> tuple[Carry, jax.Array]:
        carries, weight_dropout = [], regularizers.weight_dropout if regularizers else 0.0
        for index, recurrent in enumerate(self.recurrent):
            dropped = xs
            drops_weights = weight_dropout and has_recurrent_weights(recurrent.layer, xs.shape[-1])
            if index and regularizers:
                dropped = regularizers.drop_features(
                    self.make_rng("dropout"), xs, regularizers.hidden_dropout
                )
            last, ys = recurrent(
                dropped,
                carry and carry[index],
                deterministic=regularizers is None,
                weight_dropout=weight_dropout if drops_weights else 0.0,
                lengths=lengths,
                resets=resets,
                implementation=self.implementation,
            )
            carries.append(last)
            xs = self.stack.leave(index, xs, ys)
        return tuple(carries), xs

    def can_fold(self, table: jax.Array, shape: tuple[int, ...]) -> bool:
        """Whether `folded` is the faster way to read tokens of this shape."""
        tokens = math.prod(shape)
        if self.is_initializing() or jax.export.is_symbolic_dim(tokens) or 2 * len(table) > tokens:
            return False
        first, weights = self.stack.layers[0], self.weights(self.variables["params"])[0]
        # `folded` puts a lookup in place of the first cell's `project`, and passes no key.
        if type(first) not in (Elman, GRU, LSTM) or any(layer.is_stochastic for layer in self.stack.layers):
            return False
        xs: Any = jax.ShapeDtypeStruct((*shape, table.shape[1]), jnp.float32)
        return which_implementation(first, weights, xs, implementation=self.implementation) == "fused"

    def folded(
        self, table: jax.Array, tokens: jax.Array, carry: Carry | None, **options: Any
    ) -> tuple[Carry, jax.Array]:
        """Multiplies the embedding by the first input weights once a word, and not once a token."""
        first: Any = self.stack.layers[0]
        weights, *others = self.weights(self.variables["params"])
        stack = Stack([Lookup(first, len(table)), *self.stack.layers[1:]], residual=self.stack.residual)
        params = (
            weights._replace(
                w_input=first.project(weights._replace(bias=jnp.zeros_like(weights.bias)), table)
            ),
            *others,
        )
        return unroll(stack, params, tokens[..., None], carry, implementation=self.implementation, **options)

    @nn.nowrap
    def weights(self, params: Any) -> tuple[Params, ...]:
        """The module's parameters, as `unroll` takes them for `stack`."""
        return tuple(params[f"recurrent_{index}"]["weights"] for index in range(len(self.stack.layers)))

    @nn.nowrap
    def initial_carry(self, params: Any, batch_size: int, features: int) -> Carry:
        return self.stack.initial_carry(self.weights(params), (batch_size,))


class FeedForwardBackbone(nn.Module):
    """The network of Bengio et al. (2003): the last `context` embeddings side by side, through tanh layers.

    Its carry is the embeddings that the next token still needs, and starts at zero. No reset may lie past
    a row's length.
    """

    context: int
    hidden_sizes: tuple[int, ...]

    @property
    def output_size(self) -> int:
        return self.hidden_sizes[-1]

    @nn.compact
    def __call__(
        self,
        xs: jax.Array,
        carry: Carry | None,
        regularizers: Regularizers | None,
        lengths: jax.Array | None = None,
        resets: jax.Array | None = None,
    ) -> tuple[Carry, jax.Array]:
        *batch, steps, features = xs.shape
        earlier = jnp.zeros((*batch, self.context - 1, features), xs.dtype) if carry is None else carry
        history = jnp.concatenate([earlier, xs], -2)
        parts = [history[..., lag : lag + steps, :] for lag in range(self.context)]
        if resets is not None:
            # The number of each embedding's document. Those of the carry are in the first.
            own = jnp.cumsum(jnp.asarray(resets), -1)[..., None]
            numbers = jnp.concatenate([jnp.zeros((*batch, self.context - 1, 1), own.dtype), own], -2)
            parts = [
                jnp.where(numbers[..., lag : lag + steps, :] == own, part, 0)
                for lag, part in enumerate(parts)
            ]
            history = jnp.where(numbers == own.max(-2, keepdims=True, initial=0), history, 0)
        ys = jnp.concatenate(parts, -1)
        for index, size in enumerate(self.hidden_sizes):
            if index and regularizers:
                ys = regularizers.drop_features(self.make_rng("dropout"), ys, regularizers.hidden_dropout)
            ys = jnp.tanh(nn.Dense(size, name=f"hidden_{index}")(ys))
        if lengths is None:
            return history[..., steps:, :], ys
        lengths = jnp.asarray(lengths)[..., None, None]
        times, lags = (
            jnp.broadcast_to(jnp.arange(n)[:, None], (*batch, n, 1)) for n in (steps, self.context - 1)
        )
        return jnp.take_along_axis(history, lengths + lags, -2), jnp.where(times < lengths, ys, 0)

    @nn.nowrap
    def initial_carry(self, params: Any, batch_size: int, features: int) -> Carry:
        return jnp.zeros((batch_size, self.context - 1, features), jnp.float32)
