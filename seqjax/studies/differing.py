"""The settings in which runs differ, as short texts."""

from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import Any

from seqjax.studies.summaries import Summary

_FILES = ("train", "valid", "test")


def differing(
    runs: Sequence[Summary], further: Collection[str]
) -> tuple[list[str], dict[Summary, dict[str, str]]]:
    """The settings in which two runs of one command differ, and all of each run's, with the `further`."""
    values = {run: run.settings | {k: v for k, v in run.all_settings.items() if k in further} for run in runs}
    short = _short_names(
        {path for each in values.values() for value in each.values() for path in _paths(value)}
    )
    texts = {run: {name: _as_text(value, short) for name, value in values[run].items()} for run in runs}
    _mark_changed_files([run for run in runs if run.record], texts)
    # A field that no flag can give is stored only if it does not have its default.
    for task, name in sorted({(run.task, name) for run in runs for name in run.entry.get("objects", ())}):
        for run in (run for run in runs if run.task == task and run.record):
            texts[run].setdefault(name, "default")
    commands = {run.task: run.command for run in runs if run.record}
    seen: dict[tuple[str, str], set[str]] = {}
    for run in runs:
        for name, text in texts[run].items():
            seen.setdefault((commands.get(run.task, run.command), name), set()).add(text)
    one_data = all(run.record for run in runs) and len({repr(run.data) for run in runs}) < 2
    idle = {
        name
        for name in _FILES
        if one_data and all(names_a_split(name, run.settings.get(name)) for run in runs)
    }
    names = [name for (_, name), each in seen.items() if len(each) > 1 and name not in idle]
    kind = "task" if any("task" in run.settings for run in runs) else "command"
    names = [kind] * (len({run.task for run in runs if run.task}) > 1) + names
    return list(dict.fromkeys(names)), {run: texts[run] | {kind: run.task} for run in runs}


def _mark_changed_files(runs: Sequence[Summary], texts: dict[Summary, dict[str, str]]) -> None:
    """Where one name stood for different contents, a checksum follows it."""
    versions: dict[str, set[str]] = {}
    for run in runs:
        for path, checksum in run.record["data_files"].items():
            versions.setdefault(path, set()).add(checksum)
    for run in runs:
        for name in run.settings:
            paths, checksums = _paths(run.settings[name]), run.record["data_files"]
            changed = [checksums[path][:6] for path in paths if path in checksums and len(versions[path]) > 1]
            texts[run][name] += f" ({', '.join(changed)})" if changed else ""


def _short_names(paths: set[str]) -> dict[str, str]:
    """The shortest ending of each path that no other has."""
    parts, names = {path: PurePath(path).parts for path in paths}, {}
    for path, own in parts.items():
        others = [theirs for theirs in parts.values() if theirs != own]
        unique = (n for n in range(1, len(own)) if all(theirs[-n:] != own[-n:] for theirs in others))
        names[path] = str(PurePath(*own[-next(unique, len(own)) :]))
    return names


def _parts(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _paths(value: Any) -> list[str]:
    """A setting's paths are stored absolute."""
    return [part for part in _parts(value) if isinstance(part, str) and PurePath(part).is_absolute()]


def names_a_split(name: str, value: Any) -> bool:
    """A user's task may mean something else by the name."""
    return name in _FILES and len(_paths(value)) == len(_parts(value))


def _as_text(value: Any, names: dict[str, str]) -> str:
    texts = [str(part).lower() if isinstance(part, bool) else str(part) for part in _parts(value)]
    return ",".join(names.get(text, text) if text.strip() else repr(text) for text in texts)
