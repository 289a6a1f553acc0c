"""Starting a classifier from a language model's tokeniser, embedding and recurrent layers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.row_tokenizer import RowTokenizer
from seqjax.errors import UsageError
from seqjax.layers import Directions
from seqjax.models.config import SHAPES_THE_LAYERS
from seqjax.models.language_model import LanguageModel
from seqjax.models.readers import RecurrentReader
from seqjax.tasks import lm
from seqjax.tasks.classifier.config import Config
from seqjax.tasks.classifier.encoder import Encoder
from seqjax.tasks.lm.stored import TOKENIZER_FILE
from seqjax.training.run_directory import RunDirectory

_SHAPES_THE_EMBEDDING = ("tokenizer", "vocab_size", "embedding_size")


def adopt_settings(config: Config, source: lm.TrainedModel) -> Config:
    if not isinstance(source.model, LanguageModel):
        raise UsageError(f"--init_from={config.init_from}: an n-gram model has no weights to give")
    values = {name: getattr(source.config, name) for name in _SHAPES_THE_EMBEDDING}
    values |= {"lowercase": False, "one_hot": False, "vectors": None, "hub_model": None}
    if config.model == source.config.model == "rnn":
        values |= {name: getattr(source.config, name) for name in SHAPES_THE_LAYERS}
        values |= {"bidirectional": True} if source.config.objective == "masked" else {}
    return config.inheriting(str(config.init_from), values)


def vocabulary(config: Config, source: lm.TrainedModel) -> tuple[RowTokenizer, np.ndarray]:
    assert config.init_from and config.max_length
    path = RunDirectory(config.init_from).path / TOKENIZER_FILE
    return RowTokenizer.load(path, config.max_length), source.token_vectors()[1]


def with_layers(params: Params, encoder: Encoder, source: lm.TrainedModel) -> Params:
    """Fresh `params`, but for the recurrent layers, which then compute what the language model's do.

    A direction that the language model lacks stays fresh, and the layers above ignore it at first.
    """
    assert isinstance(source.model, LanguageModel) and encoder.pretrained is not None
    if "recurrent" not in params or not isinstance(source.model.reader, RecurrentReader):
        return params
    # The encoder has scaled the embedding.
    scale = np.abs(source.token_vectors()[1]).max() / np.abs(encoder.pretrained).max()
    pairs = zip(
        params["recurrent"]["weights"], source.model.reader.weights(source.params["reader"]), strict=True
    )
    take = _adapted if source.config.has_standard_cell else _unchanged
    layers = [
        _taken(take, ours, theirs, 1.0 if index else scale) for index, (ours, theirs) in enumerate(pairs)
    ]
    return params | {"recurrent": {"weights": tuple(layers)}}


def _taken(take: Callable[..., Params], ours: Params, theirs: Params, input_scale: float) -> Params:
    if isinstance(theirs, Directions):
        return Directions(*(take(*pair, input_scale) for pair in zip(ours, theirs, strict=True)))
    if isinstance(ours, Directions):
        return ours._replace(forward=take(ours.forward, theirs, input_scale))
    return take(ours, theirs, input_scale)


def _unchanged(ours: Params, theirs: Params, input_scale: float) -> Params:
    if [*map(jnp.shape, jax.tree.leaves(ours))] != [*map(jnp.shape, jax.tree.leaves(theirs))]:
        raise UsageError("this cell's upper layers cannot take in a second direction. Give --nobidirectional")
    return theirs


def _adapted(ours: Params, theirs: Params, input_scale: float) -> Params:
    missing = len(ours.w_input) - len(theirs.w_input)
    return theirs._replace(w_input=jnp.pad(input_scale * theirs.w_input, [(0, missing), (0, 0)]))
