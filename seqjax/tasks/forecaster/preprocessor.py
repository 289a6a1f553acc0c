"""What turns a table into a forecaster's inputs, and how a run directory stores it."""

import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from seqjax.data.io.hashes import content_hash
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.io.tables import TableSource
from seqjax.data.series.frames import named_by_position
from seqjax.data.series.patterns import pattern_from
from seqjax.data.series.reader import Id, SeriesTable, read_series
from seqjax.data.series.roles import Roles
from seqjax.data.series.scaling import MIN_VALUES, Scale, logs_fit_better, stops_at_zero
from seqjax.data.series.schema import NONE, Schema, TimeFormat
from seqjax.data.series.timeline import Unit
from seqjax.errors import UsageError, listed
from seqjax.models.forecaster import Inputs
from seqjax.training.migration.series import migrated_columns
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_FILE = "columns.json"
_MAX_CATEGORIES = 1000
_MAX_Z_SCORE = 1e12
_ROUNDING = 1e-6  # of float32


class History(NamedTuple):
    """One series in the data's own units, as `[steps, columns]`."""

    numbers: np.ndarray  # the targets and then the covariates, with NaN for what is missing
    codes: np.ndarray  # of the categories, with 0 for what is missing or unknown

    def head(self, steps: int) -> "History":
        return History(self.numbers[:steps], self.codes[:steps])

    def observed(self, targets: int) -> np.ndarray:
        """The steps at which any of so many targets has a value."""
        return np.flatnonzero(~np.isnan(self.numbers[:, :targets]).all(1))


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessor:
    """Everything here is fitted on the training split."""

    targets: list[str]
    covariates: list[str]
    categories: dict[str, list[str]]
    future: list[str]  # the covariates and categories that are known in advance
    takes_logs: bool
    scale: Scale  # of the targets and then the covariates, over all series
    series_scales: dict[Id, Scale]
    schema: Schema
    nonnegative: Sequence[bool] = ()  # for each target, whether its forecasts stop at 0

    @classmethod
    def fit(
        cls, table: SeriesTable, rows: np.ndarray, roles: Roles, takes_logs: bool | None, clips: bool | None
    ) -> Self:
        """On the `rows` that this mask marks."""
        targets, covariates, categories, future = roles
        table.numbers([*targets, *covariates])  # Once, for all splits.
        table = table.take(rows)
        values = table.numbers([*targets, *covariates])
        series = dict(zip(table.ids, np.split(values, table.starts[1:-1]), strict=True))
        if takes_logs is None:
            takes_logs = logs_fit_better(each[:, : len(targets)] for key, each in series.items() if key)
        if empty := [name for name, column in zip(targets, values.T, strict=False) if np.isnan(column).all()]:
            raise UsageError(
                f"{table.name}: the training rows have no value for {listed(empty)}. Check --target_columns"
            )
        known = {name: found for name in categories if (found := _common_values(table.texts(name)))}
        if idle := [name for name in future if name not in (*covariates, *known)]:
            raise UsageError(f"{table.name}: in the training rows, no value of {listed(idle)} occurs twice")
        scale = Scale.fit(values, logged := len(targets) * takes_logs)
        own = {
            key: scale.of_one_series(each, len(targets), logged)
            for key, each in series.items()
            if key and np.sum(~np.isnan(each[:, : len(targets)]), 0).max() >= MIN_VALUES
        }
        unit = table.schema.unit if table.has_times else None
        schema = dataclasses.replace(table.schema, columns=[*targets, *covariates, *known], unit=unit)
        # That none of many series is ever negative is evidence enough.
        nonnegative = [
            clips is not False and not (each < 0).any() and bool(clips or table.ids[0] or stops_at_zero(each))
            for each in values.T[: len(targets)]
        ]
        return cls(targets, covariates, known, future, takes_logs, scale, own, schema, nonnegative)

    @property
    def columns(self) -> list[str]:
        return [*self.targets, *self.covariates, *self.categories]

    @property
    def target_scale(self) -> Scale:
        return self.scale.columns(len(self.targets))

    @property
    def has_ids(self) -> bool:
        return self.schema.id_column not in (None, NONE)

    def read(
        self, source: TableSource, layout: TableFormat, flags: TimeFormat, any_unit: bool = False
    ) -> SeriesTable:
        """As the training file was read, unless the flags or the file say otherwise."""
        table = read_series(named_by_position(source, self.columns), layout, flags, self.schema)
        if self.has_ids != bool(table.ids[0]):
            trained = f"many series, by {self.schema.id_column!r}" if self.has_ids else "a single series"
            raise UsageError(f"--id_column={flags.id_column}: the run was trained on {trained}")
        if new := [", ".join(key) for key in table.ids if key and key not in self.series_scales]:
            _log.info(
                f"{table.name}: these series are new, and scaled by their first steps: {listed(new, 5)}."
            )
        for name in (name for name in self.future if name in self.categories):
            texts = table.texts(name)
            if unknown := sorted({*texts[_codes(texts, self.categories[name]) == 0]} - {""}):
                message = f"{table.name}: {name!r} holds {listed(unknown, 5)}, which the run did not learn"
                if len(unknown) == len({*texts} - {""}) > 1:
                    raise UsageError(
                        f"{message}. Spell them as training did: {listed(self.categories[name], 5)}"
                    )
                _log.warning(f"{message}. They count as missing.")
        if not any_unit:
            self.check_unit(table)
        return table

    def check_unit(self, table: SeriesTable, whose: str = "the run") -> None:
        theirs, ours = table.schema.unit, self.schema.unit
        shows_unit = table.has_times and len(table.cells) > len(table.ids)
        if shows_unit and theirs and ours and not theirs.matches(ours):
            raise UsageError(
                f"{table.name} has steps of {theirs}, and {whose} was trained on steps of {ours}. "
                "Resample the file, or train a model on its own steps"
            )

    def checksum(self, table: SeriesTable) -> str:
        """Of the columns that the model reads."""
        steps, starts = _steps_of_rows(table)
        numbers = _placed(table.numbers([*self.targets, *self.covariates]), steps, np.nan)
        texts = (_placed(table.texts(name), steps, "") for name in self.categories)
        series = [table.ids, starts] if self.has_ids else []
        return content_hash([*self.columns, numbers, *itertools.chain(*texts), *series])

    def histories(self, table: SeriesTable) -> dict[Id, History]:
        steps, starts = _steps_of_rows(table)
        found = [_codes(table.texts(name), known) for name, known in self.categories.items()]
        codes = _placed(np.array(found, np.int32).reshape(-1, len(steps)).T, steps, 0)
        numbers = _placed(table.numbers([*self.targets, *self.covariates]), steps, np.nan)
        spans = itertools.starmap(slice, itertools.pairwise(starts))
        return {key: History(numbers[span], codes[span]) for key, span in zip(table.ids, spans, strict=True)}

    def encode(self, key: Id, history: History, context: int, name: str) -> tuple[Inputs, Scale]:
        """With the targets' scale. A series that training lacked is scaled by its first `context` steps."""
        count, scale = len(self.targets), self.series_scales.get(key, self.scale)
        if self.has_ids and key not in self.series_scales:
            scale = scale.of_one_series(history.numbers[:context], count, count * self.takes_logs)
        if (far := np.abs(history.numbers - scale.mean) > _MAX_Z_SCORE * scale.std).any():
            step, column = np.argwhere(far)[0]
            raise UsageError(
                f"{name}: {self.columns[column]!r} holds {history.numbers[step, column]:g}, which is far "
                "from any value in training. If it marks a missing value, leave the cell empty"
            )
        (targets, numbers), codes = np.split(scale.encode(history.numbers), [count], 1), history.codes
        known, coded = self._known_ahead
        inputs = Inputs(targets, numbers[:, ~known], codes[:, ~coded], numbers[:, known], codes[:, coded])
        return inputs, scale.columns(count)

    def blank_inputs(self, lookback: int, horizon: int) -> Inputs:
        """One window of zeros."""
        (known, coded), whole = self._known_ahead, lookback + horizon
        return Inputs(
            np.zeros((1, lookback, len(self.targets)), np.float32),
            np.zeros((1, lookback, np.sum(~known)), np.float32),
            np.zeros((1, lookback, np.sum(~coded)), np.int32),
            np.zeros((1, whole, known.sum()), np.float32),
            np.zeros((1, whole, coded.sum()), np.int32),
        )

    def bounded(self, found: Any, units: Scale, past: Any = None) -> Any:
        """Forecasts `[B, horizon, targets]` with 0 for negative values, in targets such as counts.

        A negative value in a window's `past` targets shows that 0 is no limit there.
        """
        if not any(self.nonnegative):
            return found
        xp, zero, clips = found.__array_namespace__(), units.encode(0.0), np.array([[self.nonnegative]])
        if past is not None:
            clips = clips & ~xp.any(past < zero - _ROUNDING * (1 + abs(zero)), axis=1, keepdims=True)
        return xp.maximum(found, xp.where(clips, zero, -np.inf))

    @property
    def columns_by_input(self) -> dict[str, list[str]]:
        """The columns of each array of `Inputs`."""
        groups = itertools.product((False, True), (self.covariates, self.categories))
        others = ([name for name in names if (name in self.future) == ahead] for ahead, names in groups)
        return dict(zip(Inputs._fields, [self.targets, *others], strict=True))

    @functools.cached_property
    def _known_ahead(self) -> tuple[np.ndarray, np.ndarray]:
        return np.isin(self.covariates, self.future), np.isin(list(self.categories), self.future)

    def files(self) -> dict[str, str]:
        facts = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        facts |= {
            "series_scales": list(self.series_scales.items()),
            "schema": dataclasses.asdict(self.schema),
        }
        return {_FILE: json.dumps(facts, ensure_ascii=False, default=np.ndarray.tolist)}

    @classmethod
    def load(cls, run: RunDirectory) -> Self:
        facts = migrated_columns(run.read_json(_FILE))
        if unit := facts["schema"]["unit"]:
            unit = Unit(**unit | {"pattern": pattern_from(unit["pattern"])})
        facts["schema"] = Schema(**facts["schema"] | {"unit": unit})
        facts["scale"] = Scale(*np.array(facts["scale"]))
        facts["series_scales"] = {tuple(key): Scale(*np.array(each)) for key, each in facts["series_scales"]}
        return cls(**facts)


def _steps_of_rows(table: SeriesTable) -> tuple[np.ndarray, np.ndarray]:
    """With the series end to end: each row's step, and each series' first."""
    starts = np.append(0, np.cumsum(table.positions[table.starts[1:] - 1] + 1))
    return np.repeat(starts[:-1], np.diff(table.starts)) + table.positions, starts


def _placed(rows: np.ndarray, steps: np.ndarray, missing: object) -> np.ndarray:
    placed = np.full((steps[-1] + 1, *rows.shape[1:]), missing, rows.dtype)
    placed[steps] = rows
    return placed


def _common_values(cells: np.ndarray) -> list[str]:
    counts = pd.Series(cells[cells != ""]).value_counts()
    return sorted(counts.index[counts > 1][:_MAX_CATEGORIES])


def _codes(cells: np.ndarray, known: list[str]) -> np.ndarray:
    """Each cell's place in `known`, from 1. Spreadsheets change case, and write true as TRUE or 1."""

    def folded(text: str) -> str:
        return {"true": "1", "false": "0"}.get(text.casefold(), text.casefold().removesuffix(".0"))

    places = {text: place for place, text in enumerate(known, 1)}
    alike = {folded(text): place for text, place in places.items()}
    rows, distinct = pd.factorize(cells)
    return np.array([places.get(text) or alike.get(folded(text), 0) for text in distinct], int)[rows]
