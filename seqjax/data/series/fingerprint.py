"""Finding, in any table, the values that repeat some rows of a series, even if they were revised."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd
from scipy import signal

_MAX_LAGS = 8
_ROWS_TO_FIT = 4096
_COLUMNS_TO_ALIGN = 32
_MAX_OFFSETS = 8
_BLOCK = 8  # rows
_RUN = 16  # changes of value
# Between the means of blocks, in the series' standard deviations: as they are, and after a change of scale.
_CLOSE, _CLOSE_IF_RESCALED = 0.2, 0.02
# A revision keeps all of a series' noise, and another series has none of it.
_MIN_NOISE_FRACTION = 0.7
# In standard errors. Of a million offsets, none should reach the first by chance.
_EVIDENCE_OF_AN_OFFSET, _EVIDENCE_OF_OTHER_NOISE = 6.0, 2.5


@dataclasses.dataclass(frozen=True, eq=False)
class Fingerprint:
    """Stands for rows without holding their values. Its noise is the errors of an autoregression."""

    times: np.ndarray  # [rows], NaN without any
    hashes: np.ndarray  # [rows, targets]: a byte for each value, 0 where it is missing
    signs: np.ndarray  # [rows, targets]: of the noise, 0 where that tells nothing
    means: np.ndarray  # [blocks, targets], standardised
    noise: np.ndarray  # [blocks, targets]: the mean of its size, standardised
    scale: np.ndarray  # [2, targets]: the mean and the deviation
    lags: np.ndarray  # [lags]
    weights: np.ndarray  # [lags, targets]

    @classmethod
    def of(cls, values: np.ndarray, times: np.ndarray, season: int) -> Self:
        lags = np.arange(1, min(_MAX_LAGS, len(values) // 8) + 1)
        if 4 * season < min(len(values), _ROWS_TO_FIT):
            lags = np.union1d(lags, [season, season + 1])
        known = _filled(values)
        scale = np.stack([known.mean(0), np.maximum(known.std(0), 1e-12 * np.abs(known).max(0) + 1e-100)])
        known = (known - scale[0]) / scale[1]
        weights = np.stack([_fit(column, lags) for column in known[-_ROWS_TO_FIT:].T], 1)
        errors = _errors(known, lags, weights) * _changes(known)
        means, noise = (_block_means(each).astype(np.float16) for each in (known, np.abs(errors)))
        return cls(
            times, _hashes(values), np.sign(errors).astype(np.int8), means, noise, scale, lags, weights
        )

    def head(self, rows: int) -> Self:
        by_row = {name: getattr(self, name)[:rows] for name in ("times", "hashes", "signs")}
        by_block = {name: getattr(self, name)[: rows // _BLOCK] for name in ("means", "noise")}
        return dataclasses.replace(self, **by_row, **by_block)

    def repeated_in(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For each of `values`, `[rows, targets]`, whether it stands for one of these rows."""
        found = np.zeros(values.shape, bool)
        if not len(self.times) or (is_later := times > self.times[-1]).all():
            return found
        _, ours, theirs = np.intersect1d(self.times, times, return_indices=True)
        if len(ours):
            found[(times >= self.times[0]) & ~is_later] = self._agrees(values[theirs], ours)
        is_paired = found.any(0)

        # Rows may also have lost their times, or have been given others.
        lacks_times = np.isnan(self.times[0]) or np.isnan(times[0])
        copied, offsets = self._align(values, lacks_times)
        guesses = {0} if lacks_times and len(values) >= len(self.times) else set()
        for offset in offsets | guesses:
            ours = np.arange(max(0, offset), min(len(self.times), len(times) + offset))
            # Another time zone moves a few rows past the last time, but not the most.
            if is_later[ours - offset].mean() < 0.5:
                # The next stretch of a trend is the last one shifted, so a mere guess allows no rescaling.
                agrees = self._agrees(values[ours - offset], ours, may_rescale=offset in offsets)
                found[ours - offset] |= agrees & ~is_paired
        return found | (copied & ~is_later[:, None])

    def _align(self, values: np.ndarray, lacks_times: bool) -> tuple[np.ndarray, set[int]]:
        """The values that are in exact copies of our runs, and our rows at which `values` may start."""
        hashes, known, rows = _hashes(values), _filled(values), len(self.times)
        signs = np.sign(_errors(known, self.lags, self.weights)) * _changes(known)
        copied, offsets = np.zeros(values.shape, bool), set[int]()
        for column in range(min(values.shape[1], _COLUMNS_TO_ALIGN)):
            runs = _runs(self.hashes[:, column])
            # A series that comes round again, or never changes, will equal itself in later rows too.
            if not len(runs) or runs.index.duplicated().mean() > 0.2:
                continue
            copied[:, column], shifts = _copies(runs, hashes[:, column])
            offsets.update(shifts, _likely_offsets(self.signs[:, column], signs[:, column]))
            # An overlap may be shorter than a run.
            for count in range(2, min(2 * _RUN, rows, len(values))) if lacks_times else ():
                ours, theirs = self.hashes[-count:], hashes[:count]
                if np.array_equal(ours, theirs) or (count >= _BLOCK and _is_copy(ours, theirs).all()):
                    offsets.add(rows - count)
        return copied, offsets

    def _agrees(self, values: np.ndarray, rows: np.ndarray, may_rescale: bool = True) -> np.ndarray:
        """For each target, whether `values` are these `rows`. With too few to tell, yes is the safer."""
        blocks = np.arange(-(-rows[0] // _BLOCK), (rows[-1] + 1) // _BLOCK)
        if len(blocks) < 2:
            return np.ones(values.shape[1], bool)
        placed = np.full(self.hashes.shape, np.nan)
        placed[rows] = (values - self.scale[0]) / self.scale[1]
        placed[self.hashes == 0] = np.nan
        known = _filled(placed)
        rounding = _rounding(known, self.hashes[rows])
        ours, theirs = self.means[blocks].astype(float), _block_means(known)[blocks]
        is_close = np.median(np.abs(theirs - ours), 0) <= np.maximum(_CLOSE, rounding)
        factor = _factor(ours, theirs)
        left = theirs / factor - ours
        is_rescaled = np.median(np.abs(left - np.median(left, 0)), 0) < _CLOSE_IF_RESCALED * ours.std(0)
        is_rescaled &= may_rescale and len(blocks) >= 4

        span = slice(blocks[0] * _BLOCK, (blocks[-1] + 1) * _BLOCK)
        errors = _errors(known[span] / np.where(is_rescaled, factor, 1), self.lags, self.weights)
        usable = (errors != 0) & ~np.isnan(placed[span])
        sizes = np.repeat(self.noise[blocks].astype(float), _BLOCK, 0)
        is_other = _is_other_noise(errors * usable, self.signs[span] * usable, sizes * usable)
        return _is_copy(self.hashes[rows], _hashes(values)) | ((is_close | is_rescaled) & ~is_other)


def _is_copy(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Whether most changes of value, in either, are the same in both."""
    equal, changes = ours == theirs, _changes(ours) | _changes(theirs)
    return 2 * (changes & equal & np.roll(equal, 1, 0)).sum(0) > np.maximum(_BLOCK, changes.sum(0))


def _is_other_noise(errors: np.ndarray, signs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether `errors` clearly lack the noise of these signs and sizes, and are not just a cleaner copy."""
    kept, whole = (errors * signs).sum(0), sizes.sum(0)
    doubt = np.sqrt(np.square(errors * signs - sizes * kept / np.maximum(whole, 1e-100)).sum(0))
    is_as_large = np.abs(errors).sum(0) > _MIN_NOISE_FRACTION * whole
    return is_as_large & (
        kept < np.minimum(_MIN_NOISE_FRACTION * whole, whole - _EVIDENCE_OF_OTHER_NOISE * doubt)
    )


def _rounding(values: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Half the least space between `values`, where they have far fewer levels than those of `hashes`."""
    spaces = np.diff(np.sort(values, 0), axis=0)
    is_coarser = 2 * (1 + np.count_nonzero(spaces, 0)) < _changes(np.sort(hashes, 0)).sum(0)
    return np.where(is_coarser & spaces.any(0), np.where(spaces > 0, spaces, np.inf).min(0) / 2, 0)


def _factor(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """By which theirs are rescaled, if they are. A median, so that some may be revised as well."""
    order, half = ours.argsort(0), len(ours) // 2
    ours, theirs = (np.take_along_axis(each, order, 0) for each in (ours, theirs))
    factor = np.median((theirs[-half:] - theirs[:half]) / np.maximum(ours[-half:] - ours[:half], 1e-9), 0)
    return np.where(factor > 0, factor, 1)


def _hashes(values: np.ndarray) -> np.ndarray:
    hashes = pd.util.hash_array((values + 0.0).ravel()).reshape(values.shape)  # Adding turns -0.0 into 0.0.
    return np.where(np.isnan(values), 0, 1 + hashes % 255).astype(np.uint8)


def _filled(values: np.ndarray) -> np.ndarray:
    if not np.isnan(values).any():  # pandas is slow for each of thousands of short series.
        return values
    return pd.DataFrame(values).ffill().bfill().fillna(0).to_numpy()


def _changes(values: np.ndarray) -> np.ndarray:
    return values != np.concatenate([values[:1], values[:-1]])


def _block_means(values: np.ndarray) -> np.ndarray:
    return values[: len(values) // _BLOCK * _BLOCK].reshape(-1, _BLOCK, values.shape[1]).mean(1)


def _fit(column: np.ndarray, lags: np.ndarray) -> np.ndarray:
    rows = np.arange(lags.max(initial=0), len(column))
    # Rounded, so that all machines of a run agree.
    return np.linalg.lstsq(column[rows[:, None] - lags], column[rows], rcond=1e-8)[0].round(4) + 0.0


def _errors(known: np.ndarray, lags: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Less their median, and 0 for the first rows."""
    errors = np.zeros(known.shape)
    if len(rows := np.arange(lags.max(initial=1), len(known))):
        found = known[rows] - sum(known[rows - lag] * row for lag, row in zip(lags, weights, strict=True))
        errors[rows] = found - np.median(found, 0)
    return errors


def _likely_offsets(ours: np.ndarray, theirs: np.ndarray) -> list[int]:
    """The one at which the signs agree beyond doubt, unless they also do elsewhere, as a cycle's would."""
    sums, counts = (
        signal.fftconvolve(first.astype(float), second[::-1].astype(float)).round()
        for first, second in ((ours, theirs), (ours != 0, theirs != 0))
    )
    evidence = sums / np.sqrt(np.maximum(1, counts))
    is_clear = evidence.max() >= _EVIDENCE_OF_AN_OFFSET and (evidence > 0.8 * evidence.max()).sum() == 1
    return [int(evidence.argmax()) + 1 - len(theirs)] * bool(is_clear)


def _runs(hashes: np.ndarray) -> pd.DataFrame:
    """The first and the last row of each run of changes, by a hash of its values and their spacing."""
    rows = np.flatnonzero(np.append(True, _changes(hashes)[1:]))
    changes = (256 * np.diff(rows) + hashes[rows[:-1]]).astype(np.uint64)
    keys = np.zeros(max(0, len(rows) - _RUN), np.uint64)
    for start in range(_RUN):
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + changes[start : start + len(keys)]
    return pd.DataFrame({"first": rows[: len(keys)], "last": rows[_RUN:] - 1}, keys)


def _copies(runs: pd.DataFrame, hashes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Which rows are in one of `runs`, and the commonest offsets of those."""
    pairs = _runs(hashes).join(runs["first"][~runs.index.duplicated(keep=False)].rename("ours"), how="inner")
    offsets = pairs["ours"] - pairs["first"]
    counts, edges = offsets.value_counts(), np.zeros(len(hashes) + 1, int)
    # In a long series of few values, some runs are equal by chance.
    pairs = pairs[offsets.map(counts).to_numpy() >= _RUN]
    np.add.at(edges, pairs["first"], 1)
    np.add.at(edges, pairs["last"] + 1, -1)
    return edges.cumsum()[:-1] > 0, counts.index[:_MAX_OFFSETS].tolist()
