"""Numbers in tables: reading them, and standardising them."""

import dataclasses
import logging
import re
from typing import Self

import numpy as np
import pandas as pd

from seqjax.errors import UsageError, shortened

_log = logging.getLogger(__name__)

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+(?:[{decimal}]\d*)?"
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2},\d{3}"
_AMBIGUOUS_POINT = r"[+-]?[1-9]\d{0,2}\.\d{3}"
_GIVE_DECIMAL = "Give --decimal=',' for a decimal comma, or --decimal='.' for a decimal point"
_GROUPING_SPACES = " \u00a0\u202f'"
# Standardised values are clipped to this.
_MAX_Z_SCORE = 100.0


def are_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(_MISSING)


def are_mostly_numbers(cells: pd.Series) -> bool:
    """Whether the column is meant to hold numbers, so that anything else in it is a typo."""
    present = cells[~are_missing(cells)]
    sample = present.iloc[:: max(1, len(present) // 200)]
    return bool(
        pd.to_numeric(sample.map(lambda cell: _plain(cell, None)), errors="coerce").notna().mean() > 0.5
    )


def decimal_mark(table: pd.DataFrame, file: str, usual: str | None, separator: str) -> str | None:
    """A comma, if some cells can only have a decimal comma and none can only have a decimal point.

    If no cell tells, it is the `usual` mark, unless the file's separator speaks against that.
    """
    cells = pd.Series(table.iloc[:: max(1, table.size // 20_000)].to_numpy().ravel(), dtype=object)
    doubtful_commas = cells.str.fullmatch(_AMBIGUOUS)
    commas = cells.str.fullmatch(r"[+-]?[\d.]+,\d+") & ~doubtful_commas
    doubtful = cells.str.fullmatch(_AMBIGUOUS_POINT).astype(bool)
    if (cells.str.fullmatch(r"[+-]?[\d,]+\.\d+") & ~doubtful).any():
        return "." if usual == "." else None
    if commas.any():
        return ","
    if usual:
        _check_usual_mark(cells[doubtful | doubtful_commas], file, usual, separator)
        return usual
    if doubtful.any() and (separator == ";" or (table.shape[1] == 1 and cells.str.fullmatch(r"\d{3}").any())):
        raise UsageError(
            f"{file}: in {shortened(cells[doubtful].iloc[0])} the point may mark thousands or a fraction. "
            + _GIVE_DECIMAL
        )
    return None


def _check_usual_mark(ambiguous: pd.Series, file: str, usual: str, separator: str) -> None:
    if ambiguous.empty:
        return
    doubt = f"{file}: no cell shows whether {shortened(ambiguous.iloc[0])} has thousands or a fraction"
    if (usual, separator) in ((",", ","), (".", ";")):
        raise UsageError(f"{doubt}. {_GIVE_DECIMAL}")
    _log.info(f"{doubt}. It is read as the training file was, with --decimal='{usual}'.")


def parse_numbers(cells: pd.Series, decimal: str | None, file: str, column: str) -> np.ndarray:
    """Numbers from text that is indexed by line, with NaN for those that are missing.

    With no `decimal`, a point or a comma may mark the fraction, but 1,234 is refused: it could be either.
    """

    def refuse(bad: pd.Series, cause: str) -> None:
        if bad.any():
            line = bad.idxmax()
            raise UsageError(f"{file}, line {line}: {column!r} is {shortened(cells[line])}, {cause}")

    if decimal is None:
        refuse(
            cells.str.fullmatch(_AMBIGUOUS).astype(bool),
            f"where the comma may mark thousands or a fraction. {_GIVE_DECIMAL}",
        )
        if cells.str.fullmatch(r"[+-]?[\d.]+,\d+").any():
            refuse(
                cells.str.fullmatch(_AMBIGUOUS_POINT).astype(bool),
                "and other rows have a decimal comma. Give --decimal=',' if the point marks thousands",
            )
    missing = are_missing(cells)
    values = pd.to_numeric(cells.map(lambda cell: _plain(cell, decimal)), errors="coerce").astype(float)
    refuse(~missing & ~(values.abs() < 1e150), "which is not a plain, finite number. Empty means missing")
    return values.mask(missing).to_numpy()


def _plain(cell: str, decimal: str | None) -> str:
    if decimal != "," and cell.lstrip("-").replace(".", "", 1).isdecimal():
        return cell
    cell = cell.replace("−", "-")
    for mark in decimal or ".,":
        group = ".,".replace(mark, "") + _GROUPING_SPACES
        # Unless the user says otherwise, 1.234 is a fraction.
        is_fraction = decimal is None and re.fullmatch(r"[+-]?\d+\.\d+", cell)
        if not is_fraction and re.fullmatch(_GROUPED.format(group=group, decimal=mark), cell):
            return re.sub(f"[{group}]", "", cell).replace(mark, ".")
    return cell if decimal == "." else cell.replace(",", ".")


@dataclasses.dataclass(frozen=True, eq=False)
class Standardiser:
    """Shifts and scales each column. NaN is left out of the fit, and becomes the mean."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        present = ~np.isnan(values)
        count = np.maximum(present.sum(axis=0), 1)
        mean = values.sum(axis=0, where=present, dtype=np.float64) / count
        std = np.sqrt(np.square(values - mean).sum(axis=0, where=present) / count)
        # In a constant column, the deviation is the mean's rounding error.
        return cls(mean, np.where(std > 1e-12 * np.abs(mean), std, 1.0))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        scaled = np.nan_to_num((values - self.mean) / self.std)
        return scaled.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)
