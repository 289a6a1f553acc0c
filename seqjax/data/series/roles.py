"""Which of a table's columns are targets, and which are covariates."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from seqjax.data.io.tables import place
from seqjax.data.series.numbers import are_mostly_numbers
from seqjax.data.series.reader import SeriesTable
from seqjax.data.series.schema import is_identifier
from seqjax.errors import UsageError, listed, shortened

ROLE_FLAGS = ("target_columns", "category_columns", "future_covariates")

_log = logging.getLogger(__name__)

# As in 1.2M, 12 kg or RM4.50, but not labels such as 1st, 3A or E11.9.
_WITH_A_UNIT = r"(?:[^\w\s]{0,2}\d[\d,]*(?:(?:\.\d+ ?| )\D{1,6}|[kKM]g?)|[A-Z]{2,3} ?\d[\d,]*\.\d+)"
# If the same text stands around each, these are measurements too: 100°C, K4.50 or XAF 100.
_WITH_AN_AFFIX = r"\D{0,2}\d[\d.,' ]*\D{1,6}|\D{1,5}\d[\d']*[.,][\d.,]+|[A-Z]{3} \d+"


class Roles(NamedTuple):
    targets: list[str]
    covariates: list[str]  # that are numbers
    categories: list[str]
    future: list[str]  # those of both kinds that are known in advance


def roles_of(table: SeriesTable, takes_covariates: bool, **flags: Sequence[str]) -> Roles:
    """`flags` are those of `ROLE_FLAGS` that are given."""
    named, coded, future = (
        list(dict.fromkeys(table.column(name, flag) for name in flags.get(flag, ()))) for flag in ROLE_FLAGS
    )
    if both := [name for name in named if name in future]:
        raise UsageError(f"{listed(both)} is in both --target_columns and --future_covariates")
    numeric = [name for name, cells in table.cells.items() if name not in coded and are_mostly_numbers(cells)]
    labels = [name for name in numeric if name not in future and is_identifier(name, table.cells[name])]
    targets = named or [name for name in numeric if name not in (*future, *labels)]
    others = [name for name in table.cells if name not in targets]
    for name in () if named else (name for name in others if name not in (*coded, *future, *numeric)):
        head = table.cells[name].head(200)
        is_alike = (
            head.nunique() > max(5, min(len(head) / 2, 31))
            and len({*head.str.replace(r"[-\d.,' ]", "", regex=True)} - {""}) == 1
        )
        if (found := head.str.fullmatch(_WITH_AN_AFFIX if is_alike else _WITH_A_UNIT)).mean() > 0.5:
            cell = shortened(table.cells[name][line := found.idxmax()])
            raise UsageError(
                f"{place(table.name, line)}: {name!r} is {cell}, in a unit that seqjax does not know. "
                "Write plain numbers, or name the other series with --target_columns"
            )
    if not targets:
        raise UsageError(
            f"{table.name} has no column of numbers to forecast; "
            f"besides any times, it has {listed(table.cells) or 'none'}"
        )
    wanted = [name for name in others if name in (*coded, *future) or (named and name not in labels)]
    used = wanted if takes_covariates else []
    _log.info("Targets: %s.%s", listed(targets), f" Covariates: {listed(used)}." if used else "")
    if unused := [name for name in others if name not in used]:
        _log.info(
            "Not used: %s. Targets are numbers other than ids, and covariates need --target_columns and "
            "--model=rnn.",
            listed(unused),
        )
    covariates = [name for name in used if name in numeric]
    return Roles(targets, covariates, [name for name in used if name not in numeric], future)
