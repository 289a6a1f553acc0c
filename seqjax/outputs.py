"""Files that a command writes outside a run directory. It replaces no file but its own earlier output.

Each such file names its `writer`, such as "seqjax predict --states", in its metadata.
"""

import io
import json
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from seqjax.errors import UsageError
from seqjax.strict_json import to_json

_JSON_KEY = "written_by"
_VECTOR_WRITERS = {b"%PDF": rb"/Creator \((.*?)\)", b"<?xml": rb"<dc:source>(.*?)</dc:source>"}


def check_output(path: str | os.PathLike[str], writer: str | None, suffix: str | None = None) -> None:
    """Raises unless `writer` may write `path`. Call it before the work, so that none is wasted."""
    path = Path(path)
    if suffix and path.suffix.lower() != suffix:
        raise UsageError(f"{path}: its name should end in {suffix}")
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no directory {path.parent}")
    # An empty file, as from mktemp, has nothing to lose.
    if path.exists() and path.stat().st_size and not (writer and _writer_of(path) == writer):
        raise UsageError(
            f"{path} exists, and is no earlier output of {writer or 'this command'}. "
            "Give another name, or delete it"
        )
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def save_json(path: str | os.PathLike[str], content: Mapping[str, Any], writer: str) -> None:
    save(path, to_json({_JSON_KEY: writer, **content}, indent=2).encode(), writer)


def save_npz(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray], writer: str) -> None:
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **arrays)
    with zipfile.ZipFile(archive, "a") as file:
        file.comment = writer.encode()
    save(path, archive.getbuffer(), writer, ".npz")


def save(
    path: str | os.PathLike[str], content: bytes | memoryview, writer: str | None, suffix: str | None = None
) -> None:
    check_output(path, writer, suffix)  # The file may have appeared during the work.
    try:
        Path(path).write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _writer_of(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            head = file.read(32)
            file.seek(0)
            if head.startswith(b"\x89PNG"):
                from PIL.PngImagePlugin import PngImageFile  # Comes with Matplotlib.

                return PngImageFile(file).info.get("Source")
            for start, pattern in _VECTOR_WRITERS.items():
                if head.startswith(start) and (found := re.search(pattern, file.read())):
                    return found[1].decode()
            if head.startswith(b"PK"):
                return zipfile.ZipFile(file).comment.decode()
            # Spares parsing a data set.
            if _JSON_KEY.encode() in head and isinstance(content := json.load(file), dict):
                return content.get(_JSON_KEY)
    except (OSError, SyntaxError, ValueError, zipfile.BadZipFile):  # Pillow raises SyntaxError.
        pass
    return None
