"""Starting or resuming a run: claiming its directory, and writing what it is made from."""

import contextlib
import logging
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from seqjax import plan
from seqjax.cells.base import Params
from seqjax.commands import is_built_in
from seqjax.errors import Diverged, UsageError
from seqjax.memory import parameter_count
from seqjax.models import imports, trust
from seqjax.models.config import RecurrentConfig
from seqjax.models.named_cells import CELLS, listed_cells
from seqjax.strict_json import to_json
from seqjax.training import task_settings
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.collectives import rank
from seqjax.training.extending import rewind
from seqjax.training.finished import restore_assets, stored_result
from seqjax.training.flagfile import flagfile
from seqjax.training.metrics import direction
from seqjax.training.record import (
    Identity,
    check_command,
    check_resumable,
    make_record,
    warn_if_not_reproducible,
)
from seqjax.training.run_directory import RunDirectory
from seqjax.training.source import describe_source
from seqjax.training.task import Task

_log = logging.getLogger(__name__)


def check_directory(task: Task, run: RunDirectory) -> None:
    """Before the data is read, which may take long."""
    if record := run.record():
        check_command(run.path, record, task)
    if rank() == 0:
        run.check_writable()


def claim(held: contextlib.ExitStack, task: Task, identity: Identity, run: RunDirectory) -> Any:
    """Takes the directory, unless it holds a different run, and returns the result if there is one."""
    held.enter_context(run.claim())
    held.enter_context(_noting_divergence(run))
    if (record := run.record()) is None:
        return None
    config, checkpoints, result = task.config, Checkpoints(run.path), run.path / "result.json"
    check_resumable(run.path, record, task, identity)
    if not checkpoints.steps():
        if result.exists() and config.steps:
            raise UsageError(
                f"the run in {run.path} has a result, but its checkpoints are missing. Restore them from a "
                f"copy, or delete {result} to train again from the start"
            )
        return None
    rewind(run, record, config)
    is_damaged = checkpoints.newest_is_damaged()
    was_whole = not restore_assets(run, record, identity.files)
    if is_damaged:
        result.unlink(missing_ok=True)
        checkpoints.set_newest_aside()
    if record["settings"]["steps"] != config.steps or not result.exists():
        return None
    return stored_result(run, task, was_whole)


def remember_code(task: Task) -> None:
    if isinstance(task.config, RecurrentConfig) and not task.config.cell_object:
        for cell in listed_cells(task.config.cell):
            trust.remember(CELLS, cell)
    if name := _importable_name(task):
        imports.import_class(task_settings.TASKS, name, [])
        trust.remember(task_settings.TASKS, name)


def _importable_name(task: Task) -> str | None:
    name = task_settings.naming(type(task)).get("task", "")
    return name if imports.resolves_to(name, type(task)) and not name.startswith("__main__:") else None


def announce(
    task: Task,
    identity: Identity,
    run: RunDirectory,
    params: Params,
    devices: list[Any],
    plans: list[plan.Plan],
) -> dict[str, Any]:
    """Says what is about to run, and returns its record."""
    config, implementation = task.config, plan.describe(plans) or None
    record = make_record(task, identity, devices, implementation)
    size = record["parameters"] = parameter_count(params)
    where = (
        devices[0].device_kind if len(devices) == 1 else f"{len(devices)} {devices[0].device_kind} devices"
    )
    how = f" with the {implementation} implementation" if implementation else ""
    _log.info(f"{size:,} parameters, {'sharded over' if config.fsdp and devices[1:] else 'on'} {where}{how}.")
    for note in plan.notes(plans):
        _log.info("%s.", note)
    if type(task).selection_metric is Task.selection_metric and not direction(task.select_by, task.maximize):
        _log.info("Selecting the lowest %s; name it in `maximize` if higher is better.", task.select_by)
    if config.chunk_size and not implementation:
        _log.warning("--chunk_size does nothing here, since the model runs no recurrent layer by unroll.")
    if spare := -config.batch_size % len(devices):
        _log.info(
            "--batch_size=%d is padded with %d unused rows, to shard it evenly.", config.batch_size, spare
        )
    if (earlier := run.record()) is not None:
        warn_if_not_reproducible(earlier, record)
    return record


def set_up(task: Task, assets: Mapping[str, str | bytes], run: RunDirectory, record: dict[str, Any]) -> None:
    config, checkpoints = task.config, Checkpoints(run.path)
    checkpoints.tidy()
    (run.path / "result.json").unlink(missing_ok=True)
    # What the weights were trained with stays as it is.
    earlier = run.existing_record() if checkpoints.steps() else {}
    if earlier.get("assets"):
        assets = {}
    record = record | {
        "assets": earlier.get("assets") or {name: run.sha256_of(each) for name, each in assets.items()},
        "cell_outputs": earlier.get("cell_outputs") or record["cell_outputs"],
        **({"task_outputs": earlier["task_outputs"]} if "task_outputs" in earlier else {}),
        "source": earlier.get("source")
        if earlier
        else config.init_from and describe_source(config.init_from),
        "pinned": run.pinned(),
    }
    files = {"flags.cfg": flagfile(record), **assets}
    # run.json comes first in a new run, to mark the directory as a run's, and later after what it lists.
    own = {"run.json": to_json(record, indent=2)}
    for name, content in (files | own if earlier else own | files).items():
        run.write(name, content)


def note_size(run: RunDirectory, params: Params) -> None:
    """Of a model without steps, whose size only the fit gives."""
    _log.info(f"{(size := parameter_count(params)):,} parameters.")
    run.write("run.json", to_json(run.existing_record() | {"parameters": size}, indent=2))


def how_to_resume(task: Task, identity: Identity, run: RunDirectory) -> str:
    saved = f"Saved step {Checkpoints(run.path).latest().step:,} of {task.config.steps:,}."
    has_command = is_built_in(type(task))
    if not (identity.is_from_flags and (has_command or _importable_name(task))):
        return f"{saved} To resume, repeat the call from Python, with the workdir {run.path}"
    command = shlex.join([*program(), task.command if has_command else Task.command, f"--workdir={run.path}"])
    return f"{saved} To resume, run:\n  {command}"


def program() -> list[str]:
    """How this user calls seqjax."""
    return ["seqjax"] if shutil.which("seqjax") else [sys.executable, "-m", "seqjax"]


@contextlib.contextmanager
def _noting_divergence(run: RunDirectory) -> Iterator[None]:
    """In run.json, by which a report tells the run from one that is still training."""
    try:
        yield
    except Diverged as error:
        if "run.json" in run.written:
            run.write("run.json", to_json(run.existing_record() | {"diverged": str(error)}, indent=2))
        raise
