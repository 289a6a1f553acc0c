"""Searching over a training command's settings."""

import dataclasses
import logging
import math
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from seqjax.errors import Diverged, Interrupted, UsageError, is_out_of_memory
from seqjax.settings import MAX_SEED, Settings, as_flag, setting
from seqjax.strict_json import to_json
from seqjax.studies import folder as files
from seqjax.studies.space import Range, Space
from seqjax.tasks import TRAINING_COMMANDS, task_of
from seqjax.training.metrics_log import Row, logged_rows
from seqjax.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from seqjax.studies.ledger import Ledger, Trial

_log = logging.getLogger(__name__)

MAX_TRIALS = 10_000
_DEFAULT_TRIALS = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(Settings):
    search: str | None = setting(
        None,
        "All combinations, random ones, or Optuna's default. Default: grid, or tpe for a range or --trials.",
        choices=("grid", "random", "tpe"),
    )
    trials: int | None = setting(
        None,
        f"Settings to try. Default: the whole grid, or {_DEFAULT_TRIALS}.",
        at_least=1,
        at_most=MAX_TRIALS,
    )
    seeds: tuple[int, ...] = setting(
        (),
        "Each trial runs with each of these, and scores their mean. Default: --seed.",
        at_least=0,
        at_most=MAX_SEED,
    )
    metric: str | None = setting(
        None, "The validation metric to select by. Default: loss, or bits_per_character if the tokens vary."
    )
    prune: bool = setting(False, "Stop a trial that falls behind three quarters of the finished ones.")
    search_seed: int = setting(0, "Seeds the search.", at_least=0, at_most=MAX_SEED)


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

    plan = _Plan.of(command, settings, vary, config or SweepConfig())
    folder = RunDirectory.named_by_time("sweep") if workdir is None else RunDirectory(workdir)
    files.make(folder)
    with (lock := filelock.FileLock(folder.path / ".seqjax.lock")):
        stored = files.definition(folder.path)
        if changes := stored and files.differences(stored, plan.flags()):
            if any(folder.path.glob("trial-*/run.json")) or has_workers(folder.path):
                raise UsageError(
                    f"cannot resume the sweep in {folder.path}: {'; '.join(changes)}. "
                    "Repeat its flags, or give a new --workdir"
                )
            (folder.path / JOURNAL_FILE).unlink(missing_ok=True)  # Nothing has run, so nothing is lost.
        files.define(folder, plan.flags())
        ledger = Ledger(folder.path, lock, plan.space, str(plan.config.search), plan.config.search_seed)
    _log.info("A sweep of up to %d trials in %s.", plan.config.trials, folder.path)

    taken: set[int] = set()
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
            _run_trial(plan, folder, ledger, trial)
        except Interrupted as stop:
            advice = (
                f"Stopped in trial {trial.number}. The same command with --workdir={folder.path} resumes."
            )
            raise Interrupted(advice, stop.signal_number) from stop
        finally:
            trial.lock.release()
            jax.clear_caches()


@dataclasses.dataclass(frozen=True)
class _Plan:
    command: str
    settings: dict[str, Any]
    space: Space
    config: SweepConfig  # with its defaults filled in

    @classmethod
    def of(
        cls, command: str, settings: Mapping[str, Any], vary: Mapping[str, Any], config: SweepConfig
    ) -> "_Plan":
        if command not in TRAINING_COMMANDS:
            raise UsageError(
                f"{command!r} is no training command; expected one of {', '.join(TRAINING_COMMANDS)}"
            )
        task = task_of(command)
        declared = {item.name: item for item in task.Config.declarations()}
        if unknown := (settings.keys() | vary.keys()) - declared.keys():
            raise UsageError(f"{command} has no setting {min(unknown)!r}")
        if not vary and len(config.seeds) < 2:
            raise UsageError("nothing varies. Give values, as in --vary_cell=gru,lstm, or several --seeds")
        displaced = {other for name in vary for other in (name, *declared[name].spec.excludes)}
        fixed = {name: declared[name].checked(settings[name]) for name in settings if name not in displaced}
        space, seed = Space(vary, declared), fixed.pop("seed", 0)
        tokens_vary = "bits_per_character" in task.METRICS and vary.keys() & {"tokenizer", "vocab_size"}
        config = dataclasses.replace(config, seeds=tuple(dict.fromkeys(config.seeds or [seed]))).or_else(
            search="grid" if space.is_grid and (config.trials or math.inf) >= space.size else "tpe",
            metric="bits_per_character" if tokens_vary else "loss",
        )
        if config.metric not in task.METRICS:
            raise UsageError(f"--metric={config.metric}: expected one of {', '.join(task.METRICS)}")
        if config.search == "grid" and not space.is_grid:
            raise UsageError("--search=grid needs lists of values, and no range")
        trials = min(
            config.trials or (space.size if config.search == "grid" else _DEFAULT_TRIALS), space.size
        )
        if trials > MAX_TRIALS:
            raise UsageError(
                f"the grid has {trials:,} points, and the limit is {MAX_TRIALS:,}. Give --trials"
            )
        return cls(command, fixed, space, dataclasses.replace(config, trials=int(trials)))

    def flags(self) -> dict[str, Any]:
        """What defines the sweep. Workers may differ in their devices, and may raise the number of trials."""
        varied = {f"vary_{name}": axis for name, axis in self.space.describe().items()}
        flags = {"command": self.command, **self.settings, **varied, **self.config.as_dict()}
        return {name: value for name, value in flags.items() if name not in ("platform", "trials")}


def _run_trial(plan: _Plan, folder: RunDirectory, ledger: "Ledger", trial: "Trial") -> None:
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
            if metric not in scores["valid"]:
                raise UsageError(f"--metric={metric}: expected one of {', '.join(scores['valid'])}")
            if scores["valid"][metric] is None:
                raise Diverged(f"its {metric} is not finite")
            values.append(scores["valid"][metric])
    except (_Hopeless, Diverged, UsageError, MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, jax.errors.JaxRuntimeError) and not is_out_of_memory(error):
            raise
        outcome = {_Hopeless: "pruned", Diverged: "diverged"}.get(type(error), "failed")
        _log.warning("Trial %d %s: %s", trial.number, outcome, error)
        ledger.end(trial, outcome, message=str(error) or "out of memory")
    else:
        mean = statistics.fmean(values)
        _log.info("Trial %d finished, with validation %s %.5g.", trial.number, metric, mean)
        ledger.end(trial, "finished", files.badness(metric, mean), valid=mean)


def _conclude(plan: _Plan, folder: RunDirectory, ledger: "Ledger") -> dict[str, Any]:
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
