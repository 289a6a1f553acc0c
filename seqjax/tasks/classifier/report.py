"""The per-class table and the confusion-matrix picture."""

from typing import Any

import numpy as np

from seqjax.pictures import as_label, to_png
from seqjax.tasks.classifier.preprocessor import Preprocessor
from seqjax.tasks.classifier.scoring import (
    accuracy_and_macro_f1,
    class_scores,
    classes_present,
    majority_confusion,
)

_MAX_CLASSES_DRAWN = 120
_MAX_CLASSES_WITH_COUNTS = 25


def class_table(confusion: np.ndarray, preprocessor: Preprocessor) -> str:
    baseline = majority_confusion(confusion, preprocessor.label_counts)
    columns = [*class_scores(confusion), class_scores(baseline)[2]]
    (accuracy, f1), (baseline_accuracy, baseline_f1) = map(accuracy_and_macro_f1, (confusion, baseline))
    rows = [["class", "rows", "precision", "recall", "F1", "majority class"]]
    for index in classes_present(confusion):
        figures = (f"{column[index]:.4f}" for column in columns)
        rows.append([as_label(preprocessor.labels[index], 60), f"{confusion[index].sum():,}", *figures])
    rows.append(["macro F1", "", "", "", f"{f1:.4f}", f"{baseline_f1:.4f}"])
    rows.append(["accuracy", f"{confusion.sum():,}", "", "", f"{accuracy:.4f}", f"{baseline_accuracy:.4f}"])
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
    rule = "-" * len(lines[0])
    return "\n".join([lines[0], rule, *lines[1:-2], rule, *lines[-2:], ""])


def draw_confusion(confusion: np.ndarray, preprocessor: Preprocessor) -> bytes:
    """Each row is shaded by share, so that small classes show as clearly as large ones."""
    from matplotlib.figure import Figure

    present, totals = classes_present(confusion), confusion.sum(axis=1)
    shown = np.sort(present[np.argsort(-totals[present], kind="stable")[:_MAX_CLASSES_DRAWN]])
    counts = confusion[np.ix_(shown, shown)]
    shares = counts / totals[shown, None].clip(min=1)
    names = [as_label(preprocessor.labels[index]) for index in shown]
    with_counts = len(shown) <= _MAX_CLASSES_WITH_COUNTS
    font_size = 10 if with_counts else 7
    side = max(3.5, len(shown) * (0.45 if with_counts else 0.14)) + 0.008 * font_size * max(map(len, names))
    figure = Figure(figsize=(side + 1.8, side + 1), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of the true class", shrink=0.7)
    style: dict[str, Any] = {"parse_math": False, "fontsize": font_size}
    axes.set_xticks(
        range(len(shown)), names, rotation=90 if max(map(len, names)) > 4 or not with_counts else 0, **style
    )
    axes.set_yticks(range(len(shown)), names, **style)
    part = f"; the {len(shown)} largest classes" if len(shown) < len(present) else ""
    title = f"Accuracy {accuracy_and_macro_f1(confusion)[0]:.3f} on {confusion.sum():,} rows{part}"
    axes.set(xlabel="predicted", ylabel="true", title=title)
    for row, column in np.argwhere(counts) if with_counts else ():
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=9)
    return to_png(figure, "seqjax evaluate --confusion")
