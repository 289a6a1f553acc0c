"""Each series' own scale, which lets one model serve series of any size."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from seqjax.data.standardiser import Standardiser

# Fewer values than this give no standard deviation to rely on.
MIN_VALUES = 8

_MIN_FLOOR = 0.01
_MAX_EXPONENT = 20.0


def logs_fit_better(series: Iterable[np.ndarray]) -> bool:
    """Box and Cox's criterion, on the changes of the positive columns of `[rows, targets]`."""
    gain = 0.0
    for values in (column[~np.isnan(column)] for each in series for column in each.T):
        if len(values) >= MIN_VALUES and values.min() > 0:
            logs = np.log(values)
            changes = np.diff([values / np.exp(logs.mean()), logs])
            plain, logged = np.abs(changes - np.median(changes, 1, keepdims=True)).mean(1) + 1e-9
            gain += len(values) * np.log(plain / logged)
    return bool(gain > 0)


def stops_at_zero(column: np.ndarray) -> bool:
    """Whether 0 is a limit of values that are never negative, as it is not of a summer's temperatures."""
    values = column[~np.isnan(column)]
    are_counts, rests_there = not (values % 1).any(), np.sum(values == 0) > max(1, len(values) / 100)
    positive = values[values > 0, None]
    return bool(are_counts or rests_there or (values.min() < values.std() and logs_fit_better([positive])))


class Scale(NamedTuple):
    """Standardises columns, and may take their logarithm, scaled to a slope of 1 at their mean."""

    mean: np.ndarray
    std: np.ndarray
    # As a share of the mean. Below it the logarithm goes on as a line, for later zeros. 0 for no logarithm.
    floor: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, logged: int) -> Self:
        """Of the first `logged` columns, those that are positive throughout get the logarithm."""
        plain, least = Standardiser.fit(values), np.fmin.reduce(values)
        takes_log = (least > 0) & (np.arange(len(least)) < logged)
        floor = np.maximum(least / np.where(takes_log, 2 * plain.mean, 1), _MIN_FLOOR)
        return cls(plain.mean, plain.std, np.where(takes_log, floor, 0))

    def of_one_series(self, values: np.ndarray, targets: int, logged: int) -> "Scale":
        """Its own scale, with this one of all series standing in where its values show none.

        So a covariate that is constant in each series, such as a shop's size, still tells them apart.
        """
        own, count = Scale.fit(values, logged), np.sum(~np.isnan(values), 0)
        varies = (np.fmax.reduce(values) > np.fmin.reduce(values)) & (count >= MIN_VALUES)
        size = np.nan_to_num(np.fmax.reduce(np.abs(values)))
        has_size = (np.arange(len(size)) < targets) & (size > 0)
        is_centred = varies | ((np.arange(len(size)) < targets) & (count > 0))
        std = np.where(varies, own.std, np.where(has_size, size, self.std))
        return Scale(np.where(is_centred, own.mean, self.mean), std, own.floor)

    def columns(self, count: int) -> "Scale":
        return Scale(*(each[..., :count] for each in self))

    def encode(self, values: Any) -> Any:
        scores = (values - self.mean) / self.std
        if self._is_linear:
            return scores
        xp, gain, floor = self._logarithm()
        above = xp.maximum(scores / gain, floor - 1)
        return xp.where(self.floor > 0, gain * (xp.log1p(above) + (scores / gain - above) / floor), scores)

    def standardised(self, encoded: Any) -> Any:
        """Undoes the logarithm alone."""
        if self._is_linear:
            return encoded
        xp, gain, floor = self._logarithm()
        above = xp.maximum(encoded / gain, xp.log(floor))
        scores = gain * (xp.expm1(xp.minimum(above, _MAX_EXPONENT)) + (encoded / gain - above) * floor)
        return xp.where(self.floor > 0, scores, encoded)

    def decode(self, encoded: Any) -> Any:
        """A forecast that stops at 0 is exactly 0, where rounding could leave it just below."""
        values = self.mean + self.std * self.standardised(encoded)
        return values * (encoded != self.encode(0.0)) + 0.0

    @property
    def _is_linear(self) -> bool:
        """In an exported model, the scale is JAX's arrays, whose values are not known."""
        return isinstance(self.floor, np.ndarray) and not self.floor.any()

    def _logarithm(self) -> tuple[Any, Any, Any]:
        xp = self.floor.__array_namespace__()
        return xp, xp.where(self.floor > 0, self.mean / self.std, 1), xp.where(self.floor > 0, self.floor, 1)
