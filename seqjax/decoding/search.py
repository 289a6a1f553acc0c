"""Beam search, as one compiled loop."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry
from seqjax.settings import Section, Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchConfig(Settings):
    beam_size: int | None = setting(
        None,
        "Beam width of beam search; 1 is greedy decoding. Default: the run's own, or 5 for a translator "
        "and 3 for a captioner.",
        at_least=1,
        at_most=256,
        section=Section.DECODING,
    )
    length_penalty: float | None = setting(
        None,
        "Length normalisation: a hypothesis's log-probability is divided by its length to this power. "
        "Default: the run's own, or 1.",
        at_least=0,
        at_most=10,
    )


class SearchResult(NamedTuple):
    tokens: jax.Array  # [B, T]
    lengths: jax.Array  # [B], with the end token
    scores: jax.Array  # [B]


class _Beams(NamedTuple):
    time: jax.Array
    carry: Carry
    tokens: jax.Array  # [B, K, T]
    log_p: jax.Array  # [B, K]; minus infinity where a place is empty
    ended: jax.Array  # [B]: the hypotheses that have ended so far
    likeliest: jax.Array  # [B]: the highest log p among them
    best: SearchResult


def beam_search(
    step: Callable[[Carry, jax.Array], tuple[Carry, jax.Array]],
    carry: Carry,
    limits: jax.Array,
    *,
    beams: int,
    width: int,
    end_id: int,
    length_penalty: float,
) -> SearchResult:
    """For each row, the best hypothesis to end. With one beam this is greedy search.

    A row's search stops once `beams` have ended, and the likeliest of all hypotheses is among them.

    `step(carry, tokens [B, K])` gives the next carry and logits `[B, K, V]`, and starts from `end_id`.
    A hypothesis scores `log p / length ** length_penalty`. It has at most its row's `limits` tokens, with the
    end token, and no limit is above `width`. No row's result depends on another's.
    """
    rows = jnp.arange(count := limits.shape[0])

    def advance(old: _Beams) -> _Beams:
        time, length = old.time, old.time + 1
        carry, logits = step(old.carry, jnp.where(time > 0, old.tokens[..., time - 1], end_id))
        words = logits.shape[-1]
        allowed = (length < limits)[:, None, None] | (jnp.arange(words) == end_id)[None, None]
        totals = jnp.where(allowed, old.log_p[..., None] + jax.nn.log_softmax(logits), -jnp.inf)
        log_p, chosen = jax.lax.top_k(totals.reshape(count, -1), beams)
        parents, newest = jnp.divmod(chosen, words)
        carry, tokens = jax.tree.map(lambda x: x[rows[:, None], parents], (carry, old.tokens))
        tokens = tokens.at[..., time].set(newest)

        ending = (newest == end_id) & (log_p > -jnp.inf)
        scores = jnp.where(ending, log_p / length.astype(log_p.dtype) ** length_penalty, -jnp.inf)
        better = scores.max(1) > old.best.scores
        best = SearchResult(
            jnp.where(better[:, None], tokens[rows, scores.argmax(1)], old.best.tokens),
            jnp.where(better, length, old.best.lengths),
            jnp.where(better, scores.max(1), old.best.scores),
        )
        ended = old.ended + ending.sum(1, dtype=jnp.int32)
        likeliest = jnp.maximum(old.likeliest, jnp.max(log_p, 1, where=ending, initial=-jnp.inf))
        # A sure model leaves all beams but one to unlikely hypotheses, which may end first.
        log_p = jnp.where(ending, -jnp.inf, log_p)
        is_done = (ended >= beams) & (log_p.max(1) <= likeliest)
        log_p = jnp.where(is_done[:, None], -jnp.inf, log_p)
        return _Beams(length, carry, tokens, log_p, ended, likeliest, best)

    tokens, zeros = jnp.zeros((count, beams, width), jnp.int32), jnp.zeros(count, jnp.int32)
    log_p = jnp.full((count, beams), -jnp.inf, jnp.float32)
    start = _Beams(
        jnp.int32(0),
        carry,
        tokens,
        log_p.at[:, 0].set(0),
        zeros,
        log_p[:, 0],
        SearchResult(tokens[:, 0], zeros + 1, log_p[:, 0]),
    )
    return jax.lax.while_loop(lambda state: (state.log_p > -jnp.inf).any(), advance, start).best
