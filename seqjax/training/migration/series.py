"""What older runs of forecasters used."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from seqjax.errors import UsageError, listed

if TYPE_CHECKING:
    from seqjax.data.series.reader import Series
    from seqjax.tasks.forecaster.config import Config
    from seqjax.tasks.forecaster.preprocessor import Preprocessor
    from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

# In standard errors of the mean: room for a few revised values, and hardly for another series.
_MAX_SHIFT = 0.02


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
        }


def migrated_columns(facts: dict[str, Any], pinned: dict[str, Any]) -> dict[str, Any]:
    """The contents of a columns.json in today's format."""
    unit = facts["unit"]
    if isinstance(unit, str):
        unit = {"name": unit, "pattern": None, "is_even": True}
    return facts | {"unit": unit | {"skips": not pinned.get("even_steps")}}


def recovered_rows(
    run: "RunDirectory", config: "Config", preprocessor: "Preprocessor", given: "Series"
) -> list[tuple["Series", int]] | None:
    """For a run that kept no record of them: its rows of each file, and how many of those it trained on.

    Its counts, scaling and checksums find them in its files, or in `given`.
    """
    record = run.existing_record()
    if not record["pinned"].get("no_fingerprints"):
        return None
    trained, validated = record["examples"]["train"], record["examples"]["valid"]
    tables, files = [*_stored_tables(record["data_files"], config, preprocessor), given], []
    if train := next((each for each in tables if _starts_as_trained(each, trained, preprocessor)), None):
        rows = min(len(train.cells), trained + (0 if config.valid else validated))
        files.append((train.head(rows), trained))
    parts = (
        each.rows(first, first + validated)
        for each in tables
        for first in (0, trained)
        if config.valid and first + validated <= len(each.cells)
    )
    if valid := next(
        (each for each in parts if preprocessor.checksum(each) == record["data_sha256"]["valid"]), None
    ):
        files.append((valid, 0))
    if len(files) < 1 + bool(config.valid):
        _log.warning(
            f"{run.path} kept no record of its rows, and they are no longer in "
            f"{listed(record['data_files'])}. Any that {given.name} repeats may be scored."
        )
    return files


def _stored_tables(
    paths: dict[str, str], config: "Config", preprocessor: "Preprocessor"
) -> Iterator["Series"]:
    for path in paths:
        with contextlib.suppress(UsageError, OSError):  # It may hold anything by now.
            if Path(path).is_file():
                preprocessor.encode(series := preprocessor.read(path, config, config))
                yield series


def _starts_as_trained(series: "Series", rows: int, preprocessor: "Preprocessor") -> bool:
    if len(series.cells) < rows:
        return False
    scale = preprocessor.target_scale
    found = scale.fit(series.head(rows).numbers(preprocessor.targets))
    shifts = np.maximum(np.abs(found.mean - scale.mean), np.abs(found.std - scale.std))
    return bool(np.median(shifts / scale.std) <= _MAX_SHIFT / np.sqrt(rows))
