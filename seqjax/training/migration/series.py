"""What older runs of forecasters used."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from seqjax.errors import UsageError, listed

if TYPE_CHECKING:
    from seqjax.data.series.reader import SeriesTable
    from seqjax.tasks.forecaster.config import Config
    from seqjax.tasks.forecaster.preprocessor import Preprocessor
    from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

# In standard errors of the mean: room for a few revised values, and hardly for another series.
_MAX_SHIFT = 0.02
# So few rows show no pattern by themselves.
_FEW_ROWS = 15


def from_format_1(record: dict[str, Any]) -> None:
    """Changes `record` in place."""
    if record["command"] == "train_forecaster":
        record["never_written"] = ["seen_rows.npz"]
        record["pinned"] |= {
            # Times that a pattern leaves out, such as nights, were steps with missing values.
            "even_steps": True,
            # --valid and --test were scored whole, and so is a file of the run's that holds nothing new.
            "scored_whole": sorted(record["data_files"].values()),
            "no_fingerprints": True,
            "clip_at_zero": False,
            "validates_every_window": True,
        }


def migrated_columns(facts: dict[str, Any]) -> dict[str, Any]:
    """The contents of a columns.json in today's format."""
    if "schema" in facts:
        return facts
    times, columns = facts["times"], [*facts["targets"], *facts["covariates"], *facts["categories"]]
    has_times = times["time_column"] not in (None, "none")
    if (times["date_format"], facts["unit"]) == ("ISO8601", "1 month") and "," in times["time_column"]:
        times = times | {"date_format": "%Y %m"}  # Any number beside a year was its month, a quarter too.
    is_numbered = all(name.isdecimal() and int(name) <= len(columns) + 5 for name in columns)
    schema = times | {
        "columns": columns,
        "id_column": "none",
        "header": None if is_numbered else True,  # pandas writes such a header.
        "decimal": facts["decimal"],
        "unit": _unit(facts["unit"]) if has_times else None,
        "skips": False,
    }
    return {name: facts[name] for name in ("targets", "covariates", "categories")} | {
        "future": [],
        "takes_logs": False,
        "scale": [*facts["scale"], [0.0] * len(facts["scale"][0])],
        "series_scales": [],
        "schema": schema,
    }


def check_unit(run: "RunDirectory", preprocessor: "Preprocessor") -> None:
    """Refuses to resume a run whose steps were rounded to milliseconds."""
    if not (run.record() and run.pinned().get("even_steps")):
        return
    old, new = (each.schema.unit for each in (type(preprocessor).load(run), preprocessor))
    if not (old and new and new.is_even and old.digits is None):
        return
    if 0 < abs(old.pattern.mean_space - new.pattern.mean_space) < 1000:
        raise UsageError(
            f"cannot resume the run in {run.path}: the --train data was misread: an earlier seqjax "
            f"rounded its steps of {new} to {old}. Train again in a new --workdir"
        )


def with_calendar(table: "SeriesTable") -> "SeriesTable":
    """If the run knew only even steps and each row is one, its forecast still goes on by their pattern."""
    from seqjax.data.series.timeline import Unit, find_pattern

    if table.schema.skips or not table.schema.unit or table.positions[-1] >= len(table.positions):
        return table
    pattern = find_pattern(table.times) if len(table.positions) > _FEW_ROWS else table.schema.unit.pattern
    unit = Unit(pattern, table.times.digits)
    return dataclasses.replace(table, schema=dataclasses.replace(table.schema, unit=unit))


def _unit(name: str) -> dict[str, Any]:
    """From a number, so many months, a working day, or a pandas Timedelta."""
    import pandas as pd

    from seqjax.data.series import patterns

    if re.fullmatch(r"[-+.\de]+", name):
        return {"pattern": {"mean_space": float(name)}, "digits": 0}
    pattern: patterns.Pattern = patterns.working_days((0,))
    if "month" in name:
        pattern = patterns.every_months(int(name.split()[0]), 0)
    elif "working" not in name:
        pattern = patterns.Even(pd.Timedelta(name) / pd.Timedelta(microseconds=1))
    # Steps were rounded to milliseconds.
    return {"pattern": dataclasses.asdict(pattern), "digits": None, "is_even": pattern.mean_space > 10_000}


def recovered_rows(
    run: "RunDirectory", config: "Config", preprocessor: "Preprocessor", given: "SeriesTable"
) -> list[tuple["SeriesTable", np.ndarray]] | None:
    """For a run that kept no record of them: its rows of each file, and a mask of those it trained on.

    Its counts, scaling and checksums find them in its files, or in `given`.
    """
    record = run.existing_record()
    if not record["pinned"].get("no_fingerprints"):
        return None
    trained, validated = record["examples"]["train"], record["examples"]["valid"]
    tables, files = [*_stored_tables(record["data_files"], config, preprocessor), given], []
    if train := next((each for each in tables if _starts_as_trained(each, trained, preprocessor)), None):
        rows = min(len(train.cells), trained + (0 if config.valid else validated))
        files.append((_rows(train, 0, rows), np.arange(rows) < trained))
    parts = (
        _rows(each, first, first + validated)
        for each in tables
        for first in (0, trained)
        if config.valid and first + validated <= len(each.cells)
    )
    if valid := next(
        (each for each in parts if preprocessor.checksum(each) == record["data_sha256"]["valid"]), None
    ):
        files.append((valid, np.zeros(validated, bool)))
    if len(files) < 1 + bool(config.valid):
        _log.warning(
            f"{run.path} kept no record of its rows, and they are no longer in "
            f"{listed(record['data_files'])}. Any that {given.name} repeats may be scored."
        )
    return files


def _rows(table: "SeriesTable", first: int, stop: int) -> "SeriesTable":
    rows = np.arange(len(table.cells))
    return table.take((first <= rows) & (rows < stop))


def _stored_tables(
    paths: dict[str, str], config: "Config", preprocessor: "Preprocessor"
) -> Iterator["SeriesTable"]:
    for path in paths:
        with contextlib.suppress(UsageError, OSError):  # It may hold anything by now.
            if Path(path).is_file():
                preprocessor.histories(series := preprocessor.read(path, config, config))
                yield series


def _starts_as_trained(series: "SeriesTable", rows: int, preprocessor: "Preprocessor") -> bool:
    if len(series.cells) < rows:
        return False
    scale = preprocessor.target_scale
    found = scale.fit(_rows(series, 0, rows).numbers(preprocessor.targets), 0)
    shifts = np.maximum(np.abs(found.mean - scale.mean), np.abs(found.std - scale.std))
    return bool(np.median(shifts / scale.std) <= _MAX_SHIFT / np.sqrt(rows))
