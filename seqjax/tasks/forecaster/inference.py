"""A trained forecaster, loaded from its run directory."""

import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seqjax.data.io.hashes import file_hashes
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.io.tables import TableSource
from seqjax.data.series.frames import as_history, as_table, is_table
from seqjax.data.series.patterns import Even
from seqjax.data.series.reader import Id, SeriesTable
from seqjax.data.series.scaling import Scale
from seqjax.data.series.schema import TimeFormat
from seqjax.data.series.stamps import Stamps
from seqjax.data.series.timeline import Timeline
from seqjax.errors import UsageError, listed
from seqjax.interop import Signature
from seqjax.models.forecaster import Inputs
from seqjax.models.probe import ProbeInputs
from seqjax.models.recurrent_inputs import recurrent_inputs
from seqjax.pictures import save_picture
from seqjax.tasks.base import BuiltInModel, Plot
from seqjax.tasks.forecaster import scoring
from seqjax.tasks.forecaster.data import seen_by
from seqjax.tasks.forecaster.output import Forecast, SeriesForecast
from seqjax.tasks.forecaster.parts import Part, observed
from seqjax.tasks.forecaster.preprocessor import History
from seqjax.tasks.forecaster.signature import signature
from seqjax.tasks.forecaster.windows import Split, Steps
from seqjax.training.metrics import Metrics
from seqjax.training.migration.series import with_calendar

_log = logging.getLogger(__name__)

_PROBED_ROWS = 64


class TrainedModel(BuiltInModel):
    noun, formats = "a forecaster", ("csv", "jsonl")

    def evaluate(
        self, files: Any, file_format: TableFormat | None = None, times: TimeFormat | None = None
    ) -> Metrics:
        """Scores a table. Its first `lookback` steps, and rows that the run has seen, are history only."""
        path, preprocessor = as_table(files, "--test"), self.preprocessor
        table = self._read(path, file_format, times)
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

    def predict(self, history: Any, id: str | int | Sequence[str | int] = ()) -> Forecast:
        """Continues `[steps, columns]`: the targets and then any covariates, with NaN for what is missing.

        `id` names one of a run's many series. Without it, the history is that of a new one. A table that
        also has times, ids or categories is read as by `predict_file`.
        """
        key, preprocessor = tuple(map(str, np.atleast_1d(np.array(id, object)))), self.preprocessor
        if not key and is_table(history, preprocessor.columns, by_index=not preprocessor.has_ids):
            return self.predict_file(history)
        steps, origins = self._last_steps({key: self._history(history)}, "the history")
        return self._forecast(steps, origins, {(): Timeline(Even(1), Stamps(origins, origins))})

    def predict_file(
        self, path: Any, file_format: TableFormat | None = None, times: TimeFormat | None = None
    ) -> Forecast:
        """Continues each series of a table, in a file or in memory. The path "-" is standard input."""
        table = with_calendar(self._read(as_table(path, "the input"), file_format, times))
        steps, origins = self._last_steps(self.preprocessor.histories(table), table.name)
        timelines = {
            key: table.timeline(first + np.searchsorted(table.positions[first:stop], known - 1))
            for key, first, stop, known in zip(
                table.ids, table.starts, table.starts[1:], origins - steps.starts[:-1], strict=False
            )
        }
        id_columns = (table.schema.id_column or "").split(",", len(table.ids[0]) - 1) if table.ids[0] else []
        time_column = table.schema.time_column if table.has_times else "step"
        return self._forecast(steps, origins, timelines, time_column=time_column, id_columns=id_columns)

    def evaluate_command(self, paths: Sequence[str], files: TableFormat, times: TimeFormat) -> Metrics:
        return self.evaluate(paths, files, times)

    def predict_command(
        self, path: str, output_format: str, files: TableFormat, times: TimeFormat, picture: Plot
    ) -> None:
        forecast = self.predict_file(path, files, times)
        if picture.plot:
            save_picture(picture.plot, forecast.draw(), "seqjax predict --plot")
        (forecast.write_json_lines if output_format == "jsonl" else forecast.write_csv)(sys.stdout)

    def encode(self, histories: Iterable[ArrayLike]) -> Inputs:
        """The last window of each of the histories that `predict` takes, as one batch."""
        parts = (self._last_steps({(): self._history(each)}, "a history") for each in histories)
        rows = [steps.windows(origins, self.config) for steps, origins in parts]
        return Inputs(*map(np.concatenate, zip(*rows, strict=True)))

    def signature(self) -> Signature:
        return signature(self)

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs:
        """The recurrent layers, on windows from all over a table. The first is its first target's last."""
        config, preprocessor = self.config, self.preprocessor
        if not self.task.takes_steps:
            raise UsageError(f"the run has --model={config.model}, and so no recurrent layers")
        if text is not None or path is None:
            raise UsageError(
                f"a forecaster reads a table. Give one that has {listed(preprocessor.columns)} with --input"
            )
        (lookback, horizon), table = config.window, self._read(path, None, None)
        # The recurrent layers read no covariate of the horizon, so the table need not have those.
        ahead = [(0, horizon * bool(preprocessor.future)), (0, 0)]
        histories = {
            key: History(np.pad(numbers, ahead, constant_values=np.nan), np.pad(codes, ahead))
            for key, (numbers, codes) in preprocessor.histories(table).items()
        }
        steps, lasts = self._last_steps(histories, table.name)
        firsts = np.minimum(steps.starts[:-1] + lookback, lasts)
        origins = np.concatenate(
            [np.arange(last, first - 1, -1) for first, last in zip(firsts, lasts, strict=True)]
        )
        count = min(len(origins), max(1, _PROBED_ROWS // len(preprocessor.targets)))
        inputs = steps.windows(origins[np.linspace(0, len(origins) - 1, count).astype(int)], config)
        stack, weights, xs = recurrent_inputs(lambda: self.task.predict(self.params, inputs))
        # Each step of the layers is a patch, which is named by its last step.
        lags = np.arange(xs.shape[1])[::-1] * getattr(self.model, "patch_length", 1)
        return ProbeInputs(stack, weights, xs, [f"t-{lag}" if lag else "t" for lag in lags])

    def _read(self, source: TableSource, layout: TableFormat | None, times: TimeFormat | None) -> SeriesTable:
        return self.preprocessor.read(source, layout or TableFormat(), times or TimeFormat())

    def _history(self, history: Any) -> History:
        if categories := self.preprocessor.categories:
            raise UsageError(f"this model also needs the categories {listed(categories)}; use predict_file")
        values = as_history(
            history, self.preprocessor.columns, in_memory=not (self.config.train or self.config.dataset)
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

    def _forecast(
        self, steps: Steps, origins: np.ndarray, timelines: dict[Id, Timeline], **columns: Any
    ) -> Forecast:
        parts = scoring.forecasts(self.task, self.params, steps, origins)
        _, found, scale, past = map(np.concatenate, zip(*parts, strict=True))
        units, reach = steps.scale_at(origins), scoring.widths_of(self.state, self.config.window[1]) * scale
        histories = (
            Scale(*own).decode(steps.inputs.targets[first:origin])
            for first, origin, *own in zip(steps.starts[:-1], origins, *steps.scales, strict=True)
        )
        lower = self.preprocessor.bounded(found - reach, units, past)
        bounds = map(units.decode, (found, lower, found + reach))
        series = list(map(SeriesForecast, timelines, *bounds, histories, timelines.values()))
        return Forecast(self.preprocessor.targets, series, self.config.coverage, **columns)
