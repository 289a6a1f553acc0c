"""A model of a memory problem, loaded from its run directory."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seqjax.data.io.npz import read_archive
from seqjax.data.io.text import STANDARD_INPUT
from seqjax.errors import UsageError
from seqjax.models.probe import ProbeInputs
from seqjax.tasks.base import BuiltInModel, as_paths
from seqjax.tasks.memory.data import Examples
from seqjax.training.metrics import Metrics


class TrainedModel(BuiltInModel):
    noun, formats = "a model of a memory problem", ("text",)

    def evaluate(self, files: str | os.PathLike[str] | Sequence[str]) -> Metrics:
        """Scores `.npz` files that hold sequences `[N, T, D]`, of any length, and their "targets"."""
        parts = list(map(self._examples, as_paths(files)))
        scores = [self.task.evaluate(self.params, None, part) for part in parts]
        counts = [len(part.inputs) for part in parts]
        means = {name: float(np.average([s[name] for s in scores], weights=counts)) for name in scores[0]}
        return means | {"examples": sum(counts)}

    def evaluate_command(self, paths: Sequence[str]) -> Metrics:
        return self.evaluate(paths)

    def predict(self, sequences: ArrayLike) -> np.ndarray:
        """From `[N, T, D]` to the sums or the symbols, `[N, answers]`."""
        outputs = super().predict(self.encode(sequences))
        return outputs.argmax(-1) if self.config.problem.classes else outputs[..., 0]

    def predict_file(self, path: str | os.PathLike[str]) -> np.ndarray:
        return self.predict(self._inputs(os.fspath(path), read_archive(os.fspath(path))))

    def predict_command(self, path: str, output_format: str) -> None:
        if path == STANDARD_INPUT:
            raise UsageError(f"{self.run.path} reads a .npz file. Name one with --input")
        for answers in self.predict_file(path):
            print(*answers)

    def encode(self, sequences: ArrayLike, name: str = "sequences") -> np.ndarray:
        inputs, problem = np.asarray(sequences, np.float32), self.config.problem
        fits = inputs.ndim == 3 and inputs.shape[1] >= problem.answers and inputs.shape[2] == problem.features
        if not (fits and len(inputs)):
            raise UsageError(
                f"{name} has shape {inputs.shape}; expected [N, T, {problem.features}], "
                f"with T at least {problem.answers}"
            )
        return inputs

    def probe_inputs(self, text: str | None) -> ProbeInputs:
        """The recurrent layers, on the validation sequences."""
        if text is not None:
            raise UsageError(f"the run reads the {self.config.dataset} problem's numbers, and no text")
        inputs = self.config.problem.held_out("valid", self.config.length).inputs
        marks = inputs[0].argmax(-1) if self.config.problem.classes else inputs[0, :, 1].astype(int)
        signs = "01234567 :" if self.config.problem.classes else " +"
        return ProbeInputs(
            self.model.stack, self.params["recurrent"]["weights"], inputs, [signs[i] for i in marks]
        )

    def _inputs(self, path: str, arrays: dict[str, Any]) -> np.ndarray:
        rows, *others = (each for each in arrays.values() if isinstance(each, list))
        if others:
            raise UsageError(f"{path} should hold one array of shape [N, T, D], and holds {1 + len(others)}")
        if len(set(map(len, rows))) > 1:
            raise UsageError(f"{path} has sequences of several lengths; give a file for each length")
        return self.encode(np.stack(rows), path)

    def _examples(self, path: str) -> Examples:
        arrays = {name.casefold(): each for name, each in read_archive(path).items()}
        inputs, problem = self._inputs(path, arrays), self.config.problem
        shape, targets = (len(inputs), problem.answers), np.asarray(arrays.get("targets", ()))
        fits = targets.shape == (shape if problem.answers > 1 else shape[:1])
        if not (fits and targets.dtype.kind in "biuf" and np.isfinite(targets).all()):
            raise UsageError(f"{path} has no array 'targets' of finite numbers, of shape {shape}")
        targets = targets.reshape(shape).astype(np.float32)
        if problem.classes and not np.isin(targets, range(problem.classes)).all():
            raise UsageError(f"{path}: 'targets' should hold whole numbers from 0 to {problem.classes - 1}")
        return Examples(inputs, targets)
