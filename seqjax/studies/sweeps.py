"""Hyperparameter search over a task's settings."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from seqjax.studies import folder as files
from seqjax.studies import growth
from seqjax.studies.plan import Plan, SweepConfig
from seqjax.studies.space import Axis
from seqjax.studies.trial_store import TrialStore
from seqjax.studies.trials import Trials
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task

_log = logging.getLogger(__name__)


def sweep(
    command: str | Task | type[Task],
    settings: Mapping[str, Any],
    vary: Mapping[str, Axis],
    config: SweepConfig | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Runs trials of `command` until none is left, beside any other workers, and returns the result.

    `command` is a training command's name, or a subclass of `Task`, or an instance of one.
    `settings` hold for every trial, and `vary` gives the values of others. `vary["flagfile"]` gives settings
    that go together, as dicts by name, each of which is laid over `settings`. Until the last trial has ended,
    the result has no "best". Nor has it if the trials cannot be compared: each of its "groups" then has one.
    """
    plan, folder = planned(command, settings, vary, config, workdir)
    from seqjax.studies.worker import work  # Needs Optuna, which the plan asks for and a report does not.

    files.make(folder)
    with (store := TrialStore(folder)).lock:
        stored = files.definition(folder.path)
        entries, seeds = growth.carried_over(folder.path, plan, store.entries(), store.has_workers)
        (trials := Trials(plan.with_seeds(seeds), store)).check_inputs(entries)
        if {*seeds} != {*plan.config.seeds}:
            entries = growth.reopened(entries)
        if stored:
            if stored["flags"] != plan.flags():
                files.withdraw_result(folder.path)
            # First, so that a kill leaves no trial that counts as finished with too few seeds.
            store.write(entries)
        files.define(folder, plan.flags())
    done = sum(entry["outcome"] not in ("unfinished", "failed") for entry in entries)
    ended = f", of which {done} have ended" if done else ""
    _log.info("A sweep of up to %d trials in %s%s.", max(plan.config.trials or 0, done), folder.path, ended)
    if done >= (plan.config.trials or 0) and done < plan.space.size:
        _log.info("To try further settings, raise --trials.")
    return work(trials.with_plan(plan))


def planned(
    command: str | Task | type[Task],
    settings: Mapping[str, Any],
    vary: Mapping[str, Axis],
    config: SweepConfig | None,
    workdir: str | os.PathLike[str] | None,
) -> tuple[Plan, RunDirectory]:
    folder = RunDirectory.named_by_time("sweep") if workdir is None else RunDirectory(workdir)
    begun = files.has_runs(folder.path) and files.definition(folder.path)
    flags = begun["flags"] if begun else None
    return Plan.of(command, settings, vary, config or SweepConfig(), flags), folder
