"""The rows of a split, and its windows."""

import dataclasses
import itertools
import logging
from typing import NamedTuple, Self

import numpy as np

from seqjax.data.series.reader import Series
from seqjax.errors import UsageError, listed
from seqjax.models.forecaster import Inputs
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.seen import Seen

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """Some of a file's rows."""

    series: Series
    first: int
    stop: int
    history: int = 0  # steps from earlier files, which the file continues
    repeated: np.ndarray | None = None  # [rows of the file, targets]: values that serve only as history

    @property
    def steps(self) -> tuple[int, int]:
        positions = self.history + self.series.positions
        return int(positions[self.first]), int(positions[self.stop - 1]) + 1

    @property
    def new_rows(self) -> int:
        old = 0 if self.repeated is None else int(self.repeated[self.first : self.stop].all(1).sum())
        return self.stop - self.first - old

    def without(self, seen: Seen, targets: list[str]) -> Self:
        """With the values that repeat what was `seen` as history only."""
        part = self._replace(repeated=(repeated := seen.repeated_in(self.series, targets)))
        if old := self.stop - self.first - part.new_rows:
            _log.info(f"{self.series.name}: {old:,} rows repeat those of the run, and are history only.")
        repeated = repeated[self.first : self.stop]
        if names := list(itertools.compress(targets, np.any(repeated[~repeated.all(1)], 0))):
            _log.warning(
                f"{self.series.name}: the run has seen values of {listed(names)} in rows that are otherwise "
                "new. Only the other targets are scored there."
            )
        return part

    def require_new_rows(self, split: str | None = None) -> None:
        if not self.new_rows:
            where = f"the {split} split, from {self.series.name}," if split else self.series.name
            raise UsageError(
                f"{where} has nothing to score: all its {self.stop - self.first:,} rows repeat "
                f"{'training' if split == 'valid' else 'training or validation'} rows of the run"
                f"{', or of any that it starts from' if split else ''}. "
                "Give later rows, or hold some out with --split when training"
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    series: Series
    steps: Inputs  # from the start of the file to the end of the split, so that no later step can be read
    answers: np.ndarray  # the targets of `steps`, with NaN for those that serve only as history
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
        answers = steps.targets[:stop]
        if part.repeated is not None:
            repeated = np.zeros(answers.shape, bool)
            repeated[part.history + part.series.positions[: part.stop]] = part.repeated[: part.stop]
            answers = np.where(repeated, np.nan, answers)
            if not len(origins := origins[~_any_ahead(np.all(repeated, 1), origins, horizon)]):
                raise UsageError(
                    f"{part.series.name} is too short: besides rows that the run has seen, {name} has "
                    f"{part.new_rows:,}, and a window needs --horizon={horizon} new steps after "
                    f"--lookback={lookback} of any kind"
                )
        if not len(origins := origins[_any_ahead(~np.isnan(answers).all(1), origins, horizon)]):
            raise UsageError(f"{part.series.name}: in {name}, every value to forecast is missing")
        return cls(part.series, Inputs(*(array[:stop] for array in steps)), answers, origins)

    def future_targets(self, origins: np.ndarray, horizon: int) -> np.ndarray:
        return self.answers[origins[:, None] + np.arange(horizon)]

    def spread_origins(self, limit: int) -> np.ndarray:
        """At most so many origins, evenly spaced."""
        count = len(self.origins)
        return self.origins[np.linspace(0, count - 1, min(limit, count)).round().astype(int)]


def _any_ahead(marks: np.ndarray, origins: np.ndarray, horizon: int) -> np.ndarray:
    counts = np.append(0, np.cumsum(marks))
    return counts[origins + horizon] > counts[origins]


def cut(series: Series, config: Config) -> dict[str, Part]:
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
