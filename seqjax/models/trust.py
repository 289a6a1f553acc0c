"""Which code a stored run may have imported: only what this user named, now or when training."""

import contextlib
import contextvars
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from seqjax.data.cache import cache_folder
from seqjax.errors import UsageError
from seqjax.models import imports

_log = logging.getLogger(__name__)

_trusting = contextvars.ContextVar("trusting", default=False)


@contextlib.contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """With `trust_code`, a stored run gets whatever code it names."""
    token = _trusting.set(trust_code)
    try:
        yield
    finally:
        _trusting.reset(token)


def admit(kind: imports.Kind, name: str, folder: str | None) -> None:
    """Raises, with nothing imported, unless the class that a stored run names may be imported."""
    if name in kind.built_in or _trusting.get() or imports.is_named(name):
        return
    if re.fullmatch(r"__main__:\w+", name):  # The program that is running, which takes no import.
        return
    origin = imports.locate(kind, name, imports.search_path(folder))
    # Not from the run's folder or the current one, which could hold namesakes of what the module imports.
    folders = _remembered(name, origin)
    if folders is None or imports.locate(kind, name, folders) != origin:
        raise UsageError(
            f"the run's {kind.flag} is {name}, so using it would execute {origin}, which you have not "
            "trained with. If you trust that code, give --trust_code, or in Python "
            "seqjax.load(workdir, trust_code=True)"
        )
    imports.import_class(kind, name, folders)


def remember(kind: imports.Kind, name: str) -> None:
    """Notes that this user has trained with the class, which is imported."""
    if name in kind.built_in:
        return
    origin, folders = imports.locate(kind, name, []), imports.searched_folders(name)
    if _remembered(name, origin) == folders:
        return
    entry = _entry(name, origin)
    partial = entry.with_suffix(f".{os.getpid()}")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(
            json.dumps({kind.flag: name, "origin": origin, "folders": folders}), encoding="utf-8"
        )
        partial.replace(entry)
    except OSError as error:
        _log.warning(
            "Cannot write in %s (%s), so using this run will take --trust_code. Set SEQJAX_CACHE.",
            entry.parent,
            error.strerror,
        )


def _remembered(name: str, origin: str) -> list[str] | None:
    """The folders from which the class was imported for training, if it was."""
    try:
        return json.loads(_entry(name, origin).read_bytes())["folders"]
    except (OSError, ValueError, KeyError):
        return None


def _entry(name: str, origin: str) -> Path:
    """Trust goes with the code's place, and with no run: anyone can copy or edit what a run holds."""
    return cache_folder("trusted") / f"{hashlib.sha256(json.dumps([name, origin]).encode()).hexdigest()}.json"
