"""A task's figures, and which way each is better."""

import logging
import math
import numbers
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from seqjax.errors import UsageError, described

Metrics: TypeAlias = dict[str, float]

_log = logging.getLogger(__name__)

_HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "precision", "recall", "bleu", "chrf", "auc", "r2", "pearson"}


def is_maximized(name: str, declared: Collection[str] = ()) -> bool:
    """As the task declares, or else by the words of its name."""
    words = {*re.split(r"[\W_]+", name.lower())}
    return name in declared or bool(words & _HIGHER_IS_BETTER and not words & {"loss", "error", "penalty"})


def warn_if_undefined(metrics: Metrics, where: object) -> None:
    if math.isnan(metrics["loss"]):
        _log.warning("The loss on %s is NaN. Look there for NaN, or for an index out of range.", where)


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
