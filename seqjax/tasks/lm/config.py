"""The settings of a language-model run, and the defaults that are chosen from the text."""

import dataclasses
import math
from typing import Self

from seqjax.data.datasets.corpora import CORPORA
from seqjax.data.text.tokenizer import DEFAULT_VOCAB_SIZES
from seqjax.data.text.vocabulary import check_vocab_size
from seqjax.errors import UsageError
from seqjax.settings import Section, setting
from seqjax.tasks.base import DataConfig, data_setting, dataset_setting
from seqjax.tasks.lm.model import ModelConfig

COMMAND = "train_lm"

_MAX_BATCH_TOKENS = 2**24
_DEFAULT_STEPS = 2000
_DEFAULT_EPOCH_LIMIT = 20
_MIN_DEFAULT_STEPS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(DataConfig, ModelConfig):
    train: tuple[str, ...] = data_setting(
        "Text to train on: files, which may be gzipped, directories or patterns, with commas between.",
        excludes=("dataset",),
    )
    valid: tuple[str, ...] = data_setting("Validation text. Default: the last tenth of the training text.")
    dataset: str | None = dataset_setting(CORPORA, "A named text, in place of --train. Default: python_docs.")
    encoding: str = setting("utf-8", "The encoding of the text files.", defines_result=False)
    tokenizer: str | None = setting(
        None,
        "Characters, words or byte-level BPE subwords. Default: char, or what is customary for --dataset.",
        choices=tuple(DEFAULT_VOCAB_SIZES),
        section=Section.TOKENS,
    )
    vocab_size: int | None = setting(
        None,
        "Maximum vocabulary size. Default: 10,000, or 2,000 for bpe.",
        at_least=2,
        at_most=10**7,
    )
    sequence_length: int = setting(
        64,
        "Truncated BPTT length: tokens in each window, which is how far gradients reach back.",
        at_least=1,
        at_most=2**20,
        section=Section.TRAINING,
    )
    shift_windows: bool = setting(
        True, "Random offset: start each epoch's windows at a random token of the text, and not at its first."
    )
    mask_rate: float = setting(
        0.15,
        "Masking rate: the fraction of tokens that --objective=masked predicts in training.",
        above=0,
        at_most=1,
        section=Section.LOSS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_vocab_size(self.tokenizer, self.vocab_size)
        if self.batch_size * self.sequence_length > _MAX_BATCH_TOKENS:
            raise UsageError(
                f"--batch_size={self.batch_size} times --sequence_length={self.sequence_length} "
                f"is more than the limit of {_MAX_BATCH_TOKENS:,} tokens in a step"
            )

    def with_text_defaults(self) -> Self:
        """Fills in what must be known to read and tokenise the text."""
        config = self._without_unused_settings()
        config = config if config.train else config.or_else(dataset="python_docs")
        config = config.or_else(
            tokenizer=CORPORA[config.dataset].settings["tokenizer"] if config.dataset else "char"
        )
        assert config.tokenizer
        return config.or_else(vocab_size=DEFAULT_VOCAB_SIZES[config.tokenizer])

    def with_training_defaults(self, parameters: int, train_tokens: int, valid_tokens: int) -> Self:
        """Fills in the rest. docs/language-models.md gives the rules."""
        tokens_per_step = self.batch_size * self.sequence_length
        steps_per_epoch = max(1, train_tokens // tokens_per_step)
        default_steps = min(_DEFAULT_STEPS, max(_MIN_DEFAULT_STEPS, _DEFAULT_EPOCH_LIMIT * steps_per_epoch))
        steps = self.planned_steps(steps_per_epoch, default_steps)
        # A large validation text is scored less often, so that scoring never outweighs training.
        validations = max(1, min(10, steps * self.accumulation_steps * tokens_per_step // valid_tokens))
        dropout = min(0.5, max(0.0, round(0.1 * math.log2(2.5 * parameters / train_tokens), 1)))
        config = self.or_else(dropout=dropout)
        return config.with_defaults(steps, self._default_learning_rate(), validations, steps_per_epoch)

    def _without_unused_settings(self) -> Self:
        counted = (
            "model",
            "order",
            "train",
            "valid",
            "test",
            "dataset",
            "encoding",
            "tokenizer",
            "vocab_size",
        )
        neural = [
            item.name for item in self.declarations() if item.name not in (*counted, "platform", "seed")
        ]
        return (
            self.only_with("model", ("rnn", "feedforward"), *neural)
            .only_with("model", ("rnn",), "cell", "cell_options", "residual", "weight_dropout")
            .only_with("model", ("feedforward", "ngram"), "order")
            .only_with("num_layers", range(2, self.num_layers + 1), "hidden_dropout")
            .only_with("objective", ("masked",), "mask_rate")
            .only_with("init", ("uniform",), "init_scale")
        )

    def _default_learning_rate(self) -> float:
        cell = self.cell if self.model == "rnn" else "elman"
        if self.optimizer == "sgd":
            return 0.1 if cell == "elman" else 1.0
        # Adam moves every weight by about the rate, so a wider layer's outputs move further.
        rate = {"elman": 0.003, "lstm": 0.01}.get(cell, 0.006) * min(1, 256 / self.hidden_size)
        return float(f"{rate:.2g}")
