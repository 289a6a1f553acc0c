"""How format 1 stepped: Muon chose its matrices by their names, and accumulated batches counted equally."""

from collections.abc import Mapping
from typing import Any


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
    if record["settings"].get("optimizer") == "muon":
        record["pinned"]["muon_by_name"] = True
    if record["settings"].get("accumulation_steps", 1) > 1:
        record["pinned"]["equal_batches"] = True


def weighs_batches(pinned: Mapping[str, Any]) -> bool:
    return not pinned.get("equal_batches")


def pinned_muon_matrices(pinned: Mapping[str, Any], arrays: Mapping[str, Any]) -> list[str] | None:
    if not pinned.get("muon_by_name"):
        return None
    return [path for path, x in arrays.items() if x.ndim == 2 and ("recurrent" in path or "hidden_" in path)]
