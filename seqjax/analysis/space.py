"""Words as vectors, compared by cosine."""

import difflib
import os
import unicodedata
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from seqjax.analysis.plot import draw_words
from seqjax.data.io.text import read_lines
from seqjax.data.io.vectors import read_vectors
from seqjax.errors import UsageError, listed, shortened
from seqjax.pictures import save_picture
from seqjax.tasks import load_run

_BATCH_COSINES = 2**24
_MAX_WORDS_DRAWN = 1000


class VectorSpace:
    """A word is looked up as it is given, then without regard to case, then as a subword after a space."""

    def __init__(self, words: Sequence[str], vectors: np.ndarray) -> None:
        self.words, vectors = list(words), np.asarray(vectors, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(self.words):
            raise ValueError(f"vectors has shape {vectors.shape}; expected ({len(self.words)}, size)")
        self._units = _unit(vectors)
        # The first spelling wins, since vocabularies start with their commonest words.
        pairs = list(enumerate(self.words))[::-1]
        self._indices = {_folded(word): i for i, word in pairs} | {word: i for i, word in pairs}

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], encoding: str = "utf-8") -> Self:
        """From a GloVe or word2vec text file."""
        return cls(*read_vectors(os.fspath(path), encoding))

    @classmethod
    def from_run(cls, workdir: str | os.PathLike[str]) -> Self:
        """From the embeddings of a run's best checkpoint so far."""
        return cls(*load_run(workdir).token_vectors())

    def neighbours(self, word: str, count: int = 10) -> dict[str, float]:
        """The nearest other words and their cosines, nearest first."""
        index = self._index(word)
        return self._nearest(self._units[index], [index], count)

    def analogy(self, a: str, b: str, c: str, count: int = 10) -> dict[str, float]:
        """`a` is to `b` as `c` is to these: the words nearest to b − a + c, but for those three."""
        indices = [self._index(word) for word in (a, b, c)]
        return self._nearest(self._targets(np.array([indices]))[0], indices, count)

    def score_analogies(self, path: str | os.PathLike[str], encoding: str = "utf-8") -> dict[str, Any]:
        """Accuracy on the questions whose four words all have vectors, overall and by section."""
        sections = _read_analogies(os.fspath(path), encoding)
        counts = {name: self._count_right(questions) for name, questions in sections.items()}

        def summary(right: int, covered: int, questions: int) -> dict[str, Any]:
            return {
                "accuracy": right / covered if covered else None,
                "covered": covered,
                "questions": questions,
            }

        totals = map(sum, zip(*counts.values(), strict=True))
        return summary(*totals) | {"sections": {name: summary(*each) for name, each in counts.items()}}

    def plot(self, path: str | os.PathLike[str], words: Sequence[str]) -> None:
        """Writes a PNG of these words on their first two principal components."""
        indices = list(dict.fromkeys(map(self._index, words)))
        if not 2 <= len(indices) <= _MAX_WORDS_DRAWN:
            raise UsageError(
                f"a plot takes 2 to {_MAX_WORDS_DRAWN:,} different words, and not {len(indices):,}"
            )
        save_picture(
            path, draw_words([self.words[i] for i in indices], self._units[indices]), "seqjax analyze --plot"
        )

    def _find(self, word: str) -> int | None:
        spellings = (word, _folded(word), f"Ġ{word}", _folded(f"Ġ{word}"))
        return next((self._indices[each] for each in spellings if each in self._indices), None)

    def _index(self, word: str) -> int:
        if (index := self._find(word)) is None:
            alike = difflib.get_close_matches(word[:100], self.words[:100_000])
            advice = f". Similar spellings: {listed(alike)}" if alike else ""
            raise UsageError(f"there is no vector for {shortened(word)}{advice}")
        return index

    def _targets(self, questions: np.ndarray) -> np.ndarray:
        a, b, c = (self._units[questions[:, column]] for column in range(3))
        return _unit(b - a + c)

    def _nearest(self, target: np.ndarray, excluded: list[int], count: int) -> dict[str, float]:
        cosines = self._units @ target
        order = np.argsort(-cosines, kind="stable")
        return {self.words[i]: float(cosines[i]) for i in order[~np.isin(order, excluded)][:count]}

    def _count_right(self, questions: list[list[str]]) -> tuple[int, int, int]:
        found = ([self._find(word) for word in question] for question in questions)
        covered = np.array([indices for indices in found if None not in indices], int).reshape(-1, 4)
        right, size = 0, max(1, _BATCH_COSINES // len(self.words))
        for start in range(0, len(covered), size):
            batch = covered[start : start + size]
            cosines = self._targets(batch) @ self._units.T
            np.put_along_axis(cosines, batch[:, :3], -np.inf, axis=1)
            right += int(np.count_nonzero(cosines.argmax(axis=1) == batch[:, 3]))
        return right, len(covered), len(questions)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=np.finfo(np.float32).tiny)


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", word).casefold()


def _read_analogies(path: str, encoding: str) -> dict[str, list[list[str]]]:
    """Lines of `a b c d`, by the `: section` line above them."""
    sections: dict[str, list[list[str]]] = {}
    section = ""
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        if line.startswith(":"):
            section = line[1:].strip()
        elif len(words := line.split()) == 4:
            sections.setdefault(section, []).append(words)
        elif words:
            raise UsageError(
                f"{path}, line {number}: expected four words or `: section`, and found {shortened(line)}"
            )
    if not sections:
        raise UsageError(f"{path} holds no questions")
    return sections
