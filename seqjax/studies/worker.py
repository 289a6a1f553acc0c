"""One worker of a sweep: which trial it takes next, and what becomes of a trial whose worker died.

A trial's "deaths" count its workers that died since it last got further. It is raised before the trial runs,
and lowered if the worker lives to do so.
"""

import contextlib
import glob
import logging
import os
import time
from typing import Any

import jax

from seqjax.errors import Interrupted, UsageError
from seqjax.studies import folder as files
from seqjax.studies import growth, search, winners
from seqjax.studies.isolation import run_in_subprocess
from seqjax.studies.summaries import UNFINISHED
from seqjax.studies.trial_log import log_trial
from seqjax.studies.trial_store import Entry
from seqjax.studies.trials import Trials
from seqjax.training import task_settings
from seqjax.training.locks import Lock
from seqjax.training.metrics_log import logged_rows
from seqjax.training.run_directory import RunDirectory
from seqjax.training.signals import raising_on_preemption

_log = logging.getLogger(__name__)

# Where a lack of memory kills the whole job, only repetition tells it from preemption.
_MAX_DEATHS = 3
_SAME_FAILURES_TO_STOP = 3


def work(trials: Trials) -> dict[str, Any]:
    """Runs trials until none is left to take, and returns the sweep's result."""
    store, faults = trials.store, list[str | None]()
    to_retry = {entry["number"] for entry in store.entries() if entry["outcome"] == "failed"}
    has_waited = False
    while True:
        with store.lock:
            # If the sweep has grown, this worker takes its seeds, and only trials that its own flags give.
            flags = trials.stored_flags()
            trials = trials.with_plan(trials.plan.with_seeds(flags["seeds"]))
            taken = _take(trials, to_retry) if growth.has_same_points(trials.plan.flags(), flags) else None
            if taken is None and has_waited:
                if flags != trials.plan.flags():
                    _log.info("The sweep has grown, and this command does not give its further trials.")
                    trials = trials.with_plan(trials.plan.grown_to(flags))
                return winners.conclude(trials)
            if taken:
                files.withdraw_result(store.folder.path)
        has_waited = taken is None
        if taken is None:
            store.has_workers()  # One that died on another machine keeps its trial until its lease ends.
            continue
        entry, lock = taken
        to_retry.discard(entry["number"])
        started = time.monotonic()
        try:
            ended = _attempt(trials, entry)
        except Interrupted as stop:
            where = f"The same command with --workdir={store.folder.path} resumes."
            raise Interrupted(f"Stopped in trial {entry['number']}. {where}", stop.signal_number) from stop
        finally:
            lock.release()
            jax.clear_caches()
        log_trial(ended, trials.plan.config.trials or 1, trials.plan.metric, time.monotonic() - started)
        faults.append(ended.get("message"))
        # A missing file would use up every trial of a search.
        alike = faults[-_SAME_FAILURES_TO_STOP:] == [fault := faults[-1]] * _SAME_FAILURES_TO_STOP
        if fault and alike and any(path in fault for path in _missing_data(trials)):
            raise UsageError(f"{_SAME_FAILURES_TO_STOP} trials in a row failed alike: {fault}")


def _take(trials: Trials, to_retry: set[int]) -> tuple[Entry, Lock] | None:
    """A trial that has lost its worker, or else a new one, or else one that failed; and its lock."""
    store, config, space = trials.store, trials.plan.config, trials.plan.space
    number = len(stored := store.entries()) + 1
    entries = [entry for entry in stored if space.holds(entry["settings"])]
    if any(entry["settings"].keys() != space.axes.keys() for entry in stored):
        return None  # A command was killed as it added an axis.
    for entry in entries:
        if entry["outcome"] == UNFINISHED and (lock := store.hold(entry["number"])):
            return entry, lock
    if len(entries if config.search == "grid" else stored) < (config.trials or 1):
        ranks = winners.ranks(trials, entries) if config.search == "tpe" else {}
        settings = search.draw(space, str(config.search), config.search_seed, entries, ranks)
        if settings is not None and (lock := store.hold(number)):
            return store.record({"number": number, "settings": settings}, UNFINISHED), lock
    for entry in entries:
        if (
            entry["number"] in to_retry
            and entry["outcome"] == "failed"
            and (lock := store.hold(entry["number"]))
        ):
            return store.record(entry, UNFINISHED, **_history(entry)), lock
    return None


def _attempt(trials: Trials, entry: Entry) -> Entry:
    store, number, history = trials.store, entry["number"], _history(entry)
    steps = (
        max((row["step"] for row in logged_rows(RunDirectory(p))), default=0) for p in trials.paths(entry)
    )
    if (reached := sum(steps)) > history["reached"]:
        history = {"deaths": min(history["deaths"], 1), "reached": reached}

    def killed(how: str, deaths: int) -> Entry:
        message = f"{how}, perhaps for lack of memory"
        return store.record(entry, "failed", message=message, **history | {"deaths": deaths})

    if history["deaths"] >= _MAX_DEATHS:
        return killed(f"it was killed {_MAX_DEATHS} times without getting further", _MAX_DEATHS - 1)
    with raising_on_preemption():  # So that one outside the training loop is no death.
        try:
            if history["deaths"]:
                store.record(entry, UNFINISHED, **history | {"deaths": history["deaths"] + 1})
                _log.info("The last worker of trial %d died, so it goes on in a process of its own.", number)
                if how := run_in_subprocess(trials, entry):
                    return killed(f"its process {how}", 1)
                # It may have failed only for want of this process's device, or of a notebook's classes.
                if (ended := store.entries()[number - 1])["outcome"] not in (UNFINISHED, "failed"):
                    return ended
            store.record(entry, UNFINISHED, **history | {"deaths": history["deaths"] + 1})
            return trials.run(entry)
        except BaseException:
            with contextlib.suppress(OSError), store.lock:
                if store.entries()[number - 1]["outcome"] == UNFINISHED:
                    store.record(entry, UNFINISHED, **history)
            raise


def _history(entry: Entry) -> dict[str, int]:
    return {name: entry.get(name, 0) for name in ("deaths", "reached")}


def _missing_data(trials: Trials) -> list[str]:
    """Of the files that every trial reads."""
    plan = trials.plan
    given = [(item, plan.settings.get(item.name)) for item in task_settings.declarations(plan.kind)]
    paths = [path for item, x in given if item.spec.is_path and x for path in (x if item.is_list else [x])]
    return [path for path in paths if not (os.path.exists(path) or glob.glob(path, recursive=True))]  # noqa: PTH110, PTH207
