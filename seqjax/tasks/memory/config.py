"""The settings of a run on a memory problem."""

import dataclasses
from typing import Self

from seqjax.data.datasets.memory_problems import PROBLEMS, Problem
from seqjax.errors import UsageError
from seqjax.models.config import MAX_WIDTH
from seqjax.settings import Section, setting
from seqjax.training.config import RecurrentTrainingConfig

COMMAND = "train_memory"

_DEFAULT_STEPS = 4000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RecurrentTrainingConfig):
    dataset: str = setting(
        "adding",
        "The synthetic task. Every batch is newly drawn.",
        choices=tuple(PROBLEMS),
        section=Section.DATA,
    )
    length: int = setting(
        100,
        "The adding problem's sequence length, or the copying problem's delay.",
        at_least=2,
        at_most=100_000,
    )
    hidden_size: int = setting(32, "Units in each recurrent layer.", at_least=1, at_most=MAX_WIDTH)
    dropout: float = setting(0.0, "Dropout between the layers.", at_least=0, below=1, section=Section.LOSS)
    weight_decay: float | None = setting(0.0, "Decoupled weight decay on matrices.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_batch(self.length)

    @property
    def problem(self) -> Problem:
        return PROBLEMS[self.dataset]

    def with_training_defaults(self, steps_per_epoch: int | None) -> Self:
        if self.epochs is not None and not steps_per_epoch:
            raise UsageError("--epochs: the data is drawn without end, so give --steps")
        rate = 0.1 if self.optimizer == "sgd" else 0.003 if self.cell == "elman" else 0.01
        config = self.only_with("num_layers", range(2, self.num_layers + 1), "dropout")
        epoch = steps_per_epoch or 1
        return config.with_defaults(self.planned_steps(epoch, _DEFAULT_STEPS), rate, batches_per_epoch=epoch)
