"""From the text of --cell and --cell_options to a cell."""

import ast
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import logging
import re
import site
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from seqjax.cells import BY_NAME, Cell
from seqjax.errors import UsageError

_log = logging.getLogger(__name__)

_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
# For each cell that has been named: its module, and the folders that were searched for it.
_named: dict[str, tuple[ModuleType, list[str]]] = {}


def find_class(name: str, folder: str | None = None) -> type[Cell]:
    """A built-in cell, or `module:Class` from `folder`, the current directory or Python's path.

    This runs the module's code. A name that a stored run gives must pass `trust.admit` first.
    """
    if name in BY_NAME:
        return BY_NAME[name]
    _check_namesake(name, folder)
    return import_class(name, search_path(folder))


def search_path(folder: str | None) -> list[str]:
    return [str(Path(each).expanduser().absolute()) for each in filter(None, [folder, "."])]


def import_class(name: str, folders: list[str]) -> type[Cell]:
    module_name, class_name = _split(name)
    if (module := sys.modules.get(module_name)) is None:
        module = _import(name, module_name, folders)
    elif is_named(name):
        folders = searched_folders(name)
    else:
        folders = list(filter(None, [source_folder(name)]))
    found: Any = module
    for part in class_name.split("."):
        found = getattr(found, part, None)
    if not _is_cell_class(found):
        others = ", ".join(label for label, value in vars(module).items() if _is_cell_class(value)) or "none"
        raise UsageError(
            f"--cell={name}: {module_name} has no subclass of seqjax.Cell by that name; it has {others}"
        )
    if inspect.isabstract(found):
        raise UsageError(f"--cell={name}: the class lacks {', '.join(sorted(found.__abstractmethods__))}")
    if not (dataclasses.is_dataclass(found) and found.__hash__):
        raise UsageError(f"--cell={name}: declare the class with @dataclasses.dataclass(frozen=True)")
    _named[name] = module, folders
    return found  # type: ignore[return-value]


def is_named(name: str) -> bool:
    """Whether this command or program has asked for the cell, so that it takes no further import."""
    return name in _named and _named[name][0] is sys.modules.get(_split(name)[0])


def searched_folders(name: str) -> list[str]:
    return _named[name][1]


@contextlib.contextmanager
def one_command() -> Iterator[None]:
    """What one command names says nothing for another in the same process."""
    earlier = dict(_named)
    _named.clear()
    try:
        yield
    finally:
        _named.clear()
        _named.update(earlier)


def find_module(name: str, folders: list[str]) -> str | None:
    """The file or folder that the cell's top-level module comes, or would come, from. No code is run."""
    top = _split(name)[0].partition(".")[0]
    if (module := sys.modules.get(top)) is not None:
        places = [getattr(module, "__file__", None), *getattr(module, "__path__", [])]
    else:
        importlib.invalidate_caches()
        # The folders stay off `sys.path`, since other finders may import things as they search.
        spec = PathFinder.find_spec(top, [*folders, *sys.path]) or importlib.util.find_spec(top)
        if spec is None:
            return None
        places = [spec.origin if spec.has_location else None, *(spec.submodule_search_locations or [])]
    return next((str(Path(place).resolve()) for place in places if place), top)


def locate(name: str, folders: list[str]) -> str:
    """As `find_module`, but an error if there is none."""
    if (origin := find_module(name, folders)) is None:
        top = re.split("[.:]", name)[0]
        raise UsageError(
            f"--cell={name}: there is no module {top} in {', '.join(folders)} or on Python's path. "
            f"Install the package that has it, or put {top}.py in one of those"
        )
    return origin


def source_folder(name: str) -> str | None:
    """The folder that a cell was imported from, unless it is built in or installed."""
    top = re.split("[.:]", name)[0]
    if name in BY_NAME or top in ("seqjax", "__main__"):
        return None
    module = sys.modules.get(top)
    if not (place := next(iter(getattr(module, "__path__", [])), getattr(module, "__file__", None))):
        return None
    folder = str(Path(place).parent)
    return None if folder in (*site.getsitepackages(), site.getusersitepackages()) else folder


def make_cell(name: str, options: Sequence[str], hidden_size: int, dtype: str, folder: str | None) -> Cell:
    kind: Any = find_class(name, folder)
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


def _split(name: str) -> tuple[str, str]:
    module_name, _, class_name = name.partition(":")
    if not _IMPORT_PATH.fullmatch(name) or module_name.endswith(".py"):
        raise UsageError(
            f"--cell={name}: expected one of {', '.join(BY_NAME)}, or module:Class, such as my_cell:Leaky "
            "for a class in my_cell.py"
        )
    return module_name, class_name


def _check_namesake(name: str, folder: str | None) -> None:
    """Python holds one module of a name, so two runs' my_cell.py cannot share a process."""
    top, imported_from = re.split("[.:]", name)[0], source_folder(name)
    if folder and imported_from and Path(folder).resolve() != Path(imported_from).resolve():
        wanted, loaded = (Path(place, f"{top}.py") for place in (folder, imported_from))
        is_a_copy = wanted.is_file() and loaded.is_file() and wanted.read_bytes() == loaded.read_bytes()
        if not is_a_copy and PathFinder.find_spec(top, [folder]):
            raise UsageError(
                f"--cell={name} is in {folder}, and this process has another {top}, from {imported_from}. "
                "Use a new process, or rename one of them"
            )


def _import(name: str, module_name: str, folders: list[str]) -> ModuleType:
    # A warning, so that it shows without any logging set up.
    _log.warning("Importing %s, from %s, for --cell=%s.", module_name, locate(name, folders), name)
    with _searching(folders):
        try:
            return importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise UsageError(f"--cell={name} needs the module {error.name}. Install it") from error
        except Exception as error:  # It is the user's code.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
            raise UsageError(
                f"--cell={name}: importing it raised {type(error).__name__}: {error}{where}"
            ) from error


@contextlib.contextmanager
def _searching(folders: list[str]) -> Iterator[None]:
    sys.path[:0] = folders
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)


def _is_cell_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Cell) and value is not Cell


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
