"""Telling a corrupt checkpoint from one that could not be read for some other reason."""

import json
import re
import zlib
from pathlib import Path

_LIST, _METADATA = "checksums.json", "_CHECKPOINT_METADATA"
_BLOCK = 2**22
# How TensorStore reports a file that is missing, cut short or garbled.
_SIGNS = re.compile(r"^(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE):|: Error decoding |: Not enough data")


def list_files(checkpoint: Path) -> None:
    """Adds the checksum of each of its files to a checkpoint."""
    files = filter(Path.is_file, sorted(checkpoint.rglob("*")))
    checksums = {file.relative_to(checkpoint).as_posix(): _checksum(file) for file in files}
    (checkpoint / _LIST).write_text(json.dumps(checksums), encoding="utf-8")


def check_metadata(checkpoint: Path) -> None:
    """A changed digit would still parse, and name another step as the best."""
    listed = (_listed(checkpoint) or {}).get(_METADATA)
    if listed is not None and listed != _checksum(checkpoint / _METADATA):
        raise ValueError(f"{_METADATA} does not match its checksum")


def evidence(checkpoint: Path, error: BaseException) -> str | None:
    """What is wrong with the files of a checkpoint whose reading raised `error`, if anything is."""
    try:
        if (checksums := _listed(checkpoint)) is None:
            return _without_a_list(checkpoint, error)
        changed = (name for name in checksums if _checksum(checkpoint / name) != checksums[name])
        return next((f"{name} does not match its checksum" for name in changed), None)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as absent:
        missing = Path(absent.filename).relative_to(checkpoint) if checkpoint.exists() else "it"
        return f"{missing} is missing"
    except OSError:  # which says nothing of what the file holds
        return None


def _listed(checkpoint: Path) -> dict[str, int] | None:
    try:
        return dict(json.loads((checkpoint / _LIST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _without_a_list(checkpoint: Path, error: BaseException | None) -> str | None:
    """The list may be lost too, and a run can be killed before it has written one."""
    name = _METADATA
    try:
        for part in json.loads((checkpoint / name).read_bytes())["custom_metadata"]["checksums"]:
            json.loads((checkpoint / (name := f"{part}/_METADATA")).read_bytes())
    except (ValueError, KeyError, TypeError):
        return f"{name} is garbled"
    while error is not None:
        if isinstance(error, ValueError) and _SIGNS.search(str(error)):
            return "a file of its arrays is missing or garbled"
        error = error.__cause__
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum
