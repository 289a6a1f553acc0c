"""A PCA plot of word embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from seqjax.pictures import as_label

_FONT_SIZE = 9


def principal_components(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates on the first two, and the share of the variance that each holds."""
    centred = np.pad(vectors - vectors.mean(axis=0), ((0, 0), (0, 1)))  # One dimension becomes two.
    left, singular, _ = np.linalg.svd(centred, full_matrices=False)
    return (left * singular)[:, :2], singular[:2] ** 2 / max(np.sum(singular**2), 1e-30)


def draw_words(words: Sequence[str], vectors: np.ndarray) -> Any:
    from matplotlib.figure import Figure

    points, shares = principal_components(vectors)
    side = float(np.clip(1.1 * np.sqrt(len(words)), 6, 24))
    figure = Figure(figsize=(1.25 * side, side), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=12)
    axes.set_xlabel(f"first principal component ({shares[0]:.0%} of the variance)")
    axes.set_ylabel(f"second ({shares[1]:.0%})")
    axes.margins(0.12)
    figure.draw_without_rendering()  # Settles the layout, which the labels' places depend on.
    _label(axes, words, points)
    return figure


def _label(axes: Any, words: Sequence[str], points: np.ndarray) -> None:
    """Puts each word in the nearest place where it covers least, with a line to its point if it moved."""
    spots = axes.transData.transform(points) * 72 / axes.figure.dpi  # in points of type
    boxes = np.hstack([spots - 2, spots + 2])
    for word, point, spot in zip(words, points.tolist(), spots, strict=True):
        text = as_label(word) if word.strip() else repr(word)
        size = np.array([0.6 * len(text), 1.1]) * _FONT_SIZE
        offsets = np.array(
            [(x, y * size[1] - 4) for y in (0, 1, -1, 2, -2, 3, -3) for x in (4, -4 - size[0])]
        )
        places = np.hstack([spot + offsets, spot + offsets + size])
        covered = (places[:, None, :2] < boxes[:, 2:]) & (places[:, None, 2:] > boxes[:, :2])
        best = covered.all(axis=2).sum(axis=1).argmin()
        boxes = np.vstack([boxes, places[best]])
        line = {"arrowstyle": "-", "color": "gray", "linewidth": 0.5, "shrinkA": 0} if best > 1 else None
        style = {"fontsize": _FONT_SIZE, "parse_math": False, "in_layout": False, "arrowprops": line}
        axes.annotate(text, point, offsets[best], textcoords="offset points", **style)
