"""The benchmark's results as tables and as a plot."""

import itertools
import math
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from seqjax.benchmark.config import PEERS
from seqjax.kernels.dispatch import IMPLEMENTATIONS
from seqjax.pictures import save_picture

_Row = dict[str, Any]


def print_tables(results: dict[str, Any]) -> None:
    # Wide enough that no figure is ever cut short.
    console = Console(width=160, markup=False, highlight=False)
    versions = ", ".join(
        f"{name} {results['versions'][name]}"
        for name in ("seqjax", "jax", "flax", "torch")
        if name in results["versions"]
    )
    console.print(f"{results['devices'][0]['kind']}, {results['host']['cores']} host cores; {versions}")
    peers = [peer for peer in PEERS if any(peer in row.get("speedup", {}) for row in results["rows"])]
    if _is_timed(results):
        dtype, peak = results["settings"]["dtype"], results["matmul_peak_gflops"]
        console.print(f"The peak, a large {dtype} matmul in XLA: {peak:,.0f} GFLOP/s")
        figures = ["ms", "spread", "tokens/s", "GFLOP/s", "of peak", "compile s", "MiB"]
        figures += [f"vs {peer}" for peer in peers]
    else:
        console.print("Compiled for that device, and never run. Launches are of the whole program.")
        figures = ["launches a step", "in loops", "launches", "compile s", "MiB"]
    notes: dict[str, int] = {}
    for (cell, kind), rows in _panels(results).items():
        table = _table(["TxBxH", ""], figures)
        for shape, group in itertools.groupby(rows, lambda row: row["shape"]):
            for index, row in enumerate(group):
                name = row["method"] + (
                    f": {row['implementation']}"
                    if row["method"] == "auto" and "implementation" in row
                    else ""
                )
                if row["note"]:
                    name += f" [{notes.setdefault(row['note'], len(notes) + 1)}]"
                table.add_row("" if index else shape, name, *_figures(row, peers))
        console.print(f"\n{cell}, {kind}", table, sep="\n")
    if results["summary"]:
        table = _table(["cell", "pass", "seqjax", "peer"], ["geometric mean", "lowest"])
        for row in results["summary"]:
            names = (row[name] for name in ("cell", "pass", "method", "peer"))
            table.add_row(*names, f"{row['geometric_mean']:.2f}x", f"{row['lowest']:.2f}x")
        console.print("\nSpeed-up over all shapes", table, sep="\n")
    for note, number in notes.items():
        console.print(f"[{number}] {note}")


def save_plot(results: dict[str, Any], path: Path) -> None:
    """A panel for each cell and pass, with a bar for each shape and runner."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = _panels(results)
    height, label = ("gflops", "GFLOP/s") if _is_timed(results) else ("launches_per_step", "launches a step")
    names = list(dict.fromkeys(row["method"] for row in results["rows"] if height in row))
    colours = {name: f"C{index}" for index, name in enumerate([*IMPLEMENTATIONS, *PEERS])}
    columns = len({kind for _, kind in panels})
    lines = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6.5 * columns, 0.8 + 2.6 * lines), layout="constrained")
    grid = figure.subplots(lines, columns, squeeze=False, sharey=True)
    for axes, ((cell, kind), rows) in zip(grid.flat, panels.items(), strict=True):
        shapes = list(dict.fromkeys(row["shape"] for row in rows))
        for row in rows:
            if height in row:
                offset = 0.8 * ((names.index(row["method"]) + 0.5) / len(names) - 0.5)
                place = shapes.index(row["shape"]) + offset
                axes.bar(place, row[height], 0.8 / len(names), color=colours[row["method"]])
        if _is_timed(results):
            peak = results["matmul_peak_gflops"]
            axes.axhline(peak, color="black", linestyle=":", linewidth=1, label="a large matmul in XLA")
        axes.set_xticks(range(len(shapes)), shapes, fontsize=8)
        axes.set(title=f"{cell}, {kind}", xlabel="T x B x H", ylabel=label, xlim=(-0.6, len(shapes) - 0.4))
    handles = [
        Patch(color=colours[name], label=name if name in PEERS else f"seqjax {name}") for name in names
    ]
    figure.legend(
        handles=[*handles, *grid[0, 0].lines], loc="outside upper center", ncols=3 * columns, frameon=False
    )
    save_picture(path, figure, "seqjax benchmark")


def _is_timed(results: dict[str, Any]) -> bool:
    return not results["settings"]["compile_for"]


def _panels(results: dict[str, Any]) -> dict[tuple[str, str], list[_Row]]:
    panels: dict[tuple[str, str], list[_Row]] = {}
    for row in results["rows"]:
        panels.setdefault((row["cell"], row["pass"]), []).append(row)
    return panels


def _table(names: list[str], figures: list[str]) -> Table:
    columns = [*map(Column, names), *(Column(name, justify="right") for name in figures)]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, pad_edge=False)


def _figures(row: _Row, peers: list[str]) -> list[str]:
    if "compile_seconds" not in row:
        return []
    costs = [
        "" if row["compile_seconds"] is None else f"{row['compile_seconds']:.2f}",
        "" if row["memory_bytes"] is None else f"{row['memory_bytes'] / 2**20:,.1f}",
    ]
    if "launches" in row:
        per_step = (f"{row[name]:.2f}" for name in ("launches_per_step", "loop_launches_per_step"))
        return [*per_step, f"{row['launches']:,}", *costs]
    return [
        f"{1000 * row['seconds']:,.2f}",
        f"{row['spread']:.0%}",
        f"{row['tokens_per_second']:,.0f}",
        f"{row['gflops']:,.0f}",
        f"{row['share_of_peak']:.0%}",
        *costs,
        *(f"{row['speedup'][peer]:.2f}x" if peer in row["speedup"] else "" for peer in peers),
    ]
