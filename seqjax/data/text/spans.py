"""Spans from IOB tags, by the rules of the CoNLL-2000 task's conlleval."""

import re
from collections.abc import Iterable, Sequence

# Besides IOB1 and IOB2, there are IOBES and its other spellings: BILOU, BMES and BMEWO.
_SPAN_TAG = re.compile(r"O|[BIMESLUW]([-_].+)?")
_OPENS, _CLOSES = "BSUW", "ESLUW"


def are_span_tags(tags: Iterable[str]) -> bool:
    tags = list(tags)
    return all(map(_SPAN_TAG.fullmatch, tags)) and any(tag[0] in "BI" or tag[1:] for tag in tags)


def find_spans(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Each span's start, end and type. An I that continues no span of its type starts one."""
    spans, start, kind = set(), None, ""
    for index, tag in enumerate([*tags, "O"]):
        is_inside = tag != "O" and bool(_SPAN_TAG.fullmatch(tag))
        if start is not None and (
            not is_inside or tag[0] in _OPENS or tag[2:] != kind or tags[index - 1][0] in _CLOSES
        ):
            spans.add((start, index, kind))
            start = None
        if is_inside and start is None:
            start, kind = index, tag[2:]
    return spans


def span_scores(true: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]) -> dict[str, float]:
    """Over all sentences' spans, of which one is right if its ends and its type are. 0 / 0 is 0."""
    right = expected = found = 0
    for theirs, ours in zip(map(find_spans, true), map(find_spans, predicted), strict=True):
        right, expected, found = right + len(theirs & ours), expected + len(theirs), found + len(ours)
    return {
        "span_f1": 2 * right / max(1, expected + found),
        "span_precision": right / max(1, found),
        "span_recall": right / max(1, expected),
    }
