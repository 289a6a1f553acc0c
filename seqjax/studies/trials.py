"""Training one trial of a sweep, and recording how it ended."""

import contextlib
import dataclasses
import functools
import logging
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqjax.errors import Diverged, UsageError, disk_full_error, is_out_of_memory
from seqjax.studies import folder as files
from seqjax.studies.comparability import bases, changed_input, differences
from seqjax.studies.plan import Plan
from seqjax.studies.summaries import FINISHED, Summary, pooled, summary
from seqjax.studies.trial_log import Warnings
from seqjax.studies.trial_store import Entry, TrialStore
from seqjax.training.checkpoints import Checkpoints, Damaged
from seqjax.training.metrics_log import Row
from seqjax.training.migration.results import ask_for_new_scores
from seqjax.training.migration.studies import former_defaults
from seqjax.training.progress_bar import labelled
from seqjax.training.run import OnLog, train
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task

_log = logging.getLogger(__name__)

# A trial is pruned if, from its third validation, three quarters of the finished ones were better by then.
_PERCENTILE, _MIN_FINISHED_TRIALS, _MIN_VALIDATIONS = 75, 3, 3


class _EndOfSweep(UsageError):
    """Ends the sweep, and not just a trial."""


class _TrialPruned(Exception):
    """Ends a trial from inside its training."""


_OUTCOMES: dict[type, str] = {_TrialPruned: "pruned", Diverged: "diverged"}


@dataclasses.dataclass(frozen=True, eq=False)
class Trials:
    plan: Plan
    store: TrialStore
    warnings: Warnings = dataclasses.field(default_factory=Warnings)
    _finished: dict[int, list[Summary]] = dataclasses.field(default_factory=dict)
    # The inputs that have been repeated, and the runs that this worker made.
    _checked: set[str | Path] = dataclasses.field(default_factory=set)

    def with_plan(self, plan: Plan) -> "Trials":
        finished = self._finished if plan.config.seeds == self.plan.config.seeds else {}
        return dataclasses.replace(self, plan=plan, _finished=finished)

    def stored_flags(self) -> dict[str, Any]:
        """The sweep's definition, which a later command may have grown."""
        stored = files.definition(self.store.folder.path)
        return stored["flags"] if stored else self.plan.flags()

    def paths(self, entry: Entry) -> list[Path]:
        names = (files.run_name(entry["number"], seed) for seed in self.plan.config.seeds)
        return [self.store.folder.path / name for name in names]

    def settings(self, entry: Entry) -> dict[str, Any]:
        """But for the seed. A sweep keeps the defaults that it began with."""
        found = self.readable(entries := self.store.entries())
        runs = [(entries[number - 1]["settings"], run.record) for number in found for run in found[number]]
        for own in self.paths(entry):
            with contextlib.suppress(UsageError):  # It has not begun, or training says what is wrong with it.
                runs = [(entry["settings"], RunDirectory(own).existing_record()), *runs]
        given = self.plan.settings_at(entry["settings"])
        former = former_defaults(entry["settings"], runs)
        return given | {name: value for name, value in former.items() if given.get(name) is None}

    def finished_runs(self, entry: Entry) -> list[Summary]:
        """Raises `UsageError` unless they are all there, and whole."""
        if entry["number"] not in self._finished:
            runs = [summary(path, self.plan.metric) for path in self.paths(entry)]
            for run in runs:
                if run.status != FINISHED or run.score("valid", self.plan.metric) is None:
                    raise UsageError(f"{run.path / 'result.json'} is missing, or has no {self.plan.metric}")
                Checkpoints(run.path).require_scored()
            self._finished[entry["number"]] = pooled(runs)
        return self._finished[entry["number"]]

    def readable(self, entries: Sequence[Entry]) -> dict[int, list[Summary]]:
        """The runs of each finished trial that still has them."""
        found = {}
        for entry in (entry for entry in entries if entry["outcome"] == FINISHED):
            try:
                found[entry["number"]] = self.finished_runs(entry)
            except UsageError:
                continue
        return found

    def check_inputs(self, entries: Sequence[Entry]) -> None:
        """Repeats the command of a finished run, which refuses other data, starting weights or code.

        One run stands for all that read the same, but each with an outdated score is repeated. The caller
        holds the sweep's lock.
        """
        for number, runs in self.readable(entries).items():
            for seed, run in zip(self.plan.config.seeds, runs, strict=True):
                if self._asks_for_new_scores(run.path) or self._checked.isdisjoint({run.path, _inputs(run)}):
                    self._repeat(entries[number - 1], seed, run)

    def run(self, entry: Entry) -> Entry:
        """Whatever goes wrong with this trial alone is its outcome."""
        try:
            mean = self._train(entry)
        except (Exception, SystemExit) as error:
            # A full disk is no fault of these settings, which might yet win.
            if isinstance(error, _EndOfSweep) or disk_full_error(error):
                raise
            if not _is_known(error):
                with self.warnings.alone():
                    _log.error("A trial raised %s", cause(error), exc_info=True)
            return self.store.record(entry, _OUTCOMES.get(type(error), "failed"), message=cause(error))
        with self.store.lock:
            if {*(seeds := self.stored_flags()["seeds"])} <= {*self.plan.config.seeds}:
                return self.store.record(entry, FINISHED, valid=mean)
        return self.with_plan(self.plan.with_seeds(seeds)).run(entry)

    def _train_run(self, settings: dict[str, Any], path: Path, on_log: OnLog = None) -> dict[str, Any]:
        with self.warnings.alone(), labelled(path.name):
            return train(self.plan.task_with(settings), path, on_log=on_log)

    def _repeat(self, entry: Entry, seed: int, run: Summary) -> None:
        if not self.plan.space.holds(entry["settings"]):
            return  # It is a later command's, and may name code that this one does not.
        _log.info("Checking that trial %d would still read the same.", number := entry["number"])
        try:
            self._train_run(self.settings(entry) | {"seed": seed}, run.path)
        except (Damaged, Diverged):
            return  # No fault of the inputs.
        except UsageError as error:
            raise _EndOfSweep(
                f"the sweep cannot go on, since trial {number} does not repeat: {error}"
            ) from error
        finally:
            self._finished.pop(number, None)
        self._checked.add(_inputs(run))

    def _asks_for_new_scores(self, path: Path) -> bool:
        """No metric of a user's task has been corrected, whatever its name."""
        return not self.plan.naming and ask_for_new_scores(RunDirectory(path), self.plan.metric)

    def _train(self, entry: Entry) -> float:
        plan, paths, values = self.plan, self.paths(entry), []
        metric, settings = plan.metric, self.settings(entry)
        # Finished runs come first. They refuse inputs that have changed, and their trial is past pruning.
        runs = sorted(
            zip(plan.config.seeds, paths, strict=True), key=lambda run: not (run[1] / "result.json").exists()
        )
        for seed, path in runs:
            self._asks_for_new_scores(path)
            on_log = functools.partial(self._watch, path) if path == runs[0][1] else None
            # A loser's weights may have been deleted, and its score stands.
            result = None if Checkpoints(path).steps() else RunDirectory(path).result()
            scores = (result or self._train_run(settings | {"seed": seed}, path, on_log))["valid"]
            self._checked.add(path)
            self._check_unchanged(summary(path, metric), seed)
            self._check_metric([name for name, value in scores.items() if not isinstance(value, str)])
            if scores[metric] is None:
                raise Diverged(f"its {metric} is not finite")
            values.append(scores[metric])
        self._finished.pop(entry["number"], None)
        if unlike := differences(bases(pooled([summary(path, metric) for path in paths]), metric)):
            raise UsageError(
                f"its seeds differ in their {', '.join(unlike)}, so they have no mean. "
                f"Delete {self.store.folder.path / files.trial_name(entry['number'])}-* to train them anew"
            )
        return statistics.fmean(values)

    def _watch(self, path: Path, row: Row) -> None:
        kind = self.plan.kind
        # Otherwise the final scores may hold more than a validation.
        if "valid_loss" in row and kind.score is Task.score and kind.validate is Task.validate:
            self._check_metric([name.removeprefix("valid_") for name in row if name.startswith("valid_")])
        if self.plan.config.prune:
            self._prune(path, row)

    def _check_metric(self, names: Collection[str]) -> None:
        """If another trial had it, only this one fails."""
        if self.plan.metric not in names:
            error = UsageError if self.readable(self.store.entries()) else _EndOfSweep
            raise error(f"--metric={self.plan.metric}: expected one of {', '.join(names)}")

    def _prune(self, path: Path, row: Row) -> None:
        metric = self.plan.metric
        if row.get(f"valid_{metric}") is None:
            return

        def curve(run: Summary) -> list[float]:
            values = [each.get(f"valid_{metric}") for each in run.rows if each["step"]]
            return [*map(run.sort_key(metric), (value for value in values if value is not None))]

        own = summary(path, metric)
        if (count := len(curve(own))) < _MIN_VALIDATIONS or row["step"] >= own.settings["steps"]:
            return
        # A log does not say how its figures are defined, which may depend on what the run has pinned.
        firsts = [runs[0] for runs in self.readable(self.store.entries()).values()]
        others = [run for run in firsts if run.record["pinned"] == own.record["pinned"]]
        basis, *theirs = bases([own, *(run.so_far() for run in others)], metric)
        finished_curves = [curve(run) for run, each in zip(others, theirs, strict=True) if each == basis]
        by_then = [other[count - 1] for other in finished_curves if len(other) >= count]
        if (
            len(finished_curves) >= _MIN_FINISHED_TRIALS
            and by_then
            and min(curve(own)) > np.percentile(by_then, _PERCENTILE)
        ):
            raise _TrialPruned(f"behind the others at step {row['step']:,}")

    def _check_unchanged(self, run: Summary, seed: int) -> None:
        """For a change while the worker runs, which `check_inputs` was too early to see."""
        ours, place = run.record["data_files"], self.plan.config.seeds.index(seed)
        finished = {number: runs[place] for number, runs in self.readable(self.store.entries()).items()}
        for earlier in finished.values():
            theirs = earlier.record["data_files"]
            has_other_data = any(ours[path] != theirs[path] for path in ours.keys() & theirs.keys())
            has_other_data |= not self.plan.varies_data and {*ours.values()} != {*theirs.values()}
            if what := "the data" if has_other_data else changed_input(earlier, run):
                raise _EndOfSweep(
                    f"{what} has changed since {earlier.path.name}, so the trials do not compare. "
                    f"Restore it and delete {run.path}, or give a new --workdir"
                )
        if not self.plan.naming:
            return
        # Any setting may change what a user's task reads or computes, so only a repetition tells.
        with self.store.lock:
            self.check_inputs(entries := self.store.entries())
            if finished and all(each.record["data_sha256"] != run.data for each in finished.values()):
                self._repeat(entries[max(finished) - 1], seed, finished[max(finished)])


def cause(error: BaseException) -> str:
    return (str(error) or "out of memory") if _is_known(error) else f"{type(error).__name__}: {error}"


def _is_known(error: BaseException) -> bool:
    return isinstance(error, _TrialPruned | Diverged | UsageError) or is_out_of_memory(error)


def _inputs(run: Summary) -> str:
    """What the run read, and what may have changed since."""
    cell = [run.settings.get(name) for name in ("cell", "cell_options") if run.record.get("cell_outputs")]
    # A choice, or a weight of 0, may leave part of a task's code out.
    branches = [bool(x) if isinstance(x, int | float) else x for x in run.settings.values() if run.entry]
    source = run.settings.get("init_from"), run.record.get("source")
    return repr((run.record["data_sha256"], source, cell, branches))
