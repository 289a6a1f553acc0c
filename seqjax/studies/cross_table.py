"""A two-way table and its bar chart: a row for each value of --by, and a column for each of --across."""

import logging
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqjax.errors import UsageError
from seqjax.pictures import COLOURS, add_legend, as_label
from seqjax.settings import as_flag
from seqjax.studies.comparison import Comparison, Line
from seqjax.studies.figures import Figures
from seqjax.studies.run_plots import PAPER_STYLE, PAPER_WIDTH, label_of, value_order
from seqjax.studies.run_table import RunTable
from seqjax.studies.summaries import FINISHED
from seqjax.studies.tables import GROUP, checked_columns

_PANELS_IN_A_ROW, _MAX_PANELS, _MAX_BARS = 4, 24, 120
_BAR, _MARGINS = 0.11, 0.75  # inches
_HATCHES = ("", "////", "....", "xxxx")

_Key = tuple[str, ...]

_log = logging.getLogger(__name__)


class CrossTable:
    """Rearranges the rows of `runs`, whose last `by` setting is the one that goes across."""

    def __init__(self, comparison: Comparison, runs: RunTable, wanted: Sequence[str]) -> None:
        """Each value has the `wanted` columns of `runs`. By default that is the first metric."""
        *self._by, self._across = comparison.by
        self._runs, (rows, usual) = runs, runs.table()
        self._cells: dict[tuple[_Key, str], dict[str, Any]] = {}
        self._lines: dict[_Key, Line] = {}
        columns: dict[str, Line] = {}
        for line, row in zip(runs.lines, rows, strict=True):
            if not line.first.record and not line.settings.keys() >= {*comparison.by}:
                _log.warning("%s is left out: %s", line.name, line.first.cause)
                continue
            key, value = line.values(self._by), line.settings.get(self._across, "")
            other = self._cells.setdefault((key, value), row)
            if other is not row and other[GROUP] and row[GROUP]:
                flags = map(as_flag, comparison.by, line.values(comparison.by))
                raise UsageError(
                    f"the runs with {' '.join(flags)} do not compare, so none is the best. The runs differ "
                    f"in their {', '.join(comparison.apart)}. Add a setting to --by, or give fewer runs"
                )
            self._lines.setdefault(key, line)
            columns.setdefault(value, line)
        self._keys = sorted(self._lines, key=lambda key: value_order(self._lines[key], self._by))
        self._values = sorted(columns, key=lambda value: value_order(columns[value], [self._across]))
        self._titles = {value: label_of(line, [self._across]) or value for value, line in columns.items()}
        test = f"test_{comparison.metric}"
        is_tested = all(row[test] for row in rows if row[f"valid_{comparison.metric}"])
        default = test if is_tested else f"valid_{comparison.metric}"
        named = [
            name for name in dict.fromkeys(checked_columns(wanted, rows, usual)) if name not in comparison.by
        ]
        self._shown = named or [default]
        self._scores = [name for name in self._shown if any(isinstance(r.get(name), Figures) for r in rows)]

    def table(self) -> tuple[list[dict[str, Any]], list[str]]:
        rows: list[dict[str, Any]] = [dict(zip(self._by, key, strict=True)) for key in self._keys]
        for value in self._values:
            cells = [self._cells.get((key, value), {}) for key in self._keys]
            # Without these, a cell could pass for what it is not.
            names = self._shown + [GROUP] * self._has_groups(value)
            names += ["status"] * any(cell and cell["status"] != FINISHED for cell in cells)
            for name in dict.fromkeys(names):
                header = self._titles[value] + ("" if [name] == self._shown else f" {name}")
                header += f" ({self._across} {value})" * (header in rows[0])
                for row, cell in zip(rows, cells, strict=True):
                    row[header] = cell.get(name)
        return rows, [*rows[0]]

    def notes(self) -> list[str]:
        notes = [f"The columns show {', '.join(self._shown)} for each {self._across}."]
        return notes + self._runs.notes("entry", any(map(self._has_groups, self._values)))

    def draw(self) -> Any:
        """A panel for each column's value, and in it a bar for each row and score."""
        import matplotlib
        from matplotlib.figure import Figure

        bars, count = len(self._keys) * len(self._scores), len(self._values)
        if not 0 < bars <= _MAX_BARS or count > _MAX_PANELS:
            raise UsageError(
                f"--plot: there are {count} panels of {bars} bars, and it draws up to {_MAX_PANELS} of 1 to "
                f"{_MAX_BARS}. Choose the scores with --columns, or give fewer runs"
            )
        columns = min(count, _PANELS_IN_A_ROW)
        rows = math.ceil(count / columns)
        height = rows * (_BAR * (bars + len(self._keys)) + _MARGINS)
        with matplotlib.rc_context(PAPER_STYLE):
            figure = Figure(figsize=(PAPER_WIDTH, height), layout="constrained")
            panels = figure.subplots(
                rows, columns, sharex=self._are_shares(), sharey=True, squeeze=False
            ).ravel()
            handles = [self._draw_bars(*each) for each in zip(panels, self._values, strict=False)]
            for axes in panels[count:]:
                axes.remove()
            labels = [
                label_of(self._lines[key], self._named(key), 40) or ", ".join(key) for key in self._keys
            ]
            panels[0].set_yticks(
                range(len(labels)), [textwrap.fill(as_label(x, 60), 28) for x in labels], parse_math=False
            )
            panels[0].set_ylim(len(labels) - 0.5, -0.5)
            names = [name.replace("_", " ") for name in self._scores]
            add_legend(figure, handles[0], names, loc="outside lower center", ncols=3, frameon=False)
        return figure

    def _are_shares(self) -> bool:
        """Scores from 0 to 1 get one scale, so that a low one looks low."""
        found = [row.get(name) for row in self._cells.values() for name in self._scores]
        return all(0 <= each.mean <= 1 for each in found if isinstance(each, Figures))

    def _has_groups(self, value: str) -> bool:
        return len({row[GROUP] for (_, own), row in self._cells.items() if own == value} - {None}) > 1

    def _named(self, key: _Key) -> list[str]:
        return [name for name, text in zip(self._by, key, strict=True) if text] or self._by

    def _draw_bars(self, axes: Any, value: str) -> list[Any]:
        handles, thickness = [], 0.8 / len(self._scores)
        cells = [self._cells.get((key, value), {}) for key in self._keys]
        for number, name in enumerate(self._scores):
            found = [cell.get(name) if cell.get("status") == FINISHED else None for cell in cells]
            figures = [
                x if isinstance(x, Figures) and math.isfinite(x.mean) else Figures(math.nan) for x in found
            ]
            places = np.arange(len(cells)) - 0.4 + (number + 0.5) * thickness
            bars = axes.barh(
                *(places, [each.mean for each in figures], thickness),
                xerr=[each.std or math.nan for each in figures] if any(x.std for x in figures) else None,
                error_kw={"linewidth": 0.8},
                color=COLOURS[number % len(COLOURS)],
                hatch=_HATCHES[number % len(_HATCHES)],
                edgecolor="white",
                linewidth=0,
            )
            handles.append(bars)
        for place, cell in enumerate(cells):
            if (status := cell.get("status", "no run")) != FINISHED:
                axes.text(0, place, f" {status.split()[0] if cell else status}", va="center", color="dimgray")
            elif self._has_groups(value):
                axes.text(1, place, f"group {cell[GROUP]}", va="center", transform=axes.get_yaxis_transform())
        axes.set_title(as_label(self._titles[value]), parse_math=False, fontsize="medium")
        axes.set_axisbelow(True)
        axes.grid(axis="x", alpha=0.25, linewidth=0.5)
        axes.tick_params(axis="y", length=0)
        return handles
