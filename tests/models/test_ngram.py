import collections

import numpy as np
import pytest

from seqjax.models.ngram import KneserNey


def textbook(tokens, size, order):
    """p(word | context) by Chen and Goodman's equations, one dictionary at a time."""

    def grams(length):
        return [tuple(tokens[i : i + length]) for i in range(len(tokens) - length + 1)]

    counts = {n: collections.Counter(gram[1:] for gram in set(grams(n + 1))) for n in range(1, order)}
    counts[order] = collections.Counter(grams(order))

    def discounts(length):
        n = collections.Counter(counts[length].values())
        if all(n[count] for count in (1, 2, 3, 4)):
            y = n[1] / (n[1] + 2 * n[2])
            found = [1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]]
            if min(found) > 0:
                return [0, *found]
        return [0, 0.5, 1, 1.5]

    def probabilities(context):
        lower = probabilities(context[1:]) if context else np.full(size, 1 / size)
        found = np.array([counts[len(context) + 1][(*context, word)] for word in range(size)])
        taken = np.array(discounts(len(context) + 1))[np.minimum(found, 3)]
        return (found - taken + taken.sum() * lower) / found.sum() if found.any() else lower

    return lambda history: probabilities(tuple(history[max(0, len(history) - order + 1) :]))


@pytest.mark.parametrize(("order", "length"), [(1, 300), (2, 3000), (3, 3000), (5, 3000), (4, 5)])
def test_probabilities_are_the_textbooks(order, length):
    rng = np.random.default_rng(0)
    train, test = (np.minimum(rng.zipf(1.5, count), 198).astype(np.uint8) for count in (length, 60))
    test[[10, 30]] = 199, 0  # which training lacks
    model = KneserNey.from_arrays(KneserNey.fit(train, 200, order).arrays())
    oracle = textbook(train.tolist(), 200, order)
    expected = np.stack([oracle(test[:end].tolist()) for end in range(60)])
    distributions = np.stack([model.distribution(test[:end]) for end in range(60)])
    np.testing.assert_allclose(distributions, expected, rtol=1e-6)
    np.testing.assert_allclose(distributions.sum(1), 1, rtol=1e-6)
    np.testing.assert_allclose(model.probabilities(test), expected[np.arange(60), test], rtol=1e-6)
