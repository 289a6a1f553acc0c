"""Putting a language model's likeliest tokens into a line of text."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from seqjax.data.tokenizer import Tokenizer

BLANK = "<mask>"

# From a line's token ids and some places in it, the probability of every token at each.
Probabilities: TypeAlias = Callable[[np.ndarray, Sequence[int]], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Prediction:
    text: str
    candidates: list[list[tuple[str, float]]]  # for each blank, tokens and probabilities, likeliest first


def fill(line: str, blank: str, tokenizer: Tokenizer, probabilities: Probabilities, count: int) -> Prediction:
    """Each blank stands for one token. All are guessed at once."""
    *parts, tail = line.split(blank)
    if not parts:
        return Prediction(line, [])
    # A subword holds the space before it, so a blank after a space stands for such a subword.
    spaced = [tokenizer.kind == "bpe" and part.endswith(" ") for part in parts]
    ids: list[int] = []
    places = []
    for part, takes_space in zip(parts, spaced, strict=True):
        ids += [*tokenizer.encode(part[:-1] if takes_space else part).tolist(), tokenizer.vocab_size]
        places.append(len(ids) - 1)
    rows = probabilities(np.array(ids + tokenizer.encode(tail).tolist(), np.int32), places)
    found = [_likeliest(row, tokenizer, count) for row in rows]
    words = [options[0][0] if options else blank for options in found]
    filled = (
        part + (word.removeprefix(" ") if takes_space else word)
        for part, word, takes_space in zip(parts, words, spaced, strict=True)
    )
    return Prediction("".join(filled) + tail, found)


def extend(line: str, tokenizer: Tokenizer, probabilities: Probabilities, count: int) -> Prediction:
    ids = tokenizer.encode(line)
    options = _likeliest(probabilities(ids, [len(ids)])[0], tokenizer, count)
    space = " " if tokenizer.kind == "word" and line[-1:].strip() else ""
    return Prediction(line + space + options[0][0] if options else line, [options])


def _likeliest(probabilities: np.ndarray, tokenizer: Tokenizer, count: int) -> list[tuple[str, float]]:
    """Neither the unknown token nor a line break is offered, so that a line stays one line."""
    options: list[tuple[str, float]] = []
    for index in np.argsort(-probabilities, kind="stable"):
        token = tokenizer.continuation("", [int(index)])
        if index != tokenizer.unknown_id and "\n" not in token and "\r" not in token:
            options.append((token, float(probabilities[index])))
        if len(options) == count:
            break
    return options
