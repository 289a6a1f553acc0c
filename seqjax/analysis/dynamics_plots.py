"""Pictures of gradient flow and gate activity."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqjax.pictures import add_legend, as_label

_MAX_UNITS = 128


def draw_gradient_norms(curves: Mapping[str, np.ndarray]) -> Any:
    """A curve ends in a cross where float32 gives out."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, lines = figure.subplots(), []
    for norms in curves.values():
        shown = np.where((norms > 0) & np.isfinite(norms), norms, np.nan)
        lines += axes.semilogy(shown)
        if np.isnan(shown[-1]) and len(known := np.flatnonzero(~np.isnan(shown))):
            axes.plot(known[-1], shown[known[-1]], "x", color=lines[-1].get_color())
    axes.set(xlabel="steps between the input and the output", ylabel="gradient norm")
    axes.grid(alpha=0.3)
    add_legend(axes, lines, list(curves))
    return figure


def draw_gate_activity(activity: Mapping[str, np.ndarray], labels: Sequence[str]) -> Any:
    """A panel for each gate, with time across. Units are in one order throughout: by how slowly h changes."""
    from matplotlib.figure import Figure

    h = activity["h"]
    size = (float(np.clip(2 + 0.11 * len(h), 7, 26)), 0.9 + 1.7 * len(activity))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(activity), squeeze=False, sharex=True)[:, 0]
    for axes, (name, values) in zip(panels, activity.items(), strict=True):
        limit = max(float(np.abs(values).max()), 1e-6 if name == "h" else 1)
        style = {"cmap": "RdBu_r", "vmin": -limit} if name == "h" else {"vmin": 0}
        units = _slowest_first(h if h.shape == values.shape else values)
        image = axes.imshow(values[:, units].T, aspect="auto", interpolation="nearest", vmax=limit, **style)
        figure.colorbar(image, ax=axes, pad=0.01)
        axes.set_ylabel(as_label(name), parse_math=False)
        axes.set_yticks([])
    if any(labels) and len(labels) <= 220:
        shown = [as_label(label, 12) for label in labels]
        turned = 90 if max(map(len, shown)) > 2 else 0
        shown = shown if turned else [label.replace("\\n", "¶") for label in shown]
        panels[-1].set_xticks(range(len(shown)), shown, rotation=turned, fontsize=8, parse_math=False)
        for axes in panels:
            axes.tick_params(length=0)
    panels[-1].set_xlabel("step (each row is a unit, the slowest at the top)")
    return figure


def _slowest_first(values: np.ndarray) -> np.ndarray:
    speed = np.abs(np.diff(values, axis=0)).sum(0) / (values.std(0) + 1e-12)
    return np.argsort(speed)[np.linspace(0, len(speed) - 1, min(len(speed), _MAX_UNITS)).astype(int)]
