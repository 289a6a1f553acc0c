"""The linear-chain conditional random field of Lafferty, McCallum and Pereira (2001)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class LinearChainCRF(NamedTuple):
    """A sequence of tags scores the sum of its logits and of these. Logits are `[B, T, K]`, and T > 0."""

    first: jax.Array  # [K]
    transitions: jax.Array  # [from, to]
    last: jax.Array  # [K]

    def log_partition(self, logits: jax.Array, mask: jax.Array) -> jax.Array:
        """`[B]`: log Z, by the forward algorithm. `mask` is false on the padding at a row's end."""
        # A product of probabilities takes K exponentials a step, where a log-sum would take K * K.
        shift = jax.lax.stop_gradient(self.transitions.max(0, keepdims=True))
        odds = jnp.exp(self.transitions - shift)

        def step(scores: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            top = jax.lax.stop_gradient(scores.max(1, keepdims=True))
            sums = jnp.dot(jnp.exp(scores - top), odds, precision="highest")
            after = jnp.log(jnp.maximum(sums, 1e-30)) + top + shift + inputs[0]
            return jnp.where(inputs[1][:, None], after, scores), None

        scores, _ = jax.lax.scan(step, self.first[None] + logits[:, 0], _after_the_first(logits, mask))
        return jax.nn.logsumexp(scores + self.last[None], 1)

    def best_tags(self, logits: jax.Array, mask: jax.Array) -> jax.Array:
        """`[B, T]`: the sequence with the highest score, by Viterbi's algorithm."""

        def step(scores: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            paths, is_real = scores[..., None] + self.transitions[None], inputs[1][:, None]
            sources = jnp.where(is_real, paths.argmax(1), jnp.arange(len(self.first))[None])
            return jnp.where(is_real, paths.max(1) + inputs[0], scores), sources

        def back(tags: jax.Array, sources: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jnp.take_along_axis(sources, tags[:, None], 1)[:, 0], tags

        scores, sources = jax.lax.scan(step, self.first[None] + logits[:, 0], _after_the_first(logits, mask))
        first, others = jax.lax.scan(back, jnp.argmax(scores + self.last[None], 1), sources, reverse=True)
        return jnp.concatenate([first[None], others]).T


def _after_the_first(logits: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    return logits[:, 1:].swapaxes(0, 1), mask[:, 1:].T
