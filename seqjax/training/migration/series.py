"""What older runs of forecasters used."""

from typing import Any


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
    if record["command"] == "train_forecaster":
        record["pinned"] |= {
            # Times that a pattern leaves out, such as nights, were steps with missing values.
            "even_steps": True,
            # --valid and --test were scored whole, and so is a file of the run's that holds nothing new.
            "scored_whole": sorted(record["data_files"].values()),
            "no_fingerprints": True,
        }
