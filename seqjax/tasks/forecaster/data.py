"""From a run's settings to the windows of its splits."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqjax.data.datasets.sequence_sets import SERIES_SETS
from seqjax.data.io.hashes import file_hashes
from seqjax.data.io.tables import TableSource
from seqjax.data.series import season as seasons
from seqjax.data.series.frames import as_table
from seqjax.data.series.reader import Id, SeriesTable, read_series
from seqjax.data.series.roles import ROLE_FLAGS, roles_of
from seqjax.data.series.schema import Schema
from seqjax.data.series.seen import Seen
from seqjax.errors import UsageError, listed
from seqjax.models.config import LAYER_SETTINGS
from seqjax.tasks.base import Prepared, inheriting, source_run
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.parts import Part, cut, observed
from seqjax.tasks.forecaster.preprocessor import History, Preprocessor
from seqjax.tasks.forecaster.windows import Split
from seqjax.training.migration.series import check_unit, recovered_rows
from seqjax.training.reading_once import for_any_width
from seqjax.training.run_directory import RunDirectory, as_archive
from seqjax.training.splits import Source
from seqjax.training.stored import stored_config

_log = logging.getLogger(__name__)

_SEEN = "seen_rows.npz"
_MODEL_SETTINGS = (
    *LAYER_SETTINGS,
    *("model", "lookback", "horizon", "patch_length", "embedding_size", "normalization", "decoding"),
    *("rescale", "linear_path", "mix_targets", *ROLE_FLAGS, "log_transform"),
)


@for_any_width
def read_data(config: Config, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Config]:
    config, pinned = config.without_unused_settings(), run.pinned()
    if source := source_run(config, run):
        if (kind := stored_config(source, type(config), COMMAND).model) != "rnn":
            raise UsageError(
                f"--init_from={config.init_from} has --model={kind}, with no network to start from"
            )
        config = inheriting(config, source, COMMAND, _MODEL_SETTINGS)
    if config.dataset and not config.split:
        config = dataclasses.replace(config, **SERIES_SETS[config.dataset].settings)  # type: ignore[arg-type]
    given = config.files_by_split(SERIES_SETS, data)
    tables = {split: as_table(each, f"the {split} data") for split, each in given.items()}
    skips_repeats = "scored_whole" not in pinned
    preprocessor, files, parts = _read(tables, config, pinned)
    check_unit(run, preprocessor)
    sources = {
        split: Source(each.name, preprocessor.checksum(each), file_hashes([tables[split]]))
        for split, each in files.items()
    }
    is_repeated = "valid" in sources and sources["valid"].sha256 == sources["train"].sha256
    if is_repeated and skips_repeats and not config.split:
        _log.info("--valid holds the same rows as --train, so it is left out.")
        del tables["valid"]
        preprocessor, files, parts = _read(tables, config, pinned)
    if preprocessor.has_ids and config.model == "rnn" and not config.loss:
        _log.info(
            "With --id_column the loss is mae, so forecasts aim for the median. --loss=mse is for means."
        )
    if clipped := list(itertools.compress(preprocessor.targets, preprocessor.nonnegative)):
        _log.info(f"Forecasts of {listed(clipped, 5)} stop at 0. If that is no limit, give --noclip_at_zero.")
    config, inherited = config.with_series_defaults(preprocessor.has_ids, preprocessor.takes_logs), Seen()
    if source:
        preprocessor, inherited = _inherit(preprocessor, files["train"], source, run, config)
    histories = {split: preprocessor.histories(table) for split, table in files.items()}
    training = preprocessor.histories(files["train"].take(parts["train"].rows))
    season = config.season or seasons.by_calendar(preprocessor.schema)
    season = season or seasons.by_autocorrelation(
        [
            preprocessor.encode(key, each, len(each.codes), files["train"].name)[0].targets
            for key, each in training.items()
        ]
    )
    own = _seen(files, parts, preprocessor, season)
    for split in ("valid", "test") if skips_repeats else ():
        if split in parts:
            # Within one file, --split has already kept the rows apart.
            file = split if split in files else "train"
            seen = sum((rows for name, rows in own.items() if name != file), inherited)
            parts[split] = parts[split].without(
                seen.in_training() if split == "valid" else seen, preprocessor.targets
            )
            parts[split].require_new_rows(split)

    alone = _join(files, parts, histories)
    config = config.with_window_defaults(season, *_room(training, parts, alone))
    splits = {
        split: Split.of(part, histories.get(split, histories["train"]), preprocessor, config, split)
        for split, part in parts.items()
    }
    config = config.with_batch_defaults(preprocessor.has_ids, len(splits["train"].origins))
    rows = {split: part.new_rows for split, part in parts.items()}
    for split, each in splits.items():
        _log.info(f"{split}: {rows[split]:,} rows, {len(each.origins):,} windows, from {each.name}")
    _log.info(f"Forecasting {config.horizon:,} steps from {config.lookback:,}, with a season of {season:,}.")
    facts = {"examples": rows, "windows": {name: len(each.origins) for name, each in splits.items()}}
    stored = {_SEEN: as_archive(sum(own.values(), inherited).arrays())}
    return Prepared(preprocessor, splits, sources, facts, stored), config


def seen_by(run: RunDirectory, given: SeriesTable) -> Seen:
    """The rows that a run has trained or validated on. `given` is the table that they are wanted for."""
    if (run.path / _SEEN).exists():
        return Seen.from_arrays(run.read_arrays(_SEEN))
    config, preprocessor = stored_config(run, Config, COMMAND), Preprocessor.load(run)
    if (found := recovered_rows(run, config, preprocessor, given)) is None:
        raise UsageError(f"{run.path / _SEEN} is missing, so the rows that the run has seen are not known")
    season = config.season or 1
    return sum((Seen.of(table, preprocessor.targets, rows, season) for table, rows in found), Seen())


def _read(
    tables: dict[str, TableSource], config: Config, pinned: dict[str, Any]
) -> tuple[Preprocessor, dict[str, SeriesTable], dict[str, Part]]:
    """The preprocessor, the files by flag, and the parts by split. Both of those are oldest first."""
    flags = {flag: getattr(config, flag) for flag in ROLE_FLAGS}
    named = [name for names in flags.values() for name in names]
    train = read_series(tables["train"], config, config, Schema(named, skips=not pinned.get("even_steps")))
    roles = roles_of(train, config.model == "rnn", **flags)
    parts = cut(observed(train, roles.targets, roles.future), config, tables)
    clips = pinned.get("clip_at_zero", config.clip_at_zero)
    preprocessor = Preprocessor.fit(
        parts["train"].table, parts["train"].rows, roles, config.log_transform, clips
    )
    files = {"train": parts["train"].table}
    for split in (name for name in ("valid", "test") if name in tables):
        table = preprocessor.read(tables[split], config, config, any_unit=not train.schema.skips)
        files[split] = observed(table, roles.targets, roles.future)
        parts[split] = Part.whole(files[split])
    return preprocessor, files, {name: parts[name] for name in ("train", "valid", "test") if name in parts}


def _inherit(
    preprocessor: Preprocessor, train: SeriesTable, source: RunDirectory, run: RunDirectory, config: Config
) -> tuple[Preprocessor, Seen]:
    """The new series' own scale with the source's columns, and the rows that the source has seen."""
    theirs = Preprocessor.load(source)
    if (theirs.targets, theirs.covariates) != (preprocessor.targets, preprocessor.covariates):
        raise UsageError(
            f"--init_from={config.init_from} has the columns {listed(theirs.columns)}, "
            f"and {train.name} has {listed(preprocessor.columns)}"
        )
    preprocessor = dataclasses.replace(preprocessor, categories=theirs.categories)
    if source.path == run.path:  # It has started, and stands in for its source.
        return preprocessor, seen_by(run, train).inherited()
    theirs.check_unit(train, f"--init_from={config.init_from}")
    return preprocessor, seen_by(source, train).handed_on()


def _seen(
    files: dict[str, SeriesTable], parts: dict[str, Part], preprocessor: Preprocessor, season: int
) -> dict[str, Seen]:
    """The training and validation rows, by the flag that gave them."""
    trained, targets = parts["train"].rows, preprocessor.targets
    kept = trained if "valid" in files else trained | parts["valid"].rows
    seen = {"train": Seen.of(files["train"].take(kept), targets, trained[kept], season)}
    if "valid" in files:
        seen["valid"] = Seen.of(files["valid"], targets, ~parts["valid"].rows, season)
    return seen


def _join(
    files: dict[str, SeriesTable], parts: dict[str, Part], histories: dict[str, dict[Id, History]]
) -> list[str]:
    """Gives each series its history from the last file that had it. Returns the files where one has none."""
    latest: dict[Id, tuple[str, range]] = {}
    alone = []
    for split, table in files.items():
        are_new, joined = parts[split].are_new, 0
        for key, rows in zip(table.ids, map(range, table.starts[:-1], table.starts[1:]), strict=True):
            earlier, theirs = latest.get(key, (None, range(0)))
            latest[key] = split, rows
            end = (
                _end_of_history(files[earlier], theirs, table, rows[0], are_new[rows[0]]) if earlier else None
            )
            if earlier and end is not None:
                before = histories[earlier][key]
                pairs = zip(before.head(len(before.codes) + end), histories[split][key], strict=True)
                histories[split][key], joined = History(*map(np.concatenate, pairs)), joined + 1
        if split != "train" and joined < len(table.ids):
            which = f"In {len(table.ids) - joined:,} series, " * bool(table.ids[0])
            _log.info(
                f"{which}{table.name} does not continue the times before it, "
                "so its first rows are only input."
            )
            alone.append(split)
    return alone


def _end_of_history(
    earlier: SeriesTable, rows: range, table: SeriesTable, row: int, is_new: bool
) -> int | None:
    """Where `row` comes in the series of these `earlier` rows: 0 for its next step, or less for a repeat."""
    assert earlier.schema.unit and table.schema.unit
    if not (earlier.has_times and table.has_times and table.schema.unit.matches(earlier.schema.unit)):
        return None
    ours, theirs = (10 ** (each.times.digits or 0) for each in (table, earlier))
    time, following = table.times.rows(row), earlier.timeline(rows[-1]).times(np.array([1])).rows(0)
    if time.instants / ours == following.instants / theirs or time.clock / ours == following.clock / theirs:
        return 0
    same = np.flatnonzero(earlier.times.instants[rows.start : rows.stop] / theirs == time.instants / ours)
    if is_new or not len(same):
        return None
    return int(earlier.positions[rows[same[0]]] - earlier.positions[rows[-1]]) - 1


def _room(training: dict[Id, History], parts: dict[str, Part], alone: list[str]) -> tuple[int, int]:
    """The steps that a usual series has to train on, and to be scored on, which bound the default window."""
    steps, held_out = int(np.median([len(each.codes) for each in training.values()])), []
    # Many series give enough windows, though each is short.
    steps *= 1 if () in training else 2
    for split, part in parts.items():
        counts = np.add.reduceat(part.are_new, part.table.starts[:-1], dtype=int)
        rows, whole = int(np.median(counts[counts > 0])), int(np.median(np.diff(part.table.starts)))
        if split != "train":
            held_out.append(min(rows, whole // 2) if split in alone else rows)
        steps = min(steps, 2 * whole) if split in alone and () in training else steps
    return steps, min(held_out)
