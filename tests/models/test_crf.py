"""The CRF against a sum over every sequence of tags."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import seqjax
from seqjax.models.crf import LinearChainCRF
from seqjax.models.tagger import Tagger

LENGTHS = np.array([4, 1, 3, 2])
REAL = np.arange(4) < LENGTHS[:, None]


def draw(scale):
    rng = np.random.default_rng(scale)
    return [scale * rng.normal(size=shape).astype("f") for shape in (3, (3, 3), 3, (4, 4, 3))]


def all_scores(chain, logits):
    return {
        tags: chain.first[tags[0]]
        + sum(logits[step, tag] for step, tag in enumerate(tags))
        + sum(chain.transitions[pair] for pair in itertools.pairwise(tags))
        + chain.last[tags[-1]]
        for tags in itertools.product(range(3), repeat=len(logits))
    }


@pytest.mark.parametrize("scale", [1, 10])
def test_the_partition_and_the_best_tags(scale):
    *parts, logits = draw(scale)
    chain = LinearChainCRF(*parts)
    partitions, best = (
        jax.jit(LinearChainCRF.log_partition)(chain, logits, REAL),
        jax.jit(LinearChainCRF.best_tags)(chain, logits, REAL),
    )
    for row, length in enumerate(LENGTHS):
        scores = all_scores(chain, logits[row, :length])
        assert partitions[row] == pytest.approx(logsumexp(list(scores.values())), abs=1e-4)
        assert tuple(best[row, :length].tolist()) == max(scores, key=scores.get)


@pytest.mark.parametrize("crf", [True, False])
def test_the_loss_sums_over_an_unknown_tag(crf):
    *parts, logits = draw(1)
    chain = LinearChainCRF(*(part * crf for part in parts))
    model = Tagger(3, seqjax.Stack([seqjax.GRU(2)]), 2, 2, crf=crf)
    tags = np.array([[0, 2, -1, 1], [1, 0, 0, 0], [2, 2, 0, 0], [-1, 1, 0, 0]])
    params = chain._asdict() | {"embedding": np.zeros((2, 2), "f")}
    losses = model.apply({"params": params}, logits, LENGTHS, tags, method="losses")
    for row, length in enumerate(LENGTHS):
        scores = all_scores(chain, logits[row, :length])
        fitting = [
            s
            for path, s in scores.items()
            if all(t in (p, -1) for p, t in zip(path, tags[row], strict=False))
        ]
        assert losses[row] == pytest.approx(logsumexp(list(scores.values())) - logsumexp(fitting), abs=1e-5)


def test_known_tags_cost_what_they_do_among_unknown_ones():
    *parts, logits = draw(1)
    model, tags = Tagger(3, seqjax.Stack([seqjax.GRU(2)]), 2, 2, crf=True), np.arange(16).reshape(4, 4) % 3
    chain = LinearChainCRF(*parts)
    params = chain._asdict() | {"embedding": np.zeros((2, 2), "f")}
    losses = model.apply({"params": params}, logits, LENGTHS, tags, True, method="losses")
    for row, length in enumerate(LENGTHS):
        scores = all_scores(chain, logits[row, :length])
        expected = logsumexp(list(scores.values())) - scores[tuple(tags[row, :length])]
        assert losses[row] == pytest.approx(expected, abs=1e-5)


def test_the_search_among_many_tags_is_exact():
    """Transitions that outweigh the logits make it try nearly every source."""
    rng, search = np.random.default_rng(0), jax.jit(LinearChainCRF.best_tags)
    for scale in (0.1, 10):
        first, last, logits = (rng.normal(size=shape).astype("f") for shape in (70, 70, (4, 3, 70)))
        moves = scale * rng.normal(size=(70, 70)).astype("f")
        best = search(LinearChainCRF(first, moves, last), logits, np.ones((4, 3), bool))
        for row, (a, b, c) in enumerate(logits):
            every = (first + a)[:, None, None] + (moves + b)[:, :, None] + (moves + c + last)[None]
            assert tuple(best[row].tolist()) == np.unravel_index(every.argmax(), every.shape)
