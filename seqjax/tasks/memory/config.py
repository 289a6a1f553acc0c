"""The settings of a run on a memory problem, and the data and model that they describe."""

import dataclasses
from typing import Self

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.models.config import MAX_WIDTH, RecurrentConfig
from seqjax.models.recall import Recall
from seqjax.settings import Section, setting
from seqjax.tasks.memory.problems import PROBLEMS, Examples, Problem
from seqjax.training.config import TrainingConfig

COMMAND = "train_memory"
HELD_OUT_ROWS = 512

_DEFAULT_STEPS = 4000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(TrainingConfig, RecurrentConfig):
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
        if self.epochs is not None:
            raise UsageError("--epochs: the data is drawn without end, so give --steps")
        self.check_batch(self.length)

    @property
    def problem(self) -> Problem:
        return PROBLEMS[self.dataset]

    def with_training_defaults(self) -> Self:
        rate = 0.1 if self.optimizer == "sgd" else 0.003 if self.cell == "elman" else 0.01
        config = self.only_with("num_layers", range(2, self.num_layers + 1), "dropout")
        return config.with_defaults(self.planned_steps(1, _DEFAULT_STEPS), rate)

    def training_examples(self, index: int) -> Examples:
        return self.problem.draw(np.random.default_rng([0, self.seed, index]), self.batch_size, self.length)

    def held_out_examples(self, split: str) -> Examples:
        """The same for every seed."""
        rng = np.random.default_rng({"valid": 1, "test": 2}[split])
        return self.problem.draw(rng, HELD_OUT_ROWS, self.length)

    def make_model(self) -> Recall:
        stack = self.make_stack(self.make_cells(), self.dropout)
        return Recall(
            stack, self.problem.answers, self.problem.classes or 1, self.implementation, dtype=self.dtype
        )

    def init_params(self, key: jax.Array) -> Params:
        inputs = np.zeros((1, self.problem.answers, self.problem.features), np.float32)
        return self.make_model().init(key, inputs)["params"]
