"""Keeping a language model's held-out text apart from the text that it learns from."""

import hashlib
import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from seqjax.data.cache import cached_json
from seqjax.data.passages import find_copies, merged
from seqjax.data.text import Spans, Text
from seqjax.data.vocabulary import code_points
from seqjax.errors import UsageError

_ENDING_CHARACTERS = 1024
_MOST_TO_LOSE = 0.9  # of the training text, to a held-out split

_log = logging.getLogger(__name__)


def without_shared_files(texts: Mapping[str, Text]) -> dict[str, Text]:
    """Each content in one split. It stays in the later split, unless the earlier has nothing else."""
    texts = dict(texts)
    for earlier, later in (("train", "test"), ("train", "valid"), ("valid", "test")):
        if not {earlier, later} <= texts.keys():
            continue
        ours, theirs = texts[earlier].contents.keys(), texts[later].contents.keys()
        if ours - theirs:
            texts[earlier] = _without(texts, earlier, later)
        elif theirs - ours:
            texts[later] = _without(texts, later, earlier)
        elif ours and earlier == "train":
            _check_is_meant(texts[earlier], texts[later], later)
    return texts


def _without(texts: Mapping[str, Text], split: str, other: str) -> Text:
    kept, theirs = [], texts[other].contents
    for source in texts[split].sources:
        if source.content in theirs:
            same = theirs[source.content].file.path
            _log.info(
                "%s is left out of --%s, since --%s has it as %s.", source.file.path, split, other, same
            )
        else:
            kept.append(source)
    return texts[split].only(kept)


def _check_is_meant(train: Text, held_out: Text, flag: str) -> None:
    """Only by naming one file twice does a user ask for a score on the training text."""
    ours, theirs = Path(train.name), Path(held_out.name)
    # Unlike pathlib's, this is false for a list of names that is too long to be one.
    if not (os.path.isfile(ours) and os.path.isfile(theirs) and ours.samefile(theirs)):  # noqa: PTH113
        raise UsageError(
            f"--train={train.name} holds nothing but the text of --{flag}={held_out.name}. "
            f"Give other text, or leave out --{flag}. To score the training text, name one file as both"
        )
    _log.warning("%s is both --train and --%s, so that score is of the training text.", train.name, flag)


def shared_passages(texts: Mapping[str, Text]) -> dict[str, Spans]:
    """What to leave out of each split. Of the training text and a held-out one, the longer gives way."""
    train, spans = texts["train"], {name: Spans() for name in texts}
    # One file that is named as both is meant as both.
    for name in [name for name, text in texts.items() if text.sha256 != train.sha256]:
        longer, other = (name, "train") if texts[name].characters > train.characters else ("train", name)
        if not (found := find_copies(texts[longer], texts[other])):
            continue
        spans[longer] = merged(spans[longer] + found)
        rest = texts[longer].without(spans[longer]).characters
        if rest <= (longer == "train") * (1 - _MOST_TO_LOSE) * train.characters:
            raise UsageError(
                f"--{longer}={texts[longer].name} holds little but the text of --{other}. Give other text, "
                f"or leave out --{name}. To score the training text, name one file as both"
            )
        count = sum(stop - start for start, stop in found)
        _log.info(f"--{longer} leaves out {count:,} characters, which --{other} has too.")
    return spans


class Ending(NamedTuple):
    """Identifies a text and its last characters without holding them, so that a later run can find them."""

    characters: int
    total: int  # of their code points, which is quick to search for
    sha256: str
    text_characters: int
    text_sha256: str

    @classmethod
    def of(cls, text: Text) -> Self:
        def make() -> tuple[int, int, str, int, str]:
            last = "".join(
                text.part("", max(0, text.characters - _ENDING_CHARACTERS), text.characters).pieces()
            )
            return (
                len(last),
                int(code_points(last).sum()),
                _sha256([last]),
                text.characters,
                _sha256(text.pieces()),
            )

        return cls(*cached_json(["ending and whole", text.sha256, _ENDING_CHARACTERS], make))

    def find(self, text: Text, start: int) -> int | None:
        """The first position from `start` on at which these characters end."""
        size, position, held = self.characters, max(0, start - self.characters), ""
        for piece in text.part("", position, text.characters).pieces():
            held += piece
            sums = np.cumsum(np.insert(code_points(held), 0, 0), dtype=np.int64)
            for index in np.flatnonzero(sums[size:] - sums[:-size] == self.total).tolist():
                if _sha256([held[index : index + size]]) == self.sha256:
                    return position + index + size
            passed = max(0, len(held) - size + 1)
            position, held = position + passed, held[passed:]
        return None


def hold_out_unseen(
    text: Text, whole_words: bool, endings: Sequence[Ending], trained_files: Collection[str], left_out: Spans
) -> tuple[Text, Text]:
    """Holds out the last tenth, but for what comes before the end of a text or file that was trained on."""
    cut = text.without(left_out).characters * 9 // 10
    for start, stop in left_out:
        cut += (stop - start) * (start < cut)
    ends = [source.end for source in text.sources if source.sha256 in trained_files]
    unseen = max([cut, *ends, *(ending.find(text, cut) or 0 for ending in endings)])
    if cut < unseen == text.characters:
        raise UsageError(
            f"the run in --init_from has trained on the end of {text.name}, so that cannot be held out. "
            "Give --valid"
        )
    return text.hold_out_from(unseen, whole_words)


def new_text(text: Text, record: Mapping[str, Any]) -> Text:
    """`text` without the training text of the run of `record`, if it has grown from that."""
    if not record.get("training_endings"):
        return text
    if text.sha256 == record["data_sha256"]["train"]:
        _log.warning(f"{text.name} is the run's own text, so these scores are not held out.")
        return text
    ending = Ending(**record["training_endings"][-1])
    if (count := ending.text_characters) >= text.characters or not (end := ending.find(text, count)):
        return text
    # The ending alone may be a licence, which other texts have too.
    if _sha256(text.part("", end - count, end).pieces()) != ending.text_sha256:
        return text
    _log.info(f"{text.name}: {count:,} characters are the run's training text, and are not scored.")
    return text.without([[end - count, end]])


def _sha256(pieces: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.encode())
    return digest.hexdigest()
