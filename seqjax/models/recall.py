"""Models for the memory problems, which read a sequence and answer at a few of its steps."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.data.datasets.token_problems import StateTracking, TokenProblem
from seqjax.interop.linen import Recurrent
from seqjax.layers import Stack
from seqjax.models.base import Network


class Recall(Network):
    stack: Stack
    answers: int
    outputs: int
    implementation: str = "auto"

    @nn.compact
    def __call__(self, xs: ArrayLike, *, deterministic: bool = True) -> Any:
        """From `[B, T, D]` to `[B, answers, outputs]`."""
        ys: jax.Array = Recurrent(self.stack, name="recurrent")(
            xs, deterministic=deterministic, implementation=self.implementation
        )[1]
        return nn.Dense(self.outputs, name="output")(ys[:, -self.answers :])


class TokenRecall(Network):
    stack: Stack
    problem: TokenProblem
    embedding_size: int
    implementation: str = "auto"

    @nn.compact
    def __call__(self, tokens: ArrayLike, *, deterministic: bool = True) -> Any:
        """From `[B, T]` to logits `[B, answers, classes]`."""
        problem, size, tokens = self.problem, self.embedding_size, jnp.asarray(tokens)
        is_tied = problem.recalls_tokens and self.stack.output_size == size
        start = nn.initializers.normal(size**-0.5 if is_tied else 1.0)
        embedding = nn.Embed(problem.features, size, embedding_init=start, name="embedding")
        is_real = jnp.pad(tokens >= 0, [(0, 0), (1, 0)], constant_values=True)
        # Without a first token to measure from, attention could not tell 111 from 1111.
        first = jnp.broadcast_to(self.param("start", start, (size,)), (tokens.shape[0], 1, size))
        ys = Recurrent(self.stack, name="recurrent")(
            jnp.concatenate([first, embedding(jnp.maximum(tokens, 0))], 1),
            mask=is_real if isinstance(problem, StateTracking) else None,
            deterministic=deterministic,
            implementation=self.implementation,
        )[1]
        ys = jnp.take_along_axis(ys, 1 + problem.positions(tokens)[..., None], 1)
        return ys @ embedding.embedding.T if is_tied else nn.Dense(problem.classes, name="output")(ys)
