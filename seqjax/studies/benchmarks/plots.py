"""Scaling curves: a figure against each size that varies. Shapes that lie on no curve are drawn as a list."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from seqjax.pictures import COLOURS, LINE_STYLES, add_legend, as_label
from seqjax.studies.figures import Figures

_AXES = {"T": "Sequence length", "B": "Batch size", "H": "Hidden size", "D": "Input size"}
_DASHES = ("-", "--", ":", "-.")
_MAX_LINES, _MAX_COLUMNS = 8, 3
_DIGITS_ACROSS = 36  # that fit under an axis


class Point(NamedTuple):
    cell: str
    kind: str
    shape: str
    method: str
    side: str  # the setup and the dtype, where those vary
    value: Figures


class _Curve(NamedTuple):
    axis: str | None
    fixed: tuple[str, ...]  # the other sizes
    places: dict[str, int]  # of its shapes, on that axis


_Panel = tuple[_Curve, dict[tuple[str, str], dict[int, Figures]]]  # with each line's figures by their places


def has_curves(shapes: Sequence[str]) -> bool:
    return any(curve.axis for curve in _curves(shapes))


def draw(points: Sequence[Point], label: str) -> Any:
    from matplotlib.figure import Figure

    panels = _panels(points)
    lines = list(dict.fromkeys(line for _, each in panels.values() for line in each))
    styles, sides = _styles(lines), list(dict.fromkeys(side for _, side in lines))
    lines.sort(key=lambda line: sides.index(line[1]))  # Each dtype and machine gets a column of the legend.
    columns = 2 if len(panels) in (4, 8) else min(len(panels), _MAX_COLUMNS)
    rows, names = math.ceil(len(panels) / columns), [", ".join(filter(None, line)) for line in lines]
    width = max(4.5, 3.4 * columns)
    across = max(
        1,
        min(
            len(sides if sides[1:] and lines[len(sides) :] else lines),
            4,
            int(width / (0.7 + 0.065 * max(map(len, names)))),
        ),
    )
    figure = Figure(figsize=(width, 2.7 * rows + 0.2 * math.ceil(len(lines) / across)), layout="constrained")
    handles = {}
    for number, (title, (curve, found)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for line, values in found.items():
            # In a list the marks stand side by side.
            shift = 0 if curve.axis else 0.6 * ((lines.index(line) + 0.5) / len(lines) - 0.5)
            xs = sorted(values)
            means, stds = [values[x].mean for x in xs], [values[x].std or 0 for x in xs]
            below = [
                min(std, 0.9 * mean) for mean, std in zip(means, stds, strict=True)
            ]  # The axis has no 0.
            style: dict[str, Any] = styles[line] | ({} if curve.axis else {"linestyle": "none"})
            handles[line] = axes.errorbar(
                [x + shift for x in xs], means, [below, stds], capsize=1.5, elinewidth=0.8, **style
            )
        axes.set_title(title[0], fontsize=9, parse_math=False)
        _lay_out(axes, curve, label, min(each.mean for values in found.values() for each in values.values()))
    add_legend(
        figure,
        [handles[line] for line in lines],
        names,
        loc="outside upper center",
        ncols=across,
        frameon=False,
        fontsize=8,
        handlelength=3,
    )
    return figure


def _curves(shapes: Sequence[str]) -> list[_Curve]:
    """The longest that cover the shapes. D is a size of its own unless it always equals H."""
    sizes = {shape: shape.split("x") for shape in shapes}
    count, groups = min(len(_AXES), max(map(len, sizes.values()))), dict[Any, dict[str, int]]()
    for index, axis in enumerate([*_AXES][:count]):
        for shape, parts in sizes.items():
            named = dict(zip(_AXES, [*parts, *parts[-1:] * count][:count], strict=False))
            if named[axis].isdecimal() and (index < 3 or parts[3:]):
                fixed = tuple(f"{n} = {size}" for n, size in named.items() if n != axis and size != "-")
                groups.setdefault((axis, fixed), {})[shape] = int(named[axis])
    curves, left = [], dict.fromkeys(sizes)
    for key, places in sorted(groups.items(), key=lambda item: -len(item[1])):
        if len(places) > 1 and left.keys() & places:
            curves.append(_Curve(key[0], key[1], places))
            left = {shape: None for shape in left if shape not in places}
    if left and all(len(curve.places) < 3 for curve in curves):  # These are pairs by chance.
        curves, left = [], dict.fromkeys(sizes)
    return curves + [_Curve(None, (), {shape: n for n, shape in enumerate(left)})] * bool(left)


def _panels(points: Sequence[Point]) -> dict[Any, _Panel]:
    """Cells with the same curves, and then the sizes held fixed, share a panel while its lines stay few."""
    cells = dict.fromkeys(point.cell for point in points)
    curves = {cell: _curves([point.shape for point in points if point.cell == cell]) for cell in cells}
    first, methods = curves[points[0].cell], {point.method for point in points}
    is_alike = all(each == first for each in curves.values()) and all(curve.axis for curve in first)
    most = min(len(COLOURS), _MAX_LINES // len({point.side for point in points})) // len(methods)
    by_cell = is_alike and 1 < len(cells) <= most
    most //= len(cells) if by_cell else 1
    by_size = is_alike and len({curve.axis for curve in first}) == 1 < len(first) <= most
    moved = {size for curve in first if by_size for size in curve.fixed}
    moved -= {size for size in moved if all(size in curve.fixed for curve in first)}
    panels: dict[Any, _Panel] = {}
    for point, curve in ((p, curve) for p in points for curve in curves[p.cell] if p.shape in curve.places):
        names = [point.cell] * by_cell + [point.method] + [size for size in curve.fixed if size in moved]
        subject = [as_label(point.cell, 50)] * (not by_cell) + [point.kind]
        parts = ", ".join(subject), ", ".join(size for size in curve.fixed if size not in moved)
        key = "\n".join(filter(None, parts)), curve.axis, "" if by_cell else point.cell
        shared, lines = panels.setdefault(key, (curve._replace(places={}), {}))
        shared.places.update(curve.places)
        lines.setdefault((", ".join(names), point.side), {})[curve.places[point.shape]] = point.value
    return panels


def _styles(lines: Sequence[tuple[str, str]]) -> dict[tuple[str, str], dict[str, Any]]:
    """A method keeps its colour in every dtype and on every machine, while there are enough."""
    names, sides = (list(dict.fromkeys(each)) for each in zip(*lines, strict=True))
    if len(names) > len(COLOURS) or len(names) == 1 or len(sides) > len(_DASHES):
        return {line: LINE_STYLES[n % len(LINE_STYLES)] for n, line in enumerate(lines)}
    fills = ("full", "none", "left", "top")
    return {
        (name, side): LINE_STYLES[names.index(name)]
        | {"linestyle": _DASHES[sides.index(side)], "fillstyle": fills[sides.index(side)], "markersize": 4.5}
        for name, side in lines
    }


def _lay_out(axes: Any, curve: _Curve, label: str, lowest: float) -> None:
    from matplotlib import ticker

    if curve.axis:
        sizes = sorted({*curve.places.values()})
        axes.set_xscale("log", base=2)
        # The sizes themselves, as far as their labels have room.
        ticks, room = sizes[:1], (sizes[-1] / sizes[0]) ** ((len(str(sizes[-1])) + 1) / _DIGITS_ACROSS)
        for size in sizes[1:]:
            ticks += [size] * (size >= ticks[-1] * room)
        axes.set_xticks(ticks, [*map(str, ticks)])
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    else:
        tilt = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if len(curve.places) > 3 else {}
        axes.set_xticks([*curve.places.values()], [*map(as_label, curve.places)], parse_math=False, **tilt)
        axes.set_xlim(-0.6, len(curve.places) - 0.4)
    if len(curve.places) > 1 and lowest > 0:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        if high < 4 * low:
            axes.yaxis.set_major_locator(ticker.MaxNLocator(5))
        else:
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda y, _: f"{y:,.10g}"))
    axes.set_xlabel(_AXES.get(curve.axis or "", "T x B x H"), fontsize=9)
    axes.set_ylabel(label, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.3, linewidth=0.5)
