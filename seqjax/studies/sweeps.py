"""Searching over a training command's settings."""

import logging
import math
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from seqjax.errors import Diverged, Interrupted, UsageError, is_out_of_memory
from seqjax.settings import as_flag
from seqjax.strict_json import to_json
from seqjax.studies import folder as files
from seqjax.studies.plan import Plan, SweepConfig
from seqjax.studies.space import Range
from seqjax.tasks import task_of
from seqjax.training.metrics_log import Row, logged_rows
from seqjax.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from seqjax.studies.ledger import Ledger, Trial

_log = logging.getLogger(__name__)

_DATA_FLAGS = {"train", "valid", "test", "dataset", "vectors", "hub_model", "encoding"}
_SAME_FAILURES_TO_STOP = 3


class _OtherData(UsageError):
    """Ends the sweep, and not just a trial."""


class _Hopeless(Exception):
    """Ends a trial from inside its training."""


def sweep(
    command: str,
    settings: Mapping[str, Any],
    vary: Mapping[str, Range | Sequence[Any]],
    config: SweepConfig | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Runs trials of `command` until none is left, beside any other workers, and returns the result.

    `settings` hold for every trial, and `vary` gives the values of others. Until the last trial has ended,
    the result has no "best".
    """
    import filelock

    from seqjax.studies.ledger import JOURNAL_FILE, Ledger, has_workers

    folder = RunDirectory.named_by_time("sweep") if workdir is None else RunDirectory(workdir)
    config, begun = config or SweepConfig(), files.has_runs(folder.path) and files.definition(folder.path)
    # The default search depends on --trials, which may be raised.
    plan = Plan.of(
        command, settings, vary, config.or_else(search=begun["flags"]["search"]) if begun else config
    )
    files.make(folder)
    with (lock := filelock.FileLock(folder.path / ".seqjax.lock")):
        stored = files.definition(folder.path)
        if changes := stored and files.differences(stored, plan.flags()):
            only_the_metric = [*changes] == ["metric"] and not files.has_scores(folder.path)
            if (files.has_runs(folder.path) and not only_the_metric) or has_workers(folder.path):
                raise UsageError(
                    f"cannot resume the sweep in {folder.path}: {'; '.join(changes.values())}. "
                    "Repeat its flags, or give a new --workdir"
                )
            (folder.path / JOURNAL_FILE).unlink(missing_ok=True)  # It holds no score.
        files.define(folder, plan.flags())
        ledger = Ledger(folder.path, lock, plan.space, str(plan.config.search), plan.config.search_seed)
    _log.info("A sweep of up to %d trials in %s.", plan.config.trials, folder.path)

    taken: set[int] = set()
    earlier, faults = len(ledger.entries()), list[str | None]()
    while True:
        with lock:
            trial = ledger.take(plan.config.trials or 1, taken)
            folder.write(files.TRIALS_FILE, to_json(ledger.entries(), indent=2))
            if trial is None:
                return _conclude(plan, folder, ledger)
            for name in (files.RESULT_FILE, files.BEST_FILE):
                (folder.path / name).unlink(missing_ok=True)
        taken.add(trial.number)
        try:
            fault = _run_trial(plan, folder, ledger, trial)
        except Interrupted as stop:
            advice = (
                f"Stopped in trial {trial.number}. The same command with --workdir={folder.path} resumes."
            )
            raise Interrupted(advice, stop.signal_number) from stop
        finally:
            trial.lock.release()
            jax.clear_caches()
        # A missing file or device would use up every trial. Only new ones count, so each start gets on.
        faults.append(fault if trial.number > earlier else None)
        if fault and faults[-_SAME_FAILURES_TO_STOP:] == [fault] * _SAME_FAILURES_TO_STOP:
            raise UsageError(f"{_SAME_FAILURES_TO_STOP} trials in a row failed alike: {fault}")


def _run_trial(plan: Plan, folder: RunDirectory, ledger: "Ledger", trial: "Trial") -> str | None:
    """Records the outcome. Returns the message if sound settings failed to train."""
    config = None
    task, metric, values = task_of(plan.command), str(plan.config.metric), []
    runs = {
        seed: RunDirectory(folder.path / files.run_name(trial.number, seed)) for seed in plan.config.seeds
    }
    first = runs[plan.config.seeds[0]]
    _log.info("Trial %d: %s", trial.number, " ".join(as_flag(*item) for item in trial.settings.items()))

    def watch(row: Row) -> None:
        if (value := row.get(f"valid_{metric}")) is not None:
            validations = sum("valid_loss" in earlier for earlier in logged_rows(first))
            hopeless = ledger.is_hopeless(trial, validations, files.badness(metric, value))
            if hopeless and row["step"] < first.existing_record()["settings"]["steps"]:
                raise _Hopeless(f"behind the others at step {row['step']:,}")

    try:
        for seed, run in runs.items():
            config = task.Config.from_flags(plan.settings | trial.settings | {"seed": seed})
            scores = task.train(
                config, run.path, on_log=watch if plan.config.prune and run is first else None
            )
            _check_data(plan, folder, run)
            if metric not in scores["valid"]:
                raise UsageError(f"--metric={metric}: expected one of {', '.join(scores['valid'])}")
            if scores["valid"][metric] is None:
                raise Diverged(f"its {metric} is not finite")
            values.append(scores["valid"][metric])
    except (_Hopeless, Diverged, UsageError, MemoryError, jax.errors.JaxRuntimeError) as error:
        is_a_crash = isinstance(error, jax.errors.JaxRuntimeError) and not is_out_of_memory(error)
        if is_a_crash or isinstance(error, _OtherData):
            raise
        outcome = {_Hopeless: "pruned", Diverged: "diverged"}.get(type(error), "failed")
        _log.warning("Trial %d %s: %s", trial.number, outcome, error)
        ledger.end(trial, outcome, message=str(error) or "out of memory")
        return str(error) if config and outcome == "failed" else None
    mean = statistics.fmean(values)
    _log.info("Trial %d finished, with validation %s %.5g.", trial.number, metric, mean)
    ledger.end(trial, "finished", files.badness(metric, mean), valid=mean)
    return None


def _check_data(plan: Plan, folder: RunDirectory, run: RunDirectory) -> None:
    first = RunDirectory(min(folder.path.glob("trial-*/run.json")).parent)
    theirs, ours = (each.existing_record().get("data_files") for each in (first, run))
    if theirs != ours and _DATA_FLAGS.isdisjoint(plan.space.describe()):
        raise _OtherData(
            f"the data has changed since {first.path.name}, so the trials do not compare. "
            f"Restore it and delete {run.path}, or give a new --workdir"
        )


def _conclude(plan: Plan, folder: RunDirectory, ledger: "Ledger") -> dict[str, Any]:
    entries, metric = ledger.entries(), str(plan.config.metric)
    result: dict[str, Any] = {
        "metric": metric,
        "trials": dict(Counter(entry["outcome"] for entry in entries)),
    }
    if "unfinished" in result["trials"]:
        _log.info("No trial is left to start. The last worker to finish names the best.")
        return result
    if not (finished := [entry for entry in entries if entry["outcome"] == "finished"]):
        kind = Diverged if entries[0]["outcome"] == "diverged" else UsageError
        raise kind(f"no trial finished. The first {entries[0]['outcome']}: {entries[0].get('message')}")
    best = min(finished, key=lambda entry: files.badness(metric, entry["valid"]))
    names = [files.run_name(best["number"], seed) for seed in plan.config.seeds]
    scores = [RunDirectory(folder.path / name).read_json("result.json") for name in names]
    result["best"] = {"trial": best["number"], "settings": best["settings"], "runs": names}
    for split in [split for split in ("valid", "test") if split in scores[0]]:
        result["best"][split] = {
            name: statistics.fmean(math.inf if s[split][name] is None else s[split][name] for s in scores)
            for name in scores[0][split]
        }
    flags = plan.settings | best["settings"] | {"seed": plan.config.seeds[0]}
    header = f"# For {plan.command}: trial {best['number']}, with validation {metric} {best['valid']:.5g}."
    folder.write(files.BEST_FILE, "\n".join([header, *(as_flag(*item) for item in flags.items()), ""]))
    folder.write(files.RESULT_FILE, to_json(result, indent=2))
    _log.info("Trial %d is the best. Its settings are in %s.", best["number"], folder.path / files.BEST_FILE)
    return folder.read_json(files.RESULT_FILE)
