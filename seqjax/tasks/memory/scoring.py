"""What scoring a memory problem needs besides its predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from seqjax.training.metrics import Metrics
from seqjax.training.splits import in_batches, take

_BATCHES_AT_ONCE = 8


def in_parts(split: Any, batch_size: int) -> Iterator[Any]:
    """A whole split's logits over a large vocabulary would fill the memory."""
    return (take(split, rows) for rows in in_batches(split, _BATCHES_AT_ONCE * batch_size))


def accuracy_by_length(is_right: np.ndarray, lengths: np.ndarray) -> Metrics:
    """Where lengths differ: for those up to each power of two, named by their shortest and longest."""
    bins, found = np.ceil(np.log2(lengths)), {}
    for rows in (bins == each for each in np.unique(bins) if np.ptp(lengths)):
        found[f"accuracy_{lengths[rows].min()}_to_{lengths[rows].max()}"] = float(is_right[rows].mean())
    return found
