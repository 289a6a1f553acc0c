"""The metrics of predicted classes and of predicted numbers, beside their baselines."""

import dataclasses
import math
from typing import Any

import numpy as np

from seqjax.data.label_scale import LabelScale, exact_mean, rms
from seqjax.pictures import as_label
from seqjax.training.metrics import Metrics

_MAX_CLASSES_DRAWN = 120
_MAX_CLASSES_WITH_COUNTS = 25


class Scores:
    """What the metrics need of the rows. They depend neither on the rows' order nor on their batches."""

    def __init__(self, labels: tuple[str, ...], training_counts: np.ndarray) -> None:
        self._labels, self._commonest = labels, training_counts.argmax()
        self._confusion = np.zeros((len(labels), len(labels)), np.int32)  # [true class, predicted class]
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []  # each row's true class, and its loss in nats

    def __len__(self) -> int:
        return int(self._confusion.sum())

    def add(self, log_p: np.ndarray, labels: np.ndarray) -> None:
        np.add.at(self._confusion, (labels, log_p.argmax(axis=1)), 1)
        self._batches.append((labels, -log_p[np.arange(len(labels)), labels]))

    def metrics(self) -> Metrics:
        return {"loss": self.loss(np.ones(len(self._labels))), **_accuracy_and_macro_f1(self._confusion)}

    def loss(self, class_weights: np.ndarray) -> float:
        labels, nats = map(np.concatenate, zip(*self._batches, strict=True))
        # An exact sum, since training scores rows by length and `evaluate` in the file's order.
        return math.fsum(class_weights[labels] * nats) / float(class_weights @ self._confusion.sum(axis=1))

    def baseline(self) -> Metrics:
        """The score of always answering with training's commonest class."""
        return {"majority_accuracy": float(self._confusion[self._commonest].sum() / len(self))}

    def table(self) -> str:
        confusion, baseline = self._confusion, np.zeros_like(self._confusion)
        baseline[:, self._commonest] = confusion.sum(axis=1)
        columns = [*_class_scores(confusion), _class_scores(baseline)[2]]
        totals = [_accuracy_and_macro_f1(each) for each in (confusion, baseline)]
        rows = [["class", "rows", "precision", "recall", "F1", "majority class"]]
        for index in _classes_present(confusion):
            figures = (f"{column[index]:.4f}" for column in columns)
            rows.append([as_label(self._labels[index], 60), f"{confusion[index].sum():,}", *figures])
        rows.append(["macro F1", "", "", "", *(f"{each['macro_f1']:.4f}" for each in totals)])
        rows.append(["accuracy", f"{len(self):,}", "", "", *(f"{each['accuracy']:.4f}" for each in totals)])
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
        rule = "-" * len(lines[0])
        return "\n".join([lines[0], rule, *lines[1:-2], rule, *lines[-2:], ""])

    def draw_confusion(self) -> Any:
        """Each row is shaded by share, so that small classes show as clearly as large ones."""
        from matplotlib.figure import Figure

        confusion = self._confusion
        present, totals = _classes_present(confusion), confusion.sum(axis=1)
        shown = np.sort(present[np.argsort(-totals[present], kind="stable")[:_MAX_CLASSES_DRAWN]])
        counts = confusion[np.ix_(shown, shown)]
        shares = counts / totals[shown, None].clip(min=1)
        names = [as_label(self._labels[index]) for index in shown]
        with_counts = len(shown) <= _MAX_CLASSES_WITH_COUNTS
        font_size = 10 if with_counts else 7
        side = max(3.5, len(shown) * (0.45 if with_counts else 0.14)) + 0.008 * font_size * max(
            map(len, names)
        )
        figure = Figure(figsize=(side + 1.8, side + 1), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(image, label="share of the true class", shrink=0.7)
        style: dict[str, Any] = {"parse_math": False, "fontsize": font_size}
        axes.set_xticks(
            range(len(shown)),
            names,
            rotation=90 if max(map(len, names)) > 4 or not with_counts else 0,
            **style,
        )
        axes.set_yticks(range(len(shown)), names, **style)
        part = f"; the {len(shown)} largest classes" if len(shown) < len(present) else ""
        title = f"Accuracy {confusion.trace() / len(self):.3f} on {len(self):,} rows{part}"
        axes.set(xlabel="predicted", ylabel="true", title=title)
        for row, column in np.argwhere(counts) if with_counts else ():
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(
                column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=9
            )
        return figure


def _class_scores(confusion: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's precision, recall and F1. What would be 0 / 0 is 0."""
    right, true, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    return right / predicted.clip(min=1), right / true.clip(min=1), 2 * right / (true + predicted).clip(min=1)


def _classes_present(confusion: np.ndarray) -> np.ndarray:
    return np.flatnonzero(confusion.sum(axis=0) + confusion.sum(axis=1))


def _accuracy_and_macro_f1(confusion: np.ndarray) -> Metrics:
    """F1 is averaged over the classes that are some row's label or prediction."""
    f1 = _class_scores(confusion)[2][_classes_present(confusion)]
    return {"accuracy": float(confusion.trace() / confusion.sum()), "macro_f1": float(f1.mean())}


@dataclasses.dataclass(eq=False)
class RegressionScores:
    """The rows' predictions and labels. The metrics depend neither on their order nor on their batches."""

    scale: LabelScale
    batches: list[tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return sum(len(labels) for _, labels in self.batches)

    def add(self, predictions: np.ndarray, labels: np.ndarray) -> None:
        self.batches.append((predictions, labels))

    def metrics(self) -> Metrics:
        """The loss is the mean squared error, in variances of the training labels."""
        predictions, labels = map(np.concatenate, zip(*self.batches, strict=True))
        if not np.isfinite(predictions).all():  # The training loop reports a model that has diverged.
            return {"loss": math.nan}
        errors = _errors(predictions, labels)
        relative, pearson = (
            errors["rmse"] / self.scale.std,
            exact_mean(_z_scores(predictions) * _z_scores(labels)),
        )
        return {"loss": relative * relative, **errors, "pearson": min(1.0, max(-1.0, pearson))}

    def baseline(self) -> Metrics:
        """The scores of always answering with the training mean."""
        labels = np.concatenate([labels for _, labels in self.batches])
        return {f"baseline_{name}": value for name, value in _errors(self.scale.mean, labels).items()}

    def table(self) -> str:
        found = self.metrics() | self.baseline()
        names = [name for name in found if f"baseline_{name}" in found]
        rows = [f"{name:4}{found[name]:14.6g}{found[f'baseline_{name}']:15.6g}" for name in names]
        return "\n".join([f"{'model':>18}{'training mean':>15}", *rows, ""])


def _errors(predictions: np.ndarray | float, labels: np.ndarray) -> Metrics:
    """Labels that are all alike give an r2 of 1 if they are met, and otherwise of 0, as in scikit-learn."""
    rmse, std = rms(predictions - labels), rms(labels - exact_mean(labels))
    r2 = 1 - (rmse / std) * (rmse / std) if std else float(rmse == 0)
    return {"mse": rmse * rmse, "rmse": rmse, "mae": exact_mean(np.abs(predictions - labels)), "r2": r2}


def _z_scores(values: np.ndarray) -> np.ndarray:
    """Values that are all alike correlate with nothing."""
    centred = values - exact_mean(values)
    return centred / (rms(centred) or 1)
