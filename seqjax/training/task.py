"""What the training loop needs from a task."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.training.run_directory import RunDirectory

Metrics: TypeAlias = dict[str, float]


def selection_metric_by(name: str, metrics: Metrics) -> float:
    """The loss, or a negated metric that is better when higher. Those often tie, so the loss breaks ties."""
    return metrics["loss"] if name == "loss" else 1e-9 * metrics["loss"] - metrics[name]


@dataclasses.dataclass(frozen=True)
class Source:
    """The data that one flag gave, before anything was held out of it."""

    name: str
    sha256: str  # of the content as read, which a resume compares
    files: Mapping[str, str]  # the sha256 of each file's bytes


class Data(Protocol):
    """What a run directory records of a task's data."""

    @property
    def command(self) -> str:
        """The command that trains this task."""

    @property
    def sources(self) -> Mapping[str, Source]:
        """The data by flag: "train", and any other, such as "valid" or "test", that was given."""

    def describe_data(self) -> Mapping[str, Any]:
        """Entries for run.json, among them "examples": the size of each split."""

    def assets(self) -> Mapping[str, str | bytes]:
        """Files, by name, that the run directory needs besides the weights."""


class Task(Data, Protocol):
    """Data, a model, a loss and metrics."""

    def init(self, key: jax.Array) -> tuple[Params, Carry]:
        """Initial parameters, and each row's carry between steps (truncated BPTT). Must be traceable."""

    def batch(self, index: int, rows: np.ndarray) -> Any:
        """These rows of the batch that follows `index` others, which depends only on the seed and `index`.

        Each array starts with the rows, or is a scalar. Its other sizes do not depend on which rows they are.
        """

    def count_tokens(self, index: int) -> int:
        """In the whole of that batch."""

    def loss(self, params: Params, carry: Carry, batch: Any, key: jax.Array) -> tuple[jax.Array, Carry]:
        """The loss to minimise and the next carry. Must be traceable.

        Rows past `batch_size` are padding, and must not count.
        """

    def validate(self, params: Params) -> tuple[Params, Metrics]:
        """The parameters, of which it may fit any that `loss` ignores, and metrics that hold a "loss".

        Every process calls this, and `evaluation.map_batches` shares the work out among their devices.
        A task may also have a quicker `validate_start`, which is then called for step 0.
        """

    def selection_metric(self, metrics: Metrics) -> float:
        """What checkpoint selection and early stopping minimise."""

    def score(self, params: Params, run: RunDirectory) -> dict[str, Metrics]:
        """The final figures for each held-out split. It may write reports in `run`."""
