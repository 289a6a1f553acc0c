"""Schedules that depend on validation: reduce-on-plateau, and the start of weight averaging (NT-ASGD)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from seqjax.training.config import MAX_STEPS, TrainingConfig


class ScheduleState(NamedTuple):
    lr_scale: ArrayLike
    average_start: ArrayLike  # The weights after each later step are averaged.


def schedule_state(config: TrainingConfig, history: Sequence[float]) -> ScheduleState:
    """A function of the selection metric at each regular validation, which is all that a resume keeps."""
    cuts = _plateaus(history, config.plateau_patience) if config.schedule == "plateau" else 0
    start = MAX_STEPS if config.average_start is None else config.average_start
    if config.averaging == "nonmonotone" and (count := _nt_asgd_trigger(history, config.average_patience)):
        assert config.eval_every
        start = count * config.eval_every
    return ScheduleState(np.float32(config.decay_factor**cuts), np.int32(start))


def _plateaus(history: Sequence[float], patience: int) -> int:
    best, waited, cuts = np.inf, 0, 0
    for selection_metric in history:
        best, waited = (selection_metric, 0) if selection_metric < best else (best, waited + 1)
        if waited == patience:
            waited, cuts = 0, cuts + 1
    return cuts


def _nt_asgd_trigger(history: Sequence[float], patience: int) -> int | None:
    """The validations up to the first that is worse than one from more than `patience` validations before.

    This is NT-ASGD's non-monotone trigger, of Merity, Keskar and Socher (2018).
    """
    best = np.inf
    for index in range(patience + 1, len(history)):
        best = min(best, history[index - patience - 1])
        if history[index] > best:
            return index + 1
    return None
