"""Runs' validation curves, by step and by time. Each group has axes of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from seqjax.errors import UsageError
from seqjax.pictures import add_legend
from seqjax.training.metrics_log import Row

_MAX_COLOURS = 20
_MAX_GROUPS = 24


class Curve(NamedTuple):
    label: str
    logs: list[list[Row]]  # one for each seed
    is_finished: bool


def draw_groups(groups: Sequence[Sequence[Curve]], metric: str) -> Any:
    from matplotlib.figure import Figure

    rows = (row for group in groups for curve in group for log in curve.logs for row in log)
    if all(row.get(f"valid_{metric}") is None for row in rows):
        raise UsageError(f"--plot: no run has logged a validation {metric}")
    if len(groups) > _MAX_GROUPS:
        raise UsageError(
            f"--plot: there are {len(groups)} groups, and it draws {_MAX_GROUPS}. Give fewer runs"
        )
    # Tall enough for the legend.
    heights = [max(3.0, 0.22 * min(len(group), _MAX_COLOURS) + 0.4) for group in groups]
    figure = Figure(figsize=(12, max(4.8, sum(heights))), layout="constrained")
    parts = figure.subfigures(len(groups), squeeze=False, height_ratios=heights).flat
    for number, (part, group) in enumerate(zip(parts, groups, strict=True), 1):
        _draw(part, group, metric)
        if len(groups) > 1:
            part.axes[0].set_title(f"group {number}", loc="left")
    return figure


def _draw(figure: Any, curves: Sequence[Curve], metric: str) -> None:
    from matplotlib import colormaps

    name = f"valid_{metric}"
    panels = dict(zip(("step", "seconds"), figure.subplots(1, 2, sharey=True), strict=True))
    colours = [colormaps["tab20"](i) for i in (*range(0, _MAX_COLOURS, 2), *range(1, _MAX_COLOURS, 2))]
    lines, values = {}, []
    for rank, curve in enumerate(curves):
        style = {
            "linestyle": "-" if curve.is_finished else ":",
            "marker": ".",
            "markersize": 4,
            "linewidth": 1.2,
        }
        style |= {"color": colours[rank]} if rank < _MAX_COLOURS else {"color": "lightgray", "zorder": 1}
        for log in curve.logs:
            rows = [row for row in log if row.get(name) is not None]
            values += [row[name] for row in rows]
            for axis, axes in panels.items() if rows else ():
                (line,) = axes.plot([row[axis] for row in rows], [row[name] for row in rows], **style)
                if rank < _MAX_COLOURS:
                    lines[curve.label] = line
    panels["step"].set(xlabel="step", ylabel=f"validation {metric}")
    panels["seconds"].set(xlabel="seconds of training")
    if values and 0 < 10 * min(values) < max(values):
        panels["step"].set_yscale("log")
    for axes in panels.values():
        axes.grid(alpha=0.3)
    options = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": 8, "frameon": False}
    add_legend(panels["seconds"], [*lines.values()], [*lines], **options)
