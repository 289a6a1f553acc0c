"""Between a cell and the text of --cell and --cell_options."""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from seqjax.cells import Cell
from seqjax.errors import UsageError
from seqjax.layers import BY_NAME, Attention, Layer
from seqjax.models.imports import Kind, find_class, is_importable, name_of, resolves_to

CELLS = Kind("cell", (Cell, Layer), BY_NAME, "Leaky")

# One layer for each name in --cell. Each is a dataclass with a field `hidden_size`.
Pattern: TypeAlias = tuple[Any, ...]

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
# The cells that this program has given as objects, by their descriptions.
_objects: dict[tuple[str, tuple[str, ...]], Pattern] = {}


def listed_cells(cell: Any) -> list[str]:
    """The names in --cell, bottom first. From Python it may be a list."""
    text = ",".join(map(str, _as_tuple(cell)))
    return [name.strip() for name in text.split(",")]


def holds_layers(cell: Any) -> bool:
    return any(isinstance(each, Layer) for each in _as_tuple(cell))


def as_pattern(cell: Any, folder: str | None) -> Pattern:
    """From a layer, or a list of layers and names. A name gets the layers' width."""
    layers: list[Any] = [each for each in _as_tuple(cell) if isinstance(each, Layer)]
    for layer in layers:
        _options_of(type(layer))
    if len(sizes := {layer.hidden_size for layer in layers}) > 1:
        raise UsageError(f"the cells have the hidden sizes {sorted(sizes)}; expected one for all")
    return tuple(
        each if isinstance(each, Layer) else make_pattern(each, (), min(sizes), "float32", folder)[0]
        for each in _as_tuple(cell)
    )


def describe(cell: Any) -> tuple[str, tuple[str, ...]]:
    """--cell and --cell_options, for a layer or a pattern. What they cannot give is named `<Class>`."""
    pattern = _as_tuple(cell)
    kinds, built_in = [type(each) for each in pattern], {kind: name for name, kind in BY_NAME.items()}
    names = [built_in.get(kind) or name_of(CELLS, kind) for kind in kinds]
    texts = (
        f"{_short(name)}." * (len(pattern) > 1) + f"{label}={getattr(value, '__qualname__', value)}"
        for name, each in zip(names, pattern, strict=True)
        for label, field in _options_of(type(each)).items()
        # A task has a default of its own for this one.
        if (value := getattr(each, label)) != field.default
        or (isinstance(each, Attention) and label == "window")
    )
    options = tuple(dict.fromkeys(re.sub(" at 0x[0-9a-f]+", "", text) for text in texts))
    with contextlib.suppress(UsageError):
        are_named = all(
            name in BY_NAME or (is_importable(name) and resolves_to(name, kind))
            for name, kind in zip(names, kinds, strict=True)
        )
        if are_named and make_pattern(names, options, pattern[0].hidden_size, "float32", None) == pattern:
            return ",".join(names), options
    name = ",".join(f"<{kind.__name__}>" for kind in kinds)
    _objects[name, options] = pattern
    return name, options


def is_an_object(name: str) -> bool:
    return name.startswith("<")


def find_object(name: str, options: tuple[str, ...], given: Pattern | None) -> Pattern | None:
    """For stored settings, it is the last one that this program gave. The run then checks its outputs."""
    if not is_an_object(name):
        return None
    if given is not None and describe(given) == (name, options):
        return given
    if (name, options) not in _objects:
        raise UsageError(
            f"the cell {name} was given as an object, which no run can store. In Python, give it again: "
            "seqjax.load(workdir, task=Task(Config(cell=...)))"
        )
    return _objects[name, options]


def make_pattern(
    cell: Any,
    options: Sequence[str],
    hidden_size: int,
    dtype: str,
    folder: str | None,
    defaults: Mapping[type, dict[str, Any]] | None = None,
) -> Pattern:
    """An option goes to each listed cell that has it. `attention.window=64` goes to one kind, and wins."""
    names = listed_cells(cell)
    kinds = {name: find_class(CELLS, name, folder) for name in names}
    fields = {name: _options_of(kind) for name, kind in kinds.items()}
    values: dict[str, dict[str, Any]] = {name: {"hidden_size": hidden_size} for name in kinds}
    for name, kind in kinds.items():
        for base, own in (defaults or {}).items():
            # A subclass that declares another default keeps it.
            if issubclass(kind, base):
                values[name] |= {
                    label: x for label, x in own.items() if getattr(kind, label) == getattr(base, label)
                }
        if fields[name].pop("dtype", None) and dtype != "float32":
            values[name]["dtype"] = dtype
    try:
        for option in sorted(options, key=lambda option: "." in option.partition("=")[0]):
            path, _, text = (part.strip() for part in option.partition("="))
            owner, _, label = path.rpartition(".")
            if not label.isidentifier():
                raise ValueError(
                    f"""{path!r} is no option; a value with commas needs quotes, as in '"sizes=(1,2)"'"""
                )
            if not (meant := [name for name in kinds if owner in ("", name, _short(name))]):
                raise ValueError(f"{owner} is not among the cells")
            if not (takers := [name for name in meant if label in fields[name]]):
                raise ValueError(". ".join(_lacks(name, label, [*fields[name]]) for name in meant))
            for name in takers:
                values[name][label] = _parse(fields[name][label], text)
        return tuple(kinds[name](**values[name]) for name in names)
    except (TypeError, ValueError) as error:
        raise UsageError(f"--cell={','.join(names)} --cell_options={','.join(options)}: {error}") from error


def _as_tuple(cell: Any) -> tuple[Any, ...]:
    return tuple(cell) if isinstance(cell, list | tuple) else (cell,)


def _short(name: str) -> str:
    return name.rpartition(":")[2]


def _options_of(kind: type) -> dict[str, dataclasses.Field[Any]]:
    """Its fields but for `hidden_size`, which it must have."""
    found: tuple[Any, ...] = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    fields = {field.name: field for field in found if field.init}
    if not fields.pop("hidden_size", None):
        raise UsageError(
            f"--cell: {kind.__name__} needs to be a dataclass with a field hidden_size. The commands stack "
            "layers themselves, and --block wraps each in a Block"
        )
    return fields


def _lacks(name: str, label: str, choices: Sequence[str]) -> str:
    expected = f"expected one of {', '.join(choices)}" if choices else "it has none"
    return f"{name} has no option {label!r}; {expected}"


def _parse(field: dataclasses.Field[Any], text: str) -> Any:
    """By the field's annotation, or failing that as a Python literal or as text."""
    kind = getattr(field.type, "__name__", field.type)
    if kind == "bool":
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"{field.name} is {text!r}; expected true or false")
        return _BOOLEANS[text.lower()]
    if kind in ("int", "float", "str"):
        try:
            return {"int": int, "float": float, "str": str}[kind](text)
        except ValueError:
            raise ValueError(
                f"{field.name} is {text!r}; expected a {'whole ' * (kind == 'int')}number"
            ) from None
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _BOOLEANS.get(text.lower(), text)
    return tuple(value) if isinstance(value, list) else value
