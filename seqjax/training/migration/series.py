"""What older runs of forecasters used."""

from typing import Any


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
