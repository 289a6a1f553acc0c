"""A report's figure: learning curves, and the score against settings. Each group has axes of its own."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqjax.errors import UsageError
from seqjax.pictures import LINE_STYLES, add_legend, as_label
from seqjax.studies.comparison import Comparison, Line, best_by, best_of_each
from seqjax.studies.figures import Figures, as_number

# In inches and points, for the full width of a paper's page.
PAPER_WIDTH, _PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_ROW, _FONT_SIZE = 7.0, 3.4, 2.2, 0.17, 8
PAPER_STYLE: Any = {"font.size": _FONT_SIZE, "axes.spines.top": False, "axes.spines.right": False}
_PANELS_IN_A_ROW, _MAX_SETTINGS, _MAX_GROUPS, _MAX_TICKS = 3, 4, 24, 6
_FEW_SERIES = 6  # that get a legend even if each is a single point
_GREY = {"color": "lightgray", "zorder": 1, "linewidth": 0.8}


class _Series(NamedTuple):
    """All that has one entry in the legend."""

    label: str
    style: dict[str, Any]
    lines: list[Line]  # the best first


def draw(comparison: Comparison, against: Sequence[str]) -> Any:
    import matplotlib
    from matplotlib.figure import Figure

    for name in against:
        comparison.check_setting("against", name)
    if len(groups := comparison.groups) > _MAX_GROUPS:
        raise UsageError(
            f"--plot: there are {len(groups)} groups, and it draws {_MAX_GROUPS}. Give fewer runs"
        )
    if against and comparison.split != "valid":
        raise UsageError(f"--against chooses on validation data, which has no {comparison.metric}")
    has_curves = not against and any(_curve(line, comparison.metric) for line in comparison.lines)
    settings = list(dict.fromkeys(against)) or _numeric_settings(comparison)
    if not groups or not (panels := ["step", "seconds"] * has_curves + settings):
        raise UsageError(
            f"--plot: no run has logged a validation {comparison.metric}. --against=SETTING draws final "
            "scores"
        )
    columns = 2 if len(panels) == 4 else min(len(panels), _PANELS_IN_A_ROW)
    rows, width = math.ceil(len(panels) / columns), min(PAPER_WIDTH, _PANEL_WIDTH * columns)
    names = comparison.by or (_other_settings(comparison, against) if against else comparison.varied)
    all_series = [_series(group, names, bool(comparison.by or against)) for group in groups]
    legends = [_legend_shape(each, width) for each in all_series]
    heights = [rows * _PANEL_HEIGHT + _LEGEND_ROW * legend_rows for legend_rows, _ in legends]
    with matplotlib.rc_context(PAPER_STYLE):
        figure = Figure(figsize=(width, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(groups), squeeze=False, height_ratios=heights).flat
        for number, (part, series) in enumerate(zip(parts, all_series, strict=True), 1):
            grid = [part.add_subplot(rows, columns, place + 1) for place in range(len(panels))]
            if has_curves:
                _draw_curves(grid[:2], series, comparison.metric)
            for axes, name in zip(grid[2 * has_curves :], settings, strict=True):
                _draw_scores(axes, _across(series, groups[number - 1], name, names), name, comparison.metric)
            for axes in grid:
                axes.grid(alpha=0.25, linewidth=0.5)
                axes.tick_params(which="both", labelsize=_FONT_SIZE - 1)
            for axes in grid[::columns]:
                axes.set_ylabel(_words(f"validation {comparison.metric}"), parse_math=False)
            if groups[1:]:
                grid[0].set_title(f"group {number}", loc="left")
            if not against or (names and [*names] != settings):
                _add_legend(part, series, legends[number - 1][1])
    return figure


def _numeric_settings(comparison: Comparison) -> list[str]:
    """Those that a figure with `by` shows unasked."""
    scored = [line for group in comparison.groups for line in group if line.is_finished]
    names = [
        name
        for name in comparison.varied
        if len(values := {line.first.all_settings.get(name) for line in scored}) > 1
        and None not in map(as_number, values)
    ]
    return names[:_MAX_SETTINGS] if comparison.by else []


def _other_settings(comparison: Comparison, against: Sequence[str]) -> list[str]:
    """Each of their combinations gets a curve, unless there would be many single points, as in a search."""
    sizes = ["hidden_size"] * ("parameters" in against)
    names = [name for name in comparison.varied if name not in (*against, *sizes)]
    count = len({line.values(names) for line in comparison.lines})
    return names if count <= min(len(LINE_STYLES), max(_FEW_SERIES, len(comparison.lines) / 2)) else []


def _series(group: list[Line], names: Sequence[str], by_value: bool) -> list[_Series]:
    """One for each line or, `by_value`, for each combination of the values of `names`."""
    if by_value and not names:
        return [_Series("", LINE_STYLES[0], group)]
    best = best_by(group, names) if by_value else group
    labels = [label_of(line, names) for line in best]
    if len({*labels}) < len(labels) or not all(labels):
        labels = [
            f"{line.name}: {label}".removesuffix(": ") for line, label in zip(best, labels, strict=True)
        ]
    # A value keeps its colour from one report to the next, whatever its rank.
    styles = dict(
        zip(
            sorted(best[: len(LINE_STYLES)], key=lambda line: value_order(line, names)),
            LINE_STYLES,
            strict=False,
        )
    )
    return [
        _Series(
            label if line.is_finished else f"{label} ({line.first.status})",
            styles.get(line, _GREY) | ({} if line.is_finished else {"linestyle": ":"}),
            [each for each in group if each.values(names) == line.values(names)] if by_value else [line],
        )
        for line, label in zip(best, labels, strict=True)
    ]


def value_order(line: Line, names: Sequence[str]) -> list[tuple[float, str]]:
    return [
        (as_number(line.first.all_settings.get(name)) or 0, line.settings.get(name, "")) for name in names
    ]


def label_of(line: Line, names: Sequence[str], longest: int = 24) -> str:
    """A name such as gru explains itself, and a number or a switch does not."""
    parts = []
    for name in filter(line.settings.__contains__, names):
        value, text = line.first.all_settings.get(name, ""), as_label(line.settings[name] or "none", longest)
        is_name = isinstance(value, str | tuple) and text[:1].isalpha() and text not in ("none", "auto")
        parts.append(text if is_name else f"{_words(name)} {text}")
    label = ", ".join(parts)
    return label if len(label) <= 60 else ""


def _legend_shape(series: Sequence[_Series], width: float) -> tuple[int, int]:
    labels = [each.label for each in series[: len(LINE_STYLES)]]
    columns = max(1, min(len(labels), int(width / (0.55 + 0.062 * max(map(len, labels))))))
    return math.ceil(len(labels) / columns), columns


def _add_legend(figure: Any, series: Sequence[_Series], columns: int) -> None:
    from matplotlib.lines import Line2D

    named = series[: len(LINE_STYLES)]
    handles = [Line2D([], [], **each.style) for each in named]
    add_legend(
        figure,
        handles,
        [each.label for each in named],
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        borderpad=0,
    )


def _curve(line: Line, metric: str) -> list[tuple[int, float, Figures]]:
    """The step, the mean time and the score of each validation that every seed has."""
    logs = [
        {row["step"]: row for row in run.rows if row.get(f"valid_{metric}") is not None} for run in line.runs
    ]
    steps = sorted(set.intersection(*map(set, logs)))
    # The initial weights' score would flatten all the rest.
    steps = steps[1:] if steps[3:] and not steps[0] else steps
    return [
        (
            step,
            Figures.of([log[step]["seconds"] for log in logs]).mean,
            Figures.of([log[step][f"valid_{metric}"] for log in logs]),
        )
        for step in steps
    ]


def _draw_curves(panels: Sequence[Any], series: Sequence[_Series], metric: str) -> None:
    from matplotlib.ticker import MaxNLocator

    means: dict[bool, list[float]] = {True: [], False: []}
    for _, style, (line, *_) in series:
        if not (points := _curve(line, metric)):
            continue
        *places, scores = zip(*points, strict=True)
        mean, std = np.array([(each.mean, each.std or 0) for each in scores]).T
        means[line.is_finished] += [*mean - std, *mean + std]
        for axes, xs in zip(panels, places, strict=True):
            axes.plot(xs, mean, markevery=math.ceil(len(xs) / 10), **style)
            if line.runs[1:]:
                axes.fill_between(xs, mean - std, mean + std, color=style["color"], alpha=0.2, linewidth=0)
    panels[1].sharey(panels[0])
    _scale(panels[0], means[True] or means[False])
    panels[0].set_xlabel("step")
    panels[0].xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    panels[1].set_xlabel("seconds of training")


def _scale(axes: Any, values: Sequence[float]) -> None:
    """Fits the axis to these, so that a run that has diverged may leave it."""
    if not values or (low := min(values)) == (high := max(values)):
        return
    if 0 < 10 * low < high:
        axes.set(yscale="log", ylim=(low / (high / low) ** 0.05, high * (high / low) ** 0.05))
    else:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def _across(
    series: Sequence[_Series], group: list[Line], name: str, names: Sequence[str]
) -> Sequence[_Series]:
    """Against the one setting that tells the series apart, each would be a single point."""
    return [_Series("", LINE_STYLES[0] | {"color": "dimgray"}, group)] if [*names] == [name] else series


def _draw_scores(axes: Any, series: Sequence[_Series], name: str, metric: str) -> None:
    """Each point is the best line that has its value."""

    def value(line: Line) -> Any:
        return line.first.parameters if name == "parameters" else line.first.all_settings.get(name)

    def key(line: Line) -> Hashable:
        return (
            name == "parameters" and not line.first.all_settings.get(name) and value(line)
        ) or line.settings.get(name)

    chosen = [best_of_each((line for line in each.lines if line.is_finished), key) for each in series]
    lines = [line for each in chosen for line in each]
    is_numeric = None not in (as_number(value(line)) for line in lines)
    texts = sorted({line.settings.get(name, "") for line in lines})
    place: Callable[[Line], float] = (
        value if is_numeric else lambda line: texts.index(line.settings.get(name, ""))
    )
    ends: list[float] = []
    for number, (each, best) in enumerate(zip(series, chosen, strict=True)):
        scores = sorted((place(line), line.score("valid", metric) or Figures(math.nan)) for line in best)
        if not (points := [(x, y.mean, y.std or 0) for x, y in scores if math.isfinite(y.mean)]):
            continue
        xs, mean, std = np.array(points).T
        ends += [*mean - std, *mean + std]
        # Names have no order, and a search's scattered values are no curve.
        style = each.style | ({} if is_numeric and len(xs) <= 2 * _MAX_TICKS else {"linestyle": "none"})
        offset = 0 if is_numeric else 0.5 * ((number + 0.5) / len(series) - 0.5)
        axes.errorbar(xs + offset, mean, std if std.any() else None, capsize=2, elinewidth=0.8, **style)
    _scale(axes, ends)
    axes.set_xlabel(_words(name), parse_math=False)
    if is_numeric:
        _mark_numbers(axes, sorted({*map(place, lines)}), name == "parameters")
    else:
        labels = [as_label(text or "none", 18) for text in texts]
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 30 else {}
        axes.set_xticks(range(len(texts)), labels, parse_math=False, **slant)
        axes.set_xlim(-0.5, len(texts) - 0.5)


def _mark_numbers(axes: Any, values: Sequence[float], is_count: bool) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

    if is_log := bool(values) and 0 < 4 * values[0] <= values[-1] and not _is_evenly_spaced(values):
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if values[-1] < 300 * values[0] else (1,)))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if is_count else StrMethodFormatter("{x:g}"))
    gaps = np.diff(np.log(values) if is_log else values)
    if 0 < len(values) <= _MAX_TICKS and not is_count and np.all(gaps >= gaps.sum() / 8):
        axes.set_xticks(values)
        axes.minorticks_off()


def _is_evenly_spaced(values: Sequence[float]) -> bool:
    return len(values) > 2 and bool(np.allclose(np.diff(values), values[1] - values[0]))


def _words(name: str) -> str:
    return as_label(name.replace("_", " "), 40)
