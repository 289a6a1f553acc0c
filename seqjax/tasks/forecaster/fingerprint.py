"""Finding, in any table, the values that repeat some rows of a series, even if they were revised."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd
from scipy import signal

_MOST_LAGS = 8
_ROWS_TO_FIT = 4096
_COLUMNS_TO_ALIGN = 32
_FEWEST_SIGNS = 8
# Of two series' signs. At the first, three in four agree, and the errors correlate by about 0.7.
_LEAST_CORRELATION, _LEAST_WITHOUT_NOISE = 0.5, 0.9
# In standard errors. Of a million offsets, none should reach the first by chance.
_LEAST_EVIDENCE, _LEAST_EVIDENCE_AT_THE_START = 6.0, 4.0
# At one offset. Where a series is calm for a while, a few runs are equal by chance.
_FEWEST_RUNS = 24
_LONGEST_RUN = 256
_MOST_OFFSETS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Fingerprint:
    """Stands for rows without holding their values. Arrays are `[rows, targets]` unless they say otherwise.

    Two series can share their trend and season, but not their noise. So a revised series is known by the
    signs of the errors of an autoregression, which rounding and a change of scale leave as they are.
    """

    times: np.ndarray  # [rows], NaN without any
    hashes: np.ndarray  # a byte for each value, 0 where it is missing
    signs: np.ndarray  # 0 where an error tells nothing
    lags: np.ndarray  # [lags]
    weights: np.ndarray  # [lags, targets]
    is_noise: np.ndarray  # [targets]

    @classmethod
    def of(cls, values: np.ndarray, times: np.ndarray, season: int) -> Self:
        lags = np.arange(1, min(_MOST_LAGS, len(values) // 8) + 1)
        if 4 * season < min(len(values), _ROWS_TO_FIT):
            lags = np.union1d(lags, [season, season + 1])
        weights = np.stack([_fit(column, lags) for column in _filled(values[-_ROWS_TO_FIT:]).T], 1)
        signs = _signs(values, lags, weights)
        return cls(times, _hashes(values), signs, lags, weights, np.array(list(map(_is_noise, signs.T))))

    def head(self, rows: int) -> Self:
        return dataclasses.replace(
            self, times=self.times[:rows], hashes=self.hashes[:rows], signs=self.signs[:rows]
        )

    def repeated_in(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For each of `values`, whether it stands for one of these rows."""
        found = np.zeros(values.shape, bool)
        if not len(self.times):
            return found
        other = dataclasses.replace(
            self, times=times, hashes=_hashes(values), signs=_signs(values, self.lags, self.weights)
        )
        _, ours, theirs = np.intersect1d(self.times, times, return_indices=True)
        if len(ours):
            found[(times >= self.times[0]) & (times <= self.times[-1])] = self._agrees(other, ours, theirs)

        # Rows may also have lost their times, or have been given others.
        offsets = set()
        for column in range(min(values.shape[1], _COLUMNS_TO_ALIGN)):
            copied, shifts = _copies(self.hashes[:, column], other.hashes[:, column])
            found[copied, column] = True
            offsets.update(shifts)
            if self.is_noise[column]:
                offsets.update(_likely_offsets(self.signs[:, column], other.signs[:, column]))
        if np.isnan(self.times[0]) or np.isnan(times[0]):
            # The overlap may be too short or too regular for the above.
            for offset in [0, *range(max(1, len(self.times) - 2 * _FEWEST_SIGNS), len(self.times) - 1)]:
                ours, theirs = self._overlap(other, offset)
                if np.array_equal(self.hashes[ours], other.hashes[theirs]):
                    offsets.add(offset)
        for offset in offsets:
            ours, theirs = self._overlap(other, offset)
            found[theirs] |= self._agrees(other, ours, theirs)
        return found

    def _overlap(self, other: Self, offset: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each that meet, if the other starts at row `offset`."""
        ours = np.arange(max(0, offset), min(len(self.times), len(other.times) + offset))
        return ours, ours - offset

    def _agrees(self, other: Self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """For each target. With too few rows to tell, it is safer to say yes."""
        first, second = self.signs[ours], other.signs[theirs]
        # Where a series seldom changes, it also counts whether both change at the same times.
        changes = np.minimum(np.count_nonzero(first, 0), np.count_nonzero(second, 0))
        least = np.where(self.is_noise, _LEAST_CORRELATION, _LEAST_WITHOUT_NOISE)
        equal = (self.hashes[ours] == other.hashes[theirs]).all(0)
        return equal | (changes < _FEWEST_SIGNS) | ((first * second).sum(0) > least * changes)


def _hashes(values: np.ndarray) -> np.ndarray:
    hashes = pd.util.hash_array((values + 0.0).ravel()).reshape(values.shape)  # Adding turns -0.0 into 0.0.
    return np.where(np.isnan(values), 0, 1 + hashes % 255).astype(np.uint8)


def _filled(values: np.ndarray) -> np.ndarray:
    known = pd.DataFrame(values).ffill().bfill().fillna(0).to_numpy()
    return known - known.mean(0)


def _fit(column: np.ndarray, lags: np.ndarray) -> np.ndarray:
    rows = np.arange(lags.max(initial=0), len(column))
    # Rounded, so that all machines of a run agree.
    return np.linalg.lstsq(column[rows[:, None] - lags], column[rows], rcond=1e-8)[0].round(4) + 0.0


def _signs(values: np.ndarray, lags: np.ndarray, weights: np.ndarray) -> np.ndarray:
    known, signs = _filled(values), np.zeros(values.shape, np.int8)
    if len(rows := np.arange(lags.max(initial=1), len(values))):
        errors = known[rows] - sum(
            known[rows - lag] * row[None] for lag, row in zip(lags, weights, strict=True)
        )
        signs[rows] = np.sign(errors - np.median(errors, 0)) * (known[rows] != known[rows - 1])
    return signs


def _sums(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Of the products of rows that meet, for each offset from `1 - len(theirs)` on."""
    return signal.fftconvolve(ours.astype(float), theirs[::-1].astype(float)).round()


def _is_noise(signs: np.ndarray) -> bool:
    """Errors that come round again are not, and would match at many offsets."""
    likeness = _sums(signs, signs)[len(signs) - 1 :]
    return not (np.abs(likeness[1:]) > _LEAST_CORRELATION * likeness[0]).any()


def _likely_offsets(ours: np.ndarray, theirs: np.ndarray) -> list[int]:
    """At which the signs agree beyond doubt."""
    evidence = _sums(ours, theirs) / np.sqrt(np.maximum(1, _sums(ours != 0, theirs != 0)))
    best = [int(evidence.argmax()) + 1 - len(theirs)] if evidence.max() >= _LEAST_EVIDENCE else []
    return best + [0] * int(evidence[len(theirs) - 1] >= _LEAST_EVIDENCE_AT_THE_START)


def _copies(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Which of their rows are in runs that equal one of ours, and the commonest offsets of those.

    A run is over twice as long as it takes to tell our rows apart, so that few are equal by chance.
    """
    length = 1
    while length < min(len(ours), _LONGEST_RUN) and len(np.unique(runs := _runs(ours, length))) < 0.9 * len(
        runs
    ):
        length *= 2
    if length >= _LONGEST_RUN or (length := 2 * length + 4) > min(len(ours), len(theirs)):
        return np.zeros(len(theirs), bool), []
    distinct = pd.Series(_runs(ours, length)).drop_duplicates(keep=False)
    matches = pd.Index(distinct).get_indexer(_runs(theirs, length))
    starts = np.flatnonzero(matches >= 0)
    offsets = pd.Series(distinct.index[matches[starts]] - starts)
    counts, is_start = offsets.value_counts(), np.zeros(len(matches))
    is_start[starts] = offsets.map(counts) >= _FEWEST_RUNS
    return np.convolve(is_start, np.ones(length)) > 0, counts.index[:_MOST_OFFSETS].tolist()


def _runs(hashes: np.ndarray, length: int) -> np.ndarray:
    """A hash of each run of so many rows."""
    runs = np.zeros(len(hashes) + 1 - length, np.uint64)
    for start in range(length):
        runs = runs * np.uint64(0x9E3779B97F4A7C15) + hashes[start : start + len(runs)]
    return runs
