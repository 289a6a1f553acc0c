"""The files of a run, and who may write them."""

import contextlib
import datetime
import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from seqjax.errors import UsageError
from seqjax.training.locks import Lock
from seqjax.training.migration import check_format, migrate, migrate_result
from seqjax.training.migration.studies import shared_pins

SWEEP_FILE, LOCK_FILE = "sweep.json", ".seqjax.lock"

_PARTIAL = ".seqjax.partial"
_TRANSIENT = (".seqjax.", ".filelock")


def as_archive(arrays: Mapping[str, np.ndarray | None]) -> bytes:
    """The content of a .npz file, for `RunDirectory.read_arrays`."""
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **{name: a for name, a in arrays.items() if a is not None})
    return archive.getvalue()


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if re.match(r"[a-z][a-z0-9]+://", os.fspath(path)):
            raise UsageError(f"{path} is a URL; a run directory must be on a disk or a mounted file system")
        self.path = Path(path).expanduser()
        self.written: set[str] = set()
        self._lock: Lock | None = None

    @classmethod
    def named_by_time(cls, command: str) -> Self:
        now = datetime.datetime.now()
        return cls(f"runs/{command}-{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}")

    def names(self) -> list[str]:
        """Of its files, but for those of locks and unfinished writes."""
        return sorted(path.name for path in self.path.iterdir() if not path.name.startswith(_TRANSIENT))

    def record(self) -> dict[str, Any] | None:
        """run.json in today's format, or `None` if no run has started here. Foreign files are an error."""
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is a file; a run needs a directory")
        names = self.names()
        if not names:
            return None
        if SWEEP_FILE in names:
            raise UsageError(f"{self.path} holds a sweep, and not one run. Give one of the runs in it")
        record = self.read_json("run.json") if "run.json" in names else None
        if isinstance(record, dict) and "format_version" in record:
            check_format(self.path, record)
        if not isinstance(record, dict) or not {"format_version", "command", "settings"} <= record.keys():
            if {"flags.cfg", "checkpoints"} <= {*names}:
                raise UsageError(f"{self.path / 'run.json'} is missing or damaged. Restore it from a copy")
            listed = ", ".join(names[:3]) + (", ..." if names[3:] else "")
            raise UsageError(
                f"{self.path} is not a run directory of seqjax, and is not empty (it holds {listed}). "
                "Give another --workdir"
            )
        return migrate(record)

    def pinned(self) -> dict[str, Any]:
        """What the run here keeps from the format in which it, or else its sweep, started."""
        if (record := self.record()) is not None:
            return record.get("pinned", {})
        if self.path.name.startswith("trial-") and (self.path.parent / SWEEP_FILE).exists():
            for other in sorted(self.path.parent.glob("trial-*/run.json")):
                with contextlib.suppress(UsageError):
                    return shared_pins(RunDirectory(other.parent).pinned())
        return {}

    def result(self) -> dict[str, Any] | None:
        """result.json in today's format, or `None` if the run has not finished."""
        try:
            result = self.read_json("result.json")
        except FileNotFoundError:
            return None
        if not (
            isinstance(result, dict)
            and isinstance(result.get("step"), int)
            and all(isinstance(scores, dict) for scores in (result.get("valid"), result.get("test", {})))
        ):
            raise UsageError(f"{self.path / 'result.json'} is damaged: it lacks its step or its scores")
        return migrate_result(result, self.pinned())

    def existing_record(self) -> dict[str, Any]:
        record = self.record()
        if record is None:
            raise UsageError(
                f"{self.path} holds no run: it {'is empty' if self.path.exists() else 'does not exist'}"
            )
        return record

    def check_writable(self) -> None:
        """Whether `claim` could create the directory."""
        path = self.path.absolute()
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UsageError(f"--workdir={self.path}: cannot write there: {nearest} is not a writable folder")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Creates the directory and keeps other runs out, on any machine."""
        self.record()  # Refuses a stranger's directory before a lock file is left in it.
        lock = Lock(self.path / LOCK_FILE)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            is_free = lock.take(patient=True)
        except OSError as error:
            raise UsageError(f"--workdir={self.path}: cannot write there: {error.strerror}") from error
        if not is_free:
            raise UsageError(
                f"{self.path} is in use by another run. Wait for that to end, or give another --workdir"
            )
        self._lock = lock
        try:
            yield
        finally:
            self._lock = None
            lock.release()

    def check_claim(self) -> None:
        """Raises if another process may have taken the directory from this one."""
        if self._lock:
            self._lock.check()

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except ValueError as error:
            raise UsageError(f"{self.path / name} is not valid JSON: {error}") from error

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        try:
            with np.load(self.path / name, allow_pickle=False) as archive:
                return dict(archive)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"cannot read {self.path / name}: {error}") from error

    def sha256(self, name: str) -> str:
        with (self.path / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @staticmethod
    def sha256_of(content: str | bytes) -> str:
        """That of the file that `write` would make."""
        return hashlib.sha256(_as_bytes(content)).hexdigest()

    def faults(self, files: Mapping[str, str | None]) -> dict[str, str]:
        """Those of the files that are "missing" or "damaged": by their sha256, or else by their form."""
        faults = {}
        for name, sha256 in files.items():
            if not (self.path / name).is_file():
                faults[name] = "missing"
            elif not (self.sha256(name) == sha256 if sha256 else self._is_well_formed(name)):
                faults[name] = "damaged"
        return faults

    def _is_well_formed(self, name: str) -> bool:
        try:
            if name.endswith(".json"):
                self.read_json(name)
            elif name.endswith(".npz"):
                self.read_arrays(name)
        except UsageError:
            return False
        content = (self.path / name).read_bytes()
        if name.endswith((".jsonl", ".cfg")):
            starts = (b"{",) if name.endswith(".jsonl") else (b"--", b"#")
            return content.endswith(b"\n") and all(line.startswith(starts) for line in content.splitlines())
        return bool(content)

    def write(self, name: str, content: str | bytes) -> None:
        """Replaces a file in one step, so that it is never seen, or left, half written."""
        self.check_claim()
        partial = self.path / _PARTIAL
        partial.unlink(missing_ok=True)  # In someone else's run it could be a link to any file.
        try:
            with partial.open("wb") as file:
                file.write(_as_bytes(content))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
            self.written.add(name)
        finally:
            partial.unlink(missing_ok=True)


def _as_bytes(content: str | bytes) -> bytes:
    return content if isinstance(content, bytes) else content.encode(errors="surrogateescape")
