"""A trained forecaster, loaded from its run directory."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from seqjax.cells.base import Params
from seqjax.data.io.hashes import file_hashes
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.series.reader import Series, TimeFormat
from seqjax.data.series.timeline import Timeline
from seqjax.errors import UsageError, listed
from seqjax.models.forecaster import Forecaster, Inputs
from seqjax.models.probe import ProbeInputs
from seqjax.tasks.files import as_paths
from seqjax.tasks.forecaster.config import COMMAND, Config
from seqjax.tasks.forecaster.model import Model, apply, init_params, make_model
from seqjax.tasks.forecaster.output import Forecast
from seqjax.tasks.forecaster.preprocessor import Preprocessor, windows
from seqjax.tasks.forecaster.scoring import Scorer
from seqjax.tasks.forecaster.seen import seen_by
from seqjax.tasks.forecaster.splits import Part, Split
from seqjax.tasks.stored import stored_config
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    config: Config
    preprocessor: Preprocessor = dataclasses.field(repr=False)
    model: Model = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    step: int
    run: RunDirectory = dataclasses.field(repr=False)

    def evaluate(
        self,
        files: str | os.PathLike[str] | Sequence[str],
        file_format: TableFormat | None = None,
        times: TimeFormat | None = None,
    ) -> Metrics:
        """Scores a table. Its first `lookback` steps, and rows that the run has seen, are history only."""
        path, *others = as_paths(files)
        if others:
            raise UsageError(f"--test names {1 + len(others)} files; expected one table")
        series = self._read(path, file_format, times)
        whole = Part(series, 0, len(series.cells))
        part = whole.without(seen_by(self.run, series), self.preprocessor.targets)
        if not part.new_rows and file_hashes([path]).get(path) in self.run.pinned().get("scored_whole", ()):
            _log.warning(f"{series.name} is the run's own file, so these scores are not held out.")
            part = whole
        part.require_new_rows()
        split = Split.of(part, self.preprocessor.encode(series), self.config)
        scores = Scorer(self.config, self.preprocessor, self.model).score(self.params, split)
        return scores | {"examples": part.new_rows, "windows": len(split.origins)}

    def predict(self, history: ArrayLike) -> Forecast:
        """Continues `[steps, columns]`: the targets and then any covariates, with NaN for what is missing."""
        steps = self._standardised(history)
        return self._forecast(steps, Timeline(len(steps.targets)), "the history", "step")

    def predict_file(
        self,
        path: str | os.PathLike[str],
        file_format: TableFormat | None = None,
        times: TimeFormat | None = None,
    ) -> Forecast:
        """Continues a table from its last row. The path "-" is standard input."""
        series = self._read(path, file_format, times)
        return self._forecast(
            self.preprocessor.encode(series), series.timeline, series.name, series.time_column or "step"
        )

    def as_function(self) -> Callable[[Params, Inputs], Any]:
        """`(params, inputs) -> forecasts [B, horizon, targets]`, standardised as the inputs are."""
        return functools.partial(apply, self.model)

    def encode(self, histories: Iterable[ArrayLike]) -> Inputs:
        """The last window of each of the histories that `predict` takes, as one batch."""
        lookback, parts = self.config.window[0], list(map(self._standardised, histories))
        rows = [windows(steps, self._origin(steps, "a history"), lookback) for steps in parts]
        return Inputs(*map(np.concatenate, zip(*rows, strict=True)))

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        raise UsageError("this run has no embeddings of words: its inputs are numbers")

    def probe_inputs(self, text: str | None) -> ProbeInputs:
        raise UsageError("--gates and --gradient_flow cannot look into a forecaster")

    def _read(
        self, path: str | os.PathLike[str], table: TableFormat | None, times: TimeFormat | None
    ) -> Series:
        return self.preprocessor.read(os.fspath(path), table or TableFormat(), times or TimeFormat())

    def _standardised(self, history: ArrayLike) -> Inputs:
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
        return preprocessor.standardised(values, [], "the history")

    def _origin(self, steps: Inputs, name: str) -> np.ndarray:
        if (count := len(steps.targets)) < (lookback := self.config.window[0]):
            raise UsageError(
                f"{name} is too short: it has {count:,} steps, and the run's --lookback is {lookback:,}"
            )
        return np.array([count])

    def _forecast(self, steps: Inputs, timeline: Timeline, name: str, time_column: str) -> Forecast:
        scorer, units = Scorer(self.config, self.preprocessor, self.model), self.preprocessor.target_scale
        ((_, (found,), (scale,)),) = scorer.forecasts(self.params, steps, self._origin(steps, name))
        if np.isnan(steps.targets[-1]).all():
            _log.warning("%s ends in rows without a target's value. The forecast starts after them.", name)
        reach = scorer.widths(self.params) * scale
        values, lower, upper, history = (
            units.mean + units.std * each for each in (found, found - reach, found + reach, steps.targets)
        )
        return Forecast(
            self.preprocessor.targets,
            values,
            lower,
            upper,
            self.config.coverage,
            history,
            timeline,
            time_column,
        )


def load(workdir: str | os.PathLike[str]) -> TrainedModel:
    """The best checkpoint so far of the run in `workdir`, which may still be training."""
    run = RunDirectory(workdir)
    config, checkpoints = stored_config(run, Config, COMMAND), Checkpoints(run.path)
    checkpoints.require_one()
    preprocessor, abstract_params = Preprocessor.load(run), None
    if isinstance(model := make_model(config, preprocessor), Forecaster):
        abstract_params = jax.eval_shape(
            functools.partial(init_params, model, preprocessor, config), jax.random.key(0)
        )
    step, params = checkpoints.best_params(abstract_params)
    return TrainedModel(config, preprocessor, model, params, step, run)
