"""The best trial of a sweep, or of each group of trials that can be compared."""

import logging
import shlex
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from seqjax.errors import Diverged, UsageError
from seqjax.settings import as_flag
from seqjax.strict_json import to_json
from seqjax.studies import folder as files
from seqjax.studies.comparability import bases, differences, grouped
from seqjax.studies.edges import Edge, edge
from seqjax.studies.figures import Figures
from seqjax.studies.plan import Plan, swept_flags
from seqjax.studies.summaries import FINISHED, UNFINISHED, Summary
from seqjax.studies.trial_log import as_flags
from seqjax.studies.trial_store import Entry
from seqjax.studies.trials import Trials
from seqjax.training.checkpoints import Checkpoints

_log = logging.getLogger(__name__)


def ranks(trials: Trials, entries: Sequence[Entry]) -> dict[int, float]:
    """Each finished trial's place in its group, from 0 for the best to 1. Scores would favour easy groups."""
    groups, _ = _rankings(trials.readable(entries), trials.plan.metric)
    return {number: (place + 0.5) / len(group) for group in groups for place, number in enumerate(group)}


def conclude(trials: Trials) -> dict[str, Any]:
    """The sweep's result, which is also stored if no trial is unfinished."""
    entries, metric, folder = trials.store.entries(), trials.plan.metric, trials.store.folder
    counts = Counter(entry["outcome"] for entry in entries)
    result: dict[str, Any] = {"metric": metric, "trials": dict(counts)}
    if counts[UNFINISHED]:
        _log.info("No trial is left to start. The last worker to finish names the best.")
        return result
    if not counts[FINISHED]:
        kind = Diverged if entries[0]["outcome"] == "diverged" else UsageError
        raise kind(f"no trial finished. The first {entries[0]['outcome']}: {entries[0].get('message')}")
    # A tie goes to the first in the grid, in whatever order that grew.
    space, is_grid = trials.plan.space, trials.plan.config.search == "grid"
    runs = trials.readable(sorted(entries, key=lambda e: space.place(e["settings"])) if is_grid else entries)
    groups, apart = _rankings(runs, metric)
    for entry in entries:
        if entry["outcome"] == FINISHED and entry["number"] not in runs:
            _check_that_it_lost(trials, entry, [runs[group[0]] for group in groups])
    for run in (run for group in groups for run in runs[group[0]]):
        Checkpoints(run.path).best(None)  # Raises if the winner's weights are damaged.
    bests = [_describe(entries[group[0] - 1], runs[group[0]]) for group in groups]
    for group, best in zip(groups, bests, strict=True):
        rivals = [entries[number - 1] for number in group] if apart else entries
        if edges := _edges(trials.plan, best["settings"], rivals):
            best["at_edge"] = edges
            places = (f"{as_flag(name, best['settings'][name])} ({end})" for name, end in edges.items())
            _log.warning(
                "The best, trial %d, lies at the edge of its range: %s. A better value may lie beyond. "
                "The same command with a wider range keeps the finished trials.",
                *(best["trial"], ", ".join(places)),
            )
    if apart:
        result["groups_differ_in"] = apart
        result["groups"] = [
            {"trials": sorted(g), "best": best} for g, best in zip(groups, bests, strict=True)
        ]
        (folder.path / files.BEST_FILE).unlink(missing_ok=True)
        _log.info(
            "The trials differ in their %s, so %s cannot rank them all. Each of %d groups has its own best.",
            *(", ".join(apart), metric, len(groups)),
        )
        if other := _metric_that_ranks_all(runs):
            _log.info(
                "Another metric may: seqjax report %s --metrics=%s", shlex.quote(str(folder.path)), other
            )
    elif not isinstance(trials.plan.task, type):
        result["best"] = bests[0]
        _log.info(
            "Trial %d is the best. No flags can give its task, so there is no best.cfg.", bests[0]["trial"]
        )
    else:
        result["best"] = best = bests[0]
        folder.write(files.BEST_FILE, _flagfile(trials, entries[best["trial"] - 1], best["valid"][metric]))
        _log.info(
            "Trial %d is the best. Its settings are in %s.", best["trial"], folder.path / files.BEST_FILE
        )
    folder.write(files.RESULT_FILE, to_json(result, indent=2))
    return folder.read_json(files.RESULT_FILE)


def _rankings(runs: dict[int, list[Summary]], metric: str) -> tuple[list[list[int]], list[str]]:
    """The trials of each group, the best first, and what keeps the groups apart."""
    numbers, found = list(runs), bases([each[0] for each in runs.values()], metric)
    groups = [[numbers[place] for place in group] for group in grouped(found)]
    return [sorted(group, key=lambda n: _sort_key(runs[n], metric)) for group in groups], differences(found)


def _metric_that_ranks_all(runs: dict[int, list[Summary]]) -> str | None:
    first, *_ = firsts = [each[0] for each in runs.values()]
    names = first.reported_metrics or first.result["valid"]
    shared = (name for name in names if all(run.score("valid", name) is not None for run in firsts))
    return next((name for name in shared if not differences(bases(firsts, name))), None)


def _sort_key(runs: list[Summary], metric: str) -> float:
    return runs[0].sort_key(metric)(statistics.fmean(run.score("valid", metric) or 0 for run in runs))


def _check_that_it_lost(trials: Trials, entry: Entry, winners: list[list[Summary]]) -> None:
    """A loser's runs may be deleted. Without those of a trial that may have won, no winner is named."""
    metric = trials.plan.metric
    if winners and all(
        _sort_key(runs, metric) < runs[0].sort_key(metric)(entry["valid"]) for runs in winners
    ):
        return
    try:
        trials.finished_runs(entry)
    except UsageError as error:
        command = shlex.join(
            ["seqjax", trials.plan.command, *as_flags(trials.plan.naming | trials.settings(entry))]
        )
        raise UsageError(
            f"trial {entry['number']} may be the best, but {error}. Restore that run, or make it again: "
            f"{command} --seed=SEED --workdir=RUN"
        ) from error


def _describe(entry: Entry, runs: list[Summary]) -> dict[str, Any]:
    best = {"trial": entry["number"], "settings": entry["settings"], "runs": [run.path.name for run in runs]}
    for split in runs[0].result:
        best[split] = dict(runs[0].result[split])
        for name in best[split]:
            if values := [value for run in runs if (value := run.score(split, name)) is not None]:
                best[split][name] = Figures.of(values).mean
    return best


def _edges(plan: Plan, settings: dict[str, Any], rivals: Sequence[Entry]) -> dict[str, Edge]:
    """A setting that all of its rivals share did not make it win."""
    found = {
        item.name: edge(settings[item.name], plan.space.axes[item.name], item.bounds())
        for item in swept_flags(plan.kind)
        if item.name in settings and any(e["settings"][item.name] != settings[item.name] for e in rivals)
    }
    return {name: end for name, end in sorted(found.items()) if end}


def _flagfile(trials: Trials, entry: Entry, score: float) -> str:
    plan, stored = trials.plan, trials.finished_runs(entry)[0].record["settings"]
    settings = plan.naming | trials.settings(entry) | {"seed": plan.config.seeds[0]}
    if stored.get("cell_folder"):  # By default it is the directory in which the sweep ran.
        settings["cell_folder"] = stored["cell_folder"]
    header = f"# For {plan.command}: trial {entry['number']}, with validation {plan.metric} {score:.5g}."
    return "\n".join([header, *as_flags(settings), ""])
