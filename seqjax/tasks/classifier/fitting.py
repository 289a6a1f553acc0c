"""Fitting a preprocessor to the training rows."""

import dataclasses
import hashlib
import logging
from typing import TypeAlias

import numpy as np
import pandas as pd

from seqjax.data.io.vectors import COMMON_WORDS, read_vectors, scaled
from seqjax.data.label_scale import LabelScale
from seqjax.data.labelled import LabelledRows
from seqjax.data.standardiser import Standardiser
from seqjax.data.text.row_tokenizer import RowTokenizer
from seqjax.data.text.tfidf import TfidfNgrams
from seqjax.data.text.token_table import read_token_table
from seqjax.errors import UsageError
from seqjax.tasks.classifier.config import Config
from seqjax.tasks.classifier.preprocessor import (
    Examples,
    Preprocessor,
    check_sequences,
    feature_count,
    numbers_of,
)
from seqjax.training.splits import Source

_log = logging.getLogger(__name__)

# Every step updates every weight, so these bound a step's cost.
_MAX_TABLE_ROWS = 30_000
_MAX_NGRAM_WEIGHTS = 2**22
_MAX_NGRAMS = 2**18
_MAX_CATEGORIES = 10_000

Vocabulary: TypeAlias = tuple[RowTokenizer, np.ndarray | None]  # with any pretrained vectors


def fit_preprocessor(
    rows: LabelledRows, labels: tuple[str, ...], config: Config, ready: Vocabulary | None
) -> tuple[Preprocessor, Examples]:
    """The preprocessor, and the training rows encoded. Unless one is `ready`, it makes a vocabulary."""
    frame, label_counts = rows.frame, rows.frame["label"].value_counts()
    labels = tuple(label for label in labels if label in label_counts)
    check_sequences(frame, features := feature_count(frame["sequence"].iloc[0]))
    preprocessor = Preprocessor(
        labels,
        label_counts[list(labels)].to_numpy(),
        config.longest_row,
        truncates=config.max_length is not None,
        label_scale=LabelScale.fit(frame["label"].to_numpy(), rows.name) if config.regression else None,
        numeric_columns=config.numeric_columns,
        number_scale=Standardiser.fit(numbers_of(frame, config.numeric_columns))
        if config.numeric_columns
        else None,
        categories={name: _common_values(frame[f"category:{name}"]) for name in config.category_columns},
    )
    if features is not None:
        steps = np.concatenate([row[: config.longest_row] for row in frame["sequence"]])
        preprocessor = dataclasses.replace(preprocessor, step_scale=Standardiser.fit(steps))
        return preprocessor, preprocessor.encode(frame)

    tokenizer, pretrained = ready or _vocabulary(frame["sequence"].tolist(), config)
    preprocessor = dataclasses.replace(preprocessor, tokenizer=tokenizer)
    examples = preprocessor.encode(frame)
    check_for_tokens(examples.sequences.lengths, frame, config)
    counts = np.zeros(len(tokenizer.tokens()), np.int64)
    np.add.at(counts, examples.sequences.values, 1)
    if config.init_from and config.tokenizer != "bpe":
        share = counts[0] / max(1, counts.sum())
        _log.info(f"{share:.1%} of the training tokens are unknown to {config.init_from}.")
    # Layers from a language model have to make up for the scaling, and only the standard cells can.
    if pretrained is not None and (config.has_standard_cell or not config.init_from):
        pretrained = _standardised(pretrained, counts, config)
    max_ngrams = min(_MAX_NGRAMS, _MAX_NGRAM_WEIGHTS // max(1, len(labels)))
    return dataclasses.replace(
        preprocessor,
        table_rows=None if config.freeze_embeddings else _table_rows(counts),
        pretrained=pretrained,
        ngrams=TfidfNgrams.fit(examples.sequences, config.ngrams, max_ngrams) if config.ngrams else None,
    ), examples


def check_for_tokens(lengths: np.ndarray, frame: pd.DataFrame, config: Config) -> None:
    if not (lengths.any() or config.numeric_columns or config.category_columns):
        raise UsageError(
            f"no training text in {frame['file'].iloc[0]} gives a single token. Check --text_column"
        )


def pretrained_source(preprocessor: Preprocessor, config: Config) -> dict[str, Source]:
    """Lets a resume compare pretrained vectors by content, as it does the rows."""
    flag = "vectors" if config.vectors else "hub_model"
    if preprocessor.pretrained is None or not getattr(config, flag):
        return {}
    assert preprocessor.tokenizer
    digest = hashlib.sha256("\n".join(preprocessor.tokenizer.tokens()).encode())
    digest.update(preprocessor.pretrained.tobytes())
    return {flag: Source(getattr(config, flag), digest.hexdigest(), {})}


def _vocabulary(texts: list[str], config: Config) -> Vocabulary:
    if config.hub_model:
        return read_token_table(config.hub_model, config.longest_row)
    assert config.tokenizer and config.vocab_size
    tokenizer = RowTokenizer.train(
        config.tokenizer,
        texts,
        max_size=config.vocab_size,
        max_length=config.longest_row,
        lowercase=config.lowercase,
        kmer_size=config.kmer_size,
    )
    if not config.vectors:
        return tokenizer, None
    seen = set(tokenizer.tokens()[1:])
    words, vectors = read_vectors(
        config.vectors, limit=COMMON_WORDS, wanted=seen, normalize=tokenizer.normalize
    )
    _log.info(
        f"{len(seen.intersection(words)):,} of the {len(seen):,} training words have a pretrained vector."
    )
    tokenizer.add_words(words)
    ids = pd.Index(tokenizer.tokens()).get_indexer(words)
    table = np.zeros((tokenizer.backend.get_vocab_size(), vectors.shape[1]), np.float32)
    table[ids] = vectors
    return tokenizer, table


def _standardised(table: np.ndarray, counts: np.ndarray, config: Config) -> np.ndarray:
    used = table[(counts > 0) & table.any(axis=1)]
    if not len(used):
        source = config.vectors or config.hub_model or config.init_from
        raise UsageError(f"{source} has a vector for no token of the training rows")
    return scaled(table, used)


def _table_rows(counts: np.ndarray) -> np.ndarray:
    """Tokens that occur only once share a row, which trains the unknown token's embedding."""
    # In a handful of rows, every token counts.
    min_count = 2 if counts.sum() > 1000 else 1
    frequent = np.argsort(-counts, kind="stable")[
        : min(_MAX_TABLE_ROWS, np.count_nonzero(counts >= min_count))
    ]
    rows = np.zeros(len(counts), np.int32)
    rows[frequent] = np.arange(1, len(frequent) + 1)
    return rows


def _common_values(cells: pd.Series) -> list[str]:
    return sorted(cells.value_counts().index[:_MAX_CATEGORIES])
