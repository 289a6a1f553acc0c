"""Importing a user's cell or task, which a flag names as module:Class."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import logging
import re
import site
import sys
import traceback
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from seqjax.errors import UsageError

_log = logging.getLogger(__name__)

_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")
_MAIN_GUARD = re.compile(r"""^if __name__ == ["']__main__["']:""", re.MULTILINE)
# For each class that has been named: its module, and the folders that were searched for it.
_named: dict[str, tuple[ModuleType, list[str]]] = {}


class Kind(NamedTuple):
    flag: str
    bases: tuple[type, ...]
    built_in: Mapping[str, type]
    example: str

    def holds(self, value: Any) -> bool:
        return isinstance(value, type) and issubclass(value, self.bases) and value not in self.bases


def name_of(kind: Kind, cls: type) -> str:
    """As the flag would give it. A script's class goes by the script's name, if that is safe to import."""
    module = cls.__module__
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    if module == "__main__" and script.is_file() and resolves_to(f"{module}:{cls.__qualname__}", cls):
        stem = getattr(sys.modules[module].__spec__, "name", script.stem)
        is_safe = _MAIN_GUARD.search(script.read_text(errors="replace")) and _IMPORT_PATH.fullmatch(
            f"{stem}:_"
        )
        if is_safe and sys.modules.setdefault(stem, sys.modules[module]) is sys.modules[module]:
            module = stem
    return f"{module}:{cls.__qualname__}"


def is_importable(name: str) -> bool:
    """Whether it is a name at all. A class that is defined in a function has none."""
    return bool(_IMPORT_PATH.fullmatch(name))


def resolves_to(name: str, cls: type) -> bool:
    """Whether a module that is imported holds the class under that name."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    return functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), found) is cls


def find_class(kind: Kind, name: str, folder: str | None = None) -> Any:
    """A built-in class, or `module:Class` from `folder`, the current directory or Python's path.

    This runs the module's code. A name that a stored run gives must pass `trust.admit` first.
    """
    if name in kind.built_in:
        return kind.built_in[name]
    _check_namesake(kind, name, folder)
    return import_class(kind, name, search_path(folder))


def search_path(folder: str | None) -> list[str]:
    return [str(Path(each).expanduser().absolute()) for each in filter(None, [folder, "."])]


def import_class(kind: Kind, name: str, folders: list[str]) -> Any:
    module_name, class_name = _split(kind, name)
    if (module := sys.modules.get(module_name)) is None:
        module = _import(kind, name, module_name, folders)
    elif is_named(name):
        folders = searched_folders(name)
    else:
        folders = list(filter(None, [source_folder(name)]))
    found: Any = module
    for part in class_name.split("."):
        found = getattr(found, part, None)
    if not kind.holds(found):
        others = ", ".join(label for label, value in vars(module).items() if kind.holds(value)) or "none"
        bases = " or ".join(f"seqjax.{base.__name__}" for base in kind.bases)
        raise UsageError(
            f"--{kind.flag}={name}: {module_name} has no subclass of {bases} by that name; it has {others}"
        )
    if inspect.isabstract(found):
        raise UsageError(
            f"--{kind.flag}={name}: the class lacks {', '.join(sorted(found.__abstractmethods__))}"
        )
    if not (dataclasses.is_dataclass(found) and found.__hash__):
        raise UsageError(f"--{kind.flag}={name}: declare the class with @dataclasses.dataclass(frozen=True)")
    _named[name] = module, folders
    return found


def is_named(name: str) -> bool:
    """Whether this command or program has asked for the class, so that it takes no further import."""
    return name in _named and _named[name][0] is sys.modules.get(name.partition(":")[0])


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


def find_module(kind: Kind, name: str, folders: list[str]) -> str | None:
    """The file or folder that the class's top-level module comes, or would come, from. No code is run."""
    top = _split(kind, name)[0].partition(".")[0]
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


def locate(kind: Kind, name: str, folders: list[str]) -> str:
    """As `find_module`, but an error if there is none."""
    if (origin := find_module(kind, name, folders)) is None:
        top = re.split("[.:]", name)[0]
        raise UsageError(
            f"--{kind.flag}={name}: there is no module {top} in {', '.join(folders)} or on Python's path. "
            f"Install the package that has it, or put {top}.py in one of those"
        )
    return origin


def source_folder(name: str) -> str | None:
    """The folder that a class was imported from, unless it is built in or installed."""
    top = re.split("[.:]", name)[0]
    if ":" not in name or top in ("seqjax", "__main__"):
        return None
    module = sys.modules.get(top)
    if not (place := next(iter(getattr(module, "__path__", [])), getattr(module, "__file__", None))):
        return None
    folder = str(Path(place).parent)
    return None if folder in (*site.getsitepackages(), site.getusersitepackages()) else folder


def _split(kind: Kind, name: str) -> tuple[str, str]:
    module_name, _, class_name = name.partition(":")
    if not _IMPORT_PATH.fullmatch(name) or module_name.endswith(".py"):
        choices = f"one of {', '.join(kind.built_in)}, or " if kind.built_in else ""
        raise UsageError(
            f"--{kind.flag}={name}: expected {choices}module:Class, such as my_{kind.flag}:{kind.example} "
            f"for a class in my_{kind.flag}.py"
        )
    return module_name, class_name


def _check_namesake(kind: Kind, name: str, folder: str | None) -> None:
    """Python holds one module of a name, so two runs' my_cell.py cannot share a process."""
    top, imported_from = re.split("[.:]", name)[0], source_folder(name)
    if folder and imported_from and Path(folder).resolve() != Path(imported_from).resolve():
        wanted, loaded = (Path(place, f"{top}.py") for place in (folder, imported_from))
        is_a_copy = wanted.is_file() and loaded.is_file() and wanted.read_bytes() == loaded.read_bytes()
        if not is_a_copy and PathFinder.find_spec(top, [folder]):
            raise UsageError(
                f"--{kind.flag}={name} is in {folder}, and this process has another {top}, from "
                f"{imported_from}. Use a new process, or rename one of them"
            )


def _import(kind: Kind, name: str, module_name: str, folders: list[str]) -> ModuleType:
    # A warning, so that it shows without any logging set up.
    _log.warning(
        "Importing %s, from %s, for --%s=%s.", module_name, locate(kind, name, folders), kind.flag, name
    )
    with _searching(folders):
        try:
            return importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise UsageError(f"--{kind.flag}={name} needs the module {error.name}. Install it") from error
        except Exception as error:  # It is the user's code.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
            raise UsageError(
                f"--{kind.flag}={name}: importing it raised {type(error).__name__}: {error}{where}"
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
