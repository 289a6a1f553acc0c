"""Choosing a language model's vocabulary from a text, in bounded memory."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from seqjax.data.text.corpus import Text
from seqjax.errors import UsageError

UNKNOWN = "<unk>"
END_OF_LINE = "<eos>"
CODE_POINTS = 0x110000

_MIN_PIECE_LENGTH, _MAX_PIECE_LENGTH = 2**16, 2**20
_WORD_END = re.compile(r"(?<=\S)\s")
_MAX_SUBWORD_LENGTH = 64
_MAX_COUNTED_WORDS = 2**21
_MAX_CHARACTERS_FOR_SUBWORDS = 2**25


def check_vocab_size(kind: str | None, max_size: int | None) -> None:
    if kind == "bpe" and max_size is not None and max_size < 256:
        raise UsageError(f"--vocab_size={max_size}: --tokenizer=bpe needs at least 256, one a byte")


def train_backend(kind: str, text: Text, max_size: int) -> Any:
    """A tokeniser of the `tokenizers` library, with the at most `max_size` most frequent tokens."""
    from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

    check_vocab_size(kind, max_size)
    if kind == "bpe":
        return _train_subwords(text, max_size)
    counts = _count_characters(text) if kind == "char" else _count_words(text, max_size)
    if not counts:
        raise UsageError(f"the training text holds nothing but {UNKNOWN} and white space")
    backend = Tokenizer(most_frequent(counts, max_size))
    if kind == "char":
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
    else:
        # Python splits at four control characters that the library does not.
        backend.normalizer = normalizers.Sequence(
            [normalizers.Replace("\n", f" {END_OF_LINE} "), normalizers.Replace(Regex("[\x1c-\x1f]"), " ")]
        )
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


def numbered(tokens: Iterable[str]) -> dict[str, int]:
    """Each token's id. The unknown token is first."""
    return {token: index for index, token in enumerate(dict.fromkeys([UNKNOWN, *tokens]))}


def word_level(tokens: Iterable[str]) -> Any:
    """The library's model that looks these tokens up."""
    from tokenizers import models

    return models.WordLevel(numbered(tokens), UNKNOWN)


def most_frequent(counts: Mapping[str, int], max_size: int) -> Any:
    return word_level(sorted(counts, key=lambda token: (-counts[token], token))[: max_size - 1])


def cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """The same text in short pieces, cut where no token can span the cut, whatever the pieces that came."""
    rest = ""
    for piece in itertools.chain(pieces, [None]):
        rest, start = rest + (piece or ""), 0
        while len(rest) - start > (0 if piece is None else _MAX_PIECE_LENGTH):
            word_end = _WORD_END.search(rest, start + _MIN_PIECE_LENGTH, start + _MAX_PIECE_LENGTH)
            end = word_end.start() if word_end else start + _MAX_PIECE_LENGTH
            yield rest[start:end]
            start = end
        rest = rest[start:]


def words_of(text: str) -> list[str]:
    return text.replace("\n", f" {END_OF_LINE} ").split()


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _count_characters(text: Text) -> Mapping[str, int]:
    counts = np.zeros(CODE_POINTS, np.int64)
    for piece in text.pieces():
        found = np.bincount(code_points(piece))
        counts[: len(found)] += found
    return {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}


def _count_words(text: Text, max_size: int) -> Mapping[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    room = max(_MAX_COUNTED_WORDS, 4 * max_size)
    for piece in cut_between_words(text.pieces()):
        counts.update(words_of(piece))
        if len(counts) > room:
            # The words forgotten are far too rare, so far, for the vocabulary.
            counts = collections.Counter(dict(counts.most_common(room // 2)))
    del counts[UNKNOWN]
    return counts


def _train_subwords(text: Text, max_size: int) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend = Tokenizer(models.BPE())
    # The length cap keeps training fast on text without spaces, such as DNA or Chinese.
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.FixedLength(_MAX_SUBWORD_LENGTH)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=max_size, min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    stride = 1 + text.characters // _MAX_CHARACTERS_FOR_SUBWORDS
    backend.train_from_iterator(itertools.islice(cut_between_words(text.pieces()), 0, None, stride), trainer)
    return backend
