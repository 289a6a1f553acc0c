"""The settings that every training command shares."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from seqjax.errors import UsageError
from seqjax.models.config import PrecisionConfig, RecurrentConfig
from seqjax.settings import MAX_SEED, Section, as_flag, setting
from seqjax.training.devices import DeviceConfig
from seqjax.training.paths import numbers_by_pattern

MAX_STEPS = 10**9

_MAX_BATCH_TOKENS = 2**24
_WSD_WARMUP_STEPS = 10
_OPTIMIZERS = ("adamw", "sgd", "muon")
_NUMBERS_BY_PATH = ("learning_rate_factors", "weight_decay_overrides")
# An Optax optimiser is the whole update. With one, these settings have the values at which they add nothing.
WITH_OPTAX: dict[str, Any] = {
    **dict.fromkeys(("learning_rate", "decay_every"), None),
    **dict.fromkeys(("warmup_steps", "weight_decay", "momentum", "clip_norm"), 0),
    "schedule": "constant",
    "weight_decay_overrides": (),
}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig(DeviceConfig, PrecisionConfig):
    seed: int = setting(
        0, "The random seed for initialisation, batch order and dropout.", at_least=0, at_most=MAX_SEED
    )
    batch_size: int = setting(
        32, "Sequences in each batch.", at_least=1, at_most=2**20, section=Section.TRAINING
    )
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
    parameters: int | None = setting(
        None,
        "The number of parameters to aim for, in place of --hidden_size, which is chosen to come nearest.",
        at_least=1,
        at_most=10**15,
        chooses=("hidden_size",),
        section=Section.MODEL,
    )
    accumulation_steps: int = setting(
        1,
        "Gradient accumulation: the batches in each step, which count as one large batch.",
        at_least=1,
        at_most=2**16,
        section=Section.TRAINING,
    )
    chunk_size: int | None = setting(
        None,
        "Gradient checkpointing, for long sequences: recurrent layers save their state once in this many "
        "steps, and the backward pass computes the rest again.",
        at_least=1,
        defines_result=False,
    )
    optimizer: str = setting(
        "adamw",
        "The optimiser. muon applies to the hidden layers' matrices, with adamw for the rest.",
        choices=_OPTIMIZERS,
        section=Section.OPTIMIZER,
    )
    learning_rate: float | None = setting(
        None, "The peak learning rate. Default: chosen for the optimiser and the model.", above=0
    )
    schedule: str = setting(
        "cosine",
        "The learning-rate schedule after warm-up. step is step decay, and plateau is reduce-on-plateau. wsd "
        "is warm-up, stable, decay: a higher --steps extends a finished run from before its decay.",
        choices=("cosine", "linear", "constant", "step", "plateau", "wsd"),
        section=Section.SCHEDULE,
    )
    decay_fraction: float = setting(
        0.2,
        "The last fraction of the steps, over which --schedule=wsd decays linearly to zero (the cooldown).",
        above=0,
        at_most=1,
    )
    decay_factor: float = setting(
        0.5, "Learning-rate decay factor (gamma) of --schedule=step and plateau.", above=0, below=1
    )
    decay_every: int | None = setting(
        None, "Steps between the decays of --schedule=step. Default: an epoch.", at_least=1, at_most=MAX_STEPS
    )
    decay_after: int = setting(
        1, "The first decay comes after this many periods of --decay_every.", at_least=1, at_most=MAX_STEPS
    )
    plateau_patience: int = setting(
        1, "Patience of --schedule=plateau: validations without improvement before each decay.", at_least=1
    )
    warmup_steps: int | None = setting(
        None,
        "Steps of linear learning-rate warm-up. Default: a twentieth of a cosine or linear run, and "
        f"{_WSD_WARMUP_STEPS} with wsd.",
        at_least=0,
        at_most=MAX_STEPS,
    )
    weight_decay: float | None = setting(
        None,
        "Decoupled weight decay on matrices. Default: 0.1, or 0 with sgd.",
        at_least=0,
        section=Section.OPTIMIZER,
    )
    weight_decay_overrides: tuple[str, ...] = setting(
        (), "Weight decay by parameter path, as pattern=decay,...: embedding=0. It applies to vectors too."
    )
    learning_rate_factors: tuple[str, ...] = setting(
        (), "Factors on the learning rate by parameter path, as pattern=factor,...: embedding=0.1."
    )
    freeze: tuple[str, ...] = setting(
        (),
        "Parameters that are not trained, as patterns of their paths: embedding,recurrent_*. One that "
        "matches nothing lists the paths.",
    )
    momentum: float = setting(
        0.9, "Momentum for sgd and muon, and beta1 for adamw (beta2 is 0.99).", at_least=0, below=1
    )
    clip_norm: float = setting(1.0, "Gradient clipping: the maximum global norm; 0 for none.", at_least=0)
    averaging: str = setting(
        "none",
        "Weight averaging (Polyak, ASGD): validate and keep the mean of the weights. tail starts at "
        "--average_start; nonmonotone is NT-ASGD, which starts once validation stops improving; ema is an "
        "exponential moving average.",
        choices=("none", "tail", "nonmonotone", "ema"),
        section=Section.AVERAGING,
    )
    ema_decay: float = setting(0.99, "The decay per step of --averaging=ema.", above=0, below=1)
    average_start: int | None = setting(
        None,
        "--averaging=tail averages the steps after this one. Default: the last quarter of the run, or the "
        "decay of --schedule=wsd.",
        at_least=0,
        at_most=MAX_STEPS,
    )
    average_patience: int = setting(
        5,
        "NT-ASGD's non-monotone interval n: --averaging=nonmonotone starts when a validation is worse than "
        "the best of those before the last n.",
        at_least=0,
    )
    patience: int = setting(
        0,
        "Early stopping: stop after this many validations in a row without improvement; 0 for never.",
        at_least=0,
        section=Section.VALIDATION,
    )
    init_from: str | None = setting(
        None,
        "Fine-tune: start from the model, any tokeniser and the best weights of this run, which is of the "
        "same task or, for a classifier or a tagger, a language model.",
        is_path=True,
        excludes=("parameters",),
        defines_result=False,
        section=Section.GENERAL,
    )
    fsdp: bool = setting(
        False,
        "Fully sharded data parallelism (ZeRO-3): each device keeps only its share of the parameters and "
        "the optimiser's state.",
        defines_result=False,
        section=Section.DEVICES,
    )
    eval_every: int | None = setting(
        None,
        "Steps between validations. Default: chosen from the length of the run, or with wsd of an epoch.",
        at_least=1,
        defines_result=False,
        section=Section.VALIDATION,
    )
    checkpoint_every: int | None = setting(
        None,
        "Steps between checkpoints. Default: a tenth of the run, and at most 1,000.",
        at_least=1,
        defines_result=False,
    )
    log_every: int | None = setting(
        None,
        "Steps between logged metrics. Default: a hundredth of the run, and at most 100. With wsd it grows "
        "from 1 to 100.",
        at_least=1,
        defines_result=False,
    )
    log_norms: bool = setting(
        False, "Log the norms of each layer's gradient and update.", defines_result=False
    )
    profile: bool = setting(
        False,
        "Trace five steps with JAX's profiler, into profile/trace.json.gz in the run directory.",
        defines_result=False,
    )

    def __post_init__(self) -> None:
        """From Python, `optimizer` may be an Optax optimiser, and numbers by path may be a dict."""
        for name in _NUMBERS_BY_PATH:
            if isinstance(given := getattr(self, name), Mapping):
                object.__setattr__(self, name, [f"{pattern}={number}" for pattern, number in given.items()])
        own = None
        if self.optimizer not in _OPTIMIZERS:
            from seqjax.training.own_optimizer import (
                as_setting,  # Late, so that `seqjax.Task` needs no Optax.
            )

            own = as_setting(self.optimizer)
        if own:
            object.__setattr__(self, "optimizer", "adamw")  # For the check of its choices.
        super().__post_init__()
        if own:
            object.__setattr__(self, "optimizer", own)
            self._check_with_optax()
        self.path_patterns()

    @property
    def uses_optax(self) -> bool:
        """Whether the optimiser is the user's own. The settings then know no learning rate."""
        return self.optimizer.startswith("optax")

    def path_patterns(self) -> dict[str, Sequence[str]]:
        """By the setting that holds them."""
        pairs = {name: numbers_by_pattern(name, getattr(self, name)) for name in _NUMBERS_BY_PATH}
        return {"freeze": self.freeze} | {name: list(dict(each)) for name, each in pairs.items()}

    def or_else(self, **defaults: Any) -> Self:
        """A task's default rate or decay is not for an Optax optimiser."""
        ignored = WITH_OPTAX if self.uses_optax else {}
        return super().or_else(**{name: value for name, value in defaults.items() if name not in ignored})

    def _check_with_optax(self) -> None:
        idle = [
            as_flag(item.name, value)
            for item in self.declarations()
            if item.name in WITH_OPTAX
            and (value := getattr(self, item.name)) not in (WITH_OPTAX[item.name], None)
            and (value != item.default or item.name in self._flagged)
        ]
        if idle:
            raise UsageError(
                f"an Optax optimiser is the whole update, so {' '.join(idle)} would do nothing. Build that "
                "into the optimiser, as with optax.chain"
            )

    @property
    def adapts_to_validation(self) -> bool:
        """Whether validation results change the steps that follow."""
        return self.schedule == "plateau" or self.averaging == "nonmonotone"

    def decay_start(self, steps: int | None = None) -> int:
        """The steps before the decay of --schedule=wsd, in a run of `steps`: by default, this one."""
        steps = steps or self.steps
        assert steps
        return steps - max(1, round(self.decay_fraction * steps))

    def logs_at(self, step: int) -> bool:
        return step % (self.log_every or (1 if step < 100 else 10 if step < 10_000 else 100)) == 0

    def check_batch(self, width: int) -> None:
        """Refuses a batch, of rows that are `width` steps long, that no memory would hold."""
        if self.batch_size * width > _MAX_BATCH_TOKENS:
            raise UsageError(
                f"--batch_size={self.batch_size} times rows of {width:,} steps is more than the limit of "
                f"{_MAX_BATCH_TOKENS:,} tokens in a step. Lower it, or shorten the rows"
            )

    def describe_length(self, batches_per_epoch: int) -> str:
        assert self.steps
        epochs = self.steps * self.accumulation_steps / batches_per_epoch
        return f"{self.steps:,} steps ({epochs:,.2f} epochs) {self.describe_rate()}."

    def describe_rate(self) -> str:
        return "by an Optax optimiser" if self.uses_optax else f"at learning rate {self.learning_rate:g}"

    def default_batches(
        self, batches_per_epoch: int, mean_width: float, *, epochs: int, min_batches: int, tokens: int
    ) -> int:
        """`epochs` epochs and at least `min_batches`, within a budget of `tokens`. Never under an epoch."""
        affordable = round(tokens / (self.batch_size * mean_width))
        return max(min(max(epochs * batches_per_epoch, min_batches), affordable), batches_per_epoch)

    def planned_steps(self, batches_per_epoch: int, default_batches: int) -> int:
        if self.epochs is None:
            return self.steps or math.ceil(default_batches / self.accumulation_steps)
        steps = self.epochs * batches_per_epoch / self.accumulation_steps
        if steps > MAX_STEPS:
            raise UsageError(f"--epochs={self.epochs:g}: that is more than the limit of {MAX_STEPS:,} steps")
        return max(1, round(steps))

    def with_defaults(
        self, steps: int, learning_rate: float, validations: int = 10, batches_per_epoch: int = 1
    ) -> Self:
        """Fills in whatever was left open, for a run of `steps` steps."""
        config = dataclasses.replace(self, **WITH_OPTAX) if self.uses_optax else self
        config = (
            config.only_with("schedule", ("step", "plateau"), "decay_factor")
            .only_with("schedule", ("step",), "decay_every", "decay_after")
            .only_with("schedule", ("plateau",), "plateau_patience")
            .only_with("schedule", ("wsd",), "decay_fraction")
            .only_with("averaging", ("tail",), "average_start")
            .only_with("averaging", ("nonmonotone",), "average_patience")
            .only_with("averaging", ("ema",), "ema_decay")
        )
        if self.warmup_steps is not None and self.warmup_steps >= steps:
            _log.warning("The run ends within its --warmup_steps, before the learning rate reaches its peak.")
        if config.average_start is not None and config.average_start >= steps:
            _log.warning("The run ends before its --average_start, so no weights are averaged.")
        epoch = max(1, round(batches_per_epoch / self.accumulation_steps))
        eval_every = math.ceil(steps / validations)
        defaults = {
            "learning_rate": learning_rate,
            "warmup_steps": steps // 20 if self.schedule in ("cosine", "linear") else 0,
            "decay_every": epoch if self.schedule == "step" else None,
            "average_start": steps * 3 // 4 if self.averaging == "tail" else None,
            "weight_decay": 0.0 if self.optimizer == "sgd" else 0.1,
            "eval_every": min(eval_every, max(epoch, 100)) if self.adapts_to_validation else eval_every,
            "checkpoint_every": min(math.ceil(steps / 10), 1000),
            "log_every": min(math.ceil(steps / 100), 100),
        }
        if self.schedule == "wsd":  # Up to its decay, a run must be the start of any longer one.
            defaults |= {
                "warmup_steps": _WSD_WARMUP_STEPS,
                "average_start": self.decay_start(steps) if self.averaging == "tail" else None,
                "eval_every": min(max(epoch, 100), 5000),
                "log_every": None,
            }
        return dataclasses.replace(config.or_else(**defaults), steps=steps, epochs=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentTrainingConfig(TrainingConfig, RecurrentConfig):
    """With --cell, --hidden_size and the other flags of a stack of recurrent layers."""

    def with_defaults(
        self, steps: int, learning_rate: float, validations: int = 10, batches_per_epoch: int = 1
    ) -> Self:
        config = super().with_defaults(steps, learning_rate, validations, batches_per_epoch)
        return config.only_with("block", (True,), "mlp_expansion")
