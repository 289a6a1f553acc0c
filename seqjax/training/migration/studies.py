"""What reports and sweeps need of older runs and sweeps."""

from collections.abc import Iterable
from fnmatch import fnmatch
from typing import Any

_DECIDE_DEFAULTS = ("model", "tokenizer", "train", "dataset", "vectors", "hub_model", "init_from", "flagfile")
_DECIDE_SCORES = (
    "validates_step_0",
    "permuted_split",
    "weighs_validation",
    "every_file",
    "even_steps",
    "scored_whole",
    "clip_at_zero",
)


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
    record.setdefault("data_files", {})
    record.setdefault("data_sha256", {})
    record["settings"] = {"seed": 0} | record["settings"]
    if record["command"] == "train_forecaster":
        # It was measured on the rows that fitted the intervals.
        record["pinned"]["withdrawn_scores"] = ["valid_coverage"]


def shared_pins(pinned: dict[str, Any]) -> dict[str, Any]:
    """Those that a new run takes from the first in its sweep, so that the two compare."""
    return {name: pinned[name] for name in _DECIDE_SCORES if name in pinned}


def read_a_file_twice(record: dict[str, Any]) -> bool:
    """A copy, or a validation file that a training directory or pattern also took in."""
    files, settings = record["data_files"], record["settings"]

    def taken_by(split: str) -> set[str]:
        given = settings[split]
        return {
            f for f in files for path in given if f == path or f.startswith(f"{path}/") or fnmatch(f, path)
        }

    trained = taken_by("train")
    return len({*files.values()}) < len(files) or (len(trained) > 1 and bool(trained & taken_by("valid")))


def former_defaults(
    settings: dict[str, Any], runs: Iterable[tuple[dict[str, Any], dict[str, Any]]]
) -> dict[str, Any]:
    """The defaults that a trial with these varied `settings` would have had when its sweep began.

    `runs` are the varied settings and the record of each run that the sweep has.
    """
    for theirs, record in runs:
        defaults = record["pinned"].get("former_defaults", {})
        if defaults and all(theirs.get(name) == settings.get(name) for name in _DECIDE_DEFAULTS):
            # Only sizes: a stored run must not name a cell for others.
            sizes = {name: value for name, value in defaults.items() if isinstance(value, int)}
            return {name: value for name, value in sizes.items() if theirs.get(name) is None}
    return {}


def migrate_journal(lines: list[Any]) -> list[Any]:
    """The parsed lines of a sweep's journal.log, as one for each trial. In format 1 they were Optuna's."""
    if not any("op_code" in line for line in lines):
        return lines
    trials: dict[int, dict[str, Any]] = {}
    for line in lines:
        if "user_attr" in line:
            trials.setdefault(line["trial_id"], {}).update(line["user_attr"])
    unfinished = {"outcome": "unfinished"}
    return [trial["plan"] | (trial.get("end") or unfinished) for trial in trials.values() if "plan" in trial]
