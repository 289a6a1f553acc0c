"""flags.cfg: a run's settings, and a comment that tells the derived defaults from what was given."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from seqjax.errors import UsageError
from seqjax.settings import as_flag
from seqjax.training.config import TrainingConfig

# They may change when a run resumes, and no default follows from them.
INCIDENTAL = frozenset(
    item.name for item in TrainingConfig.declarations() if not (item.spec.defines_result or item.spec.is_path)
)

_MARK = "# derived: "
_EXPLANATION = (
    "# The next line lists the defaults that are derived again when a flag changes, as [given, derived]."
)


def flagfile(record: Mapping[str, Any]) -> str:
    """From the contents of run.json."""
    settings, objects = record["settings"], record.get("task", {}).get("objects", ())
    lines = [as_flag(name, value) for name, value in settings.items() if name not in objects]
    if derived := {name: [given, settings.get(name)] for name, given in record.get("derived", {}).items()}:
        lines += [_EXPLANATION, _MARK + json.dumps({"flags": derived, "checksum": _checksum(lines)})]
    return "".join(f"{line}\n" for line in lines)


@dataclasses.dataclass(frozen=True)
class Derivation:
    """What a flagfile's comment says. A file without one has derived nothing."""

    given: dict[str, Any]  # for each derived setting
    derived: dict[str, Any]
    is_edited: bool

    @classmethod
    def of(cls, lines: Sequence[str], where: str) -> Self:
        comments = [line.removeprefix(_MARK) for line in lines if line.startswith(_MARK + "{")]
        if not comments:
            return cls({}, {}, False)
        try:
            stored = json.loads(comments[-1])
            given = {name: value for name, (value, _) in stored["flags"].items()}
            derived = {name: value for name, (_, value) in stored["flags"].items()}
            return cls(given, derived, stored["checksum"] != _checksum(lines))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{where}its line {_MARK.strip()!r} is damaged. Delete it, and every value counts as given"
            ) from error

    def applies_to(self, own: Mapping[str, Any], final: Mapping[str, Any]) -> bool:
        """Whether the derived values still hold, once other flags are laid over the file's `own`."""
        changed = {name for name in own if name not in final or final[name] != own[name]}
        return not self.is_edited and changed <= {"seed", *INCIDENTAL}


def _checksum(lines: Iterable[str]) -> str:
    flags = sorted(line for line in lines if line.startswith("-") and not line.startswith("--seed="))
    return hashlib.sha256("\n".join(flags).encode()).hexdigest()[:12]
