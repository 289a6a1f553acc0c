"""A task's figures, and which way each is better."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from seqjax.errors import UsageError, described

Metrics: TypeAlias = dict[str, float]

_HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "precision", "recall", "bleu", "chrf", "auc", "r2", "pearson"}


def is_maximized(name: str, declared: Collection[str] = ()) -> bool:
    """By the task's word, or else by the last word of its name."""
    return name in declared or name.rpartition("_")[2] in _HIGHER_IS_BETTER


def checked_metrics(found: Any, method: str) -> Metrics:
    """As Python's numbers. A text, such as a metric's signature, stays."""
    if not (isinstance(found, Mapping) and "loss" in found):
        raise UsageError(f'{method} returned {described(found)}; expected a dict of numbers with a "loss"')
    metrics: dict[str, Any] = {}
    for name, value in found.items():
        metrics[name] = np.asarray(value).item() if getattr(value, "shape", None) == () else value
        if not isinstance(metrics[name], numbers.Real | str):
            raise UsageError(f"{method} returned {described(value)} as {name!r}; expected one number")
    return metrics
