"""Holding rows out."""

from collections.abc import Hashable, Sequence

import numpy as np


def stratified_tenth(labels: np.ndarray) -> np.ndarray:
    """Marks a tenth of the rows, shared among the classes by size. It never takes a class's last row.

    The choice is the same for every seed, so that runs can be compared.
    """
    # This generator's stream is frozen, which the newer ones' is not.
    order = np.random.RandomState(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    size, rank = counts[labels[order]], np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    claim = np.where(rank < size - 1, (rank + 0.5) / size, np.inf)
    chosen = np.argsort(claim, kind="stable")[: max(1, round(len(labels) / 10))]
    held_out = np.zeros(len(labels), bool)
    held_out[order[chosen[np.isfinite(claim[chosen])]]] = True
    return held_out


def tenth_by_group(keys: Sequence[Hashable]) -> np.ndarray:
    """Marks the rows of a tenth of the distinct keys, and none if there is only one. It needs no seed."""
    ids: dict[Hashable, int] = {}
    groups = np.array([ids.setdefault(key, len(ids)) for key in keys])
    return stratified_tenth(np.zeros(len(ids), int))[groups]
