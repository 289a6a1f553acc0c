"""Word vectors for a tagger, from a file or from a language model."""

import dataclasses
import logging

import numpy as np

from seqjax.data.io.vectors import COMMON_WORDS, read_vectors, scaled
from seqjax.data.text.vocabulary import numbered
from seqjax.errors import UsageError
from seqjax.models.language_model import LanguageModel
from seqjax.tasks import lm
from seqjax.tasks.tagger.config import Config
from seqjax.tasks.tagger.preprocessor import Preprocessor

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
        values |= source.config.layer_settings()
        values |= {"bidirectional": True} if source.config.objective == "masked" else {}
    return config.inheriting(str(config.init_from), values)


def gives_layers(source: lm.TrainedModel) -> bool:
    """Only blocks and the standard cells can take in a tagger's further features."""
    return source.config.model == "rnn" and (source.config.block or source.config.has_standard_cell)


def from_file(preprocessor: Preprocessor, path: str, seen: set[str]) -> Preprocessor:
    words, vectors = read_vectors(path, limit=COMMON_WORDS, wanted=seen | set(map(str.lower, seen)))
    preprocessor, used = _with_vectors(preprocessor, words, vectors, seen, path)
    assert preprocessor.vectors is not None
    return dataclasses.replace(preprocessor, vectors=scaled(preprocessor.vectors, preprocessor.vectors[used]))


def from_language_model(
    preprocessor: Preprocessor, source: lm.TrainedModel, seen: set[str], name: str
) -> Preprocessor:
    """With subwords, a word's vector is the mean of theirs."""
    words, vectors = source.token_vectors()
    if source.config.tokenizer == "bpe":
        whole = (
            text[1:] for text in map(source.tokenizer.decode_token, range(len(words))) if text[:1] == " "
        )
        words = sorted(seen.union(whole))
        pieces = source.tokenizer.encode_each([f" {word}" for word in words])
        vectors = np.stack([vectors[ids].mean(0) for ids in pieces])
    return _with_vectors(preprocessor, words, vectors, seen, name)[0]


def _with_vectors(
    preprocessor: Preprocessor, words: list[str], vectors: np.ndarray, seen: set[str], name: str
) -> tuple[Preprocessor, list[int]]:
    """Also returns the rows that the training words use."""
    ids = numbered(words)
    table = np.zeros((len(ids), vectors.shape[1]), np.float32)
    table[[ids[word] for word in words]] = vectors
    preprocessor = dataclasses.replace(preprocessor, vector_words=ids, vectors=table)
    used = sorted(filter(None, map(preprocessor.vector_row, seen)))
    if not table[used].any():
        raise UsageError(f"{name} has a vector for no word of the training sentences")
    _log.info(f"{len(used):,} of the {len(seen):,} training words have a pretrained vector.")
    return preprocessor, used
