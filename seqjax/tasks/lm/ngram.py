"""Fitting, scoring and sampling an n-gram model."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from seqjax import memory
from seqjax.data.text.tokenizer import TokenizedText
from seqjax.errors import UsageError
from seqjax.models.ngram import KneserNey
from seqjax.models.sampling import SamplingConfig, choose_token
from seqjax.tasks.lm.scoring import metrics
from seqjax.training.metrics import Metrics

# The counts are held in memory: up to 16 bytes for each, and more while they are sorted.
_MAX_NGRAMS = 2**28
_SORT_BYTES_PER_TOKEN = 40  # five arrays of int64
_CHUNK_TOKENS = 2**20


def check_size(count: int, order: int) -> None:
    if count * order > _MAX_NGRAMS:
        raise UsageError(
            f"--order={order} times the {count:,} training tokens is more than the limit of "
            f"{_MAX_NGRAMS:,} n-grams. Lower --order, or train on less text"
        )
    if order > 1:
        memory.check_fits(count * _SORT_BYTES_PER_TOKEN, f"counting {count:,} tokens", "the amount of text")


def score(model: KneserNey, text: TokenizedText) -> Metrics:
    def sums() -> Iterator[float]:
        history = np.array([text.start_id])
        for first in range(0, len(text.tokens), _CHUNK_TOKENS):
            tokens = np.concatenate([history, text.tokens[first : first + _CHUNK_TOKENS]])
            yield -np.log(model.probabilities(tokens)[len(history) :]).sum()
            history = tokens[-len(model.levels) :]

    return metrics(sums(), text)


def sample(model: KneserNey, prompt: np.ndarray, config: SamplingConfig, banned_id: int | None) -> np.ndarray:
    """Continues `prompt`. Returns `[num_samples, length]`."""
    rows = np.tile(np.pad(prompt, (0, config.length)), (config.num_samples, 1))
    for index, row in enumerate(rows):
        for end in range(len(prompt), len(row)):
            logits = np.log(model.distribution(row[:end]))
            if banned_id is not None:
                logits[banned_id] = -np.inf
            row[end] = _choose(logits, index, end - len(prompt), config)
    return rows[:, len(prompt) :]


@functools.partial(jax.jit, static_argnames="config")
def _choose(logits: jax.Array, index: jax.Array, time: jax.Array, config: SamplingConfig) -> jax.Array:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(config.seed), index), time)
    return choose_token(key, logits, config)
