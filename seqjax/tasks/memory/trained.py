"""A model of a memory problem, loaded from its run directory."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from seqjax.cells.base import Params
from seqjax.data.io.npz import read_archive
from seqjax.errors import UsageError
from seqjax.models.probe import ProbeInputs
from seqjax.models.recall import Recall
from seqjax.tasks.files import as_paths
from seqjax.tasks.memory import scoring
from seqjax.tasks.memory.config import COMMAND, Config
from seqjax.tasks.memory.problems import Examples
from seqjax.tasks.stored import stored_config
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    config: Config
    model: Recall = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    step: int

    def evaluate(self, files: str | os.PathLike[str] | Sequence[str]) -> Metrics:
        """Scores `.npz` files that hold sequences `[N, T, D]`, of any length, and their "targets"."""
        parts = list(map(self._examples, as_paths(files)))
        scores = [scoring.score(self.model, self.params, part) for part in parts]
        counts = [len(part.inputs) for part in parts]
        means = {name: float(np.average([s[name] for s in scores], weights=counts)) for name in scores[0]}
        return means | {"examples": sum(counts)}

    def predict(self, sequences: ArrayLike) -> np.ndarray:
        """From `[N, T, D]` to the sums or the symbols, `[N, answers]`."""
        outputs = np.asarray(scoring.outputs_of(self.model, self.params, self.encode(sequences)))
        return outputs.argmax(-1) if self.config.problem.classes else outputs[..., 0]

    def predict_file(self, path: str | os.PathLike[str]) -> np.ndarray:
        return self.predict(self._inputs(os.fspath(path), read_archive(os.fspath(path))))

    def as_function(self) -> Callable[[Params, jax.Array], Any]:
        """`(params, sequences [B, T, D]) -> sums or logits [B, answers, outputs]`"""
        return lambda params, sequences: self.model.apply({"params": params}, sequences)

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
        inputs = self.config.held_out_examples("valid").inputs
        marks = inputs[0].argmax(-1) if self.config.problem.classes else inputs[0, :, 1].astype(int)
        signs = "01234567 :" if self.config.problem.classes else " +"
        return ProbeInputs(
            self.model.stack, self.params["recurrent"]["weights"], inputs, [signs[i] for i in marks]
        )

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        raise UsageError("this run has no embeddings: its inputs are numbers or one-hot vectors")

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


def load(workdir: str | os.PathLike[str]) -> TrainedModel:
    """The best checkpoint so far of the run in `workdir`, which may still be training."""
    run = RunDirectory(workdir)
    config = stored_config(run, Config, COMMAND)
    step, params = Checkpoints(run.path).best_params(jax.eval_shape(config.init_params, jax.random.key(0)))
    return TrainedModel(config, config.make_model(), params, step)
