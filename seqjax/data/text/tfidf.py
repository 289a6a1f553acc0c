"""TF-IDF weights for the n-grams of token sequences."""

import dataclasses
from typing import Self

import numpy as np

from seqjax.data.batching import Ragged, scoring_batches

_MAX_TOKENS_COUNTED = 2**22
# An n-gram's key is a polynomial in this odd number, modulo 2**64. Zero is kept for "none".
_BASE = np.uint64(0x9E3779B97F4A7C15)


@dataclasses.dataclass(frozen=True, eq=False)
class TfidfNgrams:
    order: int
    keys: np.ndarray  # sorted
    idf: np.ndarray

    @classmethod
    def fit(cls, tokens: Ragged, order: int, limit: int) -> Self:
        """Keeps the `limit` n-grams of highest document frequency. A large set is subsampled."""
        sample = np.arange(0, len(tokens), max(1, -(-len(tokens.values) // _MAX_TOKENS_COUNTED)))
        lengths, found = tokens.lengths[sample], []
        for rows, real, width in scoring_batches(lengths, max(1, int(lengths.max()))):
            keys = _distinct_keys(tokens.padded(sample[rows[:real]], width), lengths[rows[:real]], order)
            found.append(keys[keys != 0])
        keys, counts = np.unique(np.concatenate(found), return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[:limit])
        idf = 1 + np.log((1 + len(sample)) / (1 + counts[kept]))
        return cls(order, np.insert(keys[kept], 0, 0), np.insert(idf, 0, 0).astype(np.float32))

    def __call__(self, tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For padded rows, the index of each distinct n-gram and its weight. A row's weights have norm 1."""
        keys = _distinct_keys(tokens, lengths, self.order)
        indices = np.searchsorted(self.keys, keys) % len(self.keys)
        indices[self.keys[indices] != keys] = 0
        weights = self.idf[indices]
        return indices.astype(np.int32), weights / np.linalg.norm(weights, axis=1, keepdims=True).clip(min=1)

    def terms(self, vocab_size: int) -> np.ndarray:
        """`[order, V]`: what each token adds to a key when so many tokens follow it in the n-gram."""
        powers = _BASE ** np.arange(self.order, dtype=np.uint64)
        return np.outer(powers, np.arange(1, vocab_size + 1, dtype=np.uint64))


def _distinct_keys(tokens: np.ndarray, lengths: np.ndarray, order: int) -> np.ndarray:
    ids, steps = tokens.astype(np.uint64) + np.uint64(1), np.arange(tokens.shape[1])
    key, parts = np.zeros_like(ids), []
    for extra in range(order):
        key = key * _BASE + np.roll(ids, -extra, axis=1)
        parts.append(np.where(steps + extra < lengths[:, None], key, np.uint64(0)))
    keys = np.sort(np.concatenate(parts, axis=1), axis=1)
    keys[:, 1:][keys[:, 1:] == keys[:, :-1]] = 0
    return keys
