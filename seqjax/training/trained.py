"""A run's best checkpoint, with its task: what `load`, `evaluate`, `predict`, `analyze` and `export` use."""

import contextlib
import csv
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.cells.precision import mixed_precision
from seqjax.data.io.text import STANDARD_INPUT
from seqjax.errors import UsageError
from seqjax.interop.signature import Signature
from seqjax.models.probe import ProbeInputs
from seqjax.spreadsheets import as_text
from seqjax.strict_json import to_json
from seqjax.training import objective, splits
from seqjax.training.metrics import Metrics, checked_metrics, warn_if_undefined
from seqjax.training.outlines import drawn, outline, outlined_arrays
from seqjax.training.paths import path_name
from seqjax.training.run_directory import RunDirectory
from seqjax.training.signature import default_signature

if TYPE_CHECKING:
    from seqjax.training.task import Task


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    """The commands call `evaluate_command` and `predict_command`.

    Their further parameters are groups of flags: `Settings`, or `Annotated[Settings, names...]` for a part.

    Attributes:
      noun: what messages call it.
      formats: those that `predict` writes, with the default first.
      files_in_signature: those of `files` whose arrays an exported function holds itself.
    """

    task: Any
    params: Params
    state: Any
    step: int
    run: RunDirectory

    noun: ClassVar[str] = "a task of your own"
    formats: ClassVar[tuple[str, ...]] = ("jsonl", "csv", "text")
    files_in_signature: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, task: "Task", run: RunDirectory) -> Self:
        from seqjax.training.checkpoints import Checkpoints  # Late, so that `seqjax.Task` needs no Orbax.

        step, weights, buffers = Checkpoints(run.path).best(task._packing.abstract)
        return cls(task, *task._packing.unpack(weights, buffers), step, run)

    @classmethod
    def weights_of(cls, task: "Task", workdir: str) -> tuple[Params, Any]:
        """The best parameters and state of a run, which must have the shapes of those of `task`."""
        source = cls.of(task, RunDirectory(workdir))
        return source.params, source.state

    @property
    def config(self) -> Any:
        return self.task.config

    def __repr__(self) -> str:
        return f"<{type(self.task).__qualname__} of {self.run.path}, at step {self.step:,}>"

    def as_function(self) -> Callable[..., Any]:
        """The task's `predict`, with its state and in its precision."""
        return mixed_precision(self.config.dtype)(objective.with_state(self.task.predict, self.state))

    def encode(self, inputs: Any) -> Any:
        """What the function takes."""
        return inputs

    def signature(self) -> Signature:
        """What `export` writes. By default it is the task's `predict`, on what that takes of a batch."""
        return default_signature(self, drawn(self.run.existing_record()["first_batch"]["outline"], "batch"))

    def files(self) -> Mapping[str, str | bytes]:
        """What `export` puts beside the model. By default, what the task's `files` stored."""
        return {name: (self.run.path / name).read_bytes() for name in self.run.existing_record()["assets"]}

    def evaluate(self, data: Any, /, *_: Any, **options: Any) -> Metrics:
        """Scores a split, or a file that the task's `read` makes into one."""
        with self._reading(data) as split:
            metrics = self.task.evaluate(self.params, self.state, split)
        metrics = checked_metrics(metrics, f"{type(self.task).__name__}.evaluate")
        warn_if_undefined(metrics, "this data")
        return metrics | {"examples": splits.count_rows(split)}

    def predict(self, data: Any, /, *_: Any, **options: Any) -> Any:
        """The predictions for every row of a split or a file."""
        with self._reading(data) as split:
            return self.task.predict_split(self.params, self.state, split)

    def evaluate_command(self, paths: Sequence[str], *_: Any, **settings: Any) -> Metrics:
        if not paths[1:]:
            return self.evaluate(paths[0])
        parts = list(map(self.read, paths))
        try:
            split = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        except ValueError as error:
            raise UsageError("the files of --test hold different arrays. Score one at a time") from error
        return self.evaluate(split)

    def predict_command(self, path: str, output_format: str, *_: Any, **settings: Any) -> None:
        if path == STANDARD_INPUT:
            raise UsageError(f"{self.run.path} reads a file. Name one with --input")
        writer = csv.writer(sys.stdout, delimiter="," if output_format == "csv" else " ", lineterminator="\n")
        for index, row in enumerate(self._rows(path)):
            if output_format == "jsonl":
                sys.stdout.write(to_json({"prediction": jax.tree.map(_as_written, row)}))
                continue
            leaves = jax.tree.leaves_with_path(row)
            if output_format == "csv" and not index:
                names = (
                    [path_name(place) or "prediction", *at]
                    for place, x in leaves
                    for at in np.ndindex(x.shape)
                )
                writer.writerow(as_text("_".join(map(str, parts))) for parts in names)
            writer.writerow(value for _, x in leaves for value in x.flat)

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        raise UsageError("this run has no embeddings of words")

    def reads_text(self, path: str) -> bool:
        """Whether `analyze` gives `probe_inputs` the text of this --input."""
        return False

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs | None:
        """The recurrent layers and their inputs. With `None`, `analyze` watches the loss call `unroll`."""
        return None

    def read(self, data: Any) -> Any:
        """A split, or the one that the task reads from a path."""
        if not isinstance(data, str | os.PathLike):
            return splits.checked_split(data, "the caller")
        return splits.checked_split(
            self.task.read(os.fspath(data)), f"for {data}, {type(self.task).__name__}.read"
        )

    @contextlib.contextmanager
    def _reading(self, data: Any) -> Iterator[Any]:
        """Yields the split. If the task's code fails on one that is unlike its batches, that is the cause."""
        split, name = self.read(data), data if isinstance(data, str | os.PathLike) else "the data"
        ours = outlined_arrays(self.run.existing_record().get("task_outputs", {}).get("batch"))
        theirs = outlined_arrays(outline(splits.take(split, np.arange(1)))) if ours else {}
        found, expected = (
            ", ".join(f"{path} {['N', *shape[1:]]}".replace("'", "").strip() for path, shape in each.items())
            for each in (theirs, ours)
        )
        unlike = UsageError(f"{name} holds {found}, and the run's batches held {expected}")
        if any(len(ours[path]) != len(theirs[path]) for path in ours.keys() & theirs.keys()):
            raise unlike  # A further axis would be broadcast.
        try:
            with mixed_precision(self.config.dtype):
                yield split
        except (KeyError, IndexError, TypeError, ValueError) as error:
            if isinstance(error, UsageError) or ours == theirs:
                raise
            raise unlike from error

    def _rows(self, path: str) -> Iterator[Any]:
        with self._reading(path) as split:
            for part in objective.predictions(self.task, self.params, self.state, split):
                yield from (splits.take(part, row) for row in range(splits.count_rows(part)))


def _as_written(array: np.ndarray) -> Any:
    """With the digits that float32 holds, and no more."""
    return (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()
