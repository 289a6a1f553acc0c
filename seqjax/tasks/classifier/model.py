"""The model that a run's settings and preprocessor describe."""

import jax
import numpy as np

from seqjax.cells.base import Cell, Params
from seqjax.cells.lookup import Lookup
from seqjax.data.batching import Ragged
from seqjax.layers import Bidirectional, Stack
from seqjax.models.classifier import Classifier
from seqjax.tasks.classifier.config import Config
from seqjax.tasks.classifier.preprocessor import Examples, Preprocessor


def make_model(config: Config, preprocessor: Preprocessor) -> Classifier:
    assert config.pooling and config.dropout is not None and config.word_dropout is not None
    table_size = 0 if preprocessor.table_rows is None else int(preprocessor.table_rows.max()) + 1
    embedding_size = (
        config.embedding_size if preprocessor.pretrained is None else preprocessor.pretrained.shape[1]
    )
    stack, hidden_sizes = None, config.hidden_sizes() if config.model == "mlp" else ()
    if config.model == "rnn":
        first, *others = config.make_cells()
        # Other cells' input weights are their own affair, so they get the one-hot vectors.
        looks_up = config.one_hot and config.has_standard_cell
        cells = [Lookup(first, table_size) if looks_up else first, *others]  # type: ignore[arg-type]
        stack = make_stack(config, cells)
        # A hidden layer lets the other columns change what the sequence means.
        hidden_sizes = (config.hidden_size,) if config.numeric_columns or config.category_columns else ()
    return Classifier(
        classes=len(preprocessor.labels),
        pooling=config.pooling,
        stack=stack,
        hidden_sizes=hidden_sizes,
        activation=config.activation,
        table_size=table_size,
        embedding_size=None if config.one_hot else embedding_size,
        category_counts=tuple(map(len, preprocessor.categories.values())),
        ngram_count=len(preprocessor.ngrams.keys) if preprocessor.ngrams else 0,
        reads_text=preprocessor.tokenizer is not None,
        dropout=config.dropout,
        word_dropout=config.word_dropout,
        implementation=config.implementation,
        dtype=config.dtype,
    )


def make_stack(config: Config, cells: list[Cell]) -> Stack:
    layers = [Bidirectional(cell) if config.bidirectional else cell for cell in cells]
    return config.make_stack(layers, config.dropout or 0.0)


def init_params(model: Classifier, preprocessor: Preprocessor, key: jax.Array) -> Params:
    steps = (
        np.zeros(0, np.int32)
        if preprocessor.step_scale is None
        else np.zeros((0, len(preprocessor.step_scale.mean)), "f")
    )
    numbers = (
        np.zeros((1, 2 * len(preprocessor.numeric_columns)), np.float32)
        if preprocessor.numeric_columns
        else None
    )
    empty_row = Examples(
        Ragged(steps, [0]), numbers, np.zeros((1, len(preprocessor.categories)), np.int32), None, 0
    )
    width = preprocessor.max_length if model.pooling == "concat" else 1
    return model.init(key, preprocessor.inputs(empty_row, np.zeros(1, int), width))["params"]
