"""absl flags, derived from settings. Each parse has flags of its own, so commands can share a process."""

import csv
import dataclasses
import inspect
import json
import os
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from seqjax.errors import UsageError
from seqjax.settings import DERIVED, Declaration, Section, Settings, Spec, as_flag, displaced_by
from seqjax.training.flagfile import Derivation

_KIND_NAMES = {int: "a whole number", float: "a number"}
_LISTED_FIRST = ("train", "valid", "test")
_QUOTED = re.compile(r"\A(--\w+):=")
# Takes the JSON of `--name:=JSON` through absl. No argument of a process can hold it.
_JSON_FOLLOWS = "\0"


class _Layer(NamedTuple):
    """The command line, or one flagfile."""

    values: dict[str, Any]
    derivation: Derivation


class _FlagValues(flags.FlagValues):
    def read_flags_from_files(self, argv: Sequence[str], force_gnu: bool = True) -> list[str]:
        # absl would splice flagfiles in place, where they override the flags before them.
        return list(argv)


class _BooleanOrUnset(flags.BooleanParser):
    def parse(self, argument: Any) -> Any:
        return argument if argument == "" else super().parse(argument)


def given(
    arguments: Sequence[str],
    declarations: Sequence[Declaration],
    ignoring: Callable[[Path], bool] = lambda path: False,
    ignore_others: bool = False,
    stored: Sequence[str] = (),
) -> dict[str, Any]:
    """The values that the arguments and their flagfiles set, but for the flagfiles that it is `ignoring`.

    The command line overrides flagfiles, a later file an earlier, and all of them a run's `stored` lines. An
    undeclared flag is an error, unless it is to `ignore_others`.
    """
    declared = {item.name: item for item in declarations}
    layers = [*_layers(stored, declared, (Path("run.json"),), ignoring, ignore_others)] if stored else []
    layers += _layers(arguments, declared, (), ignoring, ignore_others)
    # flags.cfg lists every flag, set or not. On the command line this is a shell variable that was not set.
    if layers[-1].values.get("train") == () and not layers[-1].values.get("dataset"):
        raise UsageError("--train is empty; expected a file")
    as_written = _merged([layer.values for layer in layers], declared)
    current, still_derived = [], dict[str, Any]()
    for values, derivation in layers:
        # A line that has been edited is given.
        derived = {
            name: value
            for name, value in derivation.given.items()
            if name in values and as_flag(name, values[name]) == as_flag(name, derivation.derived[name])
        }
        still_derived = {name: value for name, value in still_derived.items() if name not in values}
        if derivation.applies_to(values, as_written):
            still_derived |= derived
        else:
            was_set = {
                name: declared[name].checked(x)
                for name, x in derived.items()
                if not _is_default(declared[name], x)
            }
            values = {name: value for name, value in values.items() if name not in derived} | was_set
        current.append(values)
    return _merged(current, declared) | ({DERIVED: still_derived} if still_derived else {})


def describe(groups: Sequence[type[Settings]], own: Sequence[Declaration] = ()) -> str:
    """The flags as --help shows them, by subject. `own` are a task's, with its defaults for the groups'."""
    entries: dict[Section, list[str]] = {section: [] for section in Section}
    declared = {item.name: item for group in reversed(groups) for item in group.declarations()}
    sections = {item.name: item.spec.section or Section.TASK for item in own if item.name not in declared}
    for group in groups:
        sections |= {name: section for name, section in _sections(group).items() if name not in sections}
    declared |= {item.name: item for item in own}
    for name in dict.fromkeys([*filter(sections.__contains__, _LISTED_FIRST), *sections]):
        entries[sections[name]].append(_describe(declared[name]))
    entries[Section.GENERAL].append(
        _entry("--flagfile=", "A file of flags, one a line. The command line overrides it.")
    )
    return "\n\n".join("\n".join([f"{section}:", *lines]) for section, lines in entries.items() if lines)


def _sections(group: type[Settings]) -> dict[str, Section]:
    """A command's own settings come first. One that is declared again stays in its first section."""
    sections = {}
    for base in group.__mro__:
        section = Section.GENERAL
        for name in inspect.get_annotations(base):
            if spec := base.__dataclass_fields__[name].metadata.get(Spec):  # type: ignore[attr-defined]
                sections[name] = section = spec.section or section
    return sections


def _describe(item: Declaration) -> str:
    choices = ", ".join(
        str(each) if str(each)[:1].isalnum() else repr(each) for each in item.spec.choices or ()
    )
    default = None if item.default in ("", dataclasses.MISSING) else item.default
    flag = f"--[no]{item.name}" if item.kind is bool and not item.is_list else as_flag(item.name, default)
    return _entry(flag, (item.spec.help + (f" One of: {choices}." if choices else "")).strip()).rstrip()


def _entry(flag: str, text: str) -> str:
    indent = " " * 6
    return f"  {flag}\n" + textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent)


def _is_default(item: Declaration, value: Any) -> bool:
    is_left_open = value is None and not item.is_optional
    return is_left_open or as_flag(item.name, value) == as_flag(item.name, item.default)


def _merged(layers: Sequence[dict[str, Any]], declared: dict[str, Declaration]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        displaced = displaced_by(layer, declared)
        values = {name: value for name, value in values.items() if name not in displaced} | layer
    return values


def _layers(
    lines: Sequence[str],
    declared: dict[str, Declaration],
    within: tuple[Path, ...],
    ignoring: Callable[[Path], bool],
    ignore_others: bool,
) -> Iterator[_Layer]:
    """Those of the flagfiles that `lines` name, and then their own. `within` are the files that led here."""
    where = f"{within[-1]}: " if within else ""
    arguments = [line for line in lines if not within or (line and not line.startswith(("#", "//")))]
    flag_values = _FlagValues()
    for item in declared.values():
        if item.kind is bool and not item.is_list:
            flags.DEFINE_bool(item.name, None, "A setting.", flag_values)
            if item.is_optional:
                flag_values[item.name].parser = _BooleanOrUnset()
        else:
            flags.DEFINE_string(item.name, None, "A setting.", flag_values)
            flag_values[item.name].boolean = item.spec.is_switch
    flags.DEFINE_multi_string("flagfile", [], "A file of flags.", flag_values)
    try:
        quoted = [_QUOTED.sub(rf"\1={_JSON_FOLLOWS}", each) for each in arguments]
        _, *stray = flag_values(["seqjax", *quoted], known_only=ignore_others)
    except (flags.Error, ValueError) as error:
        raise UsageError(f"{where}{error}".rstrip(".?") + ". --help lists the flags") from error
    stray = [] if ignore_others else stray
    positional = [item.name for item in declared.values() if item.spec.positional]
    if stray and not positional:
        raise UsageError(f"{where}{stray[0]!r} is not a flag. Write --name=value, with commas in a list")
    if any(name.startswith(_JSON_FOLLOWS) for name in flag_values.flagfile):
        raise UsageError(f"{where}--flagfile takes a plain name. Write --flagfile=FILE")
    for path in (_found(name, within) for name in flag_values.flagfile):
        if not ignoring(path):
            yield from _layers(_lines(path, within), declared, (*within, path), ignoring, ignore_others)
    present = [item for item in declared.values() if flag_values[item.name].present]
    values = {item.name: convert(item, flag_values[item.name].value, where) for item in present}
    if "vary_flagfile" in values:
        values["vary_flagfile"] = tuple(str(_found(name, within)) for name in values["vary_flagfile"])
    if stray:
        values[positional[0]] = (*values.get(positional[0], ()), *stray)
    yield _Layer(values, Derivation.of(lines if within else (), where))


def _found(name: str, within: tuple[Path, ...]) -> Path:
    """Beside the flagfile that names it, or else from the current directory."""
    path = Path(name).expanduser()
    beside = within[-1].parent / path if within else path
    return path if path.exists() and not beside.exists() else beside


def _lines(path: Path, within: tuple[Path, ...]) -> list[str]:
    if path.resolve() in map(Path.resolve, within):
        raise UsageError(f"the flagfile {path} includes itself")
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
    except OSError as error:
        raise UsageError(f"cannot read the flagfile {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"the flagfile {path} is not UTF-8; save it as that") from error


def convert(item: Declaration, text: Any, where: str) -> Any:
    if isinstance(text, str) and text.startswith(_JSON_FOLLOWS):
        return _from_json(item, text.removeprefix(_JSON_FOLLOWS), where)
    read: Any = {bool: flags.BooleanParser().parse, int: _whole_number}.get(item.kind, item.kind)
    try:
        if item.is_optional and text == "":
            return None
        if item.is_list:
            # A file whose name holds a comma needs no quoting.
            if item.spec.is_path and "," in text and os.path.exists(text):  # noqa: PTH110
                return (text,)
            return tuple(map(read, filter(None, next(csv.reader([text], skipinitialspace=True)))))
        return read(text)
    except (ValueError, csv.Error) as error:
        expected = _KIND_NAMES.get(item.kind, "values with commas between")
        raise UsageError(f"{where}--{item.name}={text}: expected {expected}") from error


def _whole_number(text: str) -> int:
    """3e5 is one too."""
    is_exact = re.fullmatch(r"[\d.]+e\d\d?", text) and Fraction(text).denominator == 1
    return int(Fraction(text) if is_exact else text)


def _from_json(item: Declaration, text: str, where: str) -> Any:
    try:
        return item.checked(json.loads(text))
    except (json.JSONDecodeError, TypeError) as error:
        example = '["a", "b"]' if item.is_list else '"a"'
        raise UsageError(f"{where}--{item.name}:={text}: expected JSON, as in {example}") from error
