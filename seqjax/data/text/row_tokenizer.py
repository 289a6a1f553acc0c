"""Tokenising many short texts, for models that read text and never write it."""

import collections
import dataclasses
import itertools
import operator
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from seqjax.data.batching import Ragged
from seqjax.data.io.progress import tracked
from seqjax.data.text.tokenizer import load_backend
from seqjax.data.text.vocabulary import UNKNOWN, most_frequent, word_level
from seqjax.errors import UsageError

DEFAULT_VOCAB_SIZES = {"word": 100_000, "char": 10_000, "bpe": 8_000, "kmer": 100_000}

_WORD = r"\w+(?:'\w+)*|[^\w\s]"
_MAX_TOKEN_LENGTH = 64
_BATCH_CHARACTERS, _SPLIT_CHARACTERS = 2**19, 2**22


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
        from tokenizers import Tokenizer, models, normalizers, trainers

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
        backend.pre_tokenizer = _pre_tokenizers()[kind]
        tokenizer = cls(backend, max_length, kmer_size if kind == "kmer" else None)
        prepared = tokenizer._prepared(texts, "Choosing a vocabulary")
        # The unknown token would get a second id if a text spelled it out.
        if kind == "bpe":
            trainer = trainers.BpeTrainer(
                vocab_size=max_size, min_frequency=2, special_tokens=[UNKNOWN], show_progress=False
            )
            backend.train_from_iterator((text.replace(UNKNOWN, " ") for text in prepared), trainer)
            return tokenizer
        counts = collections.Counter[str]()
        rows, units = _distinct_units(prepared, kind)
        for unit, count in zip(units, np.bincount(rows.values).tolist(), strict=True):
            normalized = backend.normalizer.normalize_str(unit.replace(UNKNOWN, " "))
            for token, _ in backend.pre_tokenizer.pre_tokenize_str(normalized):
                counts[token] += count
        backend.model = most_frequent(counts, max_size)
        backend.add_special_tokens([UNKNOWN])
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
        self.backend.model = word_level([*self.tokens(), *words])

    def encode(self, texts: Collection[str]) -> tuple[Ragged, np.ndarray]:
        """The first `max_length` tokens of each text, and whether it had more."""
        prepared = self._prepared(texts, "Tokenising")
        if kind := self._own_kind():
            rows, units = _distinct_units(prepared, kind)
            tokens = rows.expanded(self._encode(units))
        else:
            tokens = self._encode(prepared)
        overlong = np.fromiter(map(len, texts), int) > self._max_characters
        return tokens.truncated(self.max_length), overlong | (tokens.lengths > self.max_length)

    def _encode(self, texts: Iterable[str]) -> Ragged:
        parts = []
        for group in _groups(texts, _BATCH_CHARACTERS):
            try:
                encodings = self.backend.encode_batch_fast(group, add_special_tokens=False)
            except Exception as error:  # The library raises nothing more specific.
                raise UsageError(f"the tokeniser cannot read this text: {error}") from error
            parts.append(Ragged.of([encoding.ids[: self.max_length + 1] for encoding in encodings]))
        return Ragged.concatenate(parts)

    def _own_kind(self) -> str | None:
        """`None` for a language model's or a hub model's tokeniser, whose tokens may span words."""
        if self.kmer_size or self.backend.pre_tokenizer is None:
            return "kmer" if self.kmer_size else None
        kinds = {each.__getstate__(): kind for kind, each in _pre_tokenizers().items() if kind != "kmer"}
        return kinds.get(self.backend.pre_tokenizer.__getstate__())

    @property
    def _max_characters(self) -> int:
        return (self.max_length + 1) * _MAX_TOKEN_LENGTH

    def _prepared(self, texts: Collection[str], work: str) -> Iterator[str]:
        # What lies far beyond the cut would cost time and memory, and place words in the vocabulary.
        cut = map(operator.itemgetter(slice(self._max_characters)), tracked(texts, work))
        return cut if self.kmer_size is None else map(self._kmers, cut)

    def _kmers(self, text: str) -> str:
        assert self.kmer_size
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


def _pre_tokenizers() -> dict[str, Any]:
    from tokenizers import Regex, pre_tokenizers

    words = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    return {
        "word": words,
        "bpe": pre_tokenizers.Sequence([words, pre_tokenizers.FixedLength(_MAX_TOKEN_LENGTH)]),
        "char": pre_tokenizers.FixedLength(1),
        "kmer": pre_tokenizers.WhitespaceSplit(),
    }


def _distinct_units(texts: Iterable[str], kind: str) -> tuple[Ragged, list[str]]:
    """Each text as indices into the distinct units, words or characters, whose tokens need no context.

    The tokeniser takes microseconds a token, so it is given each unit once.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    def apart(text: str) -> str:
        text = text.replace("\0", "\1")  # The tokeniser drops both.
        return "\0".join(text) if unicodedata.is_normalized("NFKC", text) and UNKNOWN not in text else text

    parts, ids = [], collections.defaultdict[str, int](itertools.count().__next__)
    for group in _groups(map(apart, texts) if kind == "char" else texts, _SPLIT_CHARACTERS):
        try:
            split = pc.split_pattern(pa.array(group, pa.string()), "\0" if kind == "char" else " ")
        except UnicodeError as error:
            raise UsageError(f"the tokeniser cannot read this text: {error}") from error
        coded = split.flatten().dictionary_encode()
        found = np.fromiter(map(ids.__getitem__, coded.dictionary.to_pylist()), np.int32)
        parts.append(Ragged(found[coded.indices.to_numpy()], split.value_lengths().to_numpy()))
    return Ragged.concatenate(parts), list(ids)


def _groups(texts: Iterable[str], characters: int) -> Iterator[list[str]]:
    group, size = [], 0
    for text in texts:
        group.append(text)
        if (size := size + len(text) + 1) > characters:
            yield group
            group, size = [], 0
    yield group
