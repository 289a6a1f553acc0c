"""Text that stands inside another, as a held-out file does in the file that it was cut from."""

import collections
import logging
from collections.abc import Collection, Iterable, Iterator

from seqjax.data.cache import cached_json
from seqjax.data.splits import is_beyond_chance
from seqjax.data.text.corpus import Spans, Text

PROBES, PROBE_CHARACTERS = 16, 200
# More are a sign of boilerplate, or of a text that repeats itself by design.
MAX_COPIES = 4
_MIN_LINE_LENGTH, _MAX_LINE_LENGTH = 20, 2**20
_SAMPLED_CHARACTERS = 100_000

_log = logging.getLogger(__name__)


def find_copies(text: Text, of: Text) -> Spans:
    """Where `text` repeats long parts `of` another, or many of its lines. docs/text.md gives the rules."""
    key = ["passages and lines", text.sha256, of.sha256]
    return cached_json(key, lambda: merged(_passages(text, of) + _shared_lines(text, of)))


def without_copies(text: Text, of: Text) -> Text:
    spans = find_copies(text, of)
    if not spans or (rest := text.without(spans)).characters == 0:
        return text
    _log.info(f"Left out of {text.name}: {text.characters - rest.characters:,} characters of {of.name}.")
    return rest


def merged(spans: Iterable[list[int]]) -> Spans:
    """In order, and apart."""
    found: Spans = []
    for start, stop in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1][1] = max(found[-1][1], stop)
        else:
            found.append([start, stop])
    return found


def excerpts(text: Text, spans: Spans) -> list[str]:
    """In one pass. The spans may overlap."""
    found, position = [""] * len(spans), 0
    for piece in text.pieces():
        for index, (start, stop) in enumerate(spans):
            found[index] += piece[max(0, start - position) : max(0, stop - position)]
        position += len(piece)
    return found


def _passages(text: Text, of: Text) -> Spans:
    """Each of the other text's equal parts is looked for by its first characters."""
    if (count := min(PROBES, of.characters // PROBE_CHARACTERS)) < 2:
        return []
    edges = [of.characters * index // count for index in range(count + 1)]
    places = _occurrences(text, excerpts(of, [[edge, edge + PROBE_CHARACTERS] for edge in edges[:-1]]))
    shifts = [
        {place - edge for place in found} if len(found) <= MAX_COPIES else set()
        for edge, found in zip(edges, places, strict=False)
    ]
    # A probe alone may be a quotation. With its neighbour at the right distance, it is part of a copy.
    return [
        [edges[index] + shift, min(text.characters, edges[index + 2] + shift)]
        for index in range(count - 1)
        for shift in shifts[index] & shifts[index + 1]
    ]


def _shared_lines(text: Text, of: Text) -> Spans:
    """A sample of the lines decides, so that a large text that shares none takes no memory."""
    sample, found = _long_lines(of, 1 + of.characters // _SAMPLED_CHARACTERS), collections.Counter[int]()
    for _, lines in _lines(text) if sample else ():
        found.update(filter(sample.__contains__, map(hash, lines)))
    # By distinct lines, so that one frequent separator does not make all lines seem to recur.
    recurring = sum(count > 1 for count in found.values()) / max(1, len(found))
    if not is_beyond_chance(len(found), len(sample), recurring):
        return []
    wanted, spans = _long_lines(of, 1), []
    for position, lines in _lines(text):
        for line in lines:
            start, position = position, min(text.characters, position + len(line) + 1)
            spans += [[start, position]] * (hash(line) in wanted)
    return spans


def _long_lines(text: Text, stride: int) -> Collection[int]:
    """Their hashes."""
    return {
        hash(line) for _, lines in _lines(text) for line in lines[::stride] if len(line) >= _MIN_LINE_LENGTH
    }


def _lines(text: Text) -> Iterator[tuple[int, list[str]]]:
    """Some at a time, with the position of the first. One that is too long to hold loses its start."""
    position, held = 0, ""
    for piece in text.pieces():
        *lines, rest = (held := held + piece).split("\n")
        yield position, lines
        rest = rest if len(rest) <= _MAX_LINE_LENGTH else ""
        position, held = position + len(held) - len(rest), rest
    yield position, [held]


def _occurrences(text: Text, probes: list[str]) -> list[list[int]]:
    """Where each probe starts, up to one more time than a copy could."""
    places: dict[int, list[int]] = collections.defaultdict(list)
    position, held = 0, ""
    for piece in text.pieces():
        held += piece
        for index, probe in enumerate(probes):
            found = -1
            while len(places[index]) <= MAX_COPIES and (found := held.find(probe, found + 1)) >= 0:
                places[index].append(position + found)
        passed = max(0, len(held) - PROBE_CHARACTERS + 1)
        position, held = position + passed, held[passed:]
    return [places[index] for index in range(len(probes))]
