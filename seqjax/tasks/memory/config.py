"""The settings of a run on a memory problem."""

import dataclasses
from typing import Self

from seqjax.data.datasets.memory_problems import PROBLEMS
from seqjax.data.datasets.problem import Problem
from seqjax.errors import UsageError
from seqjax.layers import Attention
from seqjax.models.config import MAX_WIDTH
from seqjax.models.named_cells import holds_layers
from seqjax.settings import Default, Section, setting
from seqjax.tasks.memory.defaults import DEFAULTS
from seqjax.training.config import RecurrentTrainingConfig

COMMAND = "train_memory"
_SIZES = ("min_length", "pairs", "tokens_to_copy", "vocab_size", "modulus")
PROBLEM_SETTINGS = ("dataset", "length", "test_length", *_SIZES)

_MAX_LENGTH, _MAX_TOKENS = 100_000, 2**20
_ADDING = DEFAULTS["adding"]
_FOLLOWS = "The default follows --dataset."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RecurrentTrainingConfig):
    dataset: str = setting(
        "adding",
        "The synthetic task. Every batch is newly drawn.",
        choices=tuple(PROBLEMS),
        section=Section.DATA,
    )
    length: int = setting(
        Default(_ADDING.length),
        "The length of the training sequences: copying's delay, selective_copying's steps before its cues, "
        f"and the longest for parity and modular_arithmetic. {_FOLLOWS}",
        at_least=2,
        at_most=_MAX_LENGTH,
    )
    test_length: int | None = setting(
        None,
        "Length generalisation: the --length of the test split. For parity and modular_arithmetic it has "
        f"all lengths above --length up to this. Default: {DEFAULTS['parity'].test_length} for those two, "
        "or else --length.",
        at_least=2,
        at_most=_MAX_LENGTH,
    )
    min_length: int = setting(
        1,
        "The shortest training rows of parity and modular_arithmetic. Without very short ones, learning "
        "starts much later.",
        at_least=1,
    )
    pairs: int = setting(4, "The key-value pairs of mqar.", at_least=1, at_most=4096)
    tokens_to_copy: int = setting(4, "The tokens that selective_copying recalls.", at_least=1, at_most=4096)
    vocab_size: int | None = setting(
        None,
        f"The vocabulary's size. Default: {DEFAULTS['mqar'].vocab_size} for mqar, or 8 a pair if that "
        f"is more (published: 8192), and {DEFAULTS['selective_copying'].vocab_size} for selective_copying.",
        at_least=4,
        at_most=_MAX_TOKENS,
    )
    modulus: int = setting(
        3, "The modulus of modular_arithmetic (published: 5).", at_least=2, at_most=_MAX_TOKENS
    )
    hidden_size: int = setting(
        Default(_ADDING.hidden_size),
        f"Units in each recurrent layer, and in any embedding. {_FOLLOWS}",
        at_least=1,
        at_most=MAX_WIDTH,
    )
    batch_size: int = setting(
        Default(_ADDING.batch_size), f"Sequences in each batch. {_FOLLOWS}", at_least=1, at_most=2**20
    )
    dropout: float = setting(0.0, "Dropout between the layers.", at_least=0, below=1, section=Section.LOSS)
    weight_decay: float | None = setting(None, f"Decoupled weight decay on matrices. {_FOLLOWS}", at_least=0)

    def __post_init__(self) -> None:
        left = [n for n in ("length", "hidden_size", "batch_size") if isinstance(getattr(self, n), Default)]
        defaults = DEFAULTS.get(str(self.dataset), _ADDING)
        # These two set the width, and would take any but the declared one for a given one.
        if "hidden_size" in left and (self.parameters or holds_layers(self.cell)):
            left.remove("hidden_size")
            object.__setattr__(self, "hidden_size", _ADDING.hidden_size)
        for name in left:
            object.__setattr__(self, name, getattr(defaults, name))
        super().__post_init__()
        for name in left:
            object.__setattr__(self, name, Default(getattr(self, name)))
        if self.longest < self.length:
            raise UsageError(f"--test_length={self.test_length}: expected at least --length={self.length}")
        self.problem.check_length(self.length)
        self.check_batch(self.longest)

    @property
    def problem(self) -> Problem:
        kind = PROBLEMS[self.dataset]
        sizes = {field.name: getattr(self, field.name) for field in dataclasses.fields(kind)}
        if sizes.get("vocab_size", 0) is None:
            sizes["vocab_size"] = max(DEFAULTS[self.dataset].vocab_size or 0, 8 * sizes.get("pairs", 0))
        return kind(**sizes)

    @property
    def longest(self) -> int:
        """The length of the test split."""
        return self.test_length or max(self.length, DEFAULTS[self.dataset].test_length or 0)

    @property
    def attention_window(self) -> int:
        """All of any sequence, and the start token."""
        return self.steps_at(self.longest) + 1

    def attention_layers(self) -> list[Attention]:
        return [layer for layer in self.make_pattern() if isinstance(layer, Attention)]

    def steps_at(self, length: int) -> int:
        return length + self.problem.extra_steps

    def with_sizes(self) -> Self:
        """With those of its own problem filled in, and without those of others."""
        own, config = dataclasses.asdict(self.problem), self
        for name in _SIZES:
            config = config.only_with("dataset", [self.dataset] * (name in own), name)
        test_length = self.longest if DEFAULTS[self.dataset].test_length else None
        return config.or_else(**own, test_length=test_length)

    def with_training_defaults(self, steps_per_epoch: int | None) -> Self:
        if self.epochs is not None and not steps_per_epoch:
            raise UsageError("--epochs: the data is drawn without end, so give --steps")
        defaults, epoch = DEFAULTS[self.dataset], steps_per_epoch or 1
        # At a higher rate, attention hardly fits even the shortest rows.
        gentle = self.cell == "elman" or self.attention_layers()
        rate = 0.1 if self.optimizer == "sgd" else 0.003 if gentle else defaults.learning_rate
        config = self.only_with("num_layers", range(2, self.num_layers + 1), "dropout")
        config = config.or_else(weight_decay=0.0 if self.optimizer == "sgd" else defaults.weight_decay)
        return config.with_defaults(self.planned_steps(epoch, defaults.steps), rate, batches_per_epoch=epoch)
