"""A sweep's log: a line a trial, and of the runs' own logs only the warnings and the readers' notes, once."""

import contextlib
import datetime
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from seqjax.settings import as_flag
from seqjax.studies.trial_store import Entry

_log = logging.getLogger(__name__)


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [as_flag(*item) for item in settings.items()]


def log_trial(entry: Entry, total: int, metric: str, seconds: float) -> None:
    outcome = entry["outcome"]
    found = f"validation {metric} {entry['valid']:.5g}" if "valid" in entry else entry.get("message", "")
    _log.log(
        logging.WARNING if outcome in ("failed", "diverged") else logging.INFO,
        "Trial %d of %d%s %s in %s: %s",
        entry["number"],
        max(total, entry["number"]),
        f" ({' '.join(as_flags(entry['settings']))})" if entry["settings"] else "",
        outcome,
        datetime.timedelta(seconds=round(seconds)),
        " ".join(found.splitlines()),
    )


class Warnings:
    """Those that one worker has shown."""

    def __init__(self) -> None:
        self.shown: set[str] = set()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Holds back what else seqjax logs. A logger's filter would not see its children's records."""
        handlers = [*logging.getLogger("seqjax").handlers, *logging.root.handlers, logging.lastResort]
        with contextlib.ExitStack() as filtered:
            for handler in filter(None, handlers):
                handler.addFilter(self._passes)
                filtered.callback(handler.removeFilter, self._passes)
            yield

    def _passes(self, record: logging.LogRecord) -> bool:
        if record.name.partition(".")[0] != "seqjax":
            return True
        # A reader says how it took a file's layout, which every trial rests on.
        if record.levelno < logging.WARNING and not record.name.startswith("seqjax.data."):
            return False
        # Each handler asks, and must get the same answer.
        is_new = vars(record).setdefault("is_new", record.getMessage() not in self.shown)
        self.shown.add(record.getMessage())
        return is_new
