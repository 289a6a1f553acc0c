"""A task's settings as one flat set of flags: its own fields, and those of its `config`."""

import dataclasses
import difflib
import hashlib
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from seqjax.commands import is_built_in
from seqjax.errors import UsageError, described
from seqjax.models import imports, named_cells
from seqjax.settings import DERIVED, Declaration, Settings, declarations_of, default_of, displaced_by, setting
from seqjax.training import widths
from seqjax.training.config import WITH_OPTAX, TrainingConfig
from seqjax.training.distributed import ProcessConfig
from seqjax.training.task import Task

TASKS = imports.Kind("task", (Task,), {}, "Decay")

_Task = TypeVar("_Task", bound=Task)
_COMMANDS_OWN = ("workdir", "dry_run", "flagfile", "trust_code", "help", "on_log")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamedTask(Settings):
    task: str = setting("", "A subclass of seqjax.Task, as module:Class.", required=True)
    task_folder: str | None = setting(
        None,
        "Where to look first for the module of --task. Default: the current directory, then Python's path.",
        is_path=True,
        defines_result=False,
    )


def naming(cls: type[Task]) -> dict[str, Any]:
    """The settings that name a user's task."""
    if is_built_in(cls):
        return {}
    name = imports.name_of(TASKS, cls)
    return {"task": name, "task_folder": imports.source_folder(name)}


def default_config(cls: type[Task]) -> TrainingConfig:
    return default_of(cls.__dataclass_fields__["config"])


def declarations(cls: type[Task]) -> list[Declaration]:
    """Every flag, with this task's default."""
    check_class(cls)
    config = default_config(cls)
    return declarations_of(cls) + [
        dataclasses.replace(item, default=getattr(config, item.name)) for item in config.declarations()
    ]


def check_class(cls: type[Task]) -> None:
    name, fields = cls.__name__, {field.name for field in dataclasses.fields(cls)}
    for each, hint in inspect.get_annotations(cls).items():
        if "__dataclass_fields__" not in vars(cls) and "ClassVar" not in str(hint):
            raise UsageError(
                f"{name} has the field {each}, so declare it with @dataclasses.dataclass(frozen=True)"
            )
    if not isinstance(config := default_config(cls), TrainingConfig):
        raise UsageError(
            f"{name}.config holds the training flags, so its default must be a seqjax.TrainingConfig"
        )
    if clash := sorted(fields & config.as_dict().keys()):
        raise UsageError(
            f"{name} has a field {clash[0]}, which is a training flag already. Rename it. The flag is "
            f"self.config.{clash[0]}, and `config: seqjax.TrainingConfig = "
            f"seqjax.TrainingConfig({clash[0]}=...)` sets its default"
        )
    if shadowed := [
        each
        for each in config.as_dict()
        if isinstance(getattr(cls, each, None), int | float | str) and not hasattr(Task, each)
    ]:
        raise UsageError(
            f"{name}.{shadowed[0]} would not set --{shadowed[0]}. Rename it, or give the flag's default with "
            f"`config: seqjax.TrainingConfig = seqjax.TrainingConfig({shadowed[0]}=...)`"
        )
    taken = {*dir(Task), *_COMMANDS_OWN, *NamedTask.__dataclass_fields__, *ProcessConfig().as_dict()}
    if clash := sorted(fields & taken - {"config", "select_by", "maximize"}):
        raise UsageError(f"{name} has a field {clash[0]}, and seqjax uses that name. Rename it")


def from_flags(cls: type[_Task], values: Mapping[str, Any]) -> _Task:
    """Takes the values that belong to the task."""
    check_class(cls)
    config = _config_with(default_config(cls), values)
    return _make(cls, dataclasses.replace(config, _derived=values.get(DERIVED, ())), values)


def with_flags(task: _Task, values: Mapping[str, Any]) -> _Task:
    """A copy with these values, of which each must belong to it."""
    if not isinstance(task, Task):
        raise UsageError(f"the task is {described(task)}; expected an instance of a subclass of seqjax.Task")
    names = [item.name for item in declarations(type(task))]
    if "data" in values and hasattr(task, "in_memory"):
        task = dataclasses.replace(task, **{"in_memory": values["data"]})
        values = {name: value for name, value in values.items() if name != "data"}
    if not isinstance(task.config, expected := type(default_config(type(task)))):
        raise UsageError(
            f"config is {described(task.config)}; expected a {expected.__module__}.{expected.__name__}"
        )
    for name in values.keys() - {*names, *task.config.as_dict()}:
        close = difflib.get_close_matches(name, names, n=1)
        raise UsageError(
            f"{type(task).__name__} has no setting {name!r}" + "".join(f". Did you mean {c}?" for c in close)
        )
    return _make(type(task), _config_with(task.config, values), values, task)


def from_stored(given: _Task | type[_Task], values: Mapping[str, Any]) -> _Task:
    """An instance gives the fields that no flag can."""
    cls, task = (given, None) if isinstance(given, type) else (type(given), given)
    check_class(cls)
    if cell := getattr(task and task.config, "cell_object", None):
        named_cells.describe(cell)  # The stored settings then find it.
    return _make(cls, type(task.config if task else default_config(cls)).from_stored(values), values, task)


def own_settings(task: Task) -> dict[str, Any]:
    """As they are stored. JSON has no infinity, which only a default can be."""
    values = {item.name: item.checked(getattr(task, item.name)) for item in declarations_of(type(task))}
    return {
        name: value for name, value in values.items() if not isinstance(value, float) or math.isfinite(value)
    }


def objects(task: Task) -> dict[str, str]:
    """A description of each field that no flag can give, unless it has its default."""
    flags = {"config", *(item.name for item in declarations_of(type(task)))}
    fields = [
        field
        for field in dataclasses.fields(task)
        if field.init and field.compare and field.name not in flags
    ]
    found = {field.name: (_description(getattr(task, field.name)), default_of(field)) for field in fields}
    return {name: text for name, (text, default) in found.items() if text != _description(default)}


def is_from_flags(task: Task) -> bool:
    """Whether flags could give all that it holds."""
    others = [
        getattr(group, field.name) is field.default
        for group in (task, task.config)
        for field in dataclasses.fields(group)
        if not field.compare and field.default is None
    ]
    return all(others) and not (objects(task) or task.config.uses_optax)


def as_dict(task: Task) -> dict[str, Any]:
    """The value of every flag."""
    return naming(type(task)) | own_settings(task) | task.config.as_dict()


def _description(value: Any) -> str:
    """The same in every process. It holds no data: an array is its shape, and most else is a hash."""

    def text(leaf: Any) -> str:
        found = (
            described(leaf) if hasattr(leaf, "shape") else getattr(leaf, "__qualname__", None) or repr(leaf)
        )
        return re.sub(r" at 0x[0-9a-f]+", "", " ".join(found.split()))

    is_model = callable(value) and dataclasses.is_dataclass(value)  # such as a cell
    if is_model or hasattr(value, "shape") or hasattr(value, "__qualname__") or value is None:
        return text(value)[:1000]
    content = sorted(map(text, value)) if isinstance(value, set | frozenset) else jax.tree.map(text, value)
    return f"{type(value).__name__} {hashlib.sha256(text(content).encode()).hexdigest()[:12]}"


def _config_with(config: TrainingConfig, values: Mapping[str, Any]) -> TrainingConfig:
    """A value that is given displaces what it excludes."""
    declared = {item.name: item for item in config.declarations()}
    if not values:
        return config
    given = {name: value for name, value in values.items() if name in declared}
    displaced = displaced_by(values, declared)
    if named_cells.holds_layers(given.get("cell")):  # They bring their own.
        displaced |= {"hidden_size", "cell_options"}
    if not isinstance(given.get("optimizer", ""), str):  # So does one of Optax's.
        displaced |= WITH_OPTAX.keys()
    return config.overridden(displaced, values)


def _make(
    cls: type[_Task], config: TrainingConfig, values: Mapping[str, Any], task: _Task | None = None
) -> _Task:
    if config.parameters and "hidden_size" in cls.__dataclass_fields__.keys() - values.keys():
        # Until its width is chosen, the task needs one that it accepts.
        usual = [width for width in [getattr(task or cls, "hidden_size", None)] if width]
        return widths.first_accepted(lambda n: _make(cls, config, {**values, "hidden_size": n}, task), usual)
    own = {}
    for item in declarations_of(cls):
        if item.name in values or task:
            own[item.name] = item.as_annotated(
                item.checked(values.get(item.name, getattr(task, item.name, None)))
            )
    if task:
        return dataclasses.replace(task, config=config, **own)
    for field in dataclasses.fields(cls):
        if field.init and field.name not in own and default_of(field) is dataclasses.MISSING:
            is_flag = field.name in (item.name for item in declarations_of(cls))
            advice = (
                f"--{field.name} is required"
                if is_flag
                else f"no flag can give {field.name}, which has no default"
            )
            raise UsageError(f"{cls.__name__}: {advice}")
    return cls(config=config, **own)
