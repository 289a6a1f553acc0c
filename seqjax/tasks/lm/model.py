"""The settings that describe a language model, and the model that they describe."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.interop.linen import recurrent_weights
from seqjax.layers import Bidirectional
from seqjax.models.backbones import FeedForwardBackbone, RecurrentBackbone
from seqjax.models.config import MAX_WIDTH, RecurrentConfig
from seqjax.models.language_model import LanguageModel
from seqjax.models.regularizers import Regularizers
from seqjax.settings import Section, setting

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
        "sqrt(units) for the layers.",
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
        if self.weight_dropout:
            params = jax.eval_shape(lambda: self.make_cell().init(jax.random.key(0), self.embedding_size))
            recurrent_weights(params, "--weight_dropout")

    def make_model(self, vocab_size: int) -> LanguageModel:
        masked = self.objective == "masked"
        backbone: RecurrentBackbone | FeedForwardBackbone
        if self.model == "feedforward":
            backbone = FeedForwardBackbone(self.order - 1, self.hidden_sizes())
        else:
            layers = [Bidirectional(cell) if masked else cell for cell in self.make_cells()]
            backbone = RecurrentBackbone(self.make_stack(layers), self.implementation)
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Regularizers)}
        values |= {name: self.dropout or 0.0 for name, value in values.items() if value is None}
        return LanguageModel(
            vocab_size,
            self.embedding_size,
            backbone,
            tie_output=self.tie_output,
            has_mask_token=masked,
            regularizers=Regularizers(**values),
            softmax_samples=self.softmax_samples,
            implementation=self.implementation,
            dtype=self.dtype,
        )

    def init_params(self, model: LanguageModel, key: jax.Array) -> Params:
        params = model.init_params(key)
        if self.init != "uniform":
            return params
        leaves, structure = jax.tree.flatten_with_path(params)
        bounds = [self.init_scale or self._uniform_bound(path[:2]) for path, _ in leaves]
        drawn = [
            leaf
            if jax.tree_util.keystr(path[-1:], simple=True).endswith("gain")
            else jax.random.uniform(jax.random.fold_in(key, index), leaf.shape, jnp.float32, -bound, bound)
            for index, ((path, leaf), bound) in enumerate(zip(leaves, bounds, strict=True))
        ]
        return jax.tree.unflatten(structure, drawn)

    def _uniform_bound(self, path: Any) -> float:
        """As in the code of Merity, Keskar and Socher (2018), which keeps PyTorch's rule for the layers."""
        if path[0].key == "reader":
            return self.hidden_sizes()[int(path[1].key.rpartition("_")[2])] ** -0.5
        return 0.0 if path[0].key == "output_bias" else _UNIFORM_TABLE_SCALE
