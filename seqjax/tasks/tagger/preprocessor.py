"""What turns sentences into a tagger's inputs, and how a run directory stores it."""

import collections
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from seqjax.data.batching import Ragged
from seqjax.data.text.tokenizer import load_backend
from seqjax.data.text.vocabulary import numbered, word_level
from seqjax.errors import UsageError, shortened
from seqjax.models.tagger import Inputs
from seqjax.tasks.tagger.config import Config
from seqjax.training.run_directory import RunDirectory, as_archive

_WORDS_FILE, _CHARACTERS_FILE, _LABELS_FILE = "tokenizer.json", "characters.json", "labels.json"
_VECTOR_WORDS_FILE, VECTORS_FILE = "vector_words.json", "vectors.npz"
_MAX_CHARACTERS = 10_000
# A batch has room for this many characters for each step of its width.
_CHARACTERS_PER_STEP = 8
_MAX_SENTENCE_CHARACTERS = 200_000
MAX_WIDTH = _MAX_SENTENCE_CHARACTERS // _CHARACTERS_PER_STEP


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Sentences, as indices into tables with a row for each distinct word."""

    forms: Ragged
    words: np.ndarray
    spellings: Ragged  # of pairs of characters: one read forwards, and one backwards
    vector_rows: np.ndarray | None
    tags: Ragged | None  # -1 for one that training lacks
    written_tags: Sequence[Sequence[str]] | None
    widths: np.ndarray  # that each sentence needs, for its words and its characters


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessor:
    """Everything here is fitted on the training split. In each vocabulary, id 0 is the unknown token."""

    tags: tuple[str, ...]
    words: dict[str, int]  # in lower case, and with 0 for each digit
    characters: dict[str, int]
    word_length: int | None  # `None` to read whole words
    vector_words: dict[str, int] | None = None
    vectors: np.ndarray | None = None

    @classmethod
    def fit(cls, sentences: Sequence[Sequence[str]], tags: Sequence[Sequence[str]], config: Config) -> Self:
        words = list(itertools.chain.from_iterable(sentences))
        return cls(
            tuple(sorted(set(itertools.chain.from_iterable(tags)))),
            _most_common(map(functools.cache(_plain), words), config.vocab_size),
            _most_common(itertools.chain.from_iterable(words), _MAX_CHARACTERS),
            _word_length(config),
        )

    def encode(
        self, sentences: Sequence[Sequence[str]], tags: Sequence[Sequence[str]] | None = None
    ) -> Examples:
        forms, tag_ids = {"": 0}, {tag: index for index, tag in enumerate(self.tags)}
        rows = Ragged.of([[forms.setdefault(word, len(forms)) for word in words] for words in sentences])
        forwards, backwards = (Ragged.of([self._letters(form[::way]) for form in forms]) for way in (1, -1))
        letters = np.array([forwards.lengths[rows[row]].sum() for row in range(len(rows))], int)
        if (letters > _MAX_SENTENCE_CHARACTERS).any():
            longest = shortened(" ".join(sentences[int(letters.argmax())]))
            raise UsageError(
                f"the sentence {longest} is longer than the limit of {_MAX_SENTENCE_CHARACTERS:,} "
                "characters. Split it up, or train with --word_length=N, which truncates words"
            )
        return Examples(
            rows,
            np.array([self.words.get(_plain(form), 0) for form in forms], np.int32),
            Ragged(np.stack([forwards.values, backwards.values], 1), forwards.lengths),
            None if self.vectors is None else np.array(list(map(self.vector_row, forms))),
            None if tags is None else Ragged.of([[tag_ids.get(tag, -1) for tag in each] for each in tags]),
            tags,
            np.maximum(rows.lengths, -(-letters // _CHARACTERS_PER_STEP)),
        )

    def vector_row(self, word: str) -> int:
        assert self.vector_words
        return self.vector_words.get(word) or self.vector_words.get(word.lower(), 0)

    def inputs(self, examples: Examples, rows: np.ndarray, width: int) -> Inputs:
        forms, vectors = examples.forms.padded(rows, width), None
        if self.vectors is not None and examples.vector_rows is not None:
            vectors = self.vectors[examples.vector_rows[forms]]
        lengths = examples.forms.lengths[rows]
        real = np.arange(width) < lengths[:, None]
        ends = np.cumsum(examples.spellings.lengths[forms] * real, axis=1, dtype=np.int32)
        spelled = Ragged(examples.spellings.joined(forms[real]), ends[:, -1])
        characters = spelled.padded(np.arange(len(rows)), width * _CHARACTERS_PER_STEP).swapaxes(1, 2)
        return Inputs(lengths, examples.words[forms], characters, np.maximum(ends - 1, 0), vectors)

    def files(self) -> dict[str, str | bytes]:
        files: dict[str, str | bytes] = {
            _LABELS_FILE: json.dumps(self.tags, ensure_ascii=False),
            _WORDS_FILE: _as_json(self.words),
            _CHARACTERS_FILE: _as_json(self.characters),
        }
        if self.vector_words:
            files[_VECTOR_WORDS_FILE] = _as_json(self.vector_words)
            files[VECTORS_FILE] = as_archive({"vectors": self.vectors})
        return files

    @classmethod
    def load(cls, run: RunDirectory, config: Config) -> Self:
        words, characters = (_load_ids(run, name) for name in (_WORDS_FILE, _CHARACTERS_FILE))
        preprocessor = cls(tuple(run.read_json(_LABELS_FILE)), words, characters, _word_length(config))
        if not (run.path / _VECTOR_WORDS_FILE).exists():
            return preprocessor
        vector_words, vectors = _load_ids(run, _VECTOR_WORDS_FILE), run.read_arrays(VECTORS_FILE)
        return dataclasses.replace(preprocessor, vector_words=vector_words, vectors=vectors["vectors"])

    def _letters(self, word: str) -> list[int]:
        count = self.word_length or max(1, len(word))
        ids = [self.characters.get(letter, 0) + 1 for letter in word[-count:]]
        return [0] * (count - len(ids)) + ids


def _most_common(words: Iterable[str], limit: int) -> dict[str, int]:
    """Unless the text is tiny, words that occur only once are left out, so that training sees <unk>."""
    counts = collections.Counter(words)
    min_count = 2 if counts.total() > 1000 else 1
    return numbered(word for word, count in counts.most_common(limit - 1) if count >= min_count)


def _as_json(ids: dict[str, int]) -> str:
    from tokenizers import Tokenizer

    return Tokenizer(word_level(ids)).to_str()


def _load_ids(run: RunDirectory, name: str) -> dict[str, int]:
    ids = load_backend(run.path / name).get_vocab()
    return numbered(sorted(ids, key=ids.get))


def _word_length(config: Config) -> int | None:
    """Characters that no cell reads need no room."""
    return config.word_length if config.character_size else 1


def _plain(word: str) -> str:
    return re.sub(r"\d", "0", word.lower())
