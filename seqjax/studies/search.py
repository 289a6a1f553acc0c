"""The settings of a sweep's next trial. The only module that imports Optuna."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from seqjax.errors import require
from seqjax.studies.space import Range, Space
from seqjax.studies.trial_store import Entry

require("optuna", "A sweep")

import optuna  # noqa: E402
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution  # noqa: E402
from optuna.trial import TrialState  # noqa: E402

_MAX_REPEATED_DRAWS = 100
STARTUP_TRIALS = 6


def draw(
    space: Space, search: str, seed: int, entries: Sequence[Entry], ranks: Mapping[int, float]
) -> dict[str, Any] | None:
    """Settings that no entry has, if any are found. `ranks` are of finished trials, and lower is better."""
    tried = [entry["settings"] for entry in entries]
    if search == "grid":
        return next(space.untried(tried), None)
    distributions = {name: _distribution(axis) for name, axis in space.axes.items()}
    with _quietly():
        study = optuna.create_study()
    if search == "tpe":
        study.add_trials(_as_trial(entry, ranks.get(entry["number"]), distributions) for entry in entries)
    for attempt in range(_MAX_REPEATED_DRAWS):
        # A seed for each draw, so that a worker that starts again does not repeat its draws.
        own_seed = int(np.random.SeedSequence([seed, len(entries), attempt]).generate_state(1)[0])
        if search == "tpe" and attempt < 3:
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=own_seed)
        else:
            study.sampler = optuna.samplers.RandomSampler(own_seed)
        trial = study.ask(distributions)
        settings = {name: _as_setting(axis, trial.params[name]) for name, axis in space.axes.items()}
        if settings not in tried:
            return settings
        study.tell(trial, state=TrialState.FAIL)
    return None


def _distribution(axis: Range | list[Any]) -> Any:
    if not isinstance(axis, Range):
        return CategoricalDistribution([*map(json.dumps, axis)])
    return (IntDistribution if isinstance(axis.low, int) else FloatDistribution)(
        axis.low, axis.high, axis.log
    )


def _as_setting(axis: Range | list[Any], value: Any) -> Any:
    """To three significant digits, where it is not whole."""
    if not isinstance(axis, Range):
        return json.loads(value)
    return value if isinstance(value, int) else min(max(float(f"{value:.3g}"), axis.low), axis.high)


def _as_trial(entry: Entry, rank: float | None, distributions: dict[str, Any]) -> Any:
    params = {
        name: json.dumps(value) if isinstance(distributions[name], CategoricalDistribution) else value
        for name, value in entry["settings"].items()
    }
    # The search avoids what is like a pruned trial, and would ignore one that failed.
    without_score = TrialState.RUNNING if entry["outcome"] == "unfinished" else TrialState.PRUNED
    state = without_score if rank is None else TrialState.COMPLETE
    return optuna.trial.create_trial(state=state, value=rank, params=params, distributions=distributions)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
