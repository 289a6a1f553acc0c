"""Settings, each declared once as a dataclass field. Flags, checks and `flags.cfg` derive from that."""

import csv
import dataclasses
import enum
import functools
import inspect
import io
import json
import logging
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from seqjax.errors import UsageError

MAX_SEED = 2**32 - 1
# Among the values of flags: those that a stored run derived, each with what it had been given.
DERIVED = "_derived"

_PATH_UNIONS = ({str, Path}, {str, os.PathLike}, {str, os.PathLike[str]})

_log = logging.getLogger(__name__)


class Section(enum.StrEnum):
    """The headings of --help, in their order."""

    GENERAL = "General"
    TASK = "The task's own"
    SEARCH = "Hyperparameter search"
    BENCHMARK = "What to time"
    DATA = "Data"
    FILES = "File format"
    TOKENS = "Tokenisation"
    PICTURES = "Pictures"
    FORECAST = "Forecast"
    MODEL = "Model"
    EMBEDDINGS = "Embeddings"
    LOSS = "Loss and regularisation"
    TRAINING = "Batches and length of training"
    OPTIMIZER = "Optimiser"
    SCHEDULE = "Learning-rate schedule"
    AVERAGING = "Weight averaging"
    VALIDATION = "Validation, checkpoints and logging"
    DECODING = "Decoding"
    DYNAMIC = "Dynamic evaluation"
    WORDS = "Word embeddings"
    DYNAMICS = "Gradient flow and gates"
    DEVICES = "Devices and precision"
    PROCESSES = "Distributed training"


class Default(int):
    """A number that nobody gave, so a copy with other settings may choose it again."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """What is known about a setting besides its name, type and default."""

    help: str
    # Starts a section of --help, which the class's next settings join.
    section: Section | None = None
    required: bool = False
    choices: Sequence[Any] | None = None
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    # Paths are stored absolute, so that a flagfile works from any directory.
    is_path: bool = False
    # Settings that cannot be combined with this one. On the command line it displaces them from a flagfile.
    excludes: Sequence[str] = ()
    # Settings that this one chooses. Either displaces the other from a flagfile, but a run stores both.
    chooses: Sequence[str] = ()
    # False for what may change when a run is resumed.
    defines_result: bool = True
    # A list that also takes the arguments that are not flags.
    positional: bool = False
    # A text that may also be given as --name or --noname, which are "true" and "false".
    is_switch: bool = False


def setting(default: Any, help: str = "", **spec: Any) -> Any:
    """A dataclass field with a text for --help and any of `Spec`'s checks, which a plain field lacks.

    A default of `None` means that it is chosen or left out.
    """
    return dataclasses.field(default=default, metadata={Spec: Spec(help, **spec)})


@dataclasses.dataclass(frozen=True)
class Declaration:
    name: str
    kind: type  # of the value, or of each item in a list
    is_list: bool
    is_optional: bool
    default: Any  # `dataclasses.MISSING` if it has none
    spec: Spec
    as_annotated: Callable[[Any], Any] = lambda value: value  # from the stored form to a `Path`, say

    def checked(self, value: Any) -> Any:
        """`value` as it is stored, or an error."""
        if value is None and self.is_optional:
            return None
        if not self.is_list:
            return _checked(self, value)
        values = [value] if isinstance(value, str | os.PathLike | numbers.Number) else value
        return tuple(_checked(self, element) for element in values)

    def bounds(self) -> dict[str, float]:
        """The "lowest" and the "highest" value that a number may have, where it has one."""
        spec = self.spec
        if self.kind not in (int, float):
            return {}
        lows = [spec.at_least, None if spec.above is None else math.nextafter(spec.above, math.inf)]
        highs = [spec.at_most, None if spec.below is None else math.nextafter(spec.below, -math.inf)]
        choices = [
            float(x) for x in (() if spec.choices is None else spec.choices) if isinstance(x, numbers.Real)
        ]
        low = max(x for x in [*lows, min(choices, default=-math.inf)] if x is not None)
        high = min(x for x in [*highs, max(choices, default=math.inf)] if x is not None)
        ends = {"lowest": (low, math.ceil), "highest": (high, math.floor)}
        return {
            name: inward(end) if self.kind is int else float(end)
            for name, (end, inward) in ends.items()
            if math.isfinite(end)
        }


def declarations_of(cls: Any) -> list[Declaration]:
    """The fields of a dataclass that a flag can give: numbers, texts, booleans, paths and lists of them."""
    found = (_declaration(cls, field) for field in dataclasses.fields(cls) if field.init and field.compare)
    return list(filter(None, found))


def displaced_by(values: Mapping[str, Any], declared: Mapping[str, Declaration]) -> set[str]:
    """The settings that give way when `values` are laid over them."""
    given = {name for name, value in values.items() if value}
    specs = {name: item.spec for name, item in declared.items()}
    others = {
        other for name in given & specs.keys() for other in (*specs[name].excludes, *specs[name].chooses)
    }
    return others | {name for name, spec in specs.items() if given & {*spec.chooses}}


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


@functools.cache
def _declaration(cls: Any, field: dataclasses.Field[Any]) -> Declaration | None:
    # A plain field that only gives an inherited one another default keeps its help and its checks.
    alike = (vars(base).get("__dataclass_fields__", {}).get(field.name) for base in cls.__mro__)
    spec = next((each.metadata[Spec] for each in alike if each and Spec in each.metadata), Spec(""))
    default = default_of(field)
    hint = _annotation(cls, field) or type(default)
    options = (
        {*typing.get_args(hint)} if typing.get_origin(hint) in (typing.Union, types.UnionType) else {hint}
    )
    kinds = options - {type(None)}
    kinds = {float} if kinds == {int, float} else {Path} if kinds in _PATH_UNIONS else kinds
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    container = typing.get_origin(kind) or kind
    if is_list := container in (tuple, list, Sequence):
        items = {*typing.get_args(kind)} - {...} or {
            *map(type, default if isinstance(default, container) else ())
        }
        kind = items.pop() if len(items) == 1 else None
    convert: Callable[[Any], Any] = kind
    if typing.get_origin(kind) is Literal:
        spec = dataclasses.replace(spec, choices=typing.get_args(kind))
        kind = convert = type(typing.get_args(kind)[0])
    elif kind is Path:
        spec, kind = dataclasses.replace(spec, is_path=True), str
    elif isinstance(kind, enum.EnumType):
        spec, convert = dataclasses.replace(spec, choices=[*kind.__members__]), kind.__getitem__
        kind, default = str, getattr(default, "name", default)
    if kind not in _ACCEPTED:
        return None

    def as_annotated(value: Any) -> Any:
        if value is None or not is_list:
            return None if value is None else convert(value)
        return (list if container is list else tuple)(map(convert, value))

    is_optional = type(None) in options or default is None
    return Declaration(field.name, kind, is_list, is_optional, default, spec, as_annotated)


def _annotation(cls: type, field: dataclasses.Field[Any]) -> Any:
    """One field's alone, since another's may name what is imported only for type checkers."""
    owner = next(base for base in cls.__mro__ if field.name in inspect.get_annotations(base))
    holder = types.SimpleNamespace(__annotations__={"field": field.type})
    names = vars(typing) | {"Path": Path} | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        hint = typing.get_type_hints(holder, names)["field"]
    except (NameError, AttributeError, TypeError):
        return None
    return None if hint is Any else hint


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen group of settings that checks itself when it is made."""

    # The settings that flags gave, which tells a default that was asked for from one that was left alone.
    _flagged: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    _derived: Any = dataclasses.field(default=(), compare=False, repr=False)  # See `DERIVED`.

    @classmethod
    def declarations(cls) -> list[Declaration]:
        return declarations_of(cls)

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """Takes the values that belong to this group. Settings that are absent get their defaults."""
        return cls(**{item.name: values[item.name] for item in cls.declarations() if item.name in values})

    @classmethod
    def from_flags(cls, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(cls.from_stored(values), _flagged=frozenset(values))

    def __post_init__(self) -> None:
        for item in self.declarations():
            value = getattr(self, item.name)
            if item.spec.required and not value:
                raise UsageError(f"--{item.name} is required. {item.spec.help}")
            value = item.checked(value)
            object.__setattr__(self, item.name, value)
            for other in item.spec.excludes:
                if value and getattr(self, other):
                    raise UsageError(f"--{item.name} and --{other} are both set; give only one")

    def overridden(self, displaced: Collection[str], given: Mapping[str, Any]) -> Self:
        """A copy with flags laid over it. Those of other groups are only noted."""
        defaults = {item.name: item.default for item in self.declarations()}
        values = {name: given.get(name, defaults[name]) for name in defaults.keys() & {*displaced, *given}}
        return dataclasses.replace(self, **values, _flagged=self._flagged - {*displaced} | {*given})

    def or_else(self, **defaults: Any) -> Self:
        """A copy in which those of these settings that are `None` take the given values."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)

    def only_with(self, switch: str, values: Sequence[Any], *names: str) -> Self:
        """Unless the setting `switch` has one of `values`, a copy without the settings `names`.

        That is a warning and no error, so that a flagfile can be tried with another choice.
        """
        defaults = {item.name: item.default for item in self.declarations()}
        idle = {name: defaults[name] for name in names if _differs(getattr(self, name), defaults[name])}
        if not idle or getattr(self, switch) in values:
            return self
        flags = " ".join(as_flag(name, getattr(self, name)) for name in idle)
        _log.warning("Ignored with %s: %s", as_flag(switch, getattr(self, switch)), flags)
        return dataclasses.replace(self, **idle)

    def inheriting(self, source: str, values: Mapping[str, Any]) -> Self:
        """A copy with these values, from the run `source`. Only settings that were left alone give way."""
        defaults = {item.name: item.default for item in self.declarations()}
        differing = {name: value for name, value in values.items() if value != getattr(self, name)}
        needed = [
            f"leave out --{name}" if value is None else f"give {as_flag(name, value)}"
            for name, value in differing.items()
            if name in self._flagged or _differs(getattr(self, name), defaults[name])
        ]
        if needed:
            raise UsageError(f"{source} holds a different model. To match it, {', '.join(needed)}")
        if differing:
            _log.info("From %s: %s", source, " ".join(as_flag(*item) for item in differing.items()))
        return dataclasses.replace(self, **values)

    def as_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in self.declarations()}


def _differs(value: Any, default: Any) -> bool:
    return value != default and not isinstance(value, Default)


def as_flag(name: str, value: Any) -> str:
    """One line that gives `value` back: `--name=text` or, where that would not, `--name:=JSON`."""
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    parts = [*map(str, value if isinstance(value, tuple | list) else [] if value is None else [value])]
    text = ",".join(parts)
    is_plain = all(part and part == part.strip() and part.isprintable() for part in parts)
    # A list is read as one path if there is such a file.
    if not is_plain or (len(parts) > 1 and os.path.exists(text)):  # noqa: PTH110
        return f"--{name}:={json.dumps(value, default=str)}"
    if isinstance(value, tuple | list):
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(parts)
        text = line.getvalue()
    return f"--{name}={text}"


_ACCEPTED: dict[type, Any] = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str | os.PathLike}


def _checked(item: Declaration, value: Any) -> Any:
    def refuse(expected: str) -> UsageError:
        return UsageError(f"--{item.name}={value}: expected {expected}")

    spec, value = item.spec, value.name if isinstance(value, enum.Enum) else value
    if not isinstance(value, _ACCEPTED[item.kind]):
        raise refuse(f"a value of type {item.kind.__name__}")
    value = item.kind(value)
    if isinstance(value, float) and not math.isfinite(value) and value != item.default:
        raise refuse("a finite number")
    if spec.choices is not None and value not in spec.choices:
        raise refuse(f"one of {', '.join(map(str, spec.choices))}")
    bounds = [
        ("at least", spec.at_least, spec.at_least is None or value >= spec.at_least),
        ("above", spec.above, spec.above is None or value > spec.above),
        ("at most", spec.at_most, spec.at_most is None or value <= spec.at_most),
        ("below", spec.below, spec.below is None or value < spec.below),
    ]
    if not all(holds for _, _, holds in bounds):
        raise refuse(" and ".join(f"{words} {bound:,}" for words, bound, _ in bounds if bound is not None))
    if spec.is_path:
        if not value or "\0" in value:
            raise refuse("a path")
        # Not `resolve`: messages should show the name that the user gave, and not a link's target.
        return os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111
    return value
