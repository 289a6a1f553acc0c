"""What turns a table into a forecaster's inputs, and how a run directory stores it."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from seqjax.data.io.hashes import content_hash
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.series.numbers import Standardiser
from seqjax.data.series.patterns import pattern_from
from seqjax.data.series.reader import Series, TimeFormat, read_series
from seqjax.data.series.time_columns import NO_TIMES
from seqjax.data.series.units import Unit
from seqjax.errors import UsageError, listed
from seqjax.models.forecaster import Inputs
from seqjax.tasks.forecaster.config import Config
from seqjax.training.migration.series import migrated_columns
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_FILE = "columns.json"
_MAX_CATEGORIES = 1000
_MAX_Z_SCORE = 1e12


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessor:
    """Everything here is fitted on the training split."""

    targets: list[str]
    covariates: list[str]
    categories: dict[str, list[str]]
    scale: Standardiser  # of the targets, and then the covariates
    times: TimeFormat
    unit: Unit
    decimal: str | None

    @classmethod
    def fit(cls, series: Series, steps: int, config: Config) -> Self:
        """On the first `steps` steps."""
        targets, covariates, categories = _roles(series, config)
        values = series.numbers([*targets, *covariates])[:steps]
        if empty := [name for name, column in zip(targets, values.T, strict=False) if np.isnan(column).all()]:
            raise UsageError(
                f"{series.name}: the training rows have no value for {listed(empty)}. Check --target_columns"
            )
        known = {name: _common_values(series.texts(name)[:steps]) for name in categories}
        times = TimeFormat(
            time_column=series.time_column or config.time_column, date_format=series.timeline.date_format
        )
        return cls(
            targets,
            covariates,
            {name: each for name, each in known.items() if each},
            Standardiser.fit(values),
            times,
            series.timeline.unit,
            series.decimal,
        )

    @property
    def columns(self) -> list[str]:
        return [*self.targets, *self.covariates, *self.categories]

    @property
    def target_scale(self) -> Standardiser:
        return Standardiser(self.scale.mean[: len(self.targets)], self.scale.std[: len(self.targets)])

    @property
    def has_times(self) -> bool:
        return self.times.time_column not in (None, NO_TIMES)

    def reading_hints(self) -> dict[str, Any]:
        """For `read_series`, so that a later file is read as the training file was."""
        return {
            "trained_on": self.times,
            "columns": self.columns,
            "usual_decimal": self.decimal,
            "usual_unit": self.unit if self.has_times else None,
        }

    def read(self, path: str, table: TableFormat, times: TimeFormat) -> Series:
        series = read_table(path, table, times, skips=self.unit.skips, **self.reading_hints())
        self.check_unit(series)
        return series

    def check_unit(self, series: Series, whose: str = "the run") -> None:
        if not (self.has_times and series.time_column and len(series.cells) > 1):
            return
        theirs, ours = (
            unit.in_years() if column_key(column or "") == "year" else unit
            for unit, column in (
                (series.timeline.unit, series.time_column),
                (self.unit, self.times.time_column),
            )
        )
        if not theirs.matches(ours):
            raise UsageError(
                f"{series.name} has steps of {theirs}, and {whose} was trained on steps of {ours}. "
                "Resample the file, or train a model on its own steps"
            )

    def checksum(self, series: Series) -> str:
        """Of the columns that the model reads."""
        numbers, texts = series.numbers([*self.targets, *self.covariates]), map(series.texts, self.categories)
        return content_hash([*self.columns, numbers, *itertools.chain(*texts)])

    def encode(self, series: Series) -> Inputs:
        """The whole series, as `[steps, columns]`."""
        return self.standardised(
            series.numbers([*self.targets, *self.covariates]),
            list(map(series.texts, self.categories)),
            series.name,
        )

    def standardised(self, numbers: np.ndarray, texts: Sequence[np.ndarray], name: str) -> Inputs:
        values, count = (numbers - self.scale.mean) / self.scale.std, len(self.targets)
        if (far := np.abs(values) > _MAX_Z_SCORE).any():
            step, column = np.argwhere(far)[0]
            raise UsageError(
                f"{name}: {self.columns[column]!r} holds {numbers[step, column]:g}, which is far from any "
                "value in training. If it marks a missing value, leave the cell empty"
            )
        codes = [
            pd.Index(known).get_indexer(cells) + 1
            for known, cells in zip(self.categories.values(), texts, strict=True)
        ]
        return Inputs(
            values[:, :count], values[:, count:], np.array(codes, np.int32).reshape(-1, len(values)).T
        )

    def files(self) -> dict[str, str]:
        scale = [self.scale.mean.tolist(), self.scale.std.tolist()]
        facts = vars(self) | {"scale": scale, "times": self.times.as_dict()}
        facts["unit"] = dataclasses.asdict(self.unit)
        return {_FILE: json.dumps(facts, ensure_ascii=False)}

    @classmethod
    def load(cls, run: RunDirectory) -> Self:
        facts = migrated_columns(run.read_json(_FILE), run.pinned())
        pattern = facts["unit"]["pattern"]
        unit = Unit(**facts["unit"] | {"pattern": pattern and pattern_from(pattern)})
        scale, times = Standardiser(*np.array(facts["scale"])), TimeFormat(**facts["times"])
        facts.update(scale=scale, times=times, unit=unit)
        return cls(**facts)


def read_table(path: str, table: TableFormat, times: TimeFormat, **hints: Any) -> Series:
    return read_series(
        path, times, encoding=table.encoding, header=table.header, decimal=table.decimal, **hints
    )


def windows(steps: Inputs, origins: np.ndarray, lookback: int) -> Inputs:
    """The history before each origin, which is the first step to forecast."""
    rows = origins[:, None] + np.arange(-lookback, 0)
    return Inputs(
        steps.targets[rows].astype(np.float32),
        steps.covariates[rows].astype(np.float32),
        steps.categories[rows],
    )


def _roles(series: Series, config: Config) -> tuple[list[str], list[str], list[str]]:
    """The targets, the covariates that are numbers, and those that are categories."""
    coded = [series.column(name, "category_columns") for name in config.category_columns]
    numeric = [name for name in series.cells if name not in coded and series.holds_numbers(name)]
    targets = (
        list(dict.fromkeys(series.column(name, "target_columns") for name in config.target_columns))
        or numeric
    )
    if not targets:
        raise UsageError(
            f"{series.name} has no column of numbers to forecast; "
            f"besides any times, it has {listed(series.cells) or 'none'}"
        )
    others = [name for name in series.cells if name not in targets]
    used = [name for name in others if config.model == "rnn" and (config.target_columns or name in coded)]
    _log.info("Targets: %s.%s", listed(targets), f" Covariates: {listed(used)}." if used else "")
    if unused := [name for name in others if name not in used]:
        _log.info(
            "Not used: %s. Targets are plain numbers, and covariates need --target_columns and --model=rnn.",
            listed(unused),
        )
    return targets, [name for name in used if name in numeric], [name for name in used if name not in numeric]


def _common_values(cells: np.ndarray) -> list[str]:
    counts = pd.Series(cells[cells != ""]).value_counts()
    return sorted(counts.index[counts > 1][:_MAX_CATEGORIES])
