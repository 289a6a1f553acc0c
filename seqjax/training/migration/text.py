"""What older runs of language models used."""

from typing import Any


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
    if record["command"] == "train_lm":
        # It read repeated and held-out files, and its result.json may not charge for unknown tokens.
        record["pinned"] |= {"every_file": True, "stale_result": True}
