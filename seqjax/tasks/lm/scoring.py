"""A text's scores under each kind of model."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.text.tokenizer import TokenizedText
from seqjax.data.text.windows import ScoringBatch, scoring_windows
from seqjax.models.language_model import LanguageModel
from seqjax.models.ngram import KneserNey
from seqjax.training.evaluation import device_count, map_batches
from seqjax.training.metrics import Metrics

_BATCH_TOKENS, _NGRAM_TOKENS = 2048, 2**20
# Scoring masks every seventh token at once, which is about as many as training does by default.
_SPACING = 7


def metrics(sums: Iterable[Any], text: TokenizedText) -> Metrics:
    """From sums of losses in nats, which between them count every token once."""
    return from_loss(math.fsum(map(float, sums)) / len(text.tokens), text)


def from_loss(loss: float, text: TokenizedText) -> Metrics:
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    return {
        "loss": loss,
        "perplexity": perplexity,
        "bits_per_character": (loss * len(text.tokens) + text.spelling) / math.log(2) / text.characters,
        "unknown_share": text.unknown_tokens / len(text.tokens),
    }


def score_causal(model: LanguageModel, params: Params, text: TokenizedText, streams: int = 1) -> Metrics:
    """Metrics over every token. Several streams are faster than one, and see less context at their starts."""
    # The streams are divided among the devices. Rows that fill up the last group count for nothing.
    rows = -(-streams // device_count())
    groups = np.arange(-(-streams // rows) * rows).reshape(-1, rows)

    def inputs(window: ScoringBatch, carries: list[Carry], group: int) -> tuple[Carry, ScoringBatch]:
        own = jax.tree.map(lambda array: array[groups[group] % streams], window)
        return carries[group], own._replace(mask=own.mask & (groups[group] < streams)[:, None])

    def sums() -> Iterator[np.ndarray]:
        carries = [jax.device_get(model.initial_carry(params, rows))] * len(groups)
        length = _BATCH_TOKENS // rows
        for window in scoring_windows(text.tokens, text.start_id, streams, length, text.starts):
            of_group = functools.partial(inputs, window, carries)
            for group, (carry, total) in map_batches(
                score_window, model, params, range(len(groups)), of_group
            ):
                carries[group] = carry
                yield total

    return metrics(sums(), text)


@functools.partial(jax.jit, static_argnames="model")
def score_window(
    model: LanguageModel, params: Params, carry: Carry, batch: ScoringBatch
) -> tuple[Carry, jax.Array]:
    bound = model.bind({"params": params})
    carry, states = bound.hidden_states(batch.inputs, carry, resets=batch.resets)
    return carry, jnp.sum(bound.losses(states, batch.targets), where=batch.mask)


def score_masked(model: LanguageModel, params: Params, text: TokenizedText, length: int) -> Metrics:
    """Pseudo-likelihood metrics over every token, each masked once in its own window of `length`."""
    rows = max(1, _BATCH_TOKENS // length)

    def inputs(first: int) -> tuple[np.ndarray, np.ndarray]:
        real = text.tokens[first : first + rows * length]
        tokens = np.pad(real.astype(np.int32), (0, rows * length - len(real))).reshape(rows, length)
        return tokens, np.clip(len(real) - length * np.arange(rows), 0, length)

    found = map_batches(_score_masked, model, params, range(0, len(text.tokens), rows * length), inputs)
    return metrics((total for _, total in found), text)


@functools.partial(jax.jit, static_argnames="model")
def _score_masked(model: LanguageModel, params: Params, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    steps = jnp.arange(tokens.shape[1])[None]

    def states_of(tokens: jax.Array) -> jax.Array:
        return model.bind({"params": params}).hidden_states(tokens, lengths=lengths)[1]

    def read(kept: jax.Array, turn: jax.Array) -> tuple[jax.Array, None]:
        hidden = steps % _SPACING == turn
        return jnp.where(
            hidden[..., None], states_of(jnp.where(hidden, model.vocab_size, tokens)), kept
        ), None

    empty = jnp.zeros_like(jax.eval_shape(states_of, tokens))
    states, _ = jax.lax.scan(read, empty, jnp.arange(_SPACING))
    return jnp.sum(model.bind({"params": params}).losses(states, tokens), where=steps < lengths[:, None])


def score_ngram(model: KneserNey, text: TokenizedText) -> Metrics:
    def sums() -> Iterator[float]:
        history = np.array([text.start_id])
        for first in range(0, len(text.tokens), _NGRAM_TOKENS):
            tokens = np.concatenate([history, text.tokens[first : first + _NGRAM_TOKENS]])
            yield -np.log(model.probabilities(tokens)[len(history) :]).sum()
            history = tokens[-len(model.levels) :]

    return metrics(sums(), text)
