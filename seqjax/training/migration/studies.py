"""What reports and sweeps need of older runs and sweeps."""

from typing import Any


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
    record.setdefault("data_files", {})
    record.setdefault("data_sha256", {})
    record["settings"] = {"seed": 0} | record["settings"]
    if record["command"] == "train_forecaster":
        # It was measured on the rows that fitted the intervals.
        record["pinned"]["withdrawn_scores"] = ["valid_coverage"]


def migrate_journal(lines: list[Any]) -> list[Any]:
    """The parsed lines of a sweep's journal.log, as one for each trial. In format 1 they were Optuna's."""
    if not any("op_code" in line for line in lines):
        return lines
    trials: dict[int, dict[str, Any]] = {}
    for line in lines:
        if "user_attr" in line:
            trials.setdefault(line["trial_id"], {}).update(line["user_attr"])
    unfinished = {"outcome": "unfinished"}
    return [trial["plan"] | (trial.get("end") or unfinished) for trial in trials.values() if "plan" in trial]
