"""--dry_run: the trials that a sweep would run, without training or writing anything."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from seqjax.studies import folder as files
from seqjax.studies import growth
from seqjax.studies.plan import Plan, SweepConfig
from seqjax.studies.space import Axis
from seqjax.studies.sweeps import planned
from seqjax.studies.trial_log import as_flags
from seqjax.studies.trial_store import Entry, TrialStore
from seqjax.studies.trials import Trials, cause
from seqjax.training.dry_run import outline
from seqjax.training.task import Task

_MAX_DRAWS = 100
# Each outline reads the data. Past both of these limits, only a trial's flags are checked.
_OUTLINES, _SECONDS = 30, 15
_SAME_OUTLINE = ("learning_rate", "weight_decay")
_SIZES = ("parameters", "hidden_size", "steps")


def list_trials(
    command: str | Task | type[Task],
    settings: Mapping[str, Any],
    vary: Mapping[str, Axis],
    config: SweepConfig | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """What `sweep` would do with these arguments.

    Each of the "trials" has its "number", "settings", "outcome" and "runs_left", and either its
    "parameters", "hidden_size" and "steps" or an "error". "not_drawn" counts those of a search that remain.
    """
    plan, folder = planned(command, settings, vary, config, workdir)
    folder.check_writable()
    files.check(folder)
    trials, seeds = Trials(plan, store := TrialStore(folder)), plan.config.seeds
    entries, former_seeds = growth.carried_over(folder.path, plan, store.entries(), lambda: False)
    for point in _next_points(plan, entries):
        entries.append({"number": len(entries) + 1, "settings": point, "outcome": "new"})
    listed, outlines, deadline = [], dict[str, dict[str, Any]](), time.monotonic() + _SECONDS
    for entry in entries:
        is_over = entry["outcome"] in ("pruned", "diverged")
        is_over |= entry["outcome"] == "finished" and {*seeds} == {*former_seeds}
        left = 0 if is_over else sum(not (path / "result.json").exists() for path in trials.paths(entry))
        key = repr([item for item in entry["settings"].items() if item[0] not in _SAME_OUTLINE])
        with trials.warnings.alone(), _noting_errors(found := dict[str, Any]()):
            plan.task_with(plan.settings_at(entry["settings"]))
            if key not in outlines and (len(outlines) < _OUTLINES or time.monotonic() < deadline):
                with _noting_errors(outlines.setdefault(key, {})):
                    run = outline(plan.task_with(trials.settings(entry) | {"seed": seeds[0]}))
                    outlines[key] = {name: (run["settings"] | run).get(name) for name in _SIZES}
            found |= outlines.get(key, {})
        listed.append({name: entry[name] for name in ("number", "settings", "outcome")} | found)
        listed[-1]["runs_left"] = left
    not_drawn = max((plan.config.trials or 0) - len(entries), 0)
    return {
        "search": plan.config.search,
        "metric": plan.metric,
        "seeds": [*seeds],
        "trials": listed,
        "not_drawn": not_drawn,
        "runs_left": sum(trial["runs_left"] for trial in listed) + not_drawn * len(seeds),
    }


def as_text(listing: Mapping[str, Any]) -> str:
    """What `list_trials` returns, as a line a trial and a summary."""
    trials, search, more = listing["trials"], listing["search"], listing["not_drawn"]
    names = [name for name in _SIZES if any(trial.get(name) is not None for trial in trials)]
    rows = [["trial", "settings", *names, "runs_left", "status"]]
    for trial in trials:
        sizes = (f"{x:,}" if isinstance(x := trial.get(name), int) else "" for name in [*names, "runs_left"])
        status = f"error: {' '.join(trial['error'].splitlines())}" if "error" in trial else trial["outcome"]
        rows.append([str(trial["number"]), " ".join(as_flags(trial["settings"])), *sizes, status])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    form = "  ".join(f"{{:{'<' if place == 1 else '>'}{width}}}" for place, width in enumerate(widths[:-1]))
    lines = [f"{form.format(*row)}  {row[-1]}" for row in rows]
    if more:
        how = ", each chosen by the scores before it" if search == "tpe" else ", drawn at random"
        lines.append(f"... and {more:,} more{how}.")
    if unsized := sum(trial.keys().isdisjoint({"error", "steps"}) for trial in trials):
        lines.append(f"To save time, the sizes of {unsized:,} trials are left out.")
    total, seeds = len(trials) + more, ",".join(map(str, listing["seeds"]))
    lines.append(
        f"Trials: {total:,}, by {search} search, with --seeds={seeds} and --metric={listing['metric']}. "
        f"Runs left: {listing['runs_left']:,} of {total * len(listing['seeds']):,}."
    )
    return "\n".join([*lines, ""])


def _next_points(plan: Plan, entries: list[Entry]) -> Iterator[dict[str, Any]]:
    """Those that depend on no score. The caller adds each to `entries`."""
    from seqjax.studies.search import STARTUP_TRIALS, draw  # Needs Optuna, which a report does not.

    config, search = plan.config, plan.config.search
    count = max((config.trials or 0) - len(entries), 0)
    if search == "grid":
        return itertools.islice(plan.space.untried(entry["settings"] for entry in entries), count)
    count = min(count, STARTUP_TRIALS - len(entries) if search == "tpe" else _MAX_DRAWS)
    draws = (draw(plan.space, str(search), config.search_seed, entries, {}) for _ in range(count))
    return filter(None, draws)


@contextlib.contextmanager
def _noting_errors(found: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It may be the user's code.
        found["error"] = cause(error)
