"""Muon once chose its matrices by their names."""

from collections.abc import Mapping
from typing import Any


def pin_muon(record: dict[str, Any]) -> None:
    """Those runs are of both formats. They are the ones from before --freeze."""
    if record["settings"].get("optimizer") == "muon" and "freeze" not in record["settings"]:
        record.setdefault("pinned", {})["muon_by_name"] = True


def pinned_muon_matrices(pinned: Mapping[str, Any], arrays: Mapping[str, Any]) -> list[str] | None:
    if not pinned.get("muon_by_name"):
        return None
    return [path for path, x in arrays.items() if x.ndim == 2 and ("recurrent" in path or "hidden_" in path)]
