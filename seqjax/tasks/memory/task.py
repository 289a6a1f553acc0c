"""Training on a memory problem."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

from seqjax.cells.base import Params
from seqjax.data.datasets.memory_problems import Examples
from seqjax.models.recall import Recall
from seqjax.tasks.base import BuiltInTask
from seqjax.tasks.memory import data
from seqjax.tasks.memory.config import COMMAND, Config
from seqjax.tasks.memory.inference import TrainedModel
from seqjax.training.metrics import Metrics
from seqjax.training.splits import count_rows, take


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """The adding or the copying problem. A batch holds `inputs` `[B, T, D]` and `targets` `[B, answers]`.

    Another model is any Flax module whose `__call__(inputs, deterministic=True)` gives what `predict` does.
    """

    config: Config = Config()

    command, trained_class = COMMAND, TrainedModel
    reported_metrics = ("loss", "mse", "accuracy")
    read_data = staticmethod(data.read_data)

    @classmethod
    def comparison_basis(cls, run: Any, metric: str) -> dict[str, Any]:
        return {name: run.settings.get(name) for name in ("dataset", "length")}

    def default_config(self) -> Config:
        epoch = self.order.steps_per_epoch if "train" in self.splits else None
        return self.config.with_training_defaults(epoch)

    def describe(self) -> dict[str, Any]:
        drawn = (self.config.steps or 0) * self.config.accumulation_steps * self.config.batch_size
        return {"examples": {"train": drawn} | {name: count_rows(x) for name, x in self.splits.items()}}

    def batch(self, index: int) -> Examples:
        if "train" in self.splits:
            return take(self.splits["train"], self.order.batch(index)[0])
        rng = np.random.default_rng([0, self.config.seed, index])
        return self.config.problem.draw(rng, self.config.batch_size, self.config.length)

    def count_tokens(self, index: int) -> int:
        """Every sequence has the same length."""
        config, own = self.config, self.splits.get("train")
        return config.batch_size * (
            own.inputs.shape[1] if own else config.length + config.problem.extra_steps
        )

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
