"""The weights that --init_from gave a run, and whether a command names the same ones."""

import logging
import os
from pathlib import Path
from typing import Any

from seqjax.training.checkpoints import Checkpoints, Damaged
from seqjax.training.metrics_log import logged_rows
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)


def describe_source(path: str) -> dict[str, Any] | None:
    """What identifies the best weights of the run in `path`, if it has any. It is read, and not loaded."""
    checkpoints = Checkpoints(Path(path))
    if not checkpoints.steps():
        return None
    step, checksum = checkpoints.best_checksum()
    return {"step": step, "checksum": checksum, "valid_loss": _validation_loss(path, step)}


def source_difference(record: dict[str, Any], path: str, is_finished: bool) -> str | None:
    """Why --init_from=`path` is not what the run of `record` started from, if it is not."""
    earlier = os.path.abspath(record["settings"]["init_from"])  # noqa: PTH100
    if (found := _unless_damaged(path)) is None:
        # A run that has started needs its source no longer.
        return None if path == earlier else f"it has --init_from={earlier}, and {path} holds no weights"
    # Where none was recorded, the source itself tells, if it is still there.
    stored = record.get("source") or _unless_damaged(earlier)
    if stored is None or stored["checksum"] == found["checksum"]:
        return None
    if found["step"] > stored["step"] and _validation_loss(path, stored["step"]) == stored["valid_loss"]:
        news = f"--init_from={path} has trained on since this run took its weights of step {stored['step']:,}"
        if is_finished:
            return news
        _log.warning("%s. The run goes on from those.", news)
        return None
    then = "held then" if path == earlier else "had"
    return f"it started from the weights that {earlier} {then}, and --init_from={path} holds others"


def _unless_damaged(path: str) -> dict[str, Any] | None:
    try:
        return describe_source(path)
    except Damaged:
        return None


def _validation_loss(path: str, step: int) -> float | None:
    rows = logged_rows(RunDirectory(path))
    return next((row.get("valid_loss") for row in rows if row["step"] == step), None)
