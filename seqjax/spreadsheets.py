"""Keeping users' text as text in a CSV file."""

import re

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "\n")
_PLAIN_NUMBER = re.compile(r"[+-]\d+(\.\d+)?", re.ASCII)


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula. A label such as -1 needs none."""
    return f"'{cell}" if cell.startswith(_FORMULA_START) and not _PLAIN_NUMBER.fullmatch(cell) else cell
