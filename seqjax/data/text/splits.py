"""Preventing leakage between a language model's training text and its held-out text."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from seqjax.data.text.corpus import Spans, Text
from seqjax.data.text.endings import Ending, find_fingerprint
from seqjax.data.text.passages import find_copies, merged
from seqjax.errors import UsageError

_MAX_DROPPED_FRACTION = 0.9  # of the training text, to a held-out split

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
        if rest <= (longer == "train") * (1 - _MAX_DROPPED_FRACTION) * train.characters:
            raise UsageError(
                f"--{longer}={texts[longer].name} holds little but the text of --{other}. Give other text, "
                f"or leave out --{name}. To score the training text, name one file as both"
            )
        count = sum(stop - start for start, stop in found)
        _log.info(f"--{longer} leaves out {count:,} characters, which --{other} has too.")
    return spans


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


def new_text(text: Text, fingerprint: Sequence[Ending], trained_sha256: str) -> Text:
    """`text` without the training text that has this fingerprint, if it has grown from that."""
    if not fingerprint:
        return text
    is_own = text.sha256 == trained_sha256
    if is_own or not (rest := text.without(find_fingerprint(text, fingerprint))).characters:
        _log.warning(f"{text.name} is the run's own text, so these scores are not held out.")
        return text
    if count := text.characters - rest.characters:
        _log.info(f"{text.name}: {count:,} characters are the run's training text, and are not scored.")
    return rest
