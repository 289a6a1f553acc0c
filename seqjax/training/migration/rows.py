"""What older runs of classifiers, taggers and translators used."""

from typing import Any


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
