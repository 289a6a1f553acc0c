"""A sweep's trials, in a file that workers share.

A worker holds a lock on its trial, and a lock ends with its process, or soon after. So a trial that is
unfinished and not locked has lost its worker, and the next one to look takes it over.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from seqjax.errors import UsageError
from seqjax.strict_json import to_json
from seqjax.studies.folder import JOURNAL_FILE, TRIALS_FILE, highest_trial
from seqjax.training.locks import Lock
from seqjax.training.migration.studies import migrate_journal
from seqjax.training.run_directory import LOCK_FILE, RunDirectory

# A trial's "number", "settings" and "outcome", and what else is known of it.
Entry: TypeAlias = dict[str, Any]

_OUTCOMES = ("unfinished", "finished", "pruned", "diverged", "failed")

_log = logging.getLogger(__name__)


class TrialStore:
    """`lock` is the whole sweep's, and may be taken again by its holder."""

    def __init__(self, folder: RunDirectory) -> None:
        self.folder, self.lock = folder, Lock(folder.path / LOCK_FILE)
        self._trial_locks: dict[int, Lock] = {}

    def entries(self) -> list[Entry]:
        return read_entries(self.folder.path)

    def write(self, entries: list[Entry]) -> None:
        """Twice, so that either file can replace the other."""
        with self.lock:
            self.lock.check()
            self.folder.write(JOURNAL_FILE, "".join(map(to_json, entries)))
            self.folder.write(TRIALS_FILE, to_json(entries, indent=2))

    def record(self, entry: Entry, outcome: str, **details: Any) -> Entry:
        """Adds the trial, or replaces its outcome. Its settings stay: they may have gained an axis."""
        number = entry["number"]
        with self.lock:
            if number in self._trial_locks:
                self._trial_locks[number].check()
            entries = self.entries()
            if number > len(entries) + 1:
                raise _damaged(self.folder.path)
            settings = [*entries, entry][number - 1]["settings"]
            entry = {"number": number, "settings": settings, "outcome": outcome, **details}
            entries[number - 1 : number] = [entry]
            self.write(entries)
        return entry

    def hold(self, number: int, patient: bool = False) -> Lock | None:
        """The trial's lock, taken, unless another worker has it. `patient` is that of `Lock.take`."""
        if number not in self._trial_locks:
            self._trial_locks[number] = Lock(self.folder.path / f".trial-{number}.lock")
        return lock if (lock := self._trial_locks[number]).take(patient) else None

    def has_workers(self) -> bool:
        """Waits until each is known to be alive or dead. The trials of the dead are then free."""
        numbers = [entry["number"] for entry in self.entries() if entry["outcome"] == "unfinished"]
        held = [number for number in numbers if self._is_held(number, False)]  # Starts each lease's clock.
        return bool([number for number in held if self._is_held(number, True)])

    def _is_held(self, number: int, patient: bool) -> bool:
        if lock := self.hold(number, patient):
            lock.release()
        return lock is None


def read_entries(path: Path) -> list[Entry]:
    """From the first file that accounts for every run in the folder."""
    least = highest_trial(path)
    for name, entries in _readable(path):
        if len(entries) >= least and all(_is_entry(entry, i) for i, entry in enumerate(entries, 1)):
            if name != TRIALS_FILE and entries:
                _log.warning("%s is missing or damaged, so %s is read instead.", path / TRIALS_FILE, name)
            return entries
    if least:
        raise _damaged(path)
    return []


def _readable(path: Path) -> Iterator[tuple[str, list[Any]]]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        yield TRIALS_FILE, list(json.loads((path / TRIALS_FILE).read_bytes()))
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        lines = (path / JOURNAL_FILE).read_bytes().splitlines()
        yield JOURNAL_FILE, migrate_journal([*map(json.loads, lines)])


def _is_entry(entry: Any, number: int) -> bool:
    return (
        isinstance(entry, dict)
        and entry.get("number") == number
        and isinstance(entry.get("settings"), dict)
        and entry.get("outcome") in _OUTCOMES
        and (entry["outcome"] != "finished" or isinstance(entry.get("valid"), int | float))
    )


def _damaged(path: Path) -> UsageError:
    return UsageError(
        f"{path / TRIALS_FILE} and {path / JOURNAL_FILE} are both missing or damaged. Restore either, or "
        f"give a new --workdir. The runs can still be compared: seqjax report {path / 'trial-*'}"
    )
