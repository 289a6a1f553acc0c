"""Between a cell and the text of --cell and --cell_options."""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from seqjax.cells import BY_NAME, Cell
from seqjax.errors import UsageError
from seqjax.models.imports import Kind, find_class, is_importable, name_of, resolves_to

CELLS = Kind("cell", Cell, BY_NAME, "Leaky")

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
# The cells that this program has given as objects, by their descriptions.
_objects: dict[tuple[str, tuple[str, ...]], Cell] = {}


def describe(cell: Any) -> tuple[str, tuple[str, ...]]:
    """--cell and --cell_options. A cell that they cannot give is named `<Class>`."""
    kind = type(cell)
    fields = [field for field in dataclasses.fields(cell) if field.init and field.name != "hidden_size"]
    values = {
        field.name: getattr(cell, field.name)
        for field in fields
        if getattr(cell, field.name) != field.default
    }
    options = tuple(
        re.sub(" at 0x[0-9a-f]+", "", f"{label}={getattr(value, '__qualname__', value)}")
        for label, value in values.items()
    )
    name = next((name for name, each in BY_NAME.items() if each is kind), None) or name_of(CELLS, kind)
    with contextlib.suppress(UsageError):
        is_named = name in BY_NAME or (is_importable(name) and resolves_to(name, kind))
        if is_named and make_cell(name, options, cell.hidden_size, "float32", None) == cell:
            return name, options
    name = f"<{kind.__name__}>"
    _objects[name, options] = cell
    return name, options


def is_an_object(name: str) -> bool:
    return name.startswith("<")


def find_object(name: str, options: tuple[str, ...], given: Cell | None) -> Cell | None:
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


def make_cell(name: str, options: Sequence[str], hidden_size: int, dtype: str, folder: str | None) -> Cell:
    kind: Any = find_class(CELLS, name, folder)
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    values: dict[str, Any] = {"hidden_size": hidden_size}
    if dtype != "float32" and "dtype" in fields:
        values["dtype"] = dtype
    choices = [field for field in fields if field not in ("hidden_size", "dtype")]
    try:
        for option in options:
            label, _, text = (part.strip() for part in option.partition("="))
            if label not in choices:
                expected = f"expected one of {', '.join(choices)}" if choices else "it has none"
                if not label.isidentifier():
                    expected = """a value with commas needs quotes, as in '"sizes=(1,2)"'"""
                raise ValueError(f"{name} has no option {label!r}; {expected}")
            values[label] = _parse(fields[label], text)
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"--cell={name} --cell_options={','.join(options)}: {error}") from error


def _parse(field: dataclasses.Field[Any], text: str) -> Any:
    """By the field's annotation, or failing that as a Python literal or as text."""
    kind = getattr(field.type, "__name__", field.type)
    if kind == "bool":
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"{field.name} is {text!r}; expected true or false")
        return _BOOLEANS[text.lower()]
    if kind in ("int", "float", "str"):
        return {"int": int, "float": float, "str": str}[kind](text)
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _BOOLEANS.get(text.lower(), text)
    return tuple(value) if isinstance(value, list) else value
