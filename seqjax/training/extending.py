"""Raising the --steps of a run with --schedule=wsd, which takes it back to before its decay."""

import itertools
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.training.checkpoints import Checkpoints, Damaged
from seqjax.training.config import TrainingConfig
from seqjax.training.run_directory import RunDirectory

_COPY_IN_PROGRESS = ".seqjax.copy"

_log = logging.getLogger(__name__)


def rewind(run: RunDirectory, record: dict[str, Any], config: TrainingConfig) -> None:
    """Undoes any steps of the stored run's decay if `config` is longer, once that run has been copied.

    At every moment `run` is a state of the shorter run, so either command can go on after a kill.
    """
    steps, checkpoints = record["settings"]["steps"], Checkpoints(run.path, run.check_claim)
    if config.schedule != "wsd" or steps == config.steps:
        return
    decay_start = config.decay_start(steps)
    if max(checkpoints.steps(), default=0) <= decay_start:
        return
    step, copy = _last_whole(checkpoints, decay_start, run.path), _copied(run, steps)
    (run.path / "result.json").unlink(missing_ok=True)
    checkpoints.discard_after(step)
    _log.info(
        f"Extending the run from {steps:,} to {config.steps:,} steps: it goes back to step {step:,}, before "
        f"its decay. The shorter run is kept in {copy}."
    )


def _last_whole(checkpoints: Checkpoints, decay_start: int, path: Path) -> int:
    """Any checkpoint up to the decay leads to the same end."""
    fault = None
    for step in sorted({decay_start, *(s for s in checkpoints.steps() if s < decay_start)}, reverse=True):
        try:
            checkpoints.check_resumable(step)
        except Damaged as error:
            fault = fault or error
        else:
            if fault:
                _log.warning("More steps are taken again, since seqjax %s.", fault.finding)
            return step
    assert fault
    raise UsageError(
        f"the run in {path} has no whole checkpoint from before its decay, so it cannot be extended: "
        f"{fault.finding}. Restore that from a copy, or give a new --workdir"
    )


def _copied(run: RunDirectory, steps: int) -> Path:
    """A run directory inside `run`, which appears whole or not at all. Nothing is overwritten."""
    for number in itertools.count(1):
        copy = run.path / (f"steps-{steps}" if number == 1 else f"steps-{steps}-{number}")
        if not copy.exists():
            break
        if _holds_all_of(copy, run):
            return copy
    partial = run.path / _COPY_IN_PROGRESS
    shutil.rmtree(partial, ignore_errors=True)
    sources = [run.path / name for name in run.names()]
    sources += [
        file for step in Checkpoints(run.path).steps() for file in run.path.glob(f"checkpoints/{step}/**/*")
    ]
    try:
        # Not `copytree`, whose error would hide a full disk.
        for source in filter(Path.is_file, sources):
            target = partial / source.relative_to(run.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
            with target.open("rb+") as file:  # The original is about to be deleted.
                os.fsync(file.fileno())
        run.check_claim()
        return partial.rename(copy)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _holds_all_of(copy: Path, run: RunDirectory) -> bool:
    """As when a rewind was killed after its copy."""
    same_record = not RunDirectory(copy).faults({"run.json": run.sha256("run.json")})
    return same_record and {*Checkpoints(run.path).steps()} <= {*Checkpoints(copy).steps()}
