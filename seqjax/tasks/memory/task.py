"""Training on a memory problem."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.memory import check_fits
from seqjax.models.config import LAYER_SETTINGS
from seqjax.models.recall import Recall
from seqjax.tasks.base import BuiltInTask, Prepared, inheriting, source_run
from seqjax.tasks.memory.config import Config
from seqjax.tasks.memory.data import HELD_OUT_ROWS, Examples
from seqjax.tasks.memory.inference import TrainedModel
from seqjax.training.metrics import Metrics
from seqjax.training.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """The adding or the copying problem. A batch is `Examples`."""

    config: Config = Config()

    command, trained_class = "train_memory", TrainedModel
    reported_metrics = ("loss", "mse", "accuracy")

    @classmethod
    def comparison_basis(cls, run: Any, metric: str) -> dict[str, Any]:
        return {name: run.settings.get(name) for name in ("dataset", "length")}

    def read_data(
        self, config: Config, run: RunDirectory, data: Mapping[str, Any]
    ) -> tuple[Prepared, Config]:
        if data:
            raise UsageError(
                "a memory problem draws its own data. For yours, write a subclass of seqjax.Task"
            )
        if source := source_run(config, run, self.command):
            config = inheriting(config, source, self.command, ("dataset", *LAYER_SETTINGS))
        rows, problem = max(HELD_OUT_ROWS, config.batch_size), config.problem
        # As float32, beside the numbers that they are made from.
        check_fits(
            rows * (config.length + problem.extra_steps) * (problem.features + 1) * 4,
            "the sequences",
            "--length",
        )
        splits = {split: problem.held_out(split, config.length) for split in ("valid", "test")}
        return Prepared(None, splits, {}, {}), config

    def default_config(self) -> Config:
        return self.config.with_training_defaults()

    def describe(self) -> dict[str, Any]:
        rows = (self.config.steps or 0) * self.config.accumulation_steps * self.config.batch_size
        return {"examples": {"train": rows, **dict.fromkeys(self.splits, HELD_OUT_ROWS)}}

    def batch(self, index: int) -> Examples:
        config = self.config
        return config.problem.draw(
            np.random.default_rng([0, config.seed, index]), config.batch_size, config.length
        )

    def count_tokens(self, index: int) -> int:
        return self.config.batch_size * (self.config.length + self.config.problem.extra_steps)

    def make_model(self) -> Recall:
        config, problem = self.config, self.config.problem
        stack = config.make_stack(config.make_cells(), config.dropout)
        return Recall(stack, problem.answers, problem.classes or 1, config.implementation, dtype=config.dtype)

    def init(self, key: jax.Array) -> Params:
        problem = self.config.problem
        return self.model.init(key, np.zeros((1, problem.answers, problem.features), np.float32))["params"]

    def predict(self, params: Params, inputs: Any) -> jax.Array:
        """From sequences `[B, T, D]` to sums or logits `[B, answers, outputs]`."""
        return self.bound(params)(inputs)

    def loss(self, params: Params, batch: Examples, key: jax.Array | None) -> Any:
        outputs = self.bound(params, key)(batch.inputs, deterministic=key is None)
        if not self.config.problem.classes:
            return jnp.mean((outputs[..., 0] - batch.targets) ** 2, 1), {}
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, batch.targets.astype(jnp.int32))
        return losses.mean(1), {"accuracy": jnp.mean(outputs.argmax(-1) == batch.targets, 1)}

    def evaluate(self, params: Params, state: Any, split: Examples) -> Metrics:
        """From the predictions, so that a subclass with another loss has the same figures."""
        outputs = self.predict_split(params, state, split).astype(np.float64)
        if not self.config.problem.classes:
            return dict.fromkeys(("loss", "mse"), float(np.mean((outputs[..., 0] - split.targets) ** 2)))
        nats = -np.take_along_axis(special.log_softmax(outputs, -1), split.targets.astype(int)[..., None], -1)
        return {"loss": float(nats.mean()), "accuracy": float(np.mean(outputs.argmax(-1) == split.targets))}
