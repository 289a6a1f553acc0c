"""Prints the one caption that has the highest BLEU when it is given to every picture of a table.

python launch/best_constant_caption.py tables/rsicd/test.csv

It is chosen on that very table, by hill climbing over words from the best of the commonest captions. So no
constant caption that training could find should beat it.
"""

import collections
import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sacrebleu.metrics import BLEU

from seqjax.decoding import bleu_and_chrf

CAPTIONS, WORDS, ORDERS = 2000, 150, 4

_Words = tuple[str, ...]


def ngrams(words: _Words) -> collections.Counter[_Words]:
    return collections.Counter(
        words[i : i + n] for n in range(1, ORDERS + 1) for i in range(len(words) - n + 1)
    )


def edits(words: _Words, vocabulary: list[str]) -> Iterator[_Words]:
    """Each deletion, insertion and substitution."""
    for index in range(len(words) + 1):
        for new in [(), *zip(vocabulary)]:
            yield from (words[:index] + new + words[index + skip :] for skip in (0, 1))


def main(path: str) -> None:
    references = pd.read_csv(path, keep_default_na=False).groupby("image")["caption"].agg(list).tolist()
    tokenize = BLEU().tokenizer
    pictures = [[tuple(tokenize(text).split()) for text in each] for each in references]
    # For an n-gram's k-th occurrence in the caption: the pictures that have it as often in some reference.
    matches = collections.Counter(
        pair
        for each in pictures
        for pair in {(gram, k) for text in each for gram, count in ngrams(text).items() for k in range(count)}
    )
    nearest = [sum(min((abs(len(x) - n), len(x)) for x in each)[1] for each in pictures) for n in range(100)]

    def bleu(words: _Words) -> float:
        if not ORDERS <= len(words) < len(nearest):
            return 0
        correct, totals = np.zeros(ORDERS), len(pictures) * (len(words) - np.arange(ORDERS))
        for gram, count in ngrams(words).items():
            correct[len(gram) - 1] += sum(matches[gram, k] for k in range(count))
        return np.prod(correct / totals) ** (1 / ORDERS) * min(1, np.exp(1 - nearest[len(words)] / totals[0]))

    texts = collections.Counter(text for each in pictures for text in each)
    vocabulary = [
        word for word, _ in collections.Counter(w for x in texts.elements() for w in x).most_common(WORDS)
    ]
    peaks = []
    for best in sorted(dict(texts.most_common(CAPTIONS)), key=bleu)[-20:]:
        while bleu(better := max(edits(best, vocabulary), key=bleu)) > bleu(best):
            best = better
        peaks.append(best)
    caption = " ".join(max(peaks, key=bleu))
    print(f"{bleu_and_chrf([caption] * len(references), references)['bleu']:.2f}  {caption}")


if __name__ == "__main__":
    main(*sys.argv[1:])
