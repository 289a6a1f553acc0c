"""BLEU and chrF, as sacrebleu defines them."""

import collections
import importlib.util
import itertools
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from seqjax.data.text.pairs import Pairs
from seqjax.errors import how_to_install, require

_PURPOSE = "Scoring by BLEU and chrF"
NO_SACREBLEU = how_to_install(["sacrebleu"], _PURPOSE)

# How Unicode's names start, for scripts whose spaces, if any, do not mark words as 13a expects.
_HAN = ("CJK", "IDEOGRAPHIC")
_UNSPACED = (
    *_HAN,
    "HIRAGANA",
    "KATAKANA",
    "HALFWIDTH",
    "HANGUL",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)
_LATIN_WORD = re.compile("[A-Za-z]+")
_MIN_UNSPACED_FRACTION = 1 / 3
_MIN_HAN_FRACTION = 0.9


def has_sacrebleu() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


def references_by_source(pairs: Pairs) -> dict[int, list[str]]:
    """For the first row of each distinct source, all of that source's distinct targets.

    If no source has two, every row stands for itself, as a repeated line does for sacrebleu's own command.
    """
    first: dict[Hashable, int] = {}
    groups: dict[int, dict[str, None]] = collections.defaultdict(dict)
    for row, (source, target) in enumerate(zip(pairs.sources, pairs.targets, strict=True)):
        key = source if isinstance(source, str) else source.astype(float).tobytes()
        # Empty sources are missing ones, and have nothing in common.
        groups[first.setdefault(key, row) if key else row][target] = None
    if all(len(targets) == 1 for targets in groups.values()):
        return {row: [target] for row, target in enumerate(pairs.targets)}
    return {row: list(filter(None, targets)) or [""] for row, targets in groups.items()}


def suitable_tokenizer(references: Iterable[str]) -> str:
    """Never MeCab, which Japanese and Korean would need: a score must not depend on what is installed."""
    # One Latin name would outweigh a Chinese clause in letters.
    characters = collections.Counter("".join(_LATIN_WORD.sub("a", each) for each in references))
    letters = [(unicodedata.name(each, ""), count) for each, count in characters.items() if each.isalpha()]
    han, unspaced, total = (
        sum(count for name, count in letters if name.startswith(starts)) for starts in (_HAN, _UNSPACED, "")
    )
    if unspaced <= _MIN_UNSPACED_FRACTION * total:
        return "13a"
    return "zh" if han >= _MIN_HAN_FRACTION * unspaced else "char"


def bleu_and_chrf(
    translations: Sequence[str], references: Sequence[Sequence[str]], tokenizer: str | None = None
) -> dict[str, Any]:
    """Corpus BLEU and chrF, from 0 to 100, and their signatures. Each translation has its own references."""
    require("sacrebleu", _PURPOSE)
    from sacrebleu.metrics import BLEU, CHRF

    tokenizer = tokenizer or suitable_tokenizer(itertools.chain.from_iterable(references))
    scorers = {"bleu": BLEU(tokenize=tokenizer, force=True), "chrf": CHRF()}
    streams = list(itertools.zip_longest(*references))  # sacrebleu passes over `None`.
    scores = {name: scorer.corpus_score(translations, streams).score for name, scorer in scorers.items()}
    return scores | {f"{name}_signature": str(scorer.get_signature()) for name, scorer in scorers.items()}
