"""The files of a sweep."""

import glob
import re
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.strict_json import to_json
from seqjax.training.migration import FORMAT_VERSION, check_format
from seqjax.training.run_directory import SWEEP_FILE, RunDirectory

TRIALS_FILE, JOURNAL_FILE = "trials.json", "journal.log"
RESULT_FILE, BEST_FILE = "result.json", "best.cfg"


def trial_name(number: int) -> str:
    return f"trial-{number:03d}"


def run_name(number: int, seed: int) -> str:
    return f"{trial_name(number)}-seed-{seed}"


def make(folder: RunDirectory) -> None:
    """Creates the folder, unless it is a sweep's already. One that holds anything else is refused."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--workdir={folder.path}: cannot write there: {error.strerror}") from error
    check(folder)


def check(folder: RunDirectory) -> None:
    names = folder.names() if folder.path.is_dir() else []
    if names and SWEEP_FILE not in names:
        if has_runs(folder.path):
            raise UsageError(f"{folder.path / SWEEP_FILE} is missing. Restore it, or give a new --workdir")
        raise UsageError(
            f"{folder.path} is no sweep, and is not empty (it holds {names[0]}). Give another --workdir"
        )


def definition(path: Path) -> dict[str, Any] | None:
    if not (path / SWEEP_FILE).exists():
        return None
    stored = RunDirectory(path).read_json(SWEEP_FILE)
    if isinstance(stored, dict) and "format_version" in stored:
        check_format(path, stored)
    if not (isinstance(stored, dict) and {"format_version", "flags"} <= stored.keys()):
        raise UsageError(f"{path / SWEEP_FILE} is damaged. Restore it, or give a new --workdir")
    return stored


def define(folder: RunDirectory, flags: dict[str, Any]) -> None:
    folder.write(SWEEP_FILE, to_json({"format_version": FORMAT_VERSION, "flags": flags}, indent=2))


def withdraw_result(path: Path) -> None:
    for name in (RESULT_FILE, BEST_FILE):
        (path / name).unlink(missing_ok=True)


def has_runs(path: Path) -> bool:
    return any(path.glob("trial-*/run.json"))


def highest_trial(path: Path) -> int:
    """Of those that have a run."""
    names = map(re.compile(r"trial-(\d+)-seed-\d+").fullmatch, glob.glob("trial-*", root_dir=path))  # noqa: PTH207
    runs = sorted(((int(name[1]), name[0]) for name in names if name), reverse=True)
    return next((number for number, name in runs if (path / name / "run.json").exists()), 0)


def winners(path: Path) -> list[int]:
    result = RunDirectory(path).read_json(RESULT_FILE) if (path / RESULT_FILE).exists() else {}
    return [each["best"]["trial"] for each in result.get("groups", [result]) if "best" in each]
