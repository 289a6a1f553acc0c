"""A trained forecaster, loaded from its run directory."""

import logging
import sys
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from seqjax.data.io.hashes import file_hashes
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.series.patterns import Even
from seqjax.data.series.reader import SeriesTable
from seqjax.data.series.schema import TimeFormat
from seqjax.data.series.stamps import Stamps
from seqjax.data.series.timeline import Timeline
from seqjax.errors import UsageError, listed
from seqjax.models.forecaster import Inputs
from seqjax.pictures import save_png
from seqjax.tasks.base import BuiltInModel, File, Files, Plot, as_sources
from seqjax.tasks.forecaster.output import Forecast, SeriesForecast
from seqjax.tasks.forecaster.parts import Part, observed
from seqjax.tasks.forecaster.preprocessor import History, Id
from seqjax.tasks.forecaster.scaling import Scale
from seqjax.tasks.forecaster.seen import seen_by
from seqjax.tasks.forecaster.splits import Split
from seqjax.tasks.forecaster.windows import Steps
from seqjax.training.metrics import Metrics
from seqjax.training.migration.series import with_calendar

_log = logging.getLogger(__name__)


class TrainedModel(BuiltInModel):
    noun, formats = "a forecaster", ("csv", "jsonl")

    def evaluate(
        self,
        files: Files,
        file_format: TableFormat | None = None,
        times: TimeFormat | None = None,
    ) -> Metrics:
        """Scores a table. Its first `lookback` steps, and rows that the run has seen, are history only."""
        path, *others = as_sources(files)
        if others:
            raise UsageError(f"--test names {1 + len(others)} files; expected one table")
        table, preprocessor = self._read(path, file_format, times), self.preprocessor
        table = observed(table, preprocessor.targets, preprocessor.future)
        part = Part.whole(table).without(seen_by(self.run, table), preprocessor.targets)
        own_files = self.run.pinned().get("scored_whole", ())
        if not part.new_rows and isinstance(path, str) and file_hashes([path]).get(path) in own_files:
            _log.warning(f"{table.name} is the run's own file, so these scores are not held out.")
            part = Part.whole(table)
        part.require_new_rows()
        split = Split.of(part, preprocessor.histories(table), preprocessor, self.config)
        scores = self.task.evaluate(self.params, self.state, split)
        return scores | {"examples": part.new_rows, "windows": len(split.origins)}

    def predict(self, history: ArrayLike, id: str | int | Sequence[str | int] = ()) -> Forecast:
        """Continues `[steps, columns]`: the targets and then any covariates, with NaN for what is missing.

        `id` names one of a run's many series. Without it, the history is that of a new one.
        """
        key = tuple(map(str, np.atleast_1d(np.array(id, object))))
        steps, origins = self._last_steps({key: self._history(history)}, "the history")
        timeline = Timeline(Even(1), Stamps(origins, origins))
        return Forecast(
            self.preprocessor.targets, self._forecasts(steps, origins, {(): timeline}), self.config.coverage
        )

    def predict_file(
        self,
        path: File,
        file_format: TableFormat | None = None,
        times: TimeFormat | None = None,
    ) -> Forecast:
        """Continues each series of a table or a DataFrame. The path "-" is standard input."""
        table = with_calendar(self._read(path, file_format, times))
        steps, origins = self._last_steps(self.preprocessor.histories(table), table.name)
        timelines = {
            key: table.timeline(first + np.searchsorted(table.positions[first:stop], known - 1))
            for key, first, stop, known in zip(
                table.ids, table.starts, table.starts[1:], origins - steps.starts[:-1], strict=False
            )
        }
        id_column, time_column = (
            table.schema.id_column or "",
            table.schema.time_column if table.has_times else None,
        )
        id_columns = id_column.split(",", len(table.ids[0]) - 1) if table.ids[0] else []
        series = self._forecasts(steps, origins, timelines)
        return Forecast(
            self.preprocessor.targets, series, self.config.coverage, time_column or "step", id_columns
        )

    def evaluate_command(self, paths: Sequence[str], files: TableFormat, times: TimeFormat) -> Metrics:
        return self.evaluate(paths, files, times)

    def predict_command(
        self, path: str, output_format: str, files: TableFormat, times: TimeFormat, picture: Plot
    ) -> None:
        forecast = self.predict_file(path, files, times)
        if picture.plot:
            save_png(picture.plot, forecast.draw())
        (forecast.write_json_lines if output_format == "jsonl" else forecast.write_csv)(sys.stdout)

    def encode(self, histories: Iterable[ArrayLike]) -> Inputs:
        """The last window of each of the histories that `predict` takes, as one batch."""
        parts = (self._last_steps({(): self._history(each)}, "a history") for each in histories)
        rows = [steps.windows(origins, self.config) for steps, origins in parts]
        return Inputs(*map(np.concatenate, zip(*rows, strict=True)))

    def _read(self, source: File, layout: TableFormat | None, times: TimeFormat | None) -> SeriesTable:
        return self.preprocessor.read(as_sources(source)[0], layout or TableFormat(), times or TimeFormat())

    def _history(self, history: ArrayLike) -> History:
        preprocessor, values = self.preprocessor, np.asarray(history, float)
        values = values[:, None] if values.ndim == 1 else values
        if preprocessor.categories:
            raise UsageError(
                f"this model also needs the categories {listed(preprocessor.categories)}; use predict_file"
            )
        if values.ndim != 2 or values.shape[1] != len(preprocessor.columns) or not len(values):
            raise UsageError(
                f"the history has shape {values.shape}; expected [steps, {len(preprocessor.columns)}], "
                f"for {listed(preprocessor.columns)}"
            )
        return History(values, np.zeros((len(values), 0), np.int32))

    def _last_steps(self, histories: dict[Id, History], name: str) -> tuple[Steps, np.ndarray]:
        """The series, and the origin of each one's forecast."""
        (lookback, horizon), preprocessor = self.config.window, self.preprocessor
        encoded, ends, unfinished = [], [], False
        for key, history in histories.items():
            where, end = f"{name}, in the series {', '.join(key)!r}," if key else name, len(history.codes)
            if not len(seen := history.observed(len(preprocessor.targets))):
                raise UsageError(f"{where} has no value for {listed(preprocessor.targets)}")
            end = int(seen[-1]) + 1 if preprocessor.future or preprocessor.has_ids else end
            if preprocessor.future and (ahead := len(history.codes) - end) < horizon:
                raise UsageError(
                    f"{where} has {ahead:,} steps after its last target's value. Add a row for each of "
                    f"the next {horizon:,}, with {listed(preprocessor.future)} and with the targets empty"
                )
            if end < lookback and not preprocessor.has_ids:
                raise UsageError(
                    f"{name} is too short: it has {end:,} steps, and the run's --lookback is {lookback:,}"
                )
            unfinished |= seen[-1] + 1 < end
            encoded.append(preprocessor.encode(key, history, min(seen[0] + lookback, end), name))
            ends.append(end)
        if unfinished:
            _log.warning("%s ends in rows without a target's value. The forecast starts after them.", name)
        steps = Steps.of(encoded)
        return steps, steps.starts[:-1] + ends

    def _forecasts(
        self, steps: Steps, origins: np.ndarray, timelines: dict[Id, Timeline]
    ) -> list[SeriesForecast]:
        scorer, units = self.task.scorer(self.state), steps.scale_at(origins)
        _, found, scale = map(
            np.concatenate, zip(*scorer.forecasts(self.params, steps, origins), strict=True)
        )
        reach = scorer.widths() * scale
        histories = (
            Scale(*own).decode(steps.inputs.targets[first:origin])
            for first, origin, *own in zip(steps.starts[:-1], origins, *steps.scales, strict=True)
        )
        bounds = map(units.decode, (found, scorer.bounded(found - reach, units), found + reach))
        return list(map(SeriesForecast, timelines, *bounds, histories, timelines.values()))
