"""What run.json says of a user's task, since a report imports none."""

import dataclasses
from typing import Any

from seqjax.commands import is_built_in
from seqjax.errors import UsageError, described
from seqjax.models import imports
from seqjax.settings import as_flag, declarations_of
from seqjax.strict_json import to_json
from seqjax.training import task_settings
from seqjax.training.overrides import lacks_cell
from seqjax.training.run_directory import RunDirectory
from seqjax.training.scored_run import ScoredRun
from seqjax.training.task import Task

# A built-in task's figures come from its model, whatever loss trained that.
_MAKE_FIGURES = {"evaluate", "validate", "score"}
_MAKE_BUILT_IN_FIGURES = _MAKE_FIGURES | {"amend", "data", "splits", "read_data"}
_MAKE_A_LOSS = _MAKE_FIGURES | {"loss", "batch_loss", "row_weights"}


def task_entry(task: Task, record: dict[str, Any], objects: list[str]) -> dict[str, Any]:
    declared = [*task_settings.NamedTask.declarations(), *task_settings.declarations(type(task))]
    metrics = dict.fromkeys(["", "loss", task.select_by, *task.reported_metrics])
    idle = ["cell"] if not record["implementation"] and lacks_cell(task) else []
    return {
        "objects": objects,
        "free_settings": [item.name for item in declared if not item.spec.defines_result] + idle,
        "bounds": {item.name: item.bounds() for item in declarations_of(type(task)) if item.bounds()},
        **{name: getattr(task, name) for name in ("select_by", "maximize", "reported_metrics")},
        "scored_by": scored_by(type(task)),
        "defaults_sha256": defaults_sha256(type(task)),
        "comparison_basis": {metric: _own_basis(task, record, metric) for metric in metrics},
    }


def defaults_sha256(cls: type[Task]) -> str:
    declared = task_settings.declarations(cls)
    flags = [as_flag(item.name, item.default) for item in declared if item.default is not dataclasses.MISSING]
    return RunDirectory.sha256_of("\n".join(flags))


def stock_class(cls: type[Task]) -> type[Task]:
    """The built-in task that it is or derives from, or else `Task`."""
    return next(filter(is_built_in, cls.__mro__))


def scored_by(cls: type[Task]) -> str | None:
    """The user's class that defines its validation figures, unless a built-in one does."""
    stock = stock_class(cls)
    members = _MAKE_A_LOSS if stock is Task else _MAKE_BUILT_IN_FIGURES
    owner = next(base for base in cls.__mro__ if members & vars(base).keys())
    return None if owner in stock.__mro__ else imports.name_of(task_settings.TASKS, owner)


def _own_basis(task: Task, record: dict[str, Any], metric: str) -> dict[str, Any]:
    """What it adds to its stock class's answer, which a report asks for itself."""
    stock = stock_class(type(task))
    if task.comparison_basis.__func__ is stock.comparison_basis.__func__:  # type: ignore[attr-defined]
        return {}

    def file(name: str) -> bytes:
        return content.encode() if isinstance(content := task.files().get(name, b""), str) else content

    run = ScoredRun(record["settings"], {"pinned": {}} | record, file, record["data_sha256"].get("train"))
    found, inherited = task.comparison_basis(run, metric), stock.comparison_basis(run, metric)
    try:
        to_json(own := {name: value for name, value in found.items() if name not in inherited})
    except (AttributeError, TypeError) as error:
        raise UsageError(
            f"{type(task).__name__}.comparison_basis returned {described(found)}; expected a dict that JSON "
            "can hold"
        ) from error
    return own
