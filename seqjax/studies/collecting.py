"""Finding the runs under a path. One that cannot be read is kept, with the cause."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.studies import folder as files
from seqjax.studies.comparability import bases
from seqjax.studies.plan import SweepConfig
from seqjax.studies.summaries import FINISHED, SPEEDS, UNREADABLE, Summary, hashable, pooled, summary
from seqjax.studies.trial_store import read_entries
from seqjax.training.run_directory import SWEEP_FILE

_SIGNS = ("run.json", "flags.cfg", "metrics.jsonl", SWEEP_FILE, files.TRIALS_FILE)
# By the file that marks it: an extended run's copies, and a sweep's trials, which its own records list.
_OWN = {"run.json": r"steps-\d+(-\d+)?", SWEEP_FILE: r"trial-\d+-seed-\d+"}
# What JSON of another shape raises where it is used.
_MALFORMED = (KeyError, TypeError, AttributeError, ValueError, IndexError)

_log = logging.getLogger(__name__)


def collect(paths: Sequence[Path]) -> list[Summary]:
    """Of runs, of sweeps' runs, and of the runs and sweeps in folders. It raises if none can be read."""
    found: dict[Path, Summary] = {}
    for run in (run for path in paths for run in _under(path)):
        found.setdefault(run.path.resolve(), run)
    if not (runs := list(found.values())):
        raise UsageError(f"{paths[0]} has no trial yet")
    if all(run.status == UNREADABLE for run in runs):
        raise UsageError(runs[0].cause)
    return runs


def _under(path: Path) -> Iterator[Summary]:
    try:
        if (path / SWEEP_FILE).exists():
            yield from list(_of_sweep(path))
            yield from _nested(path)
        elif _has_run(path):
            yield _read(path)
            yield from _nested(path)
        elif inside := sorted(filter(_may_be_a_run, path.iterdir())):
            yield from (run for each in inside for run in _under(each))
        else:
            raise UsageError(f"{path} holds no run or sweep")
    except (UsageError, OSError, *_MALFORMED) as error:
        yield _unreadable(path, error)


def _nested(path: Path) -> Iterator[Summary]:
    """What was put in the directory of a run or a sweep, at any depth."""
    for each in sorted(path.iterdir()):
        if each.name.startswith(".") or each.name == "checkpoints" or each.is_symlink() or not each.is_dir():
            continue
        is_own = any((path / name).exists() and re.fullmatch(own, each.name) for name, own in _OWN.items())
        yield from _under(each) if not is_own and _may_be_a_run(each) else _nested(each)


def _has_run(path: Path) -> bool:
    """A folder of runs may have a flags.cfg of its own."""
    return (path / "run.json").exists() or ((path / "flags.cfg").exists() and (path / "checkpoints").exists())


def _may_be_a_run(path: Path) -> bool:
    try:
        return any((path / name).exists() for name in _SIGNS)
    except OSError:
        return True


def _read(path: Path, metric: str | None = None) -> Summary:
    """Uses each part that a report will, so that a fault shows here."""
    try:
        run = summary(path, metric)
        bases([run], run.metric)
        needed = [run.record["settings"]["seed"], *(row["seconds"] for row in run.rows)]
        needed += [run.score(split, name) for split, scores in run.result.items() for name in scores]
        sum(filter(None, [*needed, *map(run.speed, SPEEDS), *run.own_speeds.values()]))
    except (UsageError, OSError, *_MALFORMED) as error:
        return _unreadable(path, error)
    return run


def _unreadable(path: Path, error: Exception) -> Summary:
    cause = (
        f"a file in {path} is damaged ({type(error).__name__}: {error})"
        if isinstance(error, _MALFORMED)
        else str(error)
    )
    return Summary(str(path), path, "", {}, UNREADABLE, "", {}, {}, cause=cause)


def _of_sweep(path: Path) -> Iterator[Summary]:
    definition = files.definition(path)
    assert definition
    flags, winners = definition["flags"], files.winners(path)
    metric, of_the_sweep = flags["metric"], {"command", "flagfiles", *SweepConfig().as_dict()}
    fixed = {name: flags[name] for name in flags if name not in of_the_sweep and not name.startswith("vary_")}
    if not winners:
        _log.warning("The sweep in %s has not finished, so the report may lack some trials.", path)
    for entry in read_entries(path):
        name, outcome = str(path / files.trial_name(entry["number"])), entry["outcome"]
        paths = [path / files.run_name(entry["number"], seed) for seed in flags["seeds"]]
        own: dict[str, Any] = {
            "varied": entry["settings"],
            "seeds": len(paths),
            "has_lost": entry["number"] not in winners,
            "cause": entry.get("message") if outcome == "failed" else None,
        }
        bare = Summary(
            name,
            paths[0],
            flags["command"],
            hashable(fixed | entry["settings"]),
            outcome,
            metric,
            {},
            {},
            **own,
        )
        if not (runs := [_read(each, metric) for each in paths if _has_run(each)]):
            yield dataclasses.replace(bare, status="missing" if outcome == FINISHED else outcome)
            continue
        is_whole = outcome == FINISHED and all(run.status == FINISHED for run in runs)
        for run in pooled(runs) if is_whole else runs:
            if run.status == UNREADABLE:
                yield dataclasses.replace(
                    bare, name=run.name, path=run.path, status=UNREADABLE, cause=run.cause
                )
                continue
            yield dataclasses.replace(
                run,
                name=name if is_whole or len(runs) == 1 else run.name,
                status=run.status if outcome == FINISHED else outcome,
                **own,
            )
