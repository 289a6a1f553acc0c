"""A sweep's trials, in an Optuna journal that workers share. The only module that imports Optuna.

A worker holds a lock on its trial, and a lock dies with its process. So a trial that is running and not
locked has lost its worker, and the next one to look takes it over.
"""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from seqjax.errors import UsageError
from seqjax.studies.space import Space

try:
    import optuna
    from optuna.storages.journal import JournalFileBackend
    from optuna.trial import TrialState
except ModuleNotFoundError as error:
    raise UsageError("a sweep needs Optuna, which seqjax's sweep extra brings: pip install optuna") from error

JOURNAL_FILE = "journal.log"

_STUDY = "sweep"
_MOST_REPEATED_DRAWS = 100
_RANDOM_TRIALS_FIRST = 6
# A trial is hopeless if, from its third validation, three quarters of the finished ones were better by then.
_PRUNER = optuna.pruners.PercentilePruner(75.0, n_startup_trials=3, n_warmup_steps=3)


@dataclasses.dataclass(frozen=True)
class Trial:
    number: int
    settings: dict[str, Any]
    handle: Any
    lock: Any


class Ledger:
    """Lower values are better. `lock` is the whole sweep's, and may be taken again by its holder."""

    def __init__(self, folder: Path, lock: Any, space: Space, search: str, seed: int) -> None:
        self._folder, self._lock, self._space, self._search, self._seed = folder, lock, space, search, seed
        with self._locked():
            self._storage = optuna.storages.JournalStorage(
                JournalFileBackend(str(folder / JOURNAL_FILE), lock)
            )
            if not self._storage.get_all_studies():
                verbosity = optuna.logging.get_verbosity()
                optuna.logging.set_verbosity(optuna.logging.WARNING)
                self._storage.create_new_study([optuna.study.StudyDirection.MINIMIZE], _STUDY)
                optuna.logging.set_verbosity(verbosity)
            self._study = optuna.load_study(study_name=_STUDY, storage=self._storage, pruner=_PRUNER)

    def entries(self) -> list[dict[str, Any]]:
        """Each trial's number, settings and outcome, and any value or message."""
        with self._locked():
            trials = [trial for trial in self._study.trials if "plan" in trial.user_attrs]
        unfinished = {"outcome": "unfinished"}
        return [t.user_attrs["plan"] | (t.user_attrs.get("end") or unfinished) for t in trials]

    def take(self, most: int, skipping: Collection[int]) -> Trial | None:
        """A trial that has lost its worker or, if there are fewer than `most`, a new one."""
        with self._locked():
            for frozen in self._study.get_trials(states=[TrialState.RUNNING]):
                if (plan := frozen.user_attrs.get("plan")) is None:
                    self._study.tell(
                        frozen.number, state=TrialState.FAIL
                    )  # Its worker died while drawing it.
                elif plan["number"] not in skipping and (trial := self._hold(plan, self._reopen(frozen))):
                    trial.handle.set_user_attr("end", None)
                    return trial
            tried = [entry["settings"] for entry in self.entries()]
            for attempt in range(_MOST_REPEATED_DRAWS if len(tried) < min(most, self._space.size) else 0):
                handle = self._ask(len(tried), attempt)
                if (settings := self._space.draw(handle)) not in tried:
                    handle.set_user_attr("plan", plan := {"number": len(tried) + 1, "settings": settings})
                    return self._hold(plan, handle)
                self._study.tell(handle, state=TrialState.FAIL)
        return None

    def is_hopeless(self, trial: Trial, validations: int, value: float) -> bool:
        with self._locked():
            if validations not in self._study.trials[trial.handle.number].intermediate_values:
                trial.handle.report(value, validations)
            return bool(trial.handle.should_prune())

    def end(self, trial: Trial, outcome: str, value: float | None = None, **details: Any) -> None:
        """A trial that "failed" stays open, to be tried again by the next worker to start."""
        with self._locked():
            trial.handle.set_user_attr("end", {"outcome": outcome, **details})
            if outcome == "finished":
                self._study.tell(trial.handle, value)
            elif outcome != "failed":
                # The search learns from a pruned trial, and would ignore a diverged one if that failed.
                self._study.tell(trial.handle, state=TrialState.PRUNED)
            trial.lock.release()

    def _ask(self, count: int, attempt: int) -> Any:
        # A seed for each draw, so that a worker that starts again does not repeat its draws.
        seed = int(np.random.SeedSequence([self._seed, count, attempt]).generate_state(1)[0])
        if self._search == "grid" and not self._study.get_trials(states=[TrialState.WAITING]):
            self._study.enqueue_trial(self._space.grid_point(count))
        if self._search == "tpe" and attempt < 3:
            self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS_FIRST, seed=seed)
        else:
            self._study.sampler = optuna.samplers.RandomSampler(seed)
        return self._study.ask()

    def _reopen(self, frozen: Any) -> Any:
        study = self._storage.get_study_id_from_name(_STUDY)
        return optuna.Trial(
            self._study, self._storage.get_trial_id_from_study_id_trial_number(study, frozen.number)
        )

    def _hold(self, plan: dict[str, Any], handle: Any) -> Trial | None:
        lock = filelock.FileLock(self._folder / f".trial-{plan['number']}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return None
        return Trial(plan["number"], plan["settings"], handle, lock)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            # Optuna would append to a torn last line, and could then read nothing after it.
            if (journal := self._folder / JOURNAL_FILE).exists() and (text := journal.read_bytes())[
                -1:
            ] != b"\n":
                os.truncate(journal, text.rfind(b"\n") + 1)
            yield


def has_workers(folder: Path) -> bool:
    try:
        for path in folder.glob(".trial-*.lock"):
            filelock.FileLock(path).acquire(blocking=False).lock.release()
    except filelock.Timeout:
        return True
    return False
