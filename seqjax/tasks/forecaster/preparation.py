"""From a run's settings to the windows of its splits."""

import dataclasses
import itertools
import logging
from typing import Any, NamedTuple

import numpy as np
from scipy import signal

from seqjax.data.hashes import content_hash, file_hashes
from seqjax.data.row_settings import TableFormat
from seqjax.data.sequence_sets import SERIES_SETS
from seqjax.data.series import Series, TimeFormat, read_series
from seqjax.errors import UsageError, listed
from seqjax.models.config import SHAPES_THE_LAYERS
from seqjax.models.forecaster import Inputs
from seqjax.tasks import stored
from seqjax.tasks.files import files_by_split
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.encoder import Encoder
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Source

_log = logging.getLogger(__name__)

_SHAPES_THE_MODEL = (
    *SHAPES_THE_LAYERS,
    *("model", "lookback", "horizon", "patch_length", "embedding_size", "normalization", "decoding"),
    *("rescale", "linear_path", "mix_targets", "target_columns", "category_columns"),
)
_WEAKEST_SEASON = 0.3


class Part(NamedTuple):
    """Some of a file's rows."""

    series: Series
    first: int
    stop: int
    history: int = 0  # steps from earlier files, which the file continues

    @property
    def steps(self) -> tuple[int, int]:
        positions = self.history + self.series.positions
        return int(positions[self.first]), int(positions[self.stop - 1]) + 1


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    series: Series
    steps: Inputs  # from the start of the file to the end of the split, so that no later step can be read
    origins: np.ndarray  # the first step of each window's horizon

    @classmethod
    def of(cls, part: Part, steps: Inputs, config: Config, split: str | None = None) -> "Split":
        (start, stop), (lookback, horizon) = part.steps, config.window
        name = f"the {split} split" if split else "the file"
        origins = np.arange(max(start, lookback), stop - horizon + 1)
        if not len(origins):
            needed = f"--horizon={horizon}" + (
                f" and --lookback={lookback} need" if start < lookback else " needs"
            )
            raise UsageError(
                f"{part.series.name} is too short: {name} has {stop - start:,} steps, and {needed} "
                f"{horizon + max(0, lookback - start):,}" + ". Ask for fewer, or change --split" * bool(split)
            )
        seen = np.append(0, np.cumsum(~np.isnan(steps.targets[:stop]).all(1)))
        if not len(origins := origins[seen[origins + horizon] > seen[origins]]):
            raise UsageError(f"{part.series.name}: in {name}, every value to forecast is missing")
        return cls(part.series, Inputs(*(array[:stop] for array in steps)), origins)

    def spread_origins(self, most: int) -> np.ndarray:
        """At most so many origins, evenly spaced."""
        count = len(self.origins)
        return self.origins[np.linspace(0, count - 1, min(most, count)).round().astype(int)]


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    encoder: Encoder
    splits: dict[str, Split]
    sources: dict[str, Source]
    rows: dict[str, int]
    command: str = COMMAND

    def describe_data(self) -> dict[str, Any]:
        return {
            "examples": self.rows,
            "windows": {name: len(split.origins) for name, split in self.splits.items()},
        }

    def assets(self) -> dict[str, str]:
        return self.encoder.files()


def prepare(config: Config, run: RunDirectory) -> tuple[Data, Config]:
    config = config.without_idle_settings()
    if source := stored.source_run(config, run, COMMAND):
        if (kind := stored.stored_config(source, Config, COMMAND).model) != "rnn":
            raise UsageError(
                f"--init_from={config.init_from} has --model={kind}, with no network to start from"
            )
        config = stored.inheriting(config, source, COMMAND, _SHAPES_THE_MODEL)
    if config.dataset and not config.split:
        config = dataclasses.replace(config, **SERIES_SETS[config.dataset].settings)  # type: ignore[arg-type]
    paths = {split: path for split, (path,) in files_by_split(config, SERIES_SETS).items()}
    files = {"train": read(paths["train"], config, config, targets=config.target_columns)}
    parts = _cut(files["train"], config)
    files["train"] = files["train"].head(max(part.stop for part in parts.values()))
    training_steps = parts["train"].steps[1]
    encoder = Encoder.fit(files["train"], training_steps, config)
    if source:
        # The new series' own scale, and the source's columns.
        theirs = Encoder.load(source)
        if (theirs.targets, theirs.covariates) != (encoder.targets, encoder.covariates):
            raise UsageError(
                f"--init_from={config.init_from} has the columns {listed(theirs.columns)}, "
                f"and {paths['train']} has {listed(encoder.columns)}"
            )
        encoder = dataclasses.replace(encoder, categories=theirs.categories)
    in_order: list[str] = [split for split in ("train", "valid", "test") if split in paths]
    for earlier, split in itertools.pairwise(in_order):
        files[split] = read(paths[split], config, config, encoder, earlier=files[earlier])
        parts[split] = Part(files[split], 0, len(files[split].cells))
    parts = {split: parts[split] for split in ("train", "valid", "test") if split in parts}

    steps = {split: encoder.encode(series) for split, series in files.items()}
    for earlier, split in itertools.pairwise(in_order):
        if files[split].continues(files[earlier]):
            parts[split] = parts[split]._replace(history=len(steps[earlier].targets))
            steps[split] = Inputs(*map(np.concatenate, zip(steps[earlier], steps[split], strict=True)))
    alone = [split for split in files if split != "train" and not parts[split].history]
    for split in alone:
        _log.info(f"{files[split].name} does not continue the times before it, so it is its own history.")
    season = (
        config.season or files["train"].timeline.season or _season(steps["train"].targets[:training_steps])
    )
    held_out = [
        (part.stop - part.first) // (1 + (split in alone))
        for split, part in parts.items()
        if split != "train"
    ]
    shortest_file = min([training_steps, *(2 * len(files[split].cells) for split in alone)])
    config = config.with_window_defaults(season, shortest_file, min(held_out))
    splits = {
        split: Split.of(part, steps.get(split, steps["train"]), config, split)
        for split, part in parts.items()
    }
    rows = {split: part.stop - part.first for split, part in parts.items()}
    for split, each in splits.items():
        _log.info(f"{split}: {rows[split]:,} rows, {len(each.origins):,} windows, from {each.series.name}")
    _log.info(f"Forecasting {config.horizon:,} steps from {config.lookback:,}, with a season of {season:,}.")
    sources = {split: _source(files[split], paths[split], encoder) for split in paths}
    return Data(encoder, splits, sources, rows), config


def read(
    path: str,
    table: TableFormat,
    times: TimeFormat,
    encoder: Encoder | None = None,
    targets: tuple[str, ...] = (),
    earlier: Series | None = None,
) -> Series:
    return read_series(
        path,
        times,
        trained_on=encoder.times if encoder else None,
        columns=encoder.columns if encoder else targets,
        encoding=table.encoding,
        header=table.header,
        decimal=table.decimal,
        usual_decimal=encoder.decimal if encoder else None,
        earlier=earlier,
    )


def _source(series: Series, path: str, encoder: Encoder) -> Source:
    numbers, texts = (
        series.numbers([*encoder.targets, *encoder.covariates]),
        map(series.texts, encoder.categories),
    )
    return Source(
        series.name, content_hash([*encoder.columns, numbers, *itertools.chain(*texts)]), file_hashes([path])
    )


def _cut(series: Series, config: Config) -> dict[str, Part]:
    rows, shares = len(series.cells), config.split
    if not shares:
        shares = (1.0, 0.0) if config.valid else (0.9, 0.1)
        if not config.valid:
            _log.info("There is no --split or --valid, so the last tenth of the rows is held out.")
    ends = np.cumsum(shares)
    ends = np.round(ends if ends[-1] > 1 + 1e-9 else ends * rows).astype(int).tolist()
    if ends[-1] > rows:
        raise UsageError(
            f"{series.name} is too short: {config.split_flag} takes {ends[-1]:,} rows, and it has {rows:,}"
        )
    if ends[-1] < rows:
        _log.info(f"The last {rows - ends[-1]:,} rows are beyond --split, and are not used.")
    bounds = zip(("train", "valid", "test"), itertools.pairwise([0, *ends]), strict=False)
    parts = {split: Part(series, first, stop) for split, (first, stop) in bounds if stop > first}
    for split in ("valid", "test"):
        if split in parts and getattr(config, split):
            raise UsageError(
                f"--{split} and {config.split_flag} both give a {split} split. Give it 0 rows in --split"
            )
    if "train" not in parts or not ("valid" in parts or config.valid):
        cause = f"{config.split_flag} leaves" if config.split else "it is too short, with"
        raise UsageError(f"{series.name} has {rows:,} rows: {cause} none for training or none for validation")
    return parts


def _season(values: np.ndarray) -> int:
    """The lag at which the series' changes resemble themselves most, if they do so clearly; or else 1."""
    changes = np.nan_to_num(np.diff(values[-(2**15) :, :32], axis=0))
    if len(changes) < 12 or not changes.any():
        return 1
    changes -= changes.mean(0)
    sums = signal.fftconvolve(changes, changes[::-1], axes=0)[len(changes) - 1 :].sum(1)
    similarity = sums[: len(changes) // 3] / max(sums[0], 1e-300)
    peaks, _ = signal.find_peaks(similarity, height=_WEAKEST_SEASON)
    return int(next((peak for peak in peaks if similarity[peak] > 0.9 * similarity[peaks].max()), 1))
