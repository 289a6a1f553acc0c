"""Which of a table's rows belong to each split."""

import itertools
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np

from seqjax.data.series.numbers import are_missing
from seqjax.data.series.reader import SeriesTable
from seqjax.data.series.seen import Seen
from seqjax.errors import UsageError, listed
from seqjax.tasks.forecaster.config import Config

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """A stretch of rows from each of a file's series."""

    table: SeriesTable
    rows: np.ndarray  # a mask
    repeated: np.ndarray | None = None  # [rows of the file, targets]: values that serve only as history

    @classmethod
    def whole(cls, table: SeriesTable) -> Self:
        return cls(table, np.ones(len(table.cells), bool))

    @property
    def are_new(self) -> np.ndarray:
        return self.rows if self.repeated is None else self.rows & ~self.repeated.all(1)

    @property
    def new_rows(self) -> int:
        return int(self.are_new.sum())

    def without(self, seen: Seen, targets: list[str]) -> Self:
        """With the values that repeat what was `seen` as history only."""
        part = self._replace(repeated=(repeated := seen.repeated_in(self.table, targets)))
        if old := self.new_rows - part.new_rows:
            _log.info(f"{self.table.name}: {old:,} rows repeat those of the run, and are history only.")
        if names := list(itertools.compress(targets, np.any(repeated[part.are_new], 0))):
            _log.warning(
                f"{self.table.name}: the run has seen values of {listed(names)} in rows that are otherwise "
                "new. Only the other targets are scored there."
            )
        return part

    def require_new_rows(self, split: str | None = None) -> None:
        if not self.new_rows:
            where = f"the {split} split, from {self.table.name}," if split else self.table.name
            raise UsageError(
                f"{where} has nothing to score: all its {self.rows.sum():,} rows repeat "
                f"{'training' if split == 'valid' else 'training or validation'} rows of the run"
                f"{', or of any that it starts from' if split else ''}. "
                "Give later rows, or hold some out with --split when training"
            )


def observed(table: SeriesTable, targets: Sequence[str], future: Sequence[str]) -> SeriesTable:
    """Without last rows that have no target's value: they pad one of many series, or give the `future`."""
    if not (future or table.ids[0]):
        return table
    has_value = ~table.cells[list(map(table.column, targets))].apply(are_missing).all(axis=1).to_numpy(bool)
    if not has_value.any():
        raise UsageError(f"{table.name} has no value for {listed(targets)}")
    rows = np.arange(len(has_value))
    lasts = np.maximum.reduceat(np.where(has_value, rows, -1), table.starts[:-1])
    return table.take(rows <= np.repeat(lasts, np.diff(table.starts)))


def cut(table: SeriesTable, config: Config, given: Collection[str]) -> dict[str, Part]:
    """The table's last times are held out. If its series share no calendar, so are the last rows of each.

    `given` names the splits that have a table of their own.
    """
    lengths, shares = np.diff(table.starts), config.split or ((1.0, 0.0) if "valid" in given else (0.9, 0.1))
    if not (config.split or "valid" in given):
        _log.info("There is no --split or --valid, so the last tenth of the rows is held out.")
    totals, longest = np.cumsum(shares), int(lengths.max())
    if totals[-1] > max(longest, 1 + 1e-9):
        raise UsageError(
            f"{table.name} is too short: {config.split_flag} takes {totals[-1]:,.0f} rows, "
            f"and {'its longest series' if table.ids[0] else 'it'} has {longest:,}"
        )

    def splits_of(later: np.ndarray, count: np.ndarray | int) -> np.ndarray:
        """For rows with so many `later` ones, among the last `count`. Row counts are the longest series'."""
        ends = [
            count - longest + total if totals[-1] > 1 + 1e-9 else np.round(total * count) for total in totals
        ]
        if table.ids[0] and config.horizon and not (config.split or "valid" in given):
            ends[0] = np.minimum(ends[0], count - config.horizon)
        return np.sum([count - 1 - later >= end for end in ends], 0)

    later = np.repeat(table.starts[1:] - 1, lengths) - np.arange(len(table.cells))
    # Shares of a few long series could leave the others nothing to train on.
    for span in (len(table.cells), 2 * int(np.median(lengths))):
        found = splits_of(later, np.repeat(np.minimum(lengths, span), lengths))
        if table.has_times and len(lengths) > 1:
            times, places = np.unique(table.times.instants, return_inverse=True)
            found = np.maximum(found, splits_of(len(times) - 1 - places, min(len(times), span)))
        if (found[table.starts[:-1]] > 0).mean() < 0.5:
            break
    found = _at_shared_times(table, found)
    if 0 < (untrained := found[table.starts[:-1]] > 0).mean() < 1:
        late = map(", ".join, itertools.compress(table.ids, untrained))
        _log.warning(f"{table.name}: these series start too late to have training rows: {listed(late, 5)}.")
    names = dict(enumerate(("train", "valid", "test")[: len(shares)]))
    names = {index: split for index, split in names.items() if (found == index).any()}
    for split in ("valid", "test"):
        if split in names.values() and split in given:
            raise UsageError(
                f"--{split} and {config.split_flag} both give a {split} split. Give it 0 rows in --split"
            )
    if 0 not in names or not (1 in names or "valid" in given):
        cause = f"{config.split_flag} leaves" if config.split else "it is too short, with"
        raise UsageError(
            f"{table.name} has {longest:,} rows{' in its longest series' * bool(table.ids[0])}: "
            f"{cause} none for training or none for validation"
        )
    if (beyond := found == len(shares)).any():
        _log.info(f"The last {beyond.sum():,} rows are beyond --split, and are not used.")
        table, found = table.take(~beyond), found[~beyond]
    return {split: Part(table, found == index) for index, split in names.items()}


def _at_shared_times(table: SeriesTable, splits: np.ndarray) -> np.ndarray:
    """Each row's split, with none held out while another series trains, if the dates allow that."""
    if len(table.ids) < 2:
        return splits
    times, places = np.unique(table.times.instants, return_inverse=True)
    np.minimum.at(earliest := np.full(len(times), splits.max()), places, splits)
    shared = np.minimum.accumulate(earliest[::-1])[::-1][places]
    if (shared == splits).all():
        return splits
    has_dates, ended = table.times.digits is None, shared[table.starts[1:] - 1] == 0
    if not has_dates or ended.mean() >= 0.5:
        cause = "half or more of the series end before the last times" if has_dates else "there are no dates"
        _log.info(
            f"{table.name}: {cause}, so each series holds out its own last rows, while others train on."
        )
        return splits
    if early := list(map(", ".join, itertools.compress(table.ids, ended))):
        _log.info(
            f"{table.name}: these series end before the held-out times, and only train: {listed(early, 5)}."
        )
    return shared
