"""run.json: what a run was made from, and whether a command may continue it."""

import dataclasses
import logging
import re
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from seqjax.errors import UsageError
from seqjax.models.config import RecurrentConfig
from seqjax.settings import as_flag, declarations_of
from seqjax.training import own_optimizer, task_settings
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.config import TrainingConfig
from seqjax.training.devices import describe_machine
from seqjax.training.metrics import is_maximized
from seqjax.training.migration import FORMAT_VERSION, had_implementation, misreading
from seqjax.training.optimizers import learning_rate
from seqjax.training.outlines import outline
from seqjax.training.run_directory import RunDirectory
from seqjax.training.source import source_difference
from seqjax.training.splits import Source
from seqjax.training.stored import check_task_outputs, stored_settings
from seqjax.training.task import Task
from seqjax.training.task_entry import task_entry
from seqjax.training.task_outputs import shared_outline, task_outputs

_log = logging.getLogger(__name__)

# Their defaults may depend on --steps, and they define the result.
_STEP_DEPENDENT_SETTINGS = ("warmup_steps", "eval_every", "average_start")


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a run is made from, besides the task's settings."""

    sources: Mapping[str, Source]
    files: Mapping[str, str | bytes]  # that it stores
    objects: dict[str, str]  # the fields that no flag can give, as the user gave them
    is_from_flags: bool  # whether flags.cfg repeats it
    derived: dict[str, Any]  # the settings that were filled in or changed, with what they were given as


def make_record(
    task: Task, identity: Identity, devices: list[Any], implementation: str | None
) -> dict[str, Any]:
    config, sources, named = task.config, identity.sources, task_settings.naming(type(task))
    record = {
        "format_version": FORMAT_VERSION,
        "command": task.command,
        **describe_machine(devices),
        **task.describe(),
        "data_files": {path: sha256 for source in sources.values() for path, sha256 in source.files.items()},
        "data_sha256": {name: source.sha256 for name, source in sources.items()},
        "implementation": implementation,
        "git_commit": git_commit(),
        "settings": task_settings.as_dict(task) | identity.objects,
        "derived": identity.derived,
        "is_from_flags": identity.is_from_flags,
        "cell_outputs": config.cell_outputs() if isinstance(config, RecurrentConfig) else None,
    }
    if task.takes_steps:  # So that the model can be timed where its data is not.
        tokens = task.count_tokens(0)
        record["first_batch"] = {"outline": outline(task._first_batch()), "tokens": tokens and int(tokens)}
    if not named:
        return record
    record["task"] = task_entry(task, record, [*identity.objects])
    if task.takes_steps:
        batch = shared_outline(task)
        record["task_outputs"] = {"batch": batch, "outputs": task_outputs(task, batch, training=True)}
    return record


def config_fingerprint(task: Task, identity: Identity) -> dict[str, Any]:
    """What the processes of a run must have in common. Their paths may differ."""
    values = task_settings.own_settings(task) | task.config.as_dict()
    declared = task_settings.declarations(type(task))
    facts = {f"--{item.name}": values.get(item.name) for item in declared if not item.spec.is_path}
    facts |= {f"the --{name} data": source.sha256 for name, source in identity.sources.items()}
    facts |= {"the task": type(task).__name__, **identity.objects}
    for name, content in identity.files.items():
        facts[name] = RunDirectory.sha256_of(content)
    return facts


def warn_if_not_reproducible(earlier: dict[str, Any], record: dict[str, Any]) -> None:
    ours, theirs, changes = record["settings"], earlier["settings"], []
    if not had_implementation(earlier, record["implementation"]):
        changes.append(f"implementation was {earlier['implementation']}")
    if earlier["device_count"] != record["device_count"]:
        changes.append(f"device count was {earlier['device_count']}")
    if record["device_count"] > 1 and theirs.get("fsdp", False) != ours["fsdp"]:
        changes.append("--fsdp has changed")
    if theirs.get("chunk_size") != ours["chunk_size"]:
        changes.append("--chunk_size has changed")
    is_on_gpu = any(device["platform"] == "gpu" for device in record["devices"])
    if is_on_gpu and not (ours["deterministic"] and theirs.get("deterministic")):
        changes.append("steps are not all taken with --deterministic, which a GPU needs")
    for change in changes:
        _log.warning("The run's %s, so results will differ by rounding.", change)


def is_same_class(first: str, second: str) -> bool:
    """A class may move to another module, as from a notebook to a file."""
    return re.split("[.:]", first)[-1] == re.split("[.:]", second)[-1]


def check_command(path: Path, record: dict[str, Any], task: Task) -> None:
    theirs = record["settings"].get("task", record["command"])
    ours = task_settings.naming(type(task)).get("task", task.command)
    if not is_same_class(theirs, ours) or record["command"] != task.command:
        raise UsageError(
            f"cannot resume the run in {path}: it was made by {theirs}, not {ours}. Give a new --workdir"
        )


def check_resumable(path: Path, record: dict[str, Any], task: Task, identity: Identity) -> None:
    """Raises unless going on from `record` gives what a fresh run would give."""
    config = task.config
    check_command(path, record, task)
    for name, source in identity.sources.items():
        if cause := misreading(record, name, source):
            raise UsageError(
                f"cannot resume the run in {path}: the --{name} data, {source.name}, was misread: {cause}. "
                "Train again in a new --workdir"
            )
    steps, cell = Checkpoints(path).steps(), getattr(config, "cell", None)
    if (stored_cell := record["settings"].get("cell", cell)) != cell:  # This needs no import of that one.
        differences = [f"it has {as_flag('cell', stored_cell)}, not {as_flag('cell', cell)}"]
    else:
        stored, steps_taken = stored_settings(path, record, type(config)), max(steps, default=0)
        # Other data shifts the defaults that are chosen from it, and listing those would mislead.
        differences = _own_differences(record, task, identity) + _data_differences(record, identity)
        differences = differences or _setting_differences(stored, config, steps_taken)
        if steps and stored.init_from and config.init_from:
            is_finished = stored.steps == config.steps and (path / "result.json").exists()
            differences += filter(None, [source_difference(record, config.init_from, is_finished)])
    if differences:
        raise UsageError(
            f"cannot resume the run in {path}: {'; '.join(differences)}. Repeat its settings and data, "
            f"or give a new --workdir (--init_from={path} starts that from a network's weights)"
        )
    if steps:
        check_task_outputs(task, record, path, training=True)


def _own_differences(record: dict[str, Any], task: Task, identity: Identity) -> list[str]:
    """A field that the run lacks is newer than it, or is infinite. Either way it had its default."""
    stored, entry, differences = record["settings"], record.get("task", {}), []
    for item in (item for item in declarations_of(type(task)) if item.spec.defines_result):
        ours = item.checked(getattr(task, item.name))
        is_default = getattr(task, item.name) == item.default or ours == item.default
        theirs = stored.get(item.name, ours if is_default else "its default")
        if theirs != (list(ours) if isinstance(ours, tuple) else ours):
            differences.append(f"it has {as_flag(item.name, theirs)}, not {as_flag(item.name, ours)}")
    if entry and _selection(entry["select_by"], entry["maximize"]) != _selection(
        task.select_by, task.maximize
    ):
        differences.append(f"its best checkpoint has the {_selection(entry['select_by'], entry['maximize'])}")
    for name in sorted({*identity.objects, *record.get("task", {}).get("objects", ())}):
        if (theirs := stored.get(name, "the default")) != (ours := identity.objects.get(name, "the default")):
            differences.append(f"its {name} is {theirs}, not {ours}")
    return differences


def _selection(metric: str, maximize: Collection[str]) -> str:
    return f"{'highest' if is_maximized(metric, maximize) else 'lowest'} {metric}"


def _data_differences(record: dict[str, Any], identity: Identity) -> list[str]:
    stored, differences = record["data_sha256"], []
    for name, source in identity.sources.items():
        if name not in stored:
            differences.append(f"it has no --{name} data")
        elif source.sha256 != stored[name]:
            what = f"--{name} data, {source.name}," if source.name else f"{name} data"
            hint = "" if source.name else " (if it is random, give it a seed)"
            differences.append(f"the {what} differs from what the run was given{hint}")
    return differences + [f"its --{name} data is missing" for name in stored if name not in identity.sources]


def _setting_differences(stored: TrainingConfig, config: TrainingConfig, steps_taken: int) -> list[str]:
    changed = [
        item.name
        for item in config.declarations()
        if item.spec.defines_result and getattr(stored, item.name) != getattr(config, item.name)
    ]
    if config.adapts_to_validation and stored.eval_every != config.eval_every:
        changed.append("eval_every")
    # The run that it started from may move, but a run that started afresh is another run.
    if bool(stored.init_from) != bool(config.init_from):
        changed.append("init_from")
    if "optimizer" in changed and (stored.uses_optax or config.uses_optax):
        return [own_optimizer.describe_difference(stored.optimizer, config.optimizer)]
    note = ""
    if "steps" in changed and set(changed) <= {"steps", *_STEP_DEPENDENT_SETTINGS}:
        assert config.steps and stored.steps
        is_wsd = config.schedule == "wsd"
        used = np.arange(min(steps_taken, stored.decay_start()) if is_wsd else steps_taken)
        same_rates = config.uses_optax or np.array_equal(
            learning_rate(stored, used), learning_rate(config, used)
        )
        if config.steps < stored.steps:
            note = ", and a run cannot be shortened"
        elif same_rates or is_wsd:
            averaged = min(stored.average_start or 0, config.average_start or 0) < len(used)
            matters = {"warmup_steps": not same_rates, "eval_every": True, "average_start": averaged}
            kept = [as_flag(name, getattr(stored, name)) for name in changed if matters.get(name)]
            return [f"to raise its --steps, keep {' '.join(kept)}"] if kept else []
        else:
            note = (
                ", which changes learning rates that were already used (a run with --schedule=wsd or "
                "--schedule=constant can be extended)"
            )
        changed = ["steps"]
    return [
        f"it has {as_flag(name, getattr(stored, name))}, not {as_flag(name, getattr(config, name))}{note}"
        for name in changed
    ]


def git_commit() -> str | None:
    """The commit of seqjax's own checkout, if it runs from one."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        return None
    try:
        result = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.strip()
