"""Numbers as tables spell them."""

import re

import numpy as np
import pandas as pd

from seqjax.data.io.tables import place
from seqjax.errors import UsageError, shortened

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
_CURRENCIES = (
    r"USD EUR GBP JPY CHF CNY CAD AUD NZD INR BRL MXN RUB KRW SEK NOK DKK PLN CZK HUF TRY ZAR SGD HKD AED "
    r"ARS IDR ILS MYR NGN PHP RON SAR THB TWD UAH VND kr\.? zł Kč Ft Rs\.? Fr\. Rp\.? RM S/\.? TL lei "
    r"\u0440\u0443\u0431\.? R(?=\s?\d[\d,\s]*\.\d\d$) [A-Z]{0,2}\$ [¢-¥\u20a0-\u20c0฿￥円元]"
)
_UNIT = re.compile(rf"\s*(%|{'|'.join(_CURRENCIES.split())})\s*")
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:(?:[{group}]\d{{3}})+|(?:,\d\d)+,\d{{3}})(?:[{decimal}]\d*)?"
_DOUBTFUL = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_PLAIN_MARKS = str.maketrans("\u00a0\u202f−\u2013’", "  --'")
_GIVE_DECIMAL = "Give --decimal=',' for a decimal comma, or --decimal='.' for a decimal point"


def are_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(_MISSING)


def to_numbers(cells: pd.Series, decimal: str | None = None) -> pd.Series:
    """NaN for what is no number. With no `decimal`, a point or a comma may mark the fraction."""
    codes, distinct = pd.factorize(cells)
    texts = pd.Series(distinct)
    # Most numbers are plain, or but for a decimal comma, and skip the slow path.
    plain = texts.where(texts.str.fullmatch(r"-?\d+,?\d*")).str.replace(",", ".") if decimal == "," else texts
    values = pd.to_numeric(plain.astype(object), errors="coerce").astype(float)
    written = [_plain(cell, decimal) for cell in texts[values.isna()]]
    values[values.isna()] = pd.to_numeric(np.array(written, object), errors="coerce")
    return pd.Series(values.to_numpy()[codes], cells.index)


def are_mostly_numbers(cells: pd.Series) -> bool:
    """Whether the column is meant to hold numbers, so that anything else in it is a typo."""
    present = cells[~are_missing(cells)]
    return bool(to_numbers(present.iloc[:: max(1, len(present) // 200)]).notna().mean() > 0.5)


def decimal_mark(table: pd.DataFrame, file: str, usual: str | None, separator: str) -> str | None:
    """The mark that some cells can only have, or else the `usual` one, unless the separator is against it."""
    sample = table.iloc[:: max(1, table.size // 20_000)].to_numpy().ravel()
    cells = pd.Series([_bare(cell) for cell in sample], dtype=object)
    doubtful = cells.str.fullmatch(_DOUBTFUL).astype(bool)
    shown = [
        mark
        for mark, other in (".,", ",.")
        if cells[~doubtful]
        .str.fullmatch(rf"[+-]?([\d{other} ']+[{mark}]\d+|\d+([{other}]\d{{3}}){{2,}})")
        .any()
    ]
    if shown:
        return shown[0] if len(shown) == 1 else None
    # As in a column of 998 and 1.002.
    shape = -1, table.shape[1] or 1
    is_whole = cells.str.fullmatch(r"\d{3}").to_numpy(bool).reshape(shape)
    is_mixed = (is_whole.any(0) & doubtful.to_numpy().reshape(shape).any(0)).any()
    is_continental = any(str(cell).endswith("€") for cell in sample[doubtful])
    asks = (
        (usual, separator) in ((",", ","), (".", ";"))
        if usual
        else separator == ";" or is_mixed or is_continental
    )
    if asks and len(doubts := cells[doubtful & (cells.str.contains(".", regex=False) | bool(usual))]):
        cell = shortened(doubts.iloc[0])
        raise UsageError(f"{file}: no cell shows whether {cell} has thousands or a fraction. {_GIVE_DECIMAL}")
    return usual


def parse_numbers(
    cells: pd.Series, decimal: str | None, file: str, column: str, required: bool = False
) -> np.ndarray:
    """Numbers from text that is indexed by line, with NaN for those that are missing, unless `required`."""

    def refuse(bad: pd.Series, cause: str) -> None:
        if bad.any():
            line = bad.idxmax()
            raise UsageError(f"{place(file, line)}: {column!r} is {shortened(cells[line])}, {cause}")

    missing, values = are_missing(cells), to_numbers(cells, decimal)
    advice = " of less than 1e150, which each row needs" if required else ". Empty means missing"
    refuse((required | ~missing) & ~(values.abs() < 1e150), f"which is not a plain, finite number{advice}")
    if decimal is None and (commas := cells.str.contains(",")).any():
        doubtful = cells.map(_bare).str.fullmatch(_DOUBTFUL)
        refuse(doubtful & commas, f"where the comma may mark thousands or a fraction. {_GIVE_DECIMAL}")
        if cells.map(_bare).str.fullmatch(r"[+-]?[\d.]+,\d+").any():
            refuse(doubtful, "and other rows have a decimal comma. Give --decimal=',' if it marks thousands")
    if (~missing & cells.str.contains(r"[^\d.,eE+-]")).any():
        units = cells[values.abs() > 0].astype(object).str.extract(_UNIT)[0]
        # A sheet may show a currency in its first row only, but 0.035 beside 3.5% is on another scale.
        units = units.fillna("") if (units == "%").any() else units.dropna()
        refuse(units != units.iloc[:1].sum(), "in another unit than the rows above it. Convert them to one")
    return values.mask(missing).to_numpy()


def _bare(cell: str) -> str:
    """Without a currency or a per cent sign; with an accountant's brackets and dash as a minus and 0."""
    cell, has_unit = _UNIT.subn("", cell, count=1)
    cell = "0" if has_unit and cell == "-" else cell.translate(_PLAIN_MARKS).removesuffix(",-")
    return f"-{cell[1:-1]}" if cell[:1] + cell[-1:] == "()" else cell


def _plain(cell: str, decimal: str | None) -> str:
    cell = _bare(cell)
    # Unless the user says otherwise, 1.234 is a fraction.
    for mark in decimal or ("" if re.fullmatch(r"[+-]?\d+\.\d+", cell) else ".,"):
        group = ".,".replace(mark, "") + " '"
        if re.fullmatch(_GROUPED.format(group=group, decimal=mark), cell):
            return re.sub(f"[{group}]", "", cell).replace(mark, ".")
    return cell if decimal == "." else cell.replace(",", ".")
