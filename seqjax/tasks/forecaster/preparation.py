"""From a run's settings to the windows of its splits."""

import dataclasses
import itertools
import logging
from typing import Any

import numpy as np
from scipy import signal

from seqjax.data.datasets.sequence_sets import SERIES_SETS
from seqjax.data.io.hashes import file_hashes
from seqjax.data.series.reader import Series
from seqjax.errors import UsageError, listed
from seqjax.models.config import LAYER_SETTINGS
from seqjax.models.forecaster import Inputs
from seqjax.tasks import stored
from seqjax.tasks.files import files_by_split
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.preprocessor import Preprocessor, read_table
from seqjax.tasks.forecaster.seen import Rows, Seen, seen_by
from seqjax.tasks.forecaster.splits import Part, Split, cut
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Source

_log = logging.getLogger(__name__)

_MODEL_SETTINGS = (
    *LAYER_SETTINGS,
    *("model", "lookback", "horizon", "patch_length", "embedding_size", "normalization", "decoding"),
    *("rescale", "linear_path", "mix_targets", "target_columns", "category_columns"),
)
_MIN_SEASONAL_AUTOCORRELATION = 0.3


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    preprocessor: Preprocessor
    splits: dict[str, Split]
    sources: dict[str, Source]
    rows: dict[str, int]
    seen: Seen
    command: str = COMMAND

    def describe_data(self) -> dict[str, Any]:
        return {
            "examples": self.rows,
            "windows": {name: len(split.origins) for name, split in self.splits.items()},
        }

    def assets(self) -> dict[str, str | bytes]:
        return {**self.preprocessor.files(), **self.seen.assets()}


def prepare(config: Config, run: RunDirectory) -> tuple[Data, Config]:
    config, pinned = config.without_unused_settings(), run.pinned()
    if source := stored.source_run(config, run, COMMAND):
        if (kind := stored.stored_config(source, Config, COMMAND).model) != "rnn":
            raise UsageError(
                f"--init_from={config.init_from} has --model={kind}, with no network to start from"
            )
        config = stored.inheriting(config, source, COMMAND, _MODEL_SETTINGS)
    if config.dataset and not config.split:
        config = dataclasses.replace(config, **SERIES_SETS[config.dataset].settings)  # type: ignore[arg-type]
    paths = {split: path for split, (path,) in files_by_split(config, SERIES_SETS).items()}
    skips_repeats = "scored_whole" not in pinned
    preprocessor, files, parts = _read(paths, config, pinned)
    sources = {
        split: Source(each.name, preprocessor.checksum(each), file_hashes([paths[split]]))
        for split, each in files.items()
    }
    if (
        skips_repeats
        and not config.split
        and "valid" in sources
        and sources["valid"].sha256 == sources["train"].sha256
    ):
        _log.info("--valid holds the same rows as --train, so it is left out.")
        others = {split: path for split, path in paths.items() if split != "valid"}
        preprocessor, files, parts = _read(others, dataclasses.replace(config, valid=()), pinned)
    inherited = Seen()
    if source:
        preprocessor, inherited = _inherit(preprocessor, files["train"], source, run, config)
    steps = {split: preprocessor.encode(series) for split, series in files.items()}
    training_steps = parts["train"].steps[1]
    season = (
        config.season or files["train"].timeline.season or _season(steps["train"].targets[:training_steps])
    )
    own = _seen(files, parts, preprocessor, season)
    for split in ("valid", "test") if skips_repeats else ():
        if split in parts:
            # Within one file, --split has already kept the rows apart.
            file = split if split in files else "train"
            seen = inherited + Seen(tuple(rows for name, rows in own.items() if name != file))
            parts[split] = parts[split].without(
                seen.in_training() if split == "valid" else seen, preprocessor.targets
            )
            parts[split].require_new_rows(split)

    alone = _join(files, parts, steps)
    held_out = [
        min(part.new_rows, len(part.series.cells) // 2) if split in alone else part.new_rows
        for split, part in parts.items()
        if split != "train"
    ]
    shortest_file = min([training_steps, *(2 * len(files[split].cells) for split in alone)])
    config = config.with_window_defaults(season, shortest_file, min(held_out))
    splits = {
        split: Split.of(part, steps.get(split, steps["train"]), config, split)
        for split, part in parts.items()
    }
    rows = {split: part.new_rows for split, part in parts.items()}
    for split, each in splits.items():
        _log.info(f"{split}: {rows[split]:,} rows, {len(each.origins):,} windows, from {each.series.name}")
    _log.info(f"Forecasting {config.horizon:,} steps from {config.lookback:,}, with a season of {season:,}.")
    return Data(preprocessor, splits, sources, rows, inherited + Seen(tuple(own.values()))), config


def _read(
    paths: dict[str, str], config: Config, pinned: dict[str, Any]
) -> tuple[Preprocessor, dict[str, Series], dict[str, Part]]:
    """The preprocessor, the files by flag, and the parts by split. Both of those are oldest first."""
    skips = not pinned.get("even_steps")

    def read(path: str, **known: Any) -> Series:
        series = read_table(path, config, config, skips=skips, **known)
        return (
            series
            if skips
            else dataclasses.replace(series, timeline=dataclasses.replace(series.timeline, pattern=None))
        )

    train = read(paths["train"], columns=config.target_columns)
    parts = cut(train, config)
    files = {"train": train.head(max(part.stop for part in parts.values()))}
    parts = {split: part._replace(series=files["train"]) for split, part in parts.items()}
    preprocessor = Preprocessor.fit(files["train"], parts["train"].steps[1], config)
    for earlier, split in itertools.pairwise(name for name in ("train", "valid", "test") if name in paths):
        known = (
            preprocessor.reading_hints()
            | {"earlier": files[earlier]}
            | ({} if skips else {"usual_unit": None})
        )
        files[split] = read(paths[split], **known)
        if skips:
            preprocessor.check_unit(files[split])
        parts[split] = Part(files[split], 0, len(files[split].cells))
    return (
        preprocessor,
        files,
        {split: parts[split] for split in ("train", "valid", "test") if split in parts},
    )


def _inherit(
    preprocessor: Preprocessor, train: Series, source: RunDirectory, run: RunDirectory, config: Config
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
    files: dict[str, Series], parts: dict[str, Part], preprocessor: Preprocessor, season: int
) -> dict[str, Rows]:
    """The training and validation rows, by the flag that gave them."""
    trained = parts["train"].stop
    if "valid" not in files:
        return {
            "train": Rows.of(files["train"].head(parts["valid"].stop), preprocessor.targets, trained, season)
        }
    return {
        "train": Rows.of(files["train"].head(trained), preprocessor.targets, trained, season),
        "valid": Rows.of(files["valid"], preprocessor.targets, 0, season),
    }


def _join(files: dict[str, Series], parts: dict[str, Part], steps: dict[str, Inputs]) -> list[str]:
    """Gives each file the one before it as history, if it goes on from there. Returns those that do not."""
    alone = []
    for earlier, split in itertools.pairwise(files):
        part, before = parts[split], files[earlier]
        (same_time,) = np.nonzero(before.instants() == part.series.instants()[0])
        if part.series.continues(before):
            history = len(steps[earlier].targets)
        elif len(same_time) and part.repeated is not None and part.repeated[0].all():
            history = parts[earlier].history + int(before.positions[same_time[0]])
        else:
            _log.info(
                f"{part.series.name} does not continue the times before it, so its first rows are only input."
            )
            alone.append(split)
            continue
        parts[split] = part._replace(history=history)
        pairs = zip(steps[earlier], steps[split], strict=True)
        steps[split] = Inputs(*(np.concatenate([first[:history], second]) for first, second in pairs))
    return alone


def _season(values: np.ndarray) -> int:
    """The lag at which the series' changes resemble themselves most, if they do so clearly; or else 1."""
    changes = np.nan_to_num(np.diff(values[-(2**15) :, :32], axis=0))
    if len(changes) < 12 or not changes.any():
        return 1
    changes -= changes.mean(0)
    sums = signal.fftconvolve(changes, changes[::-1], axes=0)[len(changes) - 1 :].sum(1)
    similarity = sums[: len(changes) // 3] / max(sums[0], 1e-300)
    peaks, _ = signal.find_peaks(similarity, height=_MIN_SEASONAL_AUTOCORRELATION)
    return int(next((peak for peak in peaks if similarity[peak] > 0.9 * similarity[peaks].max()), 1))
