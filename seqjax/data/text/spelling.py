"""The cost of spelling out-of-vocabulary tokens, which makes a model's loss a code length for the text.

It depends only on the vocabulary and the text. docs/language-models.md gives the code.
"""

import collections
import functools
import math
from collections.abc import Collection

import numpy as np

from seqjax.data.text.vocabulary import END_OF_LINE, UNKNOWN, code_points

# By code point. The last entry stands for all higher ones, of which none is white space.
_IS_BLANK = np.array([chr(code).isspace() and chr(code) != "\n" for code in range(0x3002)])
_END_OF_WORD = 256
_NO_GAP, _ONE_SPACE, _OTHER_GAP = range(3)


class Spelling:
    """Is given a text's pieces in turn, with where their tokens are unknown. Subwords leave nothing out."""

    def __init__(self) -> None:
        self.unknown_tokens = 0

    def add(self, piece: str, unknown: np.ndarray) -> None:
        pass

    def nats(self) -> float:
        return 0.0

    def nats_of(self, unknown: str) -> float:
        """The cost of one unknown token's own text."""
        return len(unknown.encode()) * math.log(256)


class CharacterSpelling(Spelling):
    """An unknown character costs its bytes in UTF-8."""

    def __init__(self) -> None:
        super().__init__()
        self._bytes = 0

    def add(self, piece: str, unknown: np.ndarray) -> None:
        self.unknown_tokens += int(np.count_nonzero(unknown))
        self._bytes += len(code_points(piece)[unknown].tobytes().decode("utf-32-le").encode())

    def nats(self) -> float:
        return self._bytes * math.log(256)


class WordSpelling(Spelling):
    """Charges for unknown words, for words that look like the two special tokens, and for white space."""

    def __init__(self, vocabulary: Collection[str]) -> None:
        super().__init__()
        self._vocabulary, self._gaps = vocabulary, _Gaps()
        self._bytes = np.zeros(_END_OF_WORD + 1, np.int64)
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, piece: str, unknown: np.ndarray) -> None:
        # Line breaks are told from the literal token here by a NUL, which no text file holds.
        words = piece.replace("\n", " \0 ").split()
        outside = [words[index] for index in np.flatnonzero(unknown).tolist()]
        spelled = [word for word in outside if word != UNKNOWN]
        self.unknown_tokens += len(spelled)
        self._bytes += _count_bytes(spelled)
        self._counts[UNKNOWN] += len(outside) - len(spelled)
        if END_OF_LINE in self._vocabulary:
            self._counts.update({"\n": piece.count("\n"), END_OF_LINE: words.count(END_OF_LINE)})
        self._gaps.add(piece)

    def nats(self) -> float:
        return (
            float(self._bytes @ self._costs)
            + _choices([self._counts[UNKNOWN], self.unknown_tokens])
            + _choices([self._counts["\n"], self._counts[END_OF_LINE]])
            + self._gaps.nats()
        )

    def nats_of(self, unknown: str) -> float:
        return 0.0 if unknown == UNKNOWN else float(_count_bytes([unknown]) @ self._costs)

    @functools.cached_property
    def _costs(self) -> np.ndarray:
        frequencies = 1 + _count_bytes(
            [word for word in self._vocabulary if word not in (UNKNOWN, END_OF_LINE)]
        )
        return np.log(frequencies.sum() / frequencies)


class _Gaps:
    """The white space between neighbouring words and line breaks. The text lies between two line breaks."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, 2, 3), np.int64)  # a word before it, a word after it, its kind
        self._spelled = 0
        self._rest: str | None = None  # from the last word or line break on

    def add(self, piece: str) -> None:
        # A held-out tenth starts with the space before its first word, which its length gives away.
        text = "\n" + piece.removeprefix(" ") if self._rest is None else self._rest + piece
        end = len(text.rstrip())
        end = max(end, text.rfind("\n", end) + 1)
        counts, spelled = _count_gaps(text[:end])
        # Two characters of a gap are enough to tell its kind.
        self._rest = text[end - 1 : end + 2]
        self._counts += counts
        self._spelled += spelled + max(0, len(text) - end - 2)

    def nats(self) -> float:
        last, spelled = _count_gaps(f"{self._rest or ''}\n")
        counts = self._counts + last
        counts[1, 1] = counts[1, 1, [_ONE_SPACE, _NO_GAP, _OTHER_GAP]]  # The usual kind comes first.
        kinds = sum(_choices(each) for each in counts.reshape(4, 3).tolist())
        return kinds + (self._spelled + spelled) * math.log(_IS_BLANK.sum() + 1)


def _count_gaps(text: str) -> tuple[np.ndarray, int]:
    """Gaps by place and kind, and the symbols that spell the other kind. No gap is at an end of `text`."""
    codes = code_points(text)
    blank = _IS_BLANK.take(codes, mode="clip")
    word = ~blank & (codes != ord("\n"))
    apart = ~(word[:-1] & word[1:])
    before, after = np.flatnonzero(~blank[:-1] & apart), np.flatnonzero(~blank[1:] & apart) + 1
    widths = after - before - 1
    kinds = np.select(
        [widths == 0, (widths == 1) & (codes[before + 1] == ord(" "))], [_NO_GAP, _ONE_SPACE], _OTHER_GAP
    )
    counts = np.bincount(6 * word[before] + 3 * word[after] + kinds, minlength=12)
    return counts.reshape(2, 2, 3), int((widths[kinds == _OTHER_GAP] + 1).sum())


def _count_bytes(words: list[str]) -> np.ndarray:
    counts = np.bincount(np.frombuffer("".join(words).encode(), np.uint8), minlength=_END_OF_WORD)
    return np.append(counts, len(words))


def _choices(counts: list[int]) -> float:
    """Nats to say which kind each of some things is: how many are of each kind but the first, then which."""
    total = sum(counts)
    orders = math.lgamma(total + 1) - sum(math.lgamma(count + 1) for count in counts)
    return orders + sum(math.log(total + 1) for count in counts[1:] if count)
