"""Tokenising many short texts, for models that read text and never write it."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from seqjax.data.ragged import Ragged
from seqjax.data.text.tokenizer import load_backend
from seqjax.data.text.vocabulary import UNKNOWN
from seqjax.errors import UsageError

DEFAULT_VOCAB_SIZES = {"word": 100_000, "char": 10_000, "bpe": 8_000, "kmer": 100_000}

_WORD = r"\w+(?:'\w+)*|[^\w\s]"
_MAX_TOKEN_LENGTH = 64
_BATCH_CHARACTERS = 2**19


@dataclasses.dataclass(frozen=True, eq=False)
class RowTokenizer:
    backend: Any
    max_length: int
    kmer_size: int | None = None  # The library has no overlapping tokens, so k-mers reach it as words.

    @classmethod
    def train(
        cls,
        kind: str,
        texts: Sequence[str],
        *,
        max_size: int,
        max_length: int,
        lowercase: bool,
        kmer_size: int,
    ) -> Self:
        """A vocabulary of the most frequent tokens, with the unknown token first."""
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

        backend = Tokenizer(
            models.BPE(unk_token=UNKNOWN) if kind == "bpe" else models.WordLevel(None, UNKNOWN)
        )
        # BERT's rules also make a word of each Chinese character.
        backend.normalizer = normalizers.Sequence(
            [
                normalizers.NFKC(),
                normalizers.Replace("\u2019", "'"),
                normalizers.BertNormalizer(True, kind in ("word", "bpe"), False, lowercase),
            ]
        )
        words = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
        backend.pre_tokenizer = {
            "word": words,
            "bpe": pre_tokenizers.Sequence([words, pre_tokenizers.FixedLength(_MAX_TOKEN_LENGTH)]),
            "char": pre_tokenizers.FixedLength(1),
            "kmer": pre_tokenizers.WhitespaceSplit(),
        }[kind]
        options: dict[str, Any] = {
            "vocab_size": max_size,
            "special_tokens": [UNKNOWN],
            "show_progress": False,
        }
        trainer = (
            trainers.BpeTrainer(min_frequency=2, **options)
            if kind == "bpe"
            else trainers.WordLevelTrainer(**options)
        )
        tokenizer = cls(backend, max_length, kmer_size if kind == "kmer" else None)
        # The trainer would give the unknown token a second id if a text spelled it out.
        backend.train_from_iterator(
            (tokenizer._prepare(text).replace(UNKNOWN, " ") for text in texts), trainer
        )
        return tokenizer

    @classmethod
    def load(cls, path: Path, max_length: int, kmer_size: int | None = None) -> Self:
        backend = load_backend(path)
        backend.no_padding()
        backend.no_truncation()
        return cls(backend, max_length, kmer_size)

    def tokens(self) -> list[str]:
        """The vocabulary, by id."""
        by_id = {index: token for token, index in self.backend.get_vocab().items()}
        return [by_id.get(index, "") for index in range(max(by_id) + 1)]

    def normalize(self, word: str) -> str:
        normalizer = self.backend.normalizer
        return (normalizer.normalize_str(word) if normalizer else word).strip()

    def add_words(self, words: Iterable[str]) -> None:
        """Appends to a vocabulary of whole words."""
        from tokenizers import models

        tokens = dict.fromkeys([*self.tokens(), *words])
        self.backend.model = models.WordLevel({token: index for index, token in enumerate(tokens)}, UNKNOWN)

    def encode(self, texts: Collection[str]) -> tuple[Ragged, np.ndarray]:
        """The first `max_length` tokens of each text, and whether it had more."""
        parts, lengths = [], list[int]()
        for group in _groups(map(self._prepare, texts)):
            try:
                encodings = self.backend.encode_batch_fast(group, add_special_tokens=False)
            except Exception as error:  # The library raises nothing more specific.
                raise UsageError(f"the tokeniser cannot read this text: {error}") from error
            lengths += map(len, encodings)
            parts.append(Ragged.of([encoding.ids[: self.max_length] for encoding in encodings]))
        overlong = np.array([len(text) for text in texts]) > self._max_characters
        return Ragged.concatenate(parts), overlong | (np.array(lengths) > self.max_length)

    @property
    def _max_characters(self) -> int:
        return (self.max_length + 1) * _MAX_TOKEN_LENGTH

    def _prepare(self, text: str) -> str:
        # What lies far beyond the cut would cost time and memory, and place words in the vocabulary.
        text = text[: self._max_characters]
        if self.kmer_size is None:
            return text
        letters = "".join(text.split())[: self.max_length + self.kmer_size]
        return " ".join(letters[i : i + self.kmer_size] for i in range(len(letters) - self.kmer_size + 1))


def suitable_kind(texts: Sequence[str]) -> str:
    """Words, unless the texts are unbroken strings, as DNA, names and Chinese are."""
    sample = texts[:: max(1, len(texts) // 1000)]
    return (
        "word"
        if np.mean([len(text.split(maxsplit=1)) > 1 for text in sample if text] or [True]) > 0.3
        else "char"
    )


def _groups(texts: Iterable[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for text in texts:
        group.append(text)
        if (size := size + len(text) + 1) > _BATCH_CHARACTERS:
            yield group
            group, size = [], 0
    yield group
