"""What older runs of language models used."""

import fnmatch
from pathlib import PurePath
from typing import Any


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
    if record["command"] == "train_lm":
        # It read repeated and held-out files.
        record["pinned"]["every_file"] = True
        record.update(training_endings=[], training_fingerprint=[], trained_files=_trained_files(record))


def _trained_files(record: dict[str, Any]) -> list[str]:
    """`data_files` lists the training files first. Without --valid, the last one's end was held out."""
    settings = record["settings"]
    held_out = [*settings["valid"], *settings["test"]]
    files = [
        sha256
        for path, sha256 in record["data_files"].items()
        if path in settings["train"] or not any(_is_named_by(path, name) for name in held_out)
    ]
    return files if settings["valid"] else files[:-1]


def _is_named_by(path: str, name: str) -> bool:
    """`name` is a file, a directory or a pattern."""
    return PurePath(path).is_relative_to(name) or fnmatch.fnmatch(path, name)


def charges_for_unknown(scores: dict[str, Any]) -> bool:
    """Whether their bits per character do. No pin can tell, since a resumed run has scores of both kinds."""
    return "unknown_share" in scores
