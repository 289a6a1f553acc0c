"""From the text of --cell and --cell_options to a cell."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from seqjax.cells import BY_NAME, Cell
from seqjax.errors import UsageError
from seqjax.models.imports import Kind, find_class

CELLS = Kind("cell", Cell, BY_NAME, "Leaky")

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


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
