"""Writing predictions."""

import csv
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TextIO

import numpy as np

from seqjax.spreadsheets import as_text


class Predictions(NamedTuple):
    labels: list[str]
    probabilities: np.ndarray  # [rows, classes], in the order of `TrainedModel.labels`
    kept: dict[str, list[str]]  # columns copied from the input


def write_csv(parts: Iterable[Predictions], labels: Sequence[str], keep: Sequence[str], file: TextIO) -> None:
    """The label, each class's probability, and the kept columns. The header waits for the first rows."""
    writer, kept = csv.writer(file, lineterminator="\n"), dict.fromkeys(keep)
    columns = ["label", *(f"p_{label}" for label in labels)]
    header = [columns + [as_text(f"input_{name}" if name.casefold() in columns else name) for name in kept]]
    for part in parts:
        rows = zip(part.labels, part.probabilities.tolist(), *part.kept.values(), strict=True)
        writer.writerows(header)
        writer.writerows(
            [as_text(label), *(f"{p:.8f}" for p in probabilities), *map(as_text, cells)]
            for label, probabilities, *cells in rows
        )
        file.flush()
        header = []
    writer.writerows(header)


def write_json_lines(parts: Iterable[Predictions], labels: Sequence[str], file: TextIO) -> None:
    for part in parts:
        for index, (label, probabilities) in enumerate(
            zip(part.labels, part.probabilities.tolist(), strict=True)
        ):
            row = {"label": label, "probabilities": dict(zip(labels, probabilities, strict=True))}
            kept = {name: cells[index] for name, cells in part.kept.items()}
            file.write(json.dumps(row | ({"input": kept} if kept else {}), ensure_ascii=False) + "\n")
        file.flush()
