"""The settings of a classifier's run, and the defaults that are chosen from the data."""

import contextlib
import dataclasses
import math
from typing import Self

from seqjax.data import hub
from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.io.row_settings import RowSettings
from seqjax.data.text.row_tokenizer import DEFAULT_VOCAB_SIZES
from seqjax.errors import UsageError, shortened
from seqjax.models.config import DEPTH_HELP, MAX_WIDTH
from seqjax.models.feedforward import ACTIVATIONS
from seqjax.settings import Default, Section, as_flag, setting
from seqjax.tasks.base import DataConfig, data_setting, dataset_setting

COMMAND = "train_classifier"
MAX_LENGTH = 100_000
CLASS_METRICS, REGRESSION_METRICS = ("accuracy", "macro_f1"), ("mse", "rmse", "mae", "r2", "pearson")

_VALIDATIONS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(DataConfig, RowSettings):
    train: tuple[str, ...] = data_setting(
        "Labelled files, with commas between: tables, JSON Lines, Parquet, `label text` lines, .npz or .ts.",
        excludes=("dataset",),
    )
    valid: tuple[str, ...] = data_setting(
        "Validation rows. Default: about a tenth of the training rows, chosen by their content."
    )
    dataset: str | None = dataset_setting(LABELLED_SETS)

    tokenizer: str | None = setting(
        None,
        "Words, characters, BPE subwords or overlapping k-mers. Default: word, or char for texts without "
        "spaces.",
        choices=tuple(DEFAULT_VOCAB_SIZES),
        excludes=("hub_model",),
        section=Section.TOKENS,
    )
    kmer_size: int = setting(3, "The k of --tokenizer=kmer.", at_least=1, at_most=32)
    lowercase: bool = setting(True, "Ignore case. A --hub_model or a language model has its own rule.")
    vocab_size: int | None = setting(
        None,
        "Maximum vocabulary size. Default: 100,000, or 8,000 for bpe.",
        at_least=2,
        at_most=10**7,
    )
    max_length: int | None = setting(
        None,
        "Truncate longer rows to this many steps. Default: read them whole, and refuse more than "
        f"{MAX_LENGTH:,}.",
        at_least=1,
        at_most=2**20,
    )

    model: str = setting(
        "rnn",
        "An RNN, a multilayer perceptron, or logistic regression.",
        choices=("rnn", "mlp", "linear"),
        section=Section.MODEL,
    )
    hidden_size: int = setting(128, "Units in each layer and direction.", at_least=1, at_most=MAX_WIDTH)
    num_layers: int = setting(
        Default(1), f"Recurrent layers, or an mlp's hidden layers. {DEPTH_HELP}", at_least=1, at_most=64
    )
    bidirectional: bool = setting(True, "Use bidirectional layers.")
    pooling: str | None = setting(
        None,
        "Pooling over time; last and attention need rnn. Default: max for rnn, or else mean.",
        choices=("last", "mean", "max", "attention", "concat"),
    )
    activation: str = setting(
        "relu", "Activation function of the feed-forward layers.", choices=tuple(ACTIVATIONS)
    )
    ngrams: int | None = setting(
        None,
        "Ensemble the network with a linear SVM on TF-IDF n-grams up to this order. Default: 0, for none.",
        at_least=0,
        at_most=8,
    )

    embedding_size: int = setting(
        128, "Dimension of the learned embeddings.", at_least=1, at_most=MAX_WIDTH, section=Section.EMBEDDINGS
    )
    one_hot: bool = setting(
        False, "Use one-hot vectors, and no embedding.", excludes=("vectors", "hub_model")
    )
    vectors: str | None = setting(
        None,
        "Pretrained word embeddings: a GloVe or word2vec text file, in UTF-8.",
        is_path=True,
        excludes=("one_hot", "hub_model"),
        defines_result=False,
    )
    hub_model: str | None = setting(
        None,
        "Start from the tokeniser and input embeddings of this Hugging Face model, by name or folder.",
        excludes=("one_hot", "vectors", "tokenizer"),
        defines_result=False,
    )
    freeze_embeddings: bool = setting(False, "Freeze the pretrained embeddings, instead of fine-tuning them.")

    dropout: float | None = setting(
        None,
        "Dropout on embeddings and hidden layers. Default: 0.3 on words, 0.5 if pretrained, or else 0.1.",
        at_least=0,
        below=1,
        section=Section.LOSS,
    )
    word_dropout: float | None = setting(
        None,
        "Word dropout: the probability that training replaces a token with the unknown token. Default: 0.1 "
        "for words and subwords, or else 0.",
        at_least=0,
        below=1,
    )
    adversarial: float | None = setting(
        None,
        "Adversarial training (FGM) epsilon: the L2 norm of the perturbation of a row's embeddings, "
        "relative to the RMS norm of one embedding. Default: 0.08 for an rnn on words or subwords, or else "
        "0.",
        at_least=0,
        at_most=10,
    )
    label_smoothing: float = setting(
        0.1,
        "Label smoothing: the probability mass that is spread uniformly over all labels.",
        at_least=0,
        below=1,
    )
    class_weights: tuple[str, ...] = setting(
        (), "Class weights in the loss: balanced, or label=weight,... with 1 for the labels left out."
    )
    select_by: str = setting(
        "loss",
        "The validation metric for checkpoint selection and early stopping. Those from mse on are for "
        "--regression.",
        choices=("loss", *CLASS_METRICS, *REGRESSION_METRICS),
        section=Section.VALIDATION,
    )
    patience: int = setting(
        6,
        "Early stopping: stop after this many validations in a row without improvement; 0 for never.",
        at_least=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooling in ("last", "attention") and self.model != "rnn":
            raise UsageError(f"--pooling={self.pooling} needs --model=rnn; expected one of mean, max, concat")
        if self.vectors and self.tokenizer not in (None, "word", "kmer"):
            raise UsageError(f"--vectors are for whole words or k-mers, and not --tokenizer={self.tokenizer}")
        object.__setattr__(self, "hub_model", hub.located(self.hub_model))
        if self.one_hot and self.adversarial:
            raise UsageError("--adversarial perturbs embeddings, and --one_hot has none")
        if self.freeze_embeddings and not self._is_pretrained:
            raise UsageError("--freeze_embeddings needs pretrained ones: give --vectors or --hub_model")
        self.weights_by_label()

    def weights_by_label(self) -> list[tuple[str | None, float]]:
        """The items of --class_weights, with None for the label of "balanced"."""
        return [(None, 1.0) if item == "balanced" else _weighted(item) for item in self.class_weights]

    @property
    def longest_row(self) -> int:
        """In steps. A longer one is cut if --max_length is given, and otherwise refused."""
        return self.max_length or MAX_LENGTH

    def row_settings(self) -> RowSettings:
        """How this run reads files. Labels are cut as its data set's are, unless a delimiter is given."""
        delimiter = LABELLED_SETS[self.dataset].settings.get("label_delimiter") if self.dataset else None
        return RowSettings.from_stored(self.as_dict()).or_else(label_delimiter=delimiter)

    def without_unused_settings(self) -> Self:
        """Without the settings that are idle. This comes after --init_from, which may bring --regression."""
        metrics = ("loss", *(REGRESSION_METRICS if self.regression else CLASS_METRICS))
        if self.select_by not in metrics:
            cause = "is not for --regression" if self.regression else "needs --regression"
            raise UsageError(f"--select_by={self.select_by} {cause}; expected one of {', '.join(metrics)}")
        config = self.only_with("model", ["rnn"], "block")
        return config.only_with("regression", [False], "class_weights", "label_smoothing")

    def with_text_defaults(self, suitable_tokenizer: str) -> Self:
        config = self
        if not self.hub_model:
            config = self.or_else(tokenizer="word" if self.vectors else suitable_tokenizer)
            config = config.or_else(vocab_size=DEFAULT_VOCAB_SIZES[str(config.tokenizer)])
        # Dropping one letter can hide a whole motif, and a small alphabet leaves little to overfit.
        letters = config.tokenizer in ("char", "kmer")
        return config.or_else(
            ngrams=0,
            dropout=0.1 if letters else 0.5 if self._is_pretrained else 0.3,
            adversarial=0.0 if letters or self.one_hot or self.model != "rnn" else 0.08,
            word_dropout=0.0 if letters else 0.1,
        )

    def with_numeric_defaults(self, source: str) -> Self:
        for name in ("tokenizer", "one_hot", "vectors", "hub_model", "ngrams", "adversarial"):
            if value := getattr(self, name):
                raise UsageError(f"{as_flag(name, value)} is for text, and {source} holds numbers")
        return self.or_else(ngrams=0, dropout=0.1, word_dropout=0.0, adversarial=0.0)

    def with_training_defaults(self, steps_per_epoch: int, mean_width: float, valid_rows: int) -> Self:
        """Fills in the rest. docs/classification.md gives the rules."""
        batches = self.default_batches(
            steps_per_epoch, mean_width, epochs=10, min_batches=600, tokens=15_000_000
        )
        steps = self.planned_steps(steps_per_epoch, batches)
        # A large validation set is scored less often, so that scoring never outweighs training.
        validations = max(
            1, min(_VALIDATIONS, steps * self.accumulation_steps * self.batch_size // valid_rows)
        )
        config = self.or_else(checkpoint_every=min(math.ceil(steps / validations), 5000))
        return config.with_defaults(steps, self._default_learning_rate(), validations, steps_per_epoch)

    @property
    def _is_pretrained(self) -> bool:
        return bool(self.vectors or self.hub_model or self.init_from)

    def _default_learning_rate(self) -> float:
        if self.optimizer == "sgd":
            return 0.1
        # A lone layer on pooled inputs needs large weights to reach the labels, and no other scales it up.
        is_lone = self.model == "linear" and (self.one_hot or not (self.tokenizer or self.hub_model))
        if self.regression and is_lone and self.pooling != "concat":
            return 0.1
        gentle = self._is_pretrained or (
            self.model == "rnn" and (self.cell == "elman" or self.has_modern_layers)
        )
        rate = 0.003 if gentle else 0.006
        # Adam moves every weight by about the rate, so a wider layer's outputs move further.
        return float(f"{rate * min(1, 256 / self.hidden_size):.2g}")


def _weighted(item: str) -> tuple[str, float]:
    label, equals, value = (part.strip() for part in item.rpartition("="))
    if not equals:
        raise UsageError(f"--class_weights: {shortened(item)} is neither balanced nor label=weight")
    with contextlib.suppress(ValueError):
        if 0 < float(value) < 1e30:
            return label, float(value)
    raise UsageError(f"--class_weights: {shortened(item)}; expected a weight that is above 0")
