"""Training on a memory problem."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.memory import check_fits
from seqjax.models.config import LAYER_SETTINGS
from seqjax.models.padding import mean_of_rows
from seqjax.models.recall import Recall
from seqjax.tasks import stored
from seqjax.tasks.memory import scoring, trained
from seqjax.tasks.memory.config import COMMAND, HELD_OUT_ROWS, Config
from seqjax.tasks.memory.problems import Examples
from seqjax.tasks.preflight import open_run
from seqjax.training import run as runs
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics, Source

_SPLITS = ("valid", "test")


@dataclasses.dataclass(frozen=True, eq=False)
class MemoryTask:
    config: Config
    model: Recall
    command: str = COMMAND

    @property
    def sources(self) -> dict[str, Source]:
        return {}

    def describe_data(self) -> dict[str, Any]:
        config = self.config
        assert config.steps
        rows = config.steps * config.accumulation_steps * config.batch_size
        return {"examples": {"train": rows, **dict.fromkeys(_SPLITS, HELD_OUT_ROWS)}}

    def assets(self) -> dict[str, str]:
        return {}

    def init(self, key: jax.Array) -> tuple[Params, Carry]:
        return self.config.init_params(key), ()

    def batch(self, index: int, rows: np.ndarray) -> Examples:
        return Examples(*(array[rows] for array in self.config.training_examples(index)))

    def count_tokens(self, index: int) -> int:
        return self.config.batch_size * (self.config.length + self.config.problem.extra_steps)

    def loss(self, params: Params, carry: Carry, batch: Examples, key: jax.Array) -> tuple[jax.Array, Carry]:
        bound = self.model.bind({"params": params}, rngs={"dropout": key})
        losses = scoring.losses(bound(batch.inputs, deterministic=False), batch.targets)
        return mean_of_rows(losses, self.config.batch_size), carry

    def validate(self, params: Params) -> tuple[Params, Metrics]:
        return params, self._score(params, "valid")

    def selection_metric(self, metrics: Metrics) -> float:
        return metrics["loss"]

    def score(self, params: Params, run: RunDirectory) -> dict[str, Metrics]:
        return {split: self._score(params, split) for split in _SPLITS}

    def _score(self, params: Params, split: str) -> Metrics:
        return scoring.score(self.model, params, self.config.held_out_examples(split))


def train(
    config: Config, workdir: str | os.PathLike[str] | None = None, *, on_log: runs.OnLog = None
) -> dict[str, Any]:
    """Trains on a memory problem in `workdir`, or resumes the run there, and returns its result."""
    run = open_run(config, workdir, COMMAND)
    if source := stored.source_run(config, run, COMMAND):
        config = stored.inheriting(config, source, COMMAND, ("dataset", *LAYER_SETTINGS))
    config = config.with_training_defaults()
    rows, steps = max(HELD_OUT_ROWS, config.batch_size), config.length + config.problem.extra_steps
    # As float32, beside the numbers that they are made from.
    check_fits(rows * steps * (config.problem.features + 1) * 4, "the sequences", "--length")
    task = MemoryTask(config, config.make_model())
    inherited = (lambda initial: trained.load(str(config.init_from)).params) if source else None
    return runs.train(task, config, run, inherited, on_log)
