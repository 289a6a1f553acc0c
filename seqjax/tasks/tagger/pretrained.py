"""Word vectors for a tagger, from a file or from a language model."""

import dataclasses
import logging

import numpy as np

from seqjax.data.vectors import COMMON_WORDS, read_vectors, scaled
from seqjax.data.word_list import WordList
from seqjax.errors import UsageError
from seqjax.models.config import SHAPES_THE_LAYERS
from seqjax.models.language_model import LanguageModel
from seqjax.tasks import lm
from seqjax.tasks.tagger.config import Config
from seqjax.tasks.tagger.encoder import Encoder

_log = logging.getLogger(__name__)


def adopt_settings(config: Config, source: lm.TrainedModel) -> Config:
    if not isinstance(source.model, LanguageModel):
        raise UsageError(f"--init_from={config.init_from}: an n-gram model has no weights to give")
    if source.config.tokenizer == "char":
        raise UsageError(
            f"--init_from={config.init_from} reads characters, and a tagger's layers read words. "
            "Train the language model with --tokenizer=word or bpe"
        )
    values: dict[str, object] = {"vectors": None}
    if gives_layers(source):
        values |= {name: getattr(source.config, name) for name in SHAPES_THE_LAYERS}
        values |= {"bidirectional": True} if source.config.objective == "masked" else {}
    return config.inheriting(str(config.init_from), values)


def gives_layers(source: lm.TrainedModel) -> bool:
    """Only the standard cells can take in a tagger's further features."""
    return source.config.model == "rnn" and source.config.has_standard_cell


def from_file(encoder: Encoder, path: str, seen: set[str]) -> Encoder:
    words, vectors = read_vectors(path, most=COMMON_WORDS, wanted=seen | set(map(str.lower, seen)))
    encoder, used = _with_vectors(encoder, words, vectors, seen, path)
    assert encoder.vectors is not None
    return dataclasses.replace(encoder, vectors=scaled(encoder.vectors, encoder.vectors[used]))


def from_language_model(encoder: Encoder, source: lm.TrainedModel, seen: set[str], name: str) -> Encoder:
    """With subwords, a word's vector is the mean of theirs."""
    words, vectors = source.token_vectors()
    if source.config.tokenizer == "bpe":
        whole = (text[1:] for text in map(source.tokenizer.spell, range(len(words))) if text[:1] == " ")
        words = sorted(seen.union(whole))
        pieces = source.tokenizer.encode_each([f" {word}" for word in words])
        vectors = np.stack([vectors[ids].mean(0) for ids in pieces])
    return _with_vectors(encoder, words, vectors, seen, name)[0]


def _with_vectors(
    encoder: Encoder, words: list[str], vectors: np.ndarray, seen: set[str], name: str
) -> tuple[Encoder, list[int]]:
    """Also returns the rows that the training words use."""
    listed = WordList(words)
    table = np.zeros((len(listed), vectors.shape[1]), np.float32)
    table[[listed.ids[word] for word in words]] = vectors
    encoder = dataclasses.replace(encoder, vector_words=listed, vectors=table)
    used = sorted(filter(None, map(encoder.vector_row, seen)))
    if not table[used].any():
        raise UsageError(f"{name} has a vector for no word of the training sentences")
    _log.info(f"{len(used):,} of the {len(seen):,} training words have a pretrained vector.")
    return encoder, used
