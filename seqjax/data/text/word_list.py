"""A vocabulary for text that is cut into words already."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from seqjax.data.text.tokenizer import load_backend
from seqjax.data.text.vocabulary import UNKNOWN


class WordList:
    """Id 0 is the unknown word."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(dict.fromkeys([UNKNOWN, *words]))
        self.ids = {word: index for index, word in enumerate(self.words)}

    @classmethod
    def most_common(cls, words: Iterable[str], limit: int) -> Self:
        """Unless the text is tiny, words that occur only once are left out, so that training sees <unk>."""
        counts = collections.Counter(words)
        min_count = 2 if counts.total() > 1000 else 1
        return cls([word for word, count in counts.most_common(limit - 1) if count >= min_count])

    def __len__(self) -> int:
        return len(self.words)

    def to_json(self) -> str:
        from tokenizers import Tokenizer, models

        return Tokenizer(models.WordLevel(self.ids, UNKNOWN)).to_str()

    @classmethod
    def load(cls, path: Path) -> Self:
        ids = load_backend(path).get_vocab()
        return cls(sorted(ids, key=ids.get))
