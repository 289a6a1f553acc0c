"""Series as a model reads them, and the windows that are cut from them."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from seqjax.data.series.reader import Id
from seqjax.data.series.scaling import Scale
from seqjax.errors import UsageError, listed
from seqjax.models.forecaster import Inputs
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.parts import Part
from seqjax.tasks.forecaster.preprocessor import History, Preprocessor

_log = logging.getLogger(__name__)


class Batch(NamedTuple):
    inputs: Inputs
    future_targets: np.ndarray  # [B, horizon, targets], NaN where they are missing


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """Series end to end. An origin is the first step to forecast, and may be the one after a series' last."""

    inputs: Inputs  # [steps, columns]
    starts: np.ndarray  # each series' first step, and then the number of steps
    scales: Scale  # [series, targets]

    @classmethod
    def of(cls, series: Sequence[tuple[Inputs, Scale]]) -> Self:
        inputs, scales = zip(*series, strict=True)
        starts = np.cumsum([0, *(len(each.targets) for each in inputs)])
        return cls(
            Inputs(*map(np.concatenate, zip(*inputs, strict=True))),
            starts,
            Scale(*map(np.stack, zip(*scales, strict=True))),
        )

    def targets_by_series(self) -> list[np.ndarray]:
        return np.split(self.inputs.targets, self.starts[1:-1])

    def scale_at(self, origins: np.ndarray) -> Scale:
        """`[origins, 1, targets]`"""
        return Scale(*(each[self._series_of(origins), None] for each in self.scales))

    def history(self, origins: np.ndarray, length: int, season: int | None) -> np.ndarray:
        """The steps before each origin. A series that is too short repeats its first season backwards."""
        first, steps = self.starts[self._series_of(origins), None], origins[:, None] + np.arange(-length, 0)
        if (steps[:, :1] >= first).all():
            return steps
        period = np.minimum(season or 1, origins[:, None] - first)
        return np.where(steps < first, first + (steps - first) % period, steps)

    def windows(self, origins: np.ndarray, config: Config) -> Inputs:
        """Only the future covariates reach into the horizon."""
        past = self.history(origins, config.window[0], config.season)
        ahead = origins[:, None] + np.arange(config.window[1] if config.future_covariates else 0)
        whole = np.concatenate([past, ahead], 1)
        parts = (each[steps] for each, steps in zip(self.inputs, [past] * 3 + [whole] * 2, strict=True))
        return Inputs(*(each.astype(np.float32) if each.dtype.kind == "f" else each for each in parts))

    def _series_of(self, origins: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, origins) - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """A split's windows."""

    name: str  # of its file
    steps: Steps  # from the start of each series to the end of the split, so that no later step can be read
    answers: np.ndarray  # the targets of `steps`, with NaN for those that serve only as history
    origins: np.ndarray  # the first step of each window's horizon

    @classmethod
    def of(
        cls,
        part: Part,
        histories: dict[Id, History],
        preprocessor: Preprocessor,
        config: Config,
        split: str | None = None,
    ) -> "Split":
        """A series' history may begin in an earlier file, which this one continues."""
        table, (lookback, horizon) = part.table, config.window
        name = f"the {split} split" if split else "the file"
        encoded, found, repeats, short, offset, shortfall = [], [], [], [], 0, (0, 0)
        for key, first, last in zip(table.ids, table.starts, table.starts[1:], strict=False):
            if not len(own := np.flatnonzero(part.rows[first:last])):
                continue
            positions = (
                table.positions[first:last] + len(histories[key].numbers) - table.positions[last - 1] - 1
            )
            start, stop = int(positions[own[0]]), int(positions[own[-1]]) + 1
            history, context = histories[key].head(stop), lookback
            if key:  # Among many series, one that is shorter than a window still counts.
                lead = int(next(iter(history.observed(len(preprocessor.targets))), stop))
                context = lead + max(1, min(lookback, (stop - lead) // 2, stop - lead - horizon))
            if not len(origins := np.arange(max(start, context), stop - horizon + 1)):
                short.append(", ".join(key))
                shortfall = max(shortfall, (stop - start, max(0, context - start)))
                continue
            encoded.append(preprocessor.encode(key, history, context, table.name))
            repeats.append(np.zeros((stop, len(preprocessor.targets)), bool))
            if part.repeated is not None:
                repeats[-1][positions[own]] = part.repeated[first + own]
            found.append(offset + origins)
            offset += stop
        if not found:
            steps, before = shortfall
            needed = f"--horizon={horizon}" + (f" and --lookback={lookback} need" if before else " needs")
            raise UsageError(
                f"{table.name} is too short: {name} has {steps:,} steps{' in a series' * bool(short[0])}, "
                f"and {needed} {horizon + before:,}" + ". Ask for fewer, or change --split" * bool(split)
            )
        if short:
            _log.warning(
                f"{table.name}: in {name}, these series are too short for a window: {listed(short, 5)}."
            )

        series, origins, repeated = Steps.of(encoded), np.concatenate(found), np.concatenate(repeats)
        answers = np.where(repeated, np.nan, series.inputs.targets)
        if not len(origins := origins[~_any_ahead(np.all(repeated, 1), origins, horizon)]):
            raise UsageError(
                f"{table.name} is too short: besides rows that the run has seen, {name} has "
                f"{part.new_rows:,}, and a window needs --horizon={horizon} new steps after "
                f"--lookback={lookback} of any kind"
            )
        if not len(origins := origins[_any_ahead(~np.all(np.isnan(answers), 1), origins, horizon)]):
            raise UsageError(f"{table.name}: in {name}, every value to forecast is missing")
        return cls(table.name, series, answers, origins)

    def future_targets(self, origins: np.ndarray, horizon: int) -> np.ndarray:
        return self.answers[origins[:, None] + np.arange(horizon)]

    def batch(self, rows: np.ndarray, config: Config) -> Batch:
        future = self.future_targets(self.origins[rows], config.window[1])
        return Batch(self.steps.windows(self.origins[rows], config), future.astype(np.float32))

    def thinned(self, limit: int) -> "Split":
        """With at most so many windows, evenly spaced."""
        count = len(self.origins)
        kept = np.linspace(0, count - 1, min(limit, count)).round().astype(int)
        return dataclasses.replace(self, origins=self.origins[kept])


def _any_ahead(marks: np.ndarray, origins: np.ndarray, horizon: int) -> np.ndarray:
    counts = np.append(0, np.cumsum(marks))
    return counts[origins + horizon] > counts[origins]
