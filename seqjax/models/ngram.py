"""An n-gram model with interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), in NumPy."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from seqjax import memory
from seqjax.errors import UsageError

# For counts of 1, 2 and more, where a text is too small or too regular to estimate them.
_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
# The counts are held in memory: up to 16 bytes for each, and more while they are sorted.
_MAX_NGRAMS = 2**28
_SORT_BYTES_PER_TOKEN = 40  # five arrays of int64


class Level(NamedTuple):
    """The n-grams of one order: p(word | context) = discounted + backoff * p(word | shorter context).

    An n-gram's index is its place in `keys`. Its key is its context's index in the level below, times the
    vocabulary's size, plus its last word. Below the unigrams, which hold every word, is one empty context.
    """

    keys: np.ndarray  # sorted
    discounted: np.ndarray  # of each n-gram
    backoffs: np.ndarray  # of each context


@dataclasses.dataclass(frozen=True, eq=False)
class KneserNey:
    levels: tuple[Level, ...]

    @property
    def vocab_size(self) -> int:
        return len(self.levels[0].keys)

    @classmethod
    def fit(cls, tokens: np.ndarray, vocab_size: int, order: int) -> Self:
        """Counts one stream of tokens."""
        keys, indices = np.arange(vocab_size), tokens.astype(np.int64)
        levels, contexts = [], 1
        for length in range(1, order):
            # `indices` holds the index of the n-gram of this length that ends at each place where one can.
            longer_keys, longer = np.unique(indices[:-1] * vocab_size + tokens[length:], return_inverse=True)
            suffixes = np.empty(len(longer_keys), np.int64)
            suffixes[longer] = indices[1:]
            # Below the top, an n-gram counts once for each word that it follows.
            levels.append(_level(keys, np.bincount(suffixes, minlength=len(keys)), vocab_size, contexts))
            keys, indices, contexts = longer_keys, longer, len(keys)
        return cls((*levels, _level(keys, np.bincount(indices, minlength=len(keys)), vocab_size, contexts)))

    def probabilities(self, tokens: np.ndarray, starts: np.ndarray | None = None) -> np.ndarray:
        """Of each token, given those before it. No context reaches back past one of the places `starts`."""
        result, contexts = np.full(len(tokens), 1 / self.vocab_size), np.zeros(len(tokens), np.int64)
        for level in self.levels:
            known = contexts >= 0
            indices = _find(level.keys, contexts * self.vocab_size + tokens)
            result[known] *= level.backoffs[contexts[known]]
            result[indices >= 0] += level.discounted[indices[indices >= 0]]
            contexts = np.insert(indices, 0, -1)[:-1]
            if starts is not None:
                contexts[starts] = -1
        return result

    def distribution(self, history: np.ndarray) -> np.ndarray:
        """The probability of every word after `history`."""
        size = self.vocab_size
        result = np.full(size, 1 / size)
        for length, level in enumerate(self.levels[: len(history) + 1]):
            context = np.zeros(1, np.int64)
            for lower, token in zip(self.levels, history[len(history) - length :], strict=False):
                context = _find(lower.keys, context * size + token)
            if context[0] < 0:
                break
            followers = slice(*np.searchsorted(level.keys, [context[0] * size, (context[0] + 1) * size]))
            result *= level.backoffs[context[0]]
            result[level.keys[followers] % size] += level.discounted[followers]
        return result

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{name}_{order}": array
            for order, level in enumerate(self.levels, 1)
            for name, array in level._asdict().items()
            if array.size
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        orders = itertools.takewhile(lambda order: f"keys_{order}" in arrays, itertools.count(1))
        return cls(tuple(Level(*(arrays[f"{name}_{order}"] for name in Level._fields)) for order in orders))


def check_size(count: int, order: int) -> None:
    if count * order > _MAX_NGRAMS:
        raise UsageError(
            f"--order={order} times the {count:,} training tokens is more than the limit of "
            f"{_MAX_NGRAMS:,} n-grams. Lower --order, or train on less text"
        )
    if order > 1:
        memory.check_fits(count * _SORT_BYTES_PER_TOKEN, f"counting {count:,} tokens", "the amount of text")


def _level(keys: np.ndarray, counts: np.ndarray, vocab_size: int, contexts: int) -> Level:
    discounts = np.array([0, *_discounts(counts)])[np.minimum(counts, 3)]
    context = keys // vocab_size
    totals = np.bincount(context, counts, contexts)
    discounted = (counts - discounts) / np.maximum(totals, 1)[context]
    backoffs = np.where(totals > 0, np.bincount(context, discounts, contexts) / np.maximum(totals, 1), 1)
    return Level(keys, discounted.astype(np.float32), backoffs.astype(np.float32))


def _discounts(counts: np.ndarray) -> tuple[float, ...]:
    n = np.bincount(np.minimum(counts, 5), minlength=6)  # n[c] n-grams have the count c
    if not n[1:5].all():
        return _FALLBACK_DISCOUNTS
    estimates = tuple(c - (c + 1) * n[1] / (n[1] + 2 * n[2]) * n[c + 1] / n[c] for c in (1, 2, 3))
    return estimates if min(estimates) > 0 else _FALLBACK_DISCOUNTS


def _find(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index of each wanted key, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[places] == wanted, places, -1)
