"""Finding a run's training text in a later text, by hashes. The run keeps none of the text itself."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqjax.data.cache import cached_json
from seqjax.data.passages import excerpts, merged
from seqjax.data.text import Spans, Text
from seqjax.data.vocabulary import code_points

_ENDING_CHARACTERS = 1024
_PARTS, _PART_ENDING_CHARACTERS = 16, 200


class Ending(NamedTuple):
    """Identifies the last characters of a text, or of a part of it."""

    characters: int
    total: int  # of their code points, which is quick to search for
    sha256: str
    position: int  # where they end in that text

    def find(self, text: Text, start: int) -> int | None:
        """The first position from `start` on at which these characters end."""
        size, position, held = self.characters, max(0, start - self.characters), ""
        for piece in text.part("", position, text.characters).pieces():
            held += piece
            sums = np.cumsum(np.insert(code_points(held), 0, 0), dtype=np.int64)
            for index in np.flatnonzero(sums[size:] - sums[:-size] == self.total).tolist():
                if _sha256(held[index : index + size]) == self.sha256:
                    return position + index + size
            passed = max(0, len(held) - size + 1)
            position, held = position + passed, held[passed:]
        return None


def endings_of(text: Text) -> tuple[Ending, list[Ending]]:
    """The text's own ending, and its fingerprint: the endings of its equal parts."""
    count = max(1, min(_PARTS, text.characters // _PART_ENDING_CHARACTERS))
    sizes = [_ENDING_CHARACTERS] + [_PART_ENDING_CHARACTERS] * count
    stops = [text.characters * index // count for index in (count, *range(1, count + 1))]
    spans = [[max(0, stop - size), stop] for size, stop in zip(sizes, stops, strict=True)]

    def make() -> list[Ending]:
        return [
            Ending(len(each), int(code_points(each).sum()), _sha256(each), stop)
            for each, stop in zip(excerpts(text, spans), stops, strict=True)
        ]

    whole, *parts = itertools.starmap(Ending, cached_json(["endings", text.sha256, spans], make))
    return whole, parts


def find_fingerprint(text: Text, fingerprint: Sequence[Ending]) -> Spans:
    """Where `text` holds most of the fingerprint's text, even if edited. docs/text.md gives the rule."""
    length, found = fingerprint[-1].position, list[tuple[int, int]]()
    if 2 * text.characters <= length:
        return []
    for number, ending in enumerate(fingerprint, 1):
        position, last = found[-1] if found else (0, 0)
        # In text that repeats itself, the first place after the last need not be the right one.
        if place := ending.find(text, last + ending.position - position) or ending.find(text, last + 1):
            found.append((ending.position, place))
        elif 2 * (number - len(found)) >= len(fingerprint):
            return []  # A few parts may be a licence, which other texts have too.
    marks = [(0, 0), *found, (length, text.characters)]
    return merged(
        [max(earliest, place - (position - before)), min(latest, place + (after - position))]
        for (before, earliest), (position, place), (after, latest) in zip(
            marks, found, marks[2:], strict=False
        )
    )


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
