"""A forecast, as a table and as a picture."""

import csv
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np

from seqjax.data.series.timeline import Timeline
from seqjax.pictures import as_label
from seqjax.spreadsheets import as_text

MAX_SERIES_DRAWN = 8

# Digits that are written, and how many of them lie below a series' own swings.
_MIN_DIGITS, _MAX_DIGITS, _DIGITS_OF_CHANGE = 9, 17, 5


class SeriesForecast(NamedTuple):
    """In the data's own units. Arrays are `[steps, columns]`."""

    id: tuple[str, ...]  # its cells in the id columns
    values: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    history: np.ndarray
    timeline: Timeline

    @property
    def times(self) -> list[str]:
        """As the input spelled its own. Without any, steps are counted from 1 at its first row."""
        return self.timeline.format(np.arange(1, len(self.values) + 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Forecast:
    """`times`, `values`, `lower` and `upper` have a row for each step of each of the `series` in turn."""

    columns: list[str]
    series: list[SeriesForecast] = dataclasses.field(repr=False)
    coverage: float  # that the intervals aim for
    time_column: str = "step"
    id_columns: Sequence[str] = ()

    @functools.cached_property
    def times(self) -> list[str]:
        return [time for each in self.series for time in each.times]

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.concatenate([each.values for each in self.series])

    @functools.cached_property
    def lower(self) -> np.ndarray:
        return np.concatenate([each.lower for each in self.series])

    @functools.cached_property
    def upper(self) -> np.ndarray:
        return np.concatenate([each.upper for each in self.series])

    def write_csv(self, file: TextIO) -> None:
        writer = csv.writer(file, lineterminator="\n")
        bounds = [f"{name}_{side}" for name in self.columns for side in ("lower", "upper")]
        writer.writerow(map(as_text, [*self.id_columns, self.time_column, *self.columns, *bounds]))
        for each in self.series:
            digits = _digits(each)
            forms = [f".{count}g" for count in (*digits, *digits.repeat(2))]
            for time, values, lower, upper in _rows(each):
                numbers = [*values, *np.column_stack([lower, upper]).ravel()]
                writer.writerow([*map(as_text, [*each.id, time]), *map(format, numbers, forms)])

    def write_json_lines(self, file: TextIO) -> None:
        for each in self.series:
            named = {"id": dict(zip(self.id_columns, each.id, strict=True))} if each.id else {}
            for time, *rows in _rows(each):
                parts = (dict(zip(self.columns, row.tolist(), strict=True)) for row in rows)
                row = {**named, "time": time, **dict(zip(("forecast", "lower", "upper"), parts, strict=True))}
                file.write(json.dumps(row, ensure_ascii=False) + "\n")

    def draw(self) -> Any:
        """History, forecast and interval, for the first few series."""
        from matplotlib.figure import Figure

        count = len(self.series) * len(self.columns)
        shown = list(
            itertools.islice(itertools.product(self.series, enumerate(self.columns)), MAX_SERIES_DRAWN)
        )
        figure = Figure(figsize=(10, 2 + 1.4 * len(shown)), layout="constrained")
        panels = figure.subplots(len(shown), sharex=len(self.series) == 1, squeeze=False)[:, 0]
        for axes, (each, (index, name)) in zip(panels, shown, strict=True):
            self._draw_panel(axes, each, index)
            lines = [", ".join(each.id), name] if each.id else [name]
            axes.set_ylabel(
                "\n".join(as_label(line, 16 if each.id else 20) for line in lines), parse_math=False
            )
        panels[-1].set_xlabel(as_label(self.time_column), parse_math=False)
        title = f"the first {len(shown)} of {count:,} series" if len(shown) < count else None
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, title=title
        )
        return figure

    def _draw_panel(self, axes: Any, each: SeriesForecast, column: int) -> None:
        """By steps: on an axis of time, closed hours would take up most of the room."""
        history = each.history[-max(48, 4 * len(each.values)) :, column]
        past, future = np.arange(1 - len(history), 1), np.arange(1, len(each.values) + 1)
        axes.plot(past, history, ".-", color="dimgray", markersize=2, linewidth=1, label="history")
        axes.plot(future, each.values[:, column], ".-", color="C0", markersize=3, label="forecast")
        bounds, label = (each.lower[:, column], each.upper[:, column]), f"{100 * self.coverage:g}% interval"
        axes.fill_between(
            future, *bounds, color="C0", alpha=0.2, linewidth=0 if len(future) > 1 else 4, label=label
        )
        axes.grid(alpha=0.3)
        steps = np.concatenate([past, future])
        steps = steps[(steps - 1) % -(-len(steps) // 5) == 0]
        axes.set_xticks(steps, each.timeline.format(steps), parse_math=False)


def _rows(forecast: SeriesForecast) -> Iterator[tuple[Any, ...]]:
    return zip(forecast.times, forecast.values, forecast.lower, forecast.upper, strict=True)


def _digits(forecast: SeriesForecast) -> np.ndarray:
    """For each column, enough for its whole part, and for changes that are small beside its size."""
    size = np.abs(forecast.values).max(0) + 1e-300
    # An exact fit has intervals of no width.
    last_move = np.abs(forecast.values[0] - forecast.history[-1])
    change = np.fmax(np.fmax((forecast.upper - forecast.lower).min(0), last_move), size * 1e-10)
    whole = np.log10(np.maximum(size, np.abs(forecast.upper).max(0))) + 1
    needed = np.maximum(np.log10(size / change) + _DIGITS_OF_CHANGE, whole)
    return np.nan_to_num(np.ceil(needed)).clip(_MIN_DIGITS, _MAX_DIGITS).astype(int)
