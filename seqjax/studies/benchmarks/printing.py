"""The tables that `benchmark` prints."""

import itertools
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from seqjax.studies.benchmarks.metrics import METRICS, Row, figures, held, timed


def print_tables(results: dict[str, Any]) -> None:
    # Wide enough that no figure is ever cut short.
    console = Console(width=10_000, markup=False, emoji=False, highlight=False)
    libraries = [name for name in ("seqjax", "jax", "flax", "torch") if name in results["versions"]]
    versions = ", ".join(f"{name} {results['versions'][name]}" for name in libraries)
    console.print(f"{results['devices'][0]['kind']}, {results['host']['cores']} host cores; {versions}")
    for dtype, peak in results.get("matmul_peak_gflops", {}).items():
        console.print(f"The peak, a large {dtype} matmul in XLA: {timed(peak, None)} GFLOP/s")
    if results["settings"]["compile_for"]:
        console.print("Compiled for that device, and never run. Launches are of the whole program.")
    elif (rounds := results["settings"]["repeats"]) > 1:
        console.print(f"Times and rates are the median of {rounds} rounds ± their standard deviation.")
    else:
        console.print("Times are of one round, so their spread is unknown.")
    notes: dict[str, int] = {}
    panels: dict[str, list[Row]] = {}
    for row in results["rows"]:
        panels.setdefault(f"{row['cell']}, {row['pass']}", []).append(row)
    for title, rows in panels.items():
        console.print(f"\n{title}", _panel(rows, notes), sep="\n")
    if results["summary"]:
        table = _table(["cell", "pass", "dtype", "seqjax", "over"], ["geometric mean", "lowest"])
        for row in results["summary"]:
            gains = (str(timed(row[name], row[f"{name}_std"])) for name in ("geometric_mean", "lowest"))
            table.add_row(*(row[name] for name in ("cell", "pass", "dtype", "method", "peer")), *gains)
        console.print("\nSpeed-up over all shapes", table, sep="\n")
    for note, number in notes.items():
        console.print(f"[{number}] {note}")


def _panel(rows: list[Row], notes: dict[str, int]) -> Table:
    metrics, peers = held(rows), list(dict.fromkeys(name for row in rows for name in row.get("speedup", {})))
    headings = [METRICS[name].heading for name in metrics] + [f"vs {peer}" for peer in peers]
    table = _table(["TxBxH", "dtype", ""], headings)
    for names, group in itertools.groupby(rows, lambda row: (row["shape"], row["dtype"])):
        for index, row in enumerate(group):
            name = row["method"]
            if name == "auto" and row.get("implementation"):
                name += f": {row['implementation']}"
            if row["note"]:
                name += f" [{notes.setdefault(row['note'], len(notes) + 1)}]"
            gains = {peer: timed(x, row["speedup_std"][peer]) for peer, x in row.get("speedup", {}).items()}
            cells = [*(figures(each, [row]) for each in metrics), *map(gains.get, peers)]
            table.add_row(*(("", "") if index else names), name, *(str(cell or "") for cell in cells))
    return table


def _table(names: list[str], figures: list[str]) -> Table:
    columns = [*map(Column, names), *(Column(name, justify="right") for name in figures)]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
