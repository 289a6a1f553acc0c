"""Finding a run's training text in a later text, by hashes. The run keeps none of the text itself."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seqjax.data.cache import cached_json
from seqjax.data.text.corpus import Spans, Text
from seqjax.data.text.passages import MAX_COPIES, PROBE_CHARACTERS, PROBES, excerpts, merged
from seqjax.data.text.vocabulary import code_points

_ENDING_CHARACTERS = 1024
# By edits, as a share of the distance between two endings.
_MAX_GROWTH = 0.1


class Ending(NamedTuple):
    """Identifies the last characters of a text, or of a part of it."""

    characters: int
    total: int  # of their code points, which is quick to search for
    sha256: str
    position: int  # where they end in that text

    def find(self, text: Text, start: int) -> int | None:
        """The first position from `start` on at which these characters end."""
        return next((place for _, place in _occurrences(text, [self], start)), None)


def endings_of(text: Text) -> tuple[Ending, list[Ending]]:
    """The text's own ending, and its fingerprint: its start, and the endings of its equal parts."""
    count = max(1, min(PROBES, text.characters // PROBE_CHARACTERS))
    ends = {text.characters * index // count for index in range(1, count + 1)}
    stops = sorted(ends | {min(PROBE_CHARACTERS, text.characters)})
    spans = [[max(0, text.characters - _ENDING_CHARACTERS), text.characters]]
    spans += [[max(0, stop - PROBE_CHARACTERS), stop] for stop in stops]

    def make() -> list[Ending]:
        return [
            Ending(len(each), int(code_points(each).sum()), _sha256(each), stop)
            for each, (_, stop) in zip(excerpts(text, spans), spans, strict=True)
        ]

    whole, *parts = itertools.starmap(Ending, cached_json(["endings", text.sha256, spans], make))
    return whole, parts


def find_fingerprint(text: Text, fingerprint: Sequence[Ending]) -> Spans:
    """Where `text` holds most of the fingerprint's text, even if edited. docs/text.md gives the rule."""
    places = {ending.position: list[int]() for ending in fingerprint}
    for ending, place in _occurrences(text, fingerprint, 0):
        places[ending.position].append(place)
    starts = [place - fingerprint[0].position for place in places[fingerprint[0].position]]
    places = {position: each for position, each in places.items() if len(each) <= MAX_COPIES}
    after, before = dict[tuple[int, int], int](), dict[tuple[int, int], int]()
    for first, second in itertools.pairwise(position for position in places if places[position]):
        for start, stop in itertools.product(places[first], places[second]):
            if abs((stop - start) / (second - first) - 1) <= _MAX_GROWTH:
                after[first, start], before[second, stop] = stop, start
    copied = after.keys() | before.keys()
    # A few parts may be a licence, which other texts have too.
    if 2 * len({position for position, _ in copied}) <= len(places):
        return _exact_copy(text, fingerprint, starts)
    edges, spans = [0, *places, fingerprint[-1].position], []
    for position, place in copied:
        # Where a copy breaks off, it does so somewhere in the next part.
        index = edges.index(position)
        earliest = max(0, edges[index - 1] - PROBE_CHARACTERS)
        start = before.get((position, place), max(0, place - position + earliest))
        stop = after.get((position, place), min(text.characters, place - position + edges[index + 1]))
        spans.append([start, stop])
    return merged(spans)


def _exact_copy(text: Text, fingerprint: Sequence[Ending], starts: list[int]) -> Spans:
    """For a text that is too short or too repetitive for distances to tell: every ending is in its place."""
    for start in starts:
        spans = [[start + each.position - each.characters, start + each.position] for each in fingerprint]
        if list(map(_sha256, excerpts(text, spans))) == [each.sha256 for each in fingerprint]:
            return [[start, spans[-1][1]]]
    return []


def _occurrences(text: Text, endings: Sequence[Ending], start: int) -> Iterator[tuple[Ending, int]]:
    """Where endings of one size end: each in order, and up to one more time than a copy could."""
    size, counts = endings[0].characters, dict.fromkeys(endings, 0)
    position, held = max(0, start - size), ""
    for piece in text.part("", position, text.characters).pieces():
        held += piece
        sums = np.cumsum(np.insert(code_points(held), 0, 0), dtype=np.int64)
        totals = sums[size:] - sums[:-size]
        for ending in endings:
            for index in np.flatnonzero(totals == ending.total).tolist():
                if counts[ending] > MAX_COPIES:
                    break
                if _sha256(held[index : index + size]) == ending.sha256:
                    counts[ending] += 1
                    yield ending, position + index + size
        passed = max(0, len(held) - size + 1)
        position, held = position + passed, held[passed:]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
