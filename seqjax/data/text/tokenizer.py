"""Text to token ids and back. Every vocabulary is saved in the `tokenizers` library's format."""

import dataclasses
import functools
import itertools
import logging
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from seqjax.data.cache import cached_bytes, cached_json
from seqjax.data.text import vocabulary
from seqjax.data.text.corpus import Text
from seqjax.data.text.spelling import CharacterSpelling, Spelling, WordSpelling
from seqjax.data.text.vocabulary import END_OF_LINE, UNKNOWN
from seqjax.errors import UsageError

DEFAULT_VOCAB_SIZES = {"char": 10_000, "word": 10_000, "bpe": 2_000}

_ENCODE_BATCH_SIZE = 8
_LONG_TEXT = 10**7
_WORD = re.compile(r"\n|\S+")
# Subwords show each byte as a character: a visible one as itself, and the others in turn from U+0100.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_TO_BYTES = {256 + index: byte for index, byte in enumerate(_HIDDEN_BYTES)}
_COUNTS = struct.Struct("<qd")  # follow the tokens in the cache

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizedText:
    tokens: np.ndarray  # of the narrowest unsigned type, and mapped from a file
    start_id: int  # the context for the first token
    characters: int
    unknown_tokens: int  # A literal <unk> is not one.
    spelling: float  # nats for what the tokens leave out
    starts: np.ndarray | None = None  # whether each token starts a document, if the state is reset there

    def head(self, count: int) -> "TokenizedText":
        """At most `count` tokens from the start, with their share of the other counts."""
        share = min(1, count / len(self.tokens))
        characters, unknown = round(share * self.characters), round(share * self.unknown_tokens)
        tokens, starts = self.tokens[:count], None if self.starts is None else self.starts[:count]
        return TokenizedText(tokens, self.start_id, characters, unknown, share * self.spelling, starts)

    def documents(self) -> Iterator[np.ndarray]:
        """The tokens of each. A text without `starts` is one."""
        firsts = [0] if self.starts is None else np.flatnonzero(self.starts).tolist()
        return (self.tokens[first:stop] for first, stop in itertools.pairwise([*firsts, len(self.tokens)]))


class Tokenizer:
    """Characters ("char"), words between white space ("word") or byte-level subwords ("bpe")."""

    def __init__(self, kind: str, backend: Any) -> None:
        self.kind, self._backend = kind, backend
        self.vocab_size: int = backend.get_vocab_size()
        # Subwords fall back on bytes, so nothing is unknown to them.
        self.unknown_id: int | None = None if kind == "bpe" else backend.token_to_id(UNKNOWN)

    @classmethod
    def train(cls, kind: str, text: Text, max_size: int) -> Self:
        """Builds a vocabulary of at most `max_size` tokens, the most frequent in `text`."""
        import tokenizers

        def make() -> str:
            _announce("Choosing a vocabulary from", text)
            return vocabulary.train_backend(kind, text, max_size).to_str()

        saved = cached_json(["vocabulary", text.sha256, kind, max_size, tokenizers.__version__], make)
        return cls.from_json(kind, saved.encode())

    @classmethod
    def train_on_lines(cls, kind: str, texts: Iterable[str], max_size: int, name: str = "the texts") -> Self:
        """From texts without line breaks. The token of a line break, `end_id`, ends each."""
        found = cls.train(kind, Text.of(name, "".join(_line(kind, text) for text in texts)), max_size)
        if found.encode("\n")[0] == found.unknown_id:
            raise UsageError(f"--vocab_size={max_size} leaves no room for a token to end a text")
        return found

    @classmethod
    def from_json(cls, kind: str, saved: bytes) -> Self:
        import tokenizers

        return cls(kind, tokenizers.Tokenizer.from_buffer(saved))

    @classmethod
    def load(cls, kind: str, path: Path) -> Self:
        return cls(kind, load_backend(path))

    def to_json(self) -> str:
        return self._backend.to_str()

    def tokens(self) -> list[str]:
        """The vocabulary, by id. In subwords, Ġ is the space before a word."""
        return [self._backend.id_to_token(index) for index in range(self.vocab_size)]

    @functools.cached_property
    def start_id(self) -> int:
        """The context for a text's first token: a line break, or failing that the most frequent token."""
        line_break = int(self.encode("\n")[0])
        return 1 if line_break == self.unknown_id else line_break

    @property
    def end_id(self) -> int:
        return self.start_id

    def encode_lines(self, texts: Iterable[str]) -> list[np.ndarray]:
        """The tokens of each text, closed by `end_id`."""
        return self.encode_each([_line(self.kind, text) for text in texts])

    def decode_line(self, ids: Iterable[int]) -> str:
        """With single spaces between its words."""
        return " ".join(self.decode([*map(int, ids)]).split())

    def tokenize(self, text: Text) -> TokenizedText:
        """Encodes a text of any size, once: the tokens are cached."""
        dtype = np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")

        def make() -> Iterator[bytes]:
            _announce("Tokenising", text)
            spelling = self._spelling()
            for ids in self._encode_pieces(text.pieces(), spelling):
                yield ids.astype(dtype).tobytes()
            yield _COUNTS.pack(spelling.unknown_tokens, spelling.nats())

        stored = cached_bytes(["tokens", text.sha256, self.kind, self.to_json()], make)
        tokens = stored[: -_COUNTS.size].view(dtype)
        counts = _COUNTS.unpack(stored[-_COUNTS.size :].tobytes())
        return TokenizedText(tokens, self.start_id, text.characters, *counts)

    def spelling(self, text: str) -> Spelling:
        """What the tokens of a short text leave out."""
        spelling = self._spelling()
        list(self._encode_pieces([text], spelling))
        return spelling

    def encode(self, text: str) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int32), *self._encode_pieces([text])])

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.kind != "bpe":
            return [self.encode(text) for text in texts]
        return [np.array(each.ids, np.int32) for each in self._backend.encode_batch_fast(texts)]

    def offsets(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """The character at which each token of a text starts, some at a time."""
        position = 0
        for piece in vocabulary.cut_between_words(pieces):
            if self.kind == "char":
                yield position + np.arange(len(piece))
            elif self.kind == "word":
                yield position + np.fromiter(map(re.Match.start, _WORD.finditer(piece)), int)
            else:
                yield position + np.array([start for start, _ in self._backend.encode(piece).offsets], int)
            position += len(piece)

    def token_bytes(self) -> list[bytes]:
        """What each token adds to a text, in UTF-8. A word or a line break comes with a space before it."""
        if self.kind == "bpe":
            return [token.translate(_TO_BYTES).encode("latin-1") for token in self.tokens()]
        if self.kind == "char":
            return [token.encode() for token in self.tokens()]
        return [b" " + self.as_token_bytes(token) for token in self.tokens()]

    def as_token_bytes(self, text: str) -> bytes:
        """`text` as it stands within the joined `token_bytes`."""
        if self.kind == "word":
            text = " ".join("\n" if word == END_OF_LINE else word for word in vocabulary.words_of(text))
        return text.encode()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids))

    def decode_token(self, index: int) -> str:
        """A token as text or, if it is part of a character, as the vocabulary lists it."""
        text = self.decode([index])
        return self._backend.id_to_token(index) if "\ufffd" in text else text

    def continuation(self, prompt: str, ids: Sequence[int]) -> str:
        """`prompt`, exactly as given, followed by the text of `ids`."""
        text = self.decode(ids)
        if self.kind == "word":
            text = re.sub(f" ?(?<!\\S){END_OF_LINE}(?!\\S) ?", "\n", text)
            if prompt[-1:].strip() and text[:1].strip():
                return f"{prompt} {text}"
        return prompt + text

    def _spelling(self) -> Spelling:
        if self.kind == "word":
            return WordSpelling(self._ids)
        return CharacterSpelling() if self.kind == "char" else Spelling()

    def _encode_pieces(self, pieces: Iterable[str], spelling: Spelling | None = None) -> Iterator[np.ndarray]:
        pieces = vocabulary.cut_between_words(pieces)
        if self.kind == "bpe":
            while group := list(itertools.islice(pieces, _ENCODE_BATCH_SIZE)):
                yield from (np.array(each.ids, np.int32) for each in self._backend.encode_batch_fast(group))
            return
        # Characters and words are looked up here: the library keeps offsets and a string for every token.
        for piece in pieces:
            if self.kind == "char":
                ids = self._ids_by_code_point[vocabulary.code_points(piece)]
            else:
                words = vocabulary.words_of(piece)
                ids = np.fromiter(map(self._ids.get, words, itertools.repeat(self.unknown_id)), np.int32)
            if spelling:
                spelling.add(piece, ids == self.unknown_id)
            yield ids

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @functools.cached_property
    def _ids_by_code_point(self) -> np.ndarray:
        table = np.full(vocabulary.CODE_POINTS, self.unknown_id, np.int32)
        for token, index in self._ids.items():
            if token != UNKNOWN:
                table[ord(token)] = index
        return table


def load_backend(path: Path) -> Any:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"cannot read the tokeniser {path}: {error}") from error


def _line(kind: str, text: str) -> str:
    """With a space before it, a first word has the subwords that it has elsewhere."""
    return f"{' ' if kind == 'bpe' and text else ''}{text}\n"


def _announce(work: str, text: Text) -> None:
    if text.characters > _LONG_TEXT:
        _log.info("%s %s, %s characters. The result is cached.", work, text.name, f"{text.characters:,}")
