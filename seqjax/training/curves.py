"""curves.png: loss, learning rate and gradient norm over a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from seqjax.pictures import to_png


def draw_curves(rows: Sequence[dict[str, Any]], best_step: int | None) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def plot(axes: Any, name: str, **style: Any) -> list[float]:
        present = [row for row in rows if row.get(name) is not None]
        values = [row[name] for row in present]
        style.setdefault("marker", "." if len(values) < 20 else None)
        axes.plot([row["step"] for row in present], values, **style)
        return values

    figure = Figure(figsize=(10, 4.5))
    # Fixed margins, since an automatic layout draws everything twice.
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.11, top=0.95, wspace=0.27, hspace=0.15)
    panels = figure.subplot_mosaic([["loss", "rate"], ["loss", "norm"]], width_ratios=[3, 2], sharex=True)
    training = plot(panels["loss"], "loss", label="training")
    validation = plot(panels["loss"], "valid_loss", label="validation", marker="o", markersize=4)
    for row in rows:
        if row["step"] == best_step:
            label = f"best: {row['valid_loss']:.4g} at step {best_step:,}"
            panels["loss"].plot(row["step"], row["valid_loss"], "k*", markersize=11, label=label)
    if len(training) >= 20:
        # The first steps' losses would flatten all the rest.
        later = validation[1:] if rows[0]["step"] == 0 and best_step != 0 else validation
        low, high = min(training + validation), max([np.quantile(training, 0.97), *later])
        if high > low:
            panels["loss"].set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))
    plot(panels["rate"], "learning_rate", color="dimgray")
    plot(panels["norm"], "grad_norm", color="dimgray")
    panels["loss"].set(xlabel="step", ylabel="loss")
    panels["loss"].legend()
    panels["loss"].xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panels["rate"].set(ylabel="learning rate", ylim=0)
    panels["norm"].set(xlabel="step", ylabel="gradient norm", ylim=0)
    for axes in panels.values():
        axes.grid(alpha=0.3)
    return to_png(figure)
