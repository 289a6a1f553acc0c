"""Finding a run's rows in the files at hand, for a run that is pinned to having no fingerprints of them."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from seqjax.data.numbers import Standardiser
from seqjax.data.series import Series
from seqjax.errors import UsageError, listed
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.encoder import Encoder
from seqjax.tasks.forecaster.seen import FILE, Rows, Seen
from seqjax.tasks.stored import stored_config
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

# In standard errors of the mean: room for a few revised values, and hardly for another series.
_MOST_SHIFT = 0.02


def seen_by(run: RunDirectory, given: Series) -> Seen:
    """As the run stored them, or as its counts, scaling and checksums find them in its files or `given`."""
    if not run.pinned().get("no_fingerprints") or (run.path / FILE).exists():
        return Seen.load(run)
    record, config, encoder = run.existing_record(), stored_config(run, Config, COMMAND), Encoder.load(run)
    trained, validated = record["examples"]["train"], record["examples"]["valid"]
    tables, files = [*_stored_tables(record["data_files"], config, encoder), given], []
    if train := next((each for each in tables if _starts_as_trained(each, trained, encoder)), None):
        rows = min(len(train.cells), trained + (0 if config.valid else validated))
        files.append(Rows.of(train.head(rows), encoder.targets, trained, config.season or 1))
    parts = (
        each.rows(first, first + validated)
        for each in tables
        for first in (0, trained)
        if first + validated <= len(each.cells)
    )
    if config.valid and (
        valid := next(
            (each for each in parts if encoder.checksum(each) == record["data_sha256"]["valid"]), None
        )
    ):
        files.append(Rows.of(valid, encoder.targets, 0, config.season or 1))
    if len(files) < 1 + bool(config.valid):
        _log.warning(
            f"{run.path} kept no record of its rows, and they are no longer in "
            f"{listed(record['data_files'])}. Any that {given.name} repeats may be scored."
        )
    return Seen(tuple(files))


def _stored_tables(paths: dict[str, str], config: Config, encoder: Encoder) -> Iterator[Series]:
    for path in paths:
        with contextlib.suppress(UsageError, OSError):  # It may hold anything by now.
            if Path(path).is_file():
                encoder.encode(series := encoder.read(path, config, config))
                yield series


def _starts_as_trained(series: Series, rows: int, encoder: Encoder) -> bool:
    if len(series.cells) < rows:
        return False
    found, scale = Standardiser.fit(series.head(rows).numbers(encoder.targets)), encoder.target_scale
    shifts = np.maximum(np.abs(found.mean - scale.mean), np.abs(found.deviation - scale.deviation))
    return bool(np.median(shifts / scale.deviation) <= _MOST_SHIFT / np.sqrt(rows))
