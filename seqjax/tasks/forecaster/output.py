"""A forecast, as a table and as a picture."""

import csv
import dataclasses
import json
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from seqjax.data.series.patterns import Cycle
from seqjax.data.series.timeline import Timeline
from seqjax.pictures import as_label, to_png
from seqjax.spreadsheets import as_text

MAX_SERIES_DRAWN = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Forecast:
    """In the data's own units. Arrays are `[steps, columns]`."""

    columns: list[str]
    values: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    coverage: float  # that the intervals aim for
    history: np.ndarray = dataclasses.field(repr=False)
    timeline: Timeline = dataclasses.field(repr=False)
    time_column: str = "step"

    @property
    def times(self) -> list[str]:
        """As the input spelled its own. Without any, steps are counted from 1 at its first row."""
        return self.timeline.format(np.arange(1, len(self.values) + 1))

    def write_csv(self, file: TextIO) -> None:
        writer = csv.writer(file, lineterminator="\n")
        bounds = [f"{name}_{side}" for name in self.columns for side in ("lower", "upper")]
        writer.writerow(map(as_text, [self.time_column, *self.columns, *bounds]))
        for time, values, lower, upper in self._rows():
            writer.writerow(
                [as_text(time), *(f"{x:.9g}" for x in [*values, *np.column_stack([lower, upper]).ravel()])]
            )

    def write_json_lines(self, file: TextIO) -> None:
        for time, *rows in self._rows():
            parts = (dict(zip(self.columns, row.tolist(), strict=True)) for row in rows)
            row = {"time": time, **dict(zip(("forecast", "lower", "upper"), parts, strict=True))}
            file.write(json.dumps(row, ensure_ascii=False) + "\n")

    def draw(self) -> bytes:
        """History, forecast and interval, for the first few series, as a PNG."""
        from matplotlib.dates import ConciseDateFormatter
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        shown, history = self.columns[:MAX_SERIES_DRAWN], self.history[-max(48, 4 * len(self.values)) :]
        # On an axis of time, closed hours would take up most of the room.
        by_step = isinstance(self.timeline.pattern, Cycle)
        past, future = (
            steps.tolist() if by_step else self.timeline.times(steps)
            for steps in (np.arange(1 - len(history), 1), np.arange(1, len(self.values) + 1))
        )
        figure = Figure(figsize=(10, 2 + 1.4 * len(shown)), layout="constrained")
        panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
        for index, (axes, name) in enumerate(zip(panels, shown, strict=True)):
            axes.plot(
                past, history[:, index], ".-", color="dimgray", markersize=2, linewidth=1, label="history"
            )
            axes.plot(future, self.values[:, index], ".-", color="C0", markersize=3, label="forecast")
            bounds, label = (self.lower[:, index], self.upper[:, index]), f"{100 * self.coverage:g}% interval"
            axes.fill_between(
                future, *bounds, color="C0", alpha=0.2, linewidth=0 if future[1:] else 4, label=label
            )
            axes.set_ylabel(as_label(name, 20), parse_math=False)
            axes.grid(alpha=0.3)
        axis = panels[-1].xaxis
        if by_step:
            axis.set_major_locator(MaxNLocator(5, integer=True))
            axis.set_major_formatter(lambda step, _: self.timeline.format(np.array([round(step)]))[0])
        elif self.timeline.date_format:
            axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator(), tz=self.timeline.last.tz))
        panels[-1].set_xlabel(as_label(self.time_column), parse_math=False)
        title = (
            f"the first {len(shown)} of {len(self.columns)} series"
            if len(shown) < len(self.columns)
            else None
        )
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, title=title
        )
        return to_png(figure, "seqjax predict --plot")

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        return zip(self.times, self.values, self.lower, self.upper, strict=True)
