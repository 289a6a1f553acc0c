"""The log-probability of each token of many sequences, each of which is read alone.

Rounding depends on a batch's shape. So a sequence's own length decides that shape, and its neighbours do not.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.models.language_model import LanguageModel
from seqjax.models.ngram import KneserNey

_BATCH_TOKENS = 1024
_MIN_MASKED_LENGTH, _MIN_MASKED_ROWS = 16, 8


def causal(model: LanguageModel, params: Params, rows: Sequence[np.ndarray], start_id: int) -> list[Any]:
    """The state passes from window to window, so three shapes serve sequences of every length."""
    found: list[Any] = [None] * len(rows)
    for size, indices in _buckets(rows, lambda length: 128 if length <= 128 else 16 if length <= 2048 else 1):
        initial, width = model.initial_carry(params, size), _BATCH_TOKENS // size
        for first in range(0, len(indices), size):
            batch = indices[first : first + size]
            steps = max(1, -(-len(rows[batch[-1]]) // width)) * width
            tokens = _padded([rows[index] for index in batch], size, 1 + steps, start_id)
            carry, windows = initial, []
            for time in range(0, steps, width):
                carry, window = _window_losses(model, params, carry, tokens[:, time : time + width + 1])
                windows.append(window)
            for index, losses in zip(batch, np.concatenate(windows, 1, dtype=float), strict=False):
                found[index] = -losses[: len(rows[index])]
    return found


def masked(model: LanguageModel, params: Params, rows: Sequence[np.ndarray], start_id: int) -> list[Any]:
    """Of each token given all the others. Their sum is the pseudo-log-likelihood (Salazar et al., 2020)."""
    found = [np.zeros(len(row)) for row in rows]
    for width, indices in _buckets(rows, lambda length: max(_MIN_MASKED_LENGTH, 1 << length.bit_length())):
        size = max(_MIN_MASKED_ROWS, _BATCH_TOKENS // width)
        places = [(index, place) for index in indices for place in range(len(rows[index]))]
        for first in range(0, len(places), size):
            batch = places[first : first + size]
            tokens = _padded([rows[index] for index, _ in batch], size, width, start_id)
            lengths, hidden = (
                1 + np.resize([(len(rows[index]), place) for index, place in batch], (size, 2)).T
            )
            losses = np.asarray(_masked_losses(model, params, tokens, lengths, hidden))
            for (index, place), loss in zip(batch, losses, strict=False):
                found[index][place] = -loss
    return found


def ngram(model: KneserNey, rows: Sequence[np.ndarray], start_id: int) -> list[Any]:
    starts = np.cumsum([0, *(1 + len(row) for row in rows)])[:-1]
    tokens = np.concatenate([np.zeros(0, int), *(part for row in rows for part in ([start_id], row))])
    logs = np.log(model.probabilities(tokens, starts))
    return [logs[start + 1 : start + 1 + len(row)] for start, row in zip(starts, rows, strict=True)]


def _buckets(rows: Sequence[np.ndarray], bucket_of: Callable[[int], int]) -> Iterator[tuple[int, list[int]]]:
    """Each bucket with the indices of its rows, shortest first."""
    buckets = collections.defaultdict(list)
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        buckets[bucket_of(len(rows[index]))].append(index)
    return iter(buckets.items())


def _padded(rows: Sequence[np.ndarray], size: int, width: int, start_id: int) -> np.ndarray:
    tokens = np.full((size, width), start_id, np.int32)
    for padded, row in zip(tokens, rows, strict=False):
        padded[1 : 1 + len(row)] = row
    return tokens


@functools.partial(jax.jit, static_argnames="model")
def _window_losses(
    model: LanguageModel, params: Params, carry: Carry, tokens: jax.Array
) -> tuple[Carry, jax.Array]:
    bound = model.bind({"params": params})
    carry, states = bound.hidden_states(tokens[:, :-1], carry)
    return carry, bound.losses(states, tokens[:, 1:])


@functools.partial(jax.jit, static_argnames="model")
def _masked_losses(
    model: LanguageModel, params: Params, tokens: jax.Array, lengths: jax.Array, hidden: jax.Array
) -> jax.Array:
    bound, at = model.bind({"params": params}), (jnp.arange(len(tokens))[:, None], hidden[:, None])
    _, states = bound.hidden_states(tokens.at[at].set(model.vocab_size), lengths=lengths)
    return bound.losses(states[at], tokens[at])[:, 0]
