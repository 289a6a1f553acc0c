"""Text to token ids and back. Every vocabulary is saved in the `tokenizers` library's format."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from seqjax.data.text import Text
from seqjax.errors import UsageError

UNKNOWN = "<unk>"
END_OF_LINE = "<eos>"
DEFAULT_VOCAB_SIZES = {"char": 10_000, "word": 10_000, "bpe": 2_000}

_PIECE_LENGTH = 2**16
_LONGEST_SUBWORD = 64
_WORD_END = re.compile(r"(?<=\S)\s")


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizedText:
    tokens: np.ndarray
    start_id: int  # the context for the first token
    characters: int
    unknown_tokens: int


class Tokenizer:
    """Characters ("char"), words between white space ("word") or byte-level subwords ("bpe")."""

    def __init__(self, kind: str, backend: Any) -> None:
        self.kind, self._backend = kind, backend
        self.vocab_size: int = backend.get_vocab_size()
        # Subwords fall back on bytes, so nothing is unknown to them.
        self.unknown_id: int | None = None if kind == "bpe" else backend.token_to_id(UNKNOWN)

    @classmethod
    def train(cls, kind: str, text: str, max_size: int) -> Self:
        """Builds a vocabulary of at most `max_size` tokens, the most frequent in `text`."""
        return cls(
            kind, _train_subwords(text, max_size) if kind == "bpe" else _count_tokens(kind, text, max_size)
        )

    @classmethod
    def load(cls, kind: str, path: Path) -> Self:
        return cls(kind, load_backend(path))

    def to_json(self) -> str:
        return self._backend.to_str()

    def tokens(self) -> list[str]:
        """The vocabulary, by id. In subwords, Ġ is the space before a word."""
        return [self._backend.id_to_token(index) for index in range(self.vocab_size)]

    @property
    def start_id(self) -> int:
        """The context for a text's first token: a line break, or failing that the most frequent token."""
        line_break = int(self.encode("\n")[0])
        return 1 if line_break == self.unknown_id else line_break

    def tokenize(self, text: Text) -> TokenizedText:
        tokens = self.encode(text.content)
        unknown = 0 if self.unknown_id is None else int(np.count_nonzero(tokens == self.unknown_id))
        return TokenizedText(tokens, self.start_id, len(text.content), unknown)

    def encode(self, text: str) -> np.ndarray:
        if self.kind == "char":
            return self._look_up_characters(text)
        pieces = [np.array(self._backend.encode(piece).ids, np.int32) for piece in _pieces(text)]
        return np.concatenate([np.zeros(0, np.int32), *pieces])

    def continuation(self, prompt: str, ids: Sequence[int]) -> str:
        """`prompt`, exactly as given, followed by the text of `ids`."""
        text = self._backend.decode(list(ids))
        if self.kind == "word":
            text = re.sub(f" ?(?<!\\S){END_OF_LINE}(?!\\S) ?", "\n", text)
            if prompt[-1:].strip() and text[:1].strip():
                return f"{prompt} {text}"
        return prompt + text

    def _look_up_characters(self, text: str) -> np.ndarray:
        # Far faster than the library, which keeps offsets and a string for every token.
        table = np.full(0x110000, self.unknown_id, np.int32)
        for token, index in self._backend.get_vocab().items():
            if token != UNKNOWN:
                table[ord(token)] = index
        return table[np.frombuffer(text.encode("utf-32-le"), "<u4")]


def load_backend(path: Path) -> Any:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"cannot read the tokeniser {path}: {error}") from error


def _pieces(text: str) -> Iterator[str]:
    """Cuts `text` where no token can span the cut, to bound the library's memory."""
    start = 0
    while start < len(text):
        word_end = _WORD_END.search(text, start + _PIECE_LENGTH)
        end = word_end.start() if word_end else len(text)
        yield text[start:end]
        start = end


def _count_tokens(kind: str, text: str, max_size: int) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    backend = Tokenizer(models.WordLevel({UNKNOWN: 0}, UNKNOWN))
    counts: collections.Counter[str] = collections.Counter()
    if kind == "char":
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
        counts.update(text)
    else:
        backend.normalizer = normalizers.Replace("\n", f" {END_OF_LINE} ")
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        for piece in _pieces(text):
            words = backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(piece))
            counts.update(word for word, _ in words)
        del counts[UNKNOWN]
    if not counts:
        raise UsageError(f"the training text holds nothing but {UNKNOWN} and white space")
    tokens = [UNKNOWN, *sorted(counts, key=lambda token: (-counts[token], token))][:max_size]
    backend.model = models.WordLevel({token: index for index, token in enumerate(tokens)}, UNKNOWN)
    return backend


def _train_subwords(text: str, max_size: int) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if max_size < len(alphabet):
        raise UsageError(
            f"--vocab_size={max_size}: --tokenizer=bpe needs at least {len(alphabet)}, one a byte"
        )
    backend = Tokenizer(models.BPE())
    # The length cap keeps training fast on text without spaces, such as DNA or Chinese.
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.FixedLength(_LONGEST_SUBWORD)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=max_size, min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_pieces(text), trainer)
    return backend
