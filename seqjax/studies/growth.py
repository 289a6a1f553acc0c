"""Whether a command may go on with a stored sweep, and what becomes of that sweep's trials.

A sweep grows if each of its trials is still one that the command would try. Definitions are compared as
sweep.json holds them, and what comes from there is only ever matched against the command's own values.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from seqjax.errors import UsageError
from seqjax.studies import folder as files
from seqjax.studies.plan import Plan, swept_flags
from seqjax.studies.space import FLAGFILE, includes
from seqjax.studies.trial_store import Entry
from seqjax.training.run_directory import RunDirectory

Flags: TypeAlias = Mapping[str, Any]


def carried_over(
    path: Path, plan: Plan, entries: list[Entry], has_workers: Callable[[], bool]
) -> tuple[list[Entry], list[int]]:
    """The stored trials as points of the plan's space, and the seeds that the finished ones have."""
    new = plan.flags()
    old = stored["flags"] if (stored := files.definition(path)) else new
    labels, changes = _matched(old, new)
    if not changes:
        grown = [_placed(path, plan, old, labels, entry) for entry in entries]
        changes = {
            name: f"its --{name} is not given, so --vary_{name} needs the value that trial "
            f"{entry['number']} had" + (', or "default"' if isinstance(new[f"vary_{name}"], list) else "")
            for entry in reversed(grown)
            for name in plan.space.axes
            if name not in entry["settings"] and f"vary_{name}" not in old
        }
    if changes:
        has_scores = any(entry["outcome"] in ("finished", "pruned") for entry in entries)
        only_the_metric = old | {"metric": plan.metric} == new and not has_scores
        if (files.has_runs(path) and not only_the_metric) or has_workers():
            raise UsageError(
                f"cannot resume the sweep in {path}: {'; '.join(changes.values())}. Repeat its flags, "
                "with any more values, seeds or trials, or give a new --workdir"
            )
        grown, old = entries if only_the_metric else [], new
    # The user's flags decide what is trained, and so what is imported. The folder does not.
    if strays := [entry["number"] for entry in grown if not plan.space.holds(entry["settings"])]:
        raise UsageError(
            f"{path / files.TRIALS_FILE} is damaged: trial {strays[0]} has settings that this sweep does not "
            "try. If a command was killed as it grew the sweep, repeat that one. Otherwise restore the file, "
            "or give a new --workdir"
        )
    return grown, old["seeds"]


def reopened(entries: list[Entry]) -> list[Entry]:
    """For more seeds. A trial that was pruned or has diverged would end so with those too."""
    return [
        {"number": entry["number"], "settings": entry["settings"], "outcome": "unfinished"}
        if entry["outcome"] == "finished"
        else entry
        for entry in entries
    ]


def has_same_points(old: Flags, new: Flags) -> bool:
    """Whether each point of `old` is one of `new`, as it stands."""
    labels, changes = _matched(old, new)
    has_new_axes = any(name.startswith("vary_") and name not in old for name in new)
    return not (changes or has_new_axes) and all(label == labels[label] for label in labels)


def _matched(old: Flags, new: Flags) -> tuple[dict[str | None, str | None], dict[str, str]]:
    """The label that each flagfile now has, and what has changed other than by growing, by flag.

    A file may have another label, as when a namesake joins it. A sweep without any has the label `None`.
    """
    before, after = _by_flagfile(old), _by_flagfile(new)
    labels, changes = dict[str | None, str | None](), dict[str, str]()
    for label, flags in before.items():
        free = [each for each in after if each and each not in before and each not in labels.values()]
        candidates = [label] if label in after else free
        found = {each: _changed(flags, after[each]) for each in candidates}
        if label not in after and (label and all(found.values())):
            changes["vary_flagfile"] = f"its --vary_flagfile is {json.dumps([*before])}"
            continue
        labels[label] = nearest = min(found, key=lambda each: len(found[each]))
        for name in found[nearest]:
            is_own = label and any(name in each.get("flagfiles", {}).get(label, ()) for each in (old, new))
            value = json.dumps(flags[name]) if name in flags else "not given"
            changes.setdefault(name, f"its --{name} is {value}" + (f" with {label}" if is_own else ""))
    return labels, changes


def _by_flagfile(flags: Flags) -> dict[str | None, Flags]:
    shared = {name: value for name, value in flags.items() if name not in ("flagfiles", "vary_flagfile")}
    return {label: shared | own for label, own in flags.get("flagfiles", {None: {}}).items()}


def _changed(old: Flags, new: Flags) -> list[str]:
    def has_grown(name: str) -> bool:
        if name == "seeds" or name.startswith("vary_"):
            return name not in old or includes(new.get(name), old[name])
        if name == "search":
            return old.get(name) == "grid" and any(isinstance(axis, dict) for axis in new.values())
        return includes(new.get(f"vary_{name}"), [old.get(name)]) or (
            old.get(name) is None and f"vary_{name}" in new
        )

    return [name for name in {**old, **new} if old.get(name) != new.get(name) and not has_grown(name)]


def _placed(path: Path, plan: Plan, old: Flags, labels: Mapping[Any, Any], entry: Entry) -> Entry:
    """With the value that it had on each new axis, if the axis has that value."""
    settings, label = dict(entry["settings"]), entry["settings"].get(FLAGFILE)
    if isinstance(label, str | None) and labels.get(label):
        settings[FLAGFILE] = labels[label]
    for name in plan.space.axes.keys() - settings.keys() - {FLAGFILE}:
        if f"vary_{name}" in old:
            continue
        given = _by_flagfile(old).get(label, {})
        default = next(item.default for item in swept_flags(plan.kind) if item.name == name)
        # A default may be derived, or taken from --init_from. The run has what it came to.
        recorded = _recorded(path, entry["number"])
        had = [given.get(name, default)] if name in given or default is None or not recorded else []
        had += [recorded.get(name)] if recorded and given.get(name) is None else []
        for value in json.loads(json.dumps(had, default=str)):
            if includes(plan.space.stored_axes[name], [value]):
                settings.setdefault(name, value)
    return entry | {"settings": dict(sorted(settings.items()))}


def _recorded(path: Path, number: int) -> dict[str, Any]:
    for run in sorted(path.glob(f"{files.trial_name(number)}-seed-*")):
        with contextlib.suppress(UsageError):
            return RunDirectory(run).existing_record()["settings"]
    return {}
