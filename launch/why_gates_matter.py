"""Trains the runs behind docs/gates.md, prints its figures and draws its pictures. It resumes if stopped.

Usage: .venv/bin/python launch/why_gates_matter.py [FOLDER]
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from seqjax.analysis import gate_activity, gradient_norms
from seqjax.analysis.dynamics_plots import draw_gate_activity, draw_gradient_norms
from seqjax.errors import Diverged
from seqjax.experiments import allocator
from seqjax.pictures import to_png
from seqjax.tasks import memory

PICTURES = Path(__file__).parents[1] / "docs/pictures"
CELLS = ("elman", "gru", "lstm")
LENGTHS = (20, 50, 100, 200, 400, 800)


def trained(folder: Path, **settings: Any) -> Path:
    workdir = folder / "-".join(f"{name}={value}" for name, value in settings.items())
    with contextlib.suppress(Diverged):
        memory.train(memory.Config(**settings), workdir)
    return workdir


def lengths_solved(folder: Path) -> None:
    for cell in CELLS:
        for length in LENGTHS:
            result = json.loads((trained(folder, cell=cell, length=length) / "result.json").read_text())
            print(f"{cell}, length {length}: test mse {result['test']['mse']:.2g}", flush=True)


def gradient_flow(folder: Path) -> None:
    runs = {cell: trained(folder, cell=cell, length=100) for cell in CELLS}
    readings = {name: memory.load(workdir).probe_inputs(None) for name, workdir in runs.items()}
    (weights,) = readings["elman"].params
    tripled = (weights._replace(w_hidden=3 * weights.w_hidden),)
    readings["elman, with its recurrent weights tripled"] = readings["elman"]._replace(params=tripled)
    curves = {}
    for name, reading in readings.items():
        curves[name] = gradient_norms(reading.stack, reading.params, reading.xs[:64])
        print(f"{name}: gradient norm {curves[name][0]:.1e} at distance 0, {curves[name][-1]:.1e} at 99")
    (PICTURES / "gradient-flow.png").write_bytes(to_png(draw_gradient_norms(curves)))
    gru = readings["gru"]
    activity = gate_activity(gru.stack, gru.params, gru.xs[0])
    (PICTURES / "gates.png").write_bytes(to_png(draw_gate_activity(activity, gru.labels)))


def clipping(folder: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = dict(zip(("grad_norm", "loss"), figure.subplots(1, 2), strict=True))
    for clip_norm, label in ((0.3, "clipped at 0.3"), (0.0, "not clipped")):
        workdir = trained(folder, cell="elman", length=20, optimizer="sgd", clip_norm=clip_norm, log_every=10)
        rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
        for name, axes in panels.items():
            axes.loglog([row["step"] for row in rows], [row[name] for row in rows], label=label, linewidth=1)
        print(f"{label}: last logged step {rows[-1]['step']}, validation mse {rows[-1].get('valid_mse')}")
    panels["grad_norm"].set(xlabel="step", ylabel="gradient norm, before clipping")
    panels["loss"].set(xlabel="step", ylabel="training mse")
    panels["loss"].legend()
    for axes in panels.values():
        axes.grid(alpha=0.3)
    (PICTURES / "clipping.png").write_bytes(to_png(figure))


if __name__ == "__main__":
    allocator.keep_freed_memory()
    for part in (clipping, gradient_flow, lengths_solved):
        part(Path(sys.argv[1] if sys.argv[1:] else "runs/gates"))
