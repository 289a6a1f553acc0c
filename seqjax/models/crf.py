"""The linear-chain conditional random field of Lafferty, McCallum and Pereira (2001)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_MAX_DENSE_TAGS = 64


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

    def score(self, logits: jax.Array, mask: jax.Array, tags: jax.Array) -> jax.Array:
        """`[B]`: of these tags. As in `log_partition`, the first step always counts."""
        own = jnp.take_along_axis(logits, tags[..., None], -1)[..., 0]
        moves = jnp.asarray(self.transitions)[tags[:, :-1], tags[:, 1:]]
        final = jnp.take_along_axis(tags, mask[:, 1:].sum(1, keepdims=True), 1)[:, 0]
        ends = jnp.take(self.first, tags[:, 0]) + jnp.take(self.last, final)
        return ends + own[:, 0] + jnp.sum(own[:, 1:] + moves, 1, where=mask[:, 1:])

    def best_tags(self, logits: jax.Array, mask: jax.Array) -> jax.Array:
        """`[B, T]`: the sequence with the highest score, by Viterbi's algorithm."""
        into = jnp.asarray(self.transitions).T

        def step(scores: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            is_real = inputs[1][:, None]
            return jnp.where(is_real, self._best_moves(scores, is_real) + inputs[0], scores), scores

        # Only the best path's sources are needed, so they are found on the way back.
        def back(tags: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return jnp.where(inputs[1], jnp.argmax(inputs[0] + into[tags], 1), tags), tags

        steps = _after_the_first(logits, mask)
        scores, earlier = jax.lax.scan(step, self.first[None] + logits[:, 0], steps)
        final = jnp.argmax(scores + self.last[None], 1)
        first, others = jax.lax.scan(back, final, (earlier, steps[1]), reverse=True)
        return jnp.concatenate([first[None], others]).T

    def _best_moves(self, scores: jax.Array, is_real: jax.Array) -> jax.Array:
        """`[B, K]`: the most that a path can score on reaching each tag.

        With many tags, sources are tried from the best down, until no other could improve on any.
        """
        if len(self.first) <= _MAX_DENSE_TAGS:
            return (scores[..., None] + self.transitions[None]).max(1)
        transitions, rows = jnp.asarray(self.transitions), jnp.arange(scores.shape[0])
        highest = transitions.max(0, keepdims=True)

        def could_improve(state: tuple[jax.Array, jax.Array]) -> jax.Array:
            untried, best = state
            return jnp.any(is_real & (untried.max(1, keepdims=True) + highest > best))

        def try_more(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            untried, best = state
            source = untried.argmax(1)
            moves = untried[rows, source, None] + transitions[source]
            return untried.at[rows, source].set(-jnp.inf), jnp.maximum(moves, best)

        return jax.lax.while_loop(could_improve, try_more, (scores, jnp.full_like(scores, -jnp.inf)))[1]


def _after_the_first(logits: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    return logits[:, 1:].swapaxes(0, 1), mask[:, 1:].T
