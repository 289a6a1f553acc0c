"""Hyperparameter search over a task's settings."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from seqjax.errors import UsageError
from seqjax.studies import folder as files
from seqjax.studies.plan import Plan, SweepConfig
from seqjax.studies.space import Range
from seqjax.studies.trial_store import TrialStore
from seqjax.studies.trials import Trials
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task

_log = logging.getLogger(__name__)


def sweep(
    command: str | Task | type[Task],
    settings: Mapping[str, Any],
    vary: Mapping[str, Range | Sequence[Any]],
    config: SweepConfig | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Runs trials of `command` until none is left, beside any other workers, and returns the result.

    `command` is a training command's name, or a subclass of `Task`, or an instance of one.
    `settings` hold for every trial, and `vary` gives the values of others. Until the last trial has ended,
    the result has no "best". Nor has it if the trials cannot be compared: each of its "groups" then has one.
    """
    from seqjax.studies.worker import work  # Needs Optuna, which a report does not.

    folder = RunDirectory.named_by_time("sweep") if workdir is None else RunDirectory(workdir)
    config, begun = config or SweepConfig(), files.has_runs(folder.path) and files.definition(folder.path)
    # The default search depends on --trials, which may be raised.
    plan = Plan.of(
        command, settings, vary, config.or_else(search=begun["flags"]["search"]) if begun else config
    )
    files.make(folder)
    with (store := TrialStore(folder)).lock:
        stored, entries = files.definition(folder.path), store.entries()
        if changes := stored and files.differences(stored, plan.flags()):
            has_scores = any(entry["outcome"] in ("finished", "pruned") for entry in entries)
            only_the_metric = [*changes] == ["metric"] and not has_scores
            if (files.has_runs(folder.path) and not only_the_metric) or store.has_workers():
                raise UsageError(
                    f"cannot resume the sweep in {folder.path}: {'; '.join(changes.values())}. "
                    "Repeat its flags, or give a new --workdir"
                )
            entries = entries if only_the_metric else []
        # The user's flags decide what is trained, and so what is imported. The folder does not.
        if strays := [entry["number"] for entry in entries if not plan.space.holds(entry["settings"])]:
            raise UsageError(
                f"{folder.path / files.TRIALS_FILE} is damaged: trial {strays[0]} has settings that this "
                "sweep does not try. Restore it, or give a new --workdir"
            )
        (trials := Trials(plan, store)).check_inputs(entries)
        files.define(folder, plan.flags())
        store.write(entries)
    _log.info("A sweep of up to %d trials in %s.", plan.config.trials, folder.path)
    return work(trials)
