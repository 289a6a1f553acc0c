"""The settings that every training command shares."""

import dataclasses
import logging
import math
from typing import Self

from seqjax.errors import UsageError
from seqjax.settings import MAX_SEED, setting
from seqjax.training.devices import DeviceConfig

MAX_STEPS = 10**9

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig(DeviceConfig):
    seed: int = setting(0, "Seeds the weights, the batches and dropout.", at_least=0, at_most=MAX_SEED)
    batch_size: int = setting(32, "Sequences in each step.", at_least=1, at_most=2**20)
    steps: int | None = setting(
        None,
        "Steps to train for. Default: chosen from the size of the data.",
        at_least=1,
        at_most=MAX_STEPS,
        excludes=("epochs",),
    )
    epochs: float | None = setting(
        None, "Passes over the training data, in place of --steps.", above=0, excludes=("steps",)
    )
    optimizer: str = setting("adamw", "The optimiser.", choices=("adamw", "sgd"))
    learning_rate: float | None = setting(
        None, "The peak learning rate. Default: chosen for the optimiser and the model.", above=0
    )
    schedule: str = setting(
        "cosine", "How the learning rate falls after warm-up.", choices=("cosine", "linear", "constant")
    )
    warmup_steps: int | None = setting(
        None,
        "Steps over which the learning rate rises. Default: a twentieth of the run; none if it is constant.",
        at_least=0,
        at_most=MAX_STEPS,
    )
    weight_decay: float | None = setting(
        None, "Decoupled weight decay on matrices. Default: 0.1 with adamw, 0 with sgd.", at_least=0
    )
    momentum: float = setting(0.9, "SGD's momentum, or AdamW's first decay rate.", at_least=0, below=1)
    clip_norm: float = setting(1.0, "Gradients are scaled down to this norm; 0 for no clipping.", at_least=0)
    patience: int = setting(
        0,
        "Stop after this many validations in a row that are no better than the best; 0 for never.",
        at_least=0,
    )
    init_from: str | None = setting(
        None,
        "Start from the tokeniser and best weights of this run directory.",
        is_path=True,
        defines_result=False,
    )
    eval_every: int | None = setting(
        None,
        "Steps between validations. Default: chosen from the length of the run.",
        at_least=1,
        defines_result=False,
    )
    checkpoint_every: int | None = setting(
        None,
        "Steps between checkpoints. Default: a tenth of the run, and at most 1,000.",
        at_least=1,
        defines_result=False,
    )
    log_every: int | None = setting(
        None,
        "Steps between logged figures. Default: a hundredth of the run, and at most 100.",
        at_least=1,
        defines_result=False,
    )

    def planned_steps(self, steps_per_epoch: int, default: int) -> int:
        if self.epochs is None:
            return self.steps or default
        if self.epochs * steps_per_epoch > MAX_STEPS:
            raise UsageError(f"--epochs={self.epochs:g}: that is more than the limit of {MAX_STEPS:,} steps")
        return max(1, round(self.epochs * steps_per_epoch))

    def with_defaults(self, steps: int, learning_rate: float, validations: int = 10) -> Self:
        """Fills in whatever was left open, for a run of `steps` steps."""
        if self.warmup_steps is not None and self.warmup_steps >= steps:
            _log.warning("The run ends within its --warmup_steps, before the learning rate reaches its peak.")
        defaults = {
            "learning_rate": learning_rate,
            "warmup_steps": 0 if self.schedule == "constant" else steps // 20,
            "weight_decay": 0.1 if self.optimizer == "adamw" else 0.0,
            "eval_every": math.ceil(steps / validations),
            "checkpoint_every": min(math.ceil(steps / 10), 1000),
            "log_every": min(math.ceil(steps / 100), 100),
        }
        return dataclasses.replace(self.or_else(**defaults), steps=steps, epochs=None)
