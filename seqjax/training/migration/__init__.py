"""The one step that brings a stored run to today's format, in memory. Nothing else knows of older formats.

It pins what the run used under the record's key "pinned", which stays with the run if it is resumed.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqjax.errors import UsageError
from seqjax.training.migration import optimizers, rows, series, studies, text

if TYPE_CHECKING:
    from seqjax.training.splits import Source

FORMAT_VERSION = 2


def check_format(path: Path, stored: dict[str, Any]) -> None:
    if stored.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{path} has format version {stored.get('format_version')}, and this seqjax reads up to version "
            f"{FORMAT_VERSION}. Upgrade seqjax"
        )


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """The contents of a run.json in today's format."""
    if record["format_version"] == 1:
        record = record | {
            "format_version": 2,
            "assets": {},
            "pinned": {"validates_step_0": False, "former_readers": True},
        }
        record["implementation"] = record.pop("evaluator", None)
        for part in (rows, series, text, studies, optimizers):
            part.from_format_1(record)
        if record["pinned"].get("every_file") and studies.read_a_file_twice(record):
            record["pinned"]["repeats_text"] = True
    return record


def misreading(record: dict[str, Any], split: str, source: "Source") -> str | None:
    """How the run's reader got these files wrong, if they are the very ones that it was given."""
    pinned, hashes = record["pinned"], list(source.files.values())
    if not (pinned.get("former_readers") and hashes):
        return None
    if hashes != [record["data_files"].get(path) for path in record["settings"].get(split, ())]:
        return None
    if source.sha256 == record["data_sha256"].get(split):
        return pinned.get("misreading")
    return (
        "an earlier seqjax read the same bytes differently (or the run had other flags for their format, "
        "which you can repeat)"
    )


def listed_assets(record: dict[str, Any], names: Iterable[str]) -> dict[str, str | None]:
    """The sha256 of each that the run should have. Format 1 listed none, so the task's `names` stand in."""
    return record["assets"] or {name: None for name in names if name not in record.get("never_written", ())}


def had_implementation(record: dict[str, Any], implementation: str | None) -> bool:
    """Format 1 named that of one layer, such as "fused" in a model that has "fused+scan"."""
    parts = str(implementation).split("+") if record["pinned"].get("former_readers") else []
    return record["implementation"] in (implementation, *parts)


def migrate_row(row: dict[str, Any], pinned: dict[str, Any]) -> dict[str, Any]:
    """A row of metrics.jsonl, without the figures that have been withdrawn."""
    return {name: value for name, value in row.items() if name not in pinned.get("withdrawn_scores", ())}


def migrate_result(result: dict[str, Any], pinned: dict[str, Any]) -> dict[str, Any]:
    """The contents of a result.json, without the figures that have been withdrawn."""
    withdrawn = pinned.get("withdrawn_scores", [])
    return result | {
        split: {name: value for name, value in result[split].items() if f"{split}_{name}" not in withdrawn}
        for split in result.keys() & {"valid", "test"}
    }
