"""Fill-mask and next-token prediction for a line of text."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from seqjax.data.text.tokenizer import Tokenizer

MASK_TOKEN = "<mask>"

# From a line's token ids and some places in it, the probability of every token at each.
Probabilities: TypeAlias = Callable[[np.ndarray, Sequence[int]], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Prediction:
    text: str
    candidates: list[list[tuple[str, float]]]  # for each mask, tokens and probabilities, likeliest first


def encode(line: str, mask_token: str, tokenizer: Tokenizer) -> np.ndarray:
    """A line's token ids, with the id `vocab_size` for each mask token."""
    *parts, tail = line.split(mask_token)
    ids: list[int] = []
    for part in parts:
        before = part[:-1] if _includes_space(part, tokenizer) else part
        ids += [*tokenizer.encode(before).tolist(), tokenizer.vocab_size]
    return np.array(ids + tokenizer.encode(tail).tolist(), np.int32)


def fill(
    line: str, mask_token: str, tokenizer: Tokenizer, probabilities: Probabilities, count: int
) -> Prediction:
    """Each mask stands for one token. All are predicted in one pass."""
    *parts, tail = line.split(mask_token)
    if not parts:
        return Prediction(line, [])
    ids = encode(line, mask_token, tokenizer)
    rows = probabilities(ids, np.flatnonzero(ids == tokenizer.vocab_size).tolist())
    found = [_top_candidates(row, tokenizer, count) for row in rows]
    words = [options[0][0] if options else mask_token for options in found]
    filled = (
        part + (word.removeprefix(" ") if _includes_space(part, tokenizer) else word)
        for part, word in zip(parts, words, strict=True)
    )
    return Prediction("".join(filled) + tail, found)


def extend(
    line: str, ids: np.ndarray, tokenizer: Tokenizer, probabilities: Probabilities, count: int
) -> Prediction:
    """Adds the likeliest token after `ids`, which are those of the line that the model reads."""
    options = _top_candidates(probabilities(ids, [len(ids)])[0], tokenizer, count)
    space = " " if tokenizer.kind == "word" and line[-1:].strip() else ""
    return Prediction(line + space + options[0][0] if options else line, [options])


def _includes_space(before_mask: str, tokenizer: Tokenizer) -> bool:
    """A subword holds the space before it, so a mask after a space stands for such a subword."""
    return tokenizer.kind == "bpe" and before_mask.endswith(" ")


def _top_candidates(probabilities: np.ndarray, tokenizer: Tokenizer, count: int) -> list[tuple[str, float]]:
    """Never the unknown token, a subword that is part of a character, or a line break."""
    options: list[tuple[str, float]] = []
    for index in np.argsort(-probabilities, kind="stable"):
        token = tokenizer.continuation("", [int(index)])
        if index != tokenizer.unknown_id and {"\n", "\r", "\ufffd"}.isdisjoint(token):
            options.append((token, float(probabilities[index])))
        if len(options) == count:
            break
    return options
