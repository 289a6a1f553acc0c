"""Identifying data, by its files' bytes and by what was read from them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def file_hashes(paths: Iterable[object]) -> dict[str, str]:
    """The sha256 of each file. Pipes, which cannot be read again, and DataFrames are left out."""
    hashes = {}
    for path in paths:
        if isinstance(path, str) and Path(path).is_file():
            with Path(path).open("rb") as file:
                hashes[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def content_hash(values: Iterable[object]) -> str:
    """A sha256 of texts, numbers and arrays that does not depend on how a file laid them out."""
    digest = hashlib.sha256()
    for value in values:
        data = value.astype(float).tobytes() if isinstance(value, np.ndarray) else str(value).encode()
        digest.update(b"%d:%b" % (len(data), data))
    return digest.hexdigest()
