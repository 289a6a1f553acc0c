"""Finding the classes of labelled rows, and refusing labels that are none."""

import logging
import re

import numpy as np
import pandas as pd

from seqjax.data.io.tables import place
from seqjax.data.labelled import LabelledRows
from seqjax.data.series.numbers import to_numbers
from seqjax.errors import UsageError, listed, shortened

MAX_CLASSES = 10_000
# So few fractional labels are classes even if they hardly repeat. Half points from 0 to 10 make 21.
_FEW_FRACTIONS, _MANY_FRACTIONS = 5, 21
_GIVE_REGRESSION = "To predict a number for each row, give --regression"

_log = logging.getLogger(__name__)


def find_labels(rows: LabelledRows, guessed: bool, is_resumed: bool) -> tuple[str, ...]:
    """The classes, in natural order. `guessed` is whether each line's first word was taken for one."""
    counts = rows.frame["label"].value_counts()
    labels = tuple(sorted(counts.index, key=_natural_order))
    numbers = to_numbers(pd.Series(labels, dtype=object))
    are_numbers = numbers.notna().mean() > 0.9
    # A run that has started keeps its classes.
    if are_numbers and (numbers % 1 > 0).mean() > 1 / 3 and not is_resumed:
        found = f"{rows.name} has {len(labels):,} different labels in {counts.sum():,} rows"
        found += f", and they are fractional numbers ({listed(labels, 3)})"
        if len(labels) > max(_FEW_FRACTIONS, counts.sum() / 2):
            raise UsageError(f"{found}. {_GIVE_REGRESSION}")
        if len(labels) > _MANY_FRACTIONS:
            _log.warning(f"{found}. Each is a class. {_GIVE_REGRESSION}.")
    advice = f". {_GIVE_REGRESSION}" if are_numbers else ""
    if len(labels) == 1:
        raise UsageError(
            f"{rows.name} has a single class, {shortened(labels[0])}; a classifier needs two or more"
        )
    if len(labels) > MAX_CLASSES or (counts.max() == 1 and len(labels) > 10):
        cause = (
            "a different label in every row" if counts.max() == 1 else f"more than {MAX_CLASSES:,} classes"
        )
        raise UsageError(
            f"{rows.name} has {cause} ({listed(labels, 3)}). Check --label_column and --format{advice}"
        )
    if guessed and len(labels) > 10 and 2 * (counts == 1).sum() > len(labels):
        raise UsageError(
            f"{rows.name} may have no labels: most of its {len(labels):,} first words occur only once. "
            f"If those are the labels, give --format=labelled_lines{advice}"
        )
    if len(lone := rows.frame[rows.frame["label"].isin(counts.index[counts == 1])]):
        first = lone.iloc[0]
        _log.warning(
            f"{place(first['file'], first['line'])}: no other row has the label {shortened(first['label'])}"
            + (f", and {len(lone) - 1:,} more labels occur only once." if len(lone) > 1 else ".")
        )
    folded = pd.Series(labels).str.casefold()
    if alike := [labels[index] for index in np.flatnonzero(folded.duplicated(keep=False))]:
        _log.warning("These labels differ only in case, and count as separate classes: %s.", listed(alike))
    return labels


def _natural_order(label: str) -> tuple[list[str], str]:
    return [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", label)], label
