"""A split's windows."""

import dataclasses
import logging

import numpy as np

from seqjax.errors import UsageError, listed
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.parts import Part
from seqjax.tasks.forecaster.preprocessor import History, Id, Preprocessor
from seqjax.tasks.forecaster.windows import Steps

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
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

    def thinned(self, limit: int) -> "Split":
        """With at most so many windows, evenly spaced."""
        count = len(self.origins)
        kept = np.linspace(0, count - 1, min(limit, count)).round().astype(int)
        return dataclasses.replace(self, origins=self.origins[kept])


def _any_ahead(marks: np.ndarray, origins: np.ndarray, horizon: int) -> np.ndarray:
    counts = np.append(0, np.cumsum(marks))
    return counts[origins + horizon] > counts[origins]
