"""A model of a memory problem, loaded from its run directory."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqjax.data.io.text import STANDARD_INPUT
from seqjax.errors import UsageError
from seqjax.models.probe import ProbeInputs
from seqjax.models.recurrent_inputs import recurrent_inputs
from seqjax.tasks.base import BuiltInModel
from seqjax.training.metrics import Metrics

_PROBED_ROWS = 64


class TrainedModel(BuiltInModel):
    noun, formats = "a model of a memory problem", ("text",)

    def evaluate(self, files: Any) -> Metrics:
        """Scores `(inputs, targets)`, or `.npz` files of sequences `[N, T, D]` and their "targets"."""
        given = [files] if isinstance(files, str | os.PathLike) else files
        if isinstance(given, list | tuple) and given and all(isinstance(x, str | os.PathLike) for x in given):
            parts = [self.config.problem.examples(path, os.fspath(path)) for path in given]
        else:
            parts = [self.config.problem.examples(given, "the data")]
        scores = list(map(super().evaluate, parts))
        counts = [int(each.pop("examples")) for each in scores]
        means = {name: float(np.average([s[name] for s in scores], weights=counts)) for name in scores[0]}
        return means | {"examples": sum(counts)}

    def evaluate_command(self, paths: Sequence[str]) -> Metrics:
        return self.evaluate(paths)

    def predict(self, sequences: Any) -> np.ndarray:
        """From `[N, T, D]` to the sums or the symbols, `[N, answers]`."""
        outputs = super().predict(self.encode(sequences))
        return outputs.argmax(-1) if self.config.problem.classes else outputs[..., 0]

    def predict_file(self, path: str | os.PathLike[str]) -> np.ndarray:
        return self.predict(path)

    def predict_command(self, path: str, output_format: str) -> None:
        if path == STANDARD_INPUT:
            raise UsageError(f"{self.run.path} reads a .npz file. Name one with --input")
        for answers in self.predict_file(path):
            print(*answers)

    def encode(self, sequences: Any) -> np.ndarray:
        name = os.fspath(sequences) if isinstance(sequences, str | os.PathLike) else "sequences"
        return self.config.problem.inputs(sequences, name)

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs:
        """The recurrent layers, on a file's sequences, or else on drawn ones."""
        if text is not None:
            raise UsageError(f"the run reads the {self.config.dataset} problem's numbers, and no text")
        problem = self.config.problem
        inputs = self.encode(path) if path else problem.held_out("valid", self.config.length).inputs
        marks = inputs[0].argmax(-1) if problem.classes else inputs[0, :, 1] == 1
        labels = [("01234567 :" if problem.classes else " +")[mark] for mark in marks.tolist()]
        return ProbeInputs(
            *recurrent_inputs(lambda: self.task.predict(self.params, inputs[:_PROBED_ROWS])), labels
        )
