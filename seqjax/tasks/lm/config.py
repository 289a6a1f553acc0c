"""The settings of a language-model run, their model, and the defaults that are chosen from the text."""

import dataclasses
import logging
import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from seqjax.cells.base import Params
from seqjax.data.datasets.corpora import CORPORA
from seqjax.data.text.documents import ENDS
from seqjax.data.text.tokenizer import DEFAULT_VOCAB_SIZES
from seqjax.data.text.vocabulary import check_vocab_size
from seqjax.errors import UsageError
from seqjax.interop.linen import has_recurrent_weights
from seqjax.layers import Bidirectional
from seqjax.models.backbones import FeedForwardBackbone, RecurrentBackbone
from seqjax.models.config import CELL_SETTINGS, MAX_WIDTH, RecurrentConfig, is_modern
from seqjax.models.language_model import LanguageModel
from seqjax.models.regularizers import Regularizers
from seqjax.settings import Section, setting
from seqjax.tasks.base import SPLITS, DataConfig, data_setting, dataset_setting

COMMAND = "train_lm"

_log = logging.getLogger(__name__)

_MAX_BATCH_TOKENS = 2**24
_DEFAULT_STEPS = 2000
_DEFAULT_EPOCH_LIMIT = 20
_MIN_DEFAULT_STEPS = 100
_UNIFORM_TABLE_SCALE = 0.1


def _rate(default: float | None, help: str) -> Any:
    return setting(default, help, at_least=0, below=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(RecurrentConfig):
    model: str = setting(
        "rnn",
        "An RNN, a feed-forward network, or an n-gram model with Kneser-Ney smoothing.",
        choices=("rnn", "feedforward", "ngram"),
        section=Section.MODEL,
    )
    objective: str = setting(
        "causal",
        "Causal (next-token) language modelling, or masked language modelling with bidirectional layers.",
        choices=("causal", "masked"),
    )
    order: int = setting(
        5,
        "The n-gram order: an ngram or feedforward model has a context of n - 1 tokens.",
        at_least=1,
        at_most=64,
    )
    embedding_size: int = setting(64, "Dimension of the token embeddings.", at_least=1, at_most=MAX_WIDTH)
    tie_output: bool = setting(False, "Weight tying: use the embedding matrix as the output layer too.")
    init: str = setting(
        "orthogonal",
        "Weight initialisation. uniform is within 0.1 for the embedding and output matrices, and 1 / "
        "sqrt(units) for classic cells. Blocks and modern layers keep their own.",
        choices=("orthogonal", "uniform"),
    )
    init_scale: float | None = setting(
        None, "With --init=uniform, one bound for every weight and bias.", above=0, at_most=100
    )
    softmax_samples: int = setting(
        0,
        "Sampled softmax: train against the batch's own tokens and this many random negatives; 0 for the "
        "full softmax. Scores are always exact.",
        at_least=0,
        section=Section.LOSS,
    )

    dropout: float | None = _rate(
        None, "Dropout before, between and after the layers. Default: more as the model outweighs the text."
    )
    input_dropout: float | None = _rate(None, "Dropout before the layers, in place of --dropout.")
    hidden_dropout: float | None = _rate(None, "Dropout between the layers, in place of --dropout.")
    output_dropout: float | None = _rate(None, "Dropout after the layers, in place of --dropout.")
    locked_dropout: bool = setting(
        False,
        "Variational (locked) dropout: input, hidden and output dropout use one mask for all steps of a "
        "window.",
    )
    embedding_dropout: float = _rate(
        0.0, "Embedding dropout: the probability that a batch drops a word's whole embedding."
    )
    weight_dropout: float = _rate(
        0.0,
        "DropConnect on the hidden-to-hidden weights (AWD-LSTM's weight drop), with one mask for each batch.",
    )
    activation_penalty: float = setting(
        0.0,
        "Activation regularisation (AR, alpha): the weight in the loss of the last layer's mean squared "
        "output.",
        at_least=0,
    )
    temporal_penalty: float = setting(
        0.0,
        "Temporal activation regularisation (TAR, beta): the weight of that output's mean squared change "
        "between steps.",
        at_least=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective == "masked" and self.model != "rnn":
            raise UsageError(f"--objective=masked needs --model=rnn, and not --model={self.model}")
        if self.model == "feedforward" and self.order < 2:
            raise UsageError(f"--order={self.order}: --model=feedforward needs at least 2")

    def check_layers(self) -> None:
        super().check_layers()
        if self.objective == "causal":
            self.check_causal("a causal language model")
        if self.weight_dropout and not any(
            has_recurrent_weights(layer, self.embedding_size) for layer in self.make_cells()
        ):
            raise UsageError("--weight_dropout needs recurrent weights, and no layer has any named w_hidden")

    def regularizers(self) -> Regularizers:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Regularizers)}
        values |= {name: self.dropout or 0.0 for name, value in values.items() if value is None}
        return Regularizers(**values)

    def make_model(self, vocab_size: int) -> LanguageModel:
        masked = self.objective == "masked"
        backbone: RecurrentBackbone | FeedForwardBackbone
        if self.model == "feedforward":
            backbone = FeedForwardBackbone(self.order - 1, self.hidden_sizes())
        else:
            layers = [Bidirectional(cell) if masked else cell for cell in self.make_cells()]
            backbone = RecurrentBackbone(self.make_stack(layers), self.implementation)
        return LanguageModel(
            vocab_size,
            self.embedding_size,
            backbone,
            tie_output=self.tie_output,
            has_mask_token=masked,
            regularizers=self.regularizers(),
            softmax_samples=self.softmax_samples,
            implementation=self.implementation,
            dtype=self.dtype,
        )

    def init_params(self, model: LanguageModel, key: jax.Array) -> Params:
        params = model.init_params(key)
        if self.init != "uniform":
            return params
        leaves, structure = jax.tree.flatten_with_path(params)
        # Their decays and gates start where the recurrence is stable and remembers.
        kept = [f"recurrent_{index}" for index, layer in enumerate(self.make_cells()) if is_modern(layer)]
        bounds = [self.init_scale or self._uniform_bound(path[:2]) for path, _ in leaves]
        drawn = [
            leaf
            if jax.tree_util.keystr(path[-1:], simple=True).endswith("gain")
            or (path[0].key == "reader" and path[1].key in kept)
            else jax.random.uniform(jax.random.fold_in(key, index), leaf.shape, jnp.float32, -bound, bound)
            for index, ((path, leaf), bound) in enumerate(zip(leaves, bounds, strict=True))
        ]
        return jax.tree.unflatten(structure, drawn)

    def _uniform_bound(self, path: Any) -> float:
        """As in the code of Merity, Keskar and Socher (2018), which keeps PyTorch's rule for the layers."""
        if path[0].key == "reader":
            sizes = {str(index): size for index, size in enumerate(self.hidden_sizes())}
            return sizes.get(path[1].key.rpartition("_")[2], self.hidden_size) ** -0.5
        return 0.0 if path[0].key == "output_bias" else _UNIFORM_TABLE_SCALE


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
    documents: str | None = setting(
        None,
        "Reset the state between documents, which are files (or the items of a list in memory), lines, or "
        "paragraphs between empty lines. Default: as in any --init_from, or else the text is one stream.",
        choices=tuple(ENDS),
        excludes=("document_separator",),
    )
    document_separator: str | None = setting(
        None,
        "Reset the state after each occurrence of this text, such as <|endoftext|>.",
        excludes=("documents",),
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
    time_generation: bool = setting(
        False,
        "After training, measure the tokens a second that generate draws, for report to show.",
        defines_result=False,
        section=Section.VALIDATION,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_vocab_size(self.tokenizer, self.vocab_size)
        if self.document_separator == "":
            raise UsageError("--document_separator is empty; expected the text that ends each document")
        if self.has_documents and (self.model == "ngram" or self.objective == "masked"):
            raise UsageError(
                f"--{'documents' if self.documents else 'document_separator'} resets the state of a causal "
                f"network, and {'--model=ngram' if self.model == 'ngram' else '--objective=masked'} is none"
            )
        if self.batch_size * self.sequence_length > _MAX_BATCH_TOKENS:
            raise UsageError(
                f"--batch_size={self.batch_size} times --sequence_length={self.sequence_length} "
                f"is more than the limit of {_MAX_BATCH_TOKENS:,} tokens in a step"
            )

    @property
    def attention_window(self) -> int:
        """A longer one learns more slowly, since no gradient reaches the keys of earlier windows."""
        return self.sequence_length

    @property
    def has_documents(self) -> bool:
        return bool(self.documents or self.document_separator)

    def with_text_defaults(self, is_in_memory: bool = False) -> Self:
        """Fills in what must be known to read and tokenise the text."""
        config = self._without_unused_settings()
        config = config if config.train or is_in_memory else config.or_else(dataset="python_docs")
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
        if self.init == "uniform" and self.has_modern_layers:
            _log.info("--init=uniform leaves blocks and modern layers with their own initialisation.")
        config = self.or_else(dropout=dropout)
        return config.with_defaults(steps, self._default_learning_rate(), validations, steps_per_epoch)

    def _without_unused_settings(self) -> Self:
        counted = (
            *SPLITS,
            "dataset",
            "encoding",
            "tokenizer",
            "vocab_size",
            "model",
            "order",
            "platform",
            "seed",
        )
        neural = [item.name for item in self.declarations() if item.name not in counted]
        return (
            self.only_with("model", ("rnn", "feedforward"), *neural)
            .only_with("model", ("rnn",), *CELL_SETTINGS, "weight_dropout")
            .only_with("model", ("feedforward", "ngram"), "order")
            .only_with("num_layers", range(2, self.num_layers + 1), "hidden_dropout")
            .only_with("objective", ("masked",), "mask_rate")
            .only_with("objective", ("causal",), "time_generation")
            .only_with("init", ("uniform",), "init_scale")
        )

    def _default_learning_rate(self) -> float:
        cell = "elman" if self.model != "rnn" else "modern" if self.has_modern_layers else self.cell
        if self.optimizer == "sgd":
            return 0.1 if cell in ("elman", "modern") else 1.0
        # Adam moves every weight by about the rate, so a wider layer's outputs move further.
        width = 128 if cell == "modern" else 256
        rate = {"elman": 0.003, "lstm": 0.01}.get(cell, 0.006) * min(1, width / self.hidden_size)
        return float(f"{rate:.2g}")
