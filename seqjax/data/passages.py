"""Held-out text that stands inside the training text, as in a file that was never split."""

import collections
import logging

from seqjax.data.cache import cached_json
from seqjax.data.text import Text

_PROBES, _PROBE_CHARACTERS = 16, 200
# More are a sign of boilerplate, or of a text that repeats itself by design.
_MOST_COPIES = 4

_log = logging.getLogger(__name__)


def without_copies(train: Text, held_out: Text) -> Text:
    """`train` without its copies of `held_out`, or of long parts of that. docs/text.md gives the rule."""
    spans = cached_json(["copies", train.sha256, held_out.sha256], lambda: _find_copies(train, held_out))
    if not spans or (rest := train.without(spans)).characters == 0:
        return train
    count = train.characters - rest.characters
    _log.info(f"Training leaves out {count:,} characters that repeat {held_out.name}.")
    return rest


def _find_copies(train: Text, held_out: Text) -> list[list[int]]:
    """Spans of `train`. Each of the held-out text's equal parts is looked for by its first characters."""
    if (count := min(_PROBES, held_out.characters // _PROBE_CHARACTERS)) < 2:
        return []
    edges = [held_out.characters * index // count for index in range(count + 1)]
    places = _occurrences(train, _excerpts(held_out, edges[:-1]))
    shifts = [
        {place - edge for place in found} if len(found) <= _MOST_COPIES else set()
        for edge, found in zip(edges, places, strict=False)
    ]
    # A probe alone may be a quotation. With its neighbour at the right distance, it is part of a copy.
    spans = sorted(
        [edges[index] + shift, min(train.characters, edges[index + 2] + shift)]
        for index in range(count - 1)
        for shift in shifts[index] & shifts[index + 1]
    )
    merged = spans[:1]
    for start, stop in spans:
        if start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


def _excerpts(text: Text, starts: list[int]) -> list[str]:
    excerpts, position = [""] * len(starts), 0
    for piece in text.pieces():
        for index, start in enumerate(starts):
            excerpts[index] += piece[max(0, start - position) : max(0, start + _PROBE_CHARACTERS - position)]
        position += len(piece)
    return excerpts


def _occurrences(text: Text, probes: list[str]) -> list[list[int]]:
    """Where each probe starts, up to one more time than a copy could."""
    places: dict[int, list[int]] = collections.defaultdict(list)
    position, held = 0, ""
    for piece in text.pieces():
        held += piece
        for index, probe in enumerate(probes):
            found = -1
            while len(places[index]) <= _MOST_COPIES and (found := held.find(probe, found + 1)) >= 0:
                places[index].append(position + found)
        passed = max(0, len(held) - _PROBE_CHARACTERS + 1)
        position, held = position + passed, held[passed:]
    return [places[index] for index in range(len(probes))]
