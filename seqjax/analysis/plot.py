"""Words on a plane."""

from collections.abc import Sequence

import numpy as np

from seqjax.pictures import as_label, to_png


def principal_components(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates on the first two, and the share of the variance that each holds."""
    centred = np.pad(vectors - vectors.mean(axis=0), ((0, 0), (0, 1)))  # One dimension becomes two.
    left, singular, _ = np.linalg.svd(centred, full_matrices=False)
    return (left * singular)[:, :2], singular[:2] ** 2 / max(np.sum(singular**2), 1e-30)


def draw_words(words: Sequence[str], vectors: np.ndarray) -> bytes:
    from matplotlib.figure import Figure

    points, shares = principal_components(vectors)
    side = float(np.clip(1.1 * np.sqrt(len(words)), 6, 24))
    figure = Figure(figsize=(1.25 * side, side), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=12)
    for word, point in zip(words, points.tolist(), strict=True):
        label = as_label(word) if word.strip() else repr(word)
        axes.annotate(label, tuple(point), (3, 3), textcoords="offset points", fontsize=9, parse_math=False)
    axes.set_xlabel(f"first principal component ({shares[0]:.0%} of the variance)")
    axes.set_ylabel(f"second ({shares[1]:.0%})")
    axes.margins(0.1)
    return to_png(figure)
