"""A model of a memory problem, loaded from its run directory."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqjax.data.datasets.token_problems import StateTracking, TokenProblem
from seqjax.data.io.text import STANDARD_INPUT
from seqjax.errors import UsageError
from seqjax.interop import Signature
from seqjax.models.probe import ProbeInputs
from seqjax.models.recurrent_inputs import recurrent_inputs
from seqjax.tasks.base import BuiltInModel
from seqjax.tasks.memory.scoring import in_parts
from seqjax.training.metrics import Metrics

_PROBED_ROWS = 64

_log = logging.getLogger(__name__)


class TrainedModel(BuiltInModel):
    noun, formats = "a model of a memory problem", ("text",)

    def evaluate(self, files: Any) -> Metrics:
        """Scores `(inputs, targets)`, or `.npz` files of sequences and their "targets"."""
        problem, given = self.config.problem, [files] if isinstance(files, str | os.PathLike) else files
        if isinstance(given, list | tuple) and given and all(isinstance(x, str | os.PathLike) for x in given):
            parts = [problem.examples(path, os.fspath(path)) for path in given]
        else:
            parts = [problem.examples(given, "the data")]
        if isinstance(problem, StateTracking) and parts[1:]:  # Its accuracy by length spans the files.
            rows = [row for part in parts for row in problem.rows(part.inputs)]
            parts = [problem.examples((rows, np.concatenate([part.targets for part in parts])), "the data")]
        self._note_window(*(part.inputs for part in parts))
        scores = list(map(super().evaluate, parts))
        counts = [int(each.pop("examples")) for each in scores]
        means = {name: float(np.average([s[name] for s in scores], weights=counts)) for name in scores[0]}
        return means | {"examples": sum(counts)}

    def evaluate_command(self, paths: Sequence[str]) -> Metrics:
        return self.evaluate(paths)

    def predict(self, sequences: Any) -> np.ndarray:
        """From `[N, T, D]` or tokens `[N, T]` to the sums or the tokens that answer, `[N, answers]`."""
        self._note_window(inputs := self.encode(sequences))
        outputs = map(super().predict, in_parts(inputs, self.config.batch_size))
        return np.concatenate([x.argmax(-1) if self.config.problem.classes else x[..., 0] for x in outputs])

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

    def signature(self) -> Signature:
        problem, function = self.config.problem, self.as_function()
        example = {"inputs": problem.draw(np.random.default_rng(0), 1, self.config.length).inputs}
        name = "logits" if problem.classes else "prediction"
        return Signature(lambda given: {name: function(self.params, given["inputs"])}, example)

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs:
        """The recurrent layers, on a file's longest sequences, or else on drawn ones."""
        if text is not None:
            raise UsageError(f"the run reads the {self.config.dataset} problem's numbers, and no text")
        problem = self.config.problem
        inputs = self.encode(path) if path else problem.held_out("valid", self.config.length).inputs
        # Padding would pass for a part of the sequence.
        lengths = problem.lengths(inputs)
        rows = inputs[lengths == lengths.max(), : lengths.max()][:_PROBED_ROWS]
        stack, params, xs = recurrent_inputs(lambda: self.task.predict(self.params, rows))
        return ProbeInputs(stack, params, xs, ["^"] * (xs.shape[1] - rows.shape[1]) + problem.labels(rows[0]))

    def _note_window(self, *inputs: np.ndarray) -> None:
        problem = self.config.problem
        steps = max(problem.lengths(each).max() for each in inputs) + isinstance(problem, TokenProblem)
        windows = [each.window for each in self.config.attention_layers()]
        if (window := min(windows, default=steps)) < steps:
            _log.warning(f"The run's attention sees the last {window:,} steps, and a sequence has {steps:,}.")
