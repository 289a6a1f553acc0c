"""Beam search against plain loops, on a model whose next token depends on the whole prefix."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from seqjax.decoding import beam_search

WORDS, END, LIMITS = 4, 1, np.array([4, 2, 4, 1, 3, 4, 4, 4])
TABLE = np.random.default_rng(0).normal(0, 1.5, (len(LIMITS), 101, WORDS)).astype("f")


def search(beams, penalty):
    def step(state, tokens):
        state = (state * WORDS + tokens) % 101
        return state, jnp.asarray(TABLE)[np.arange(len(LIMITS))[:, None], state]

    start = jnp.zeros((len(LIMITS), beams), jnp.int32)
    found = beam_search(
        step, start, jnp.asarray(LIMITS), beams=beams, width=4, end_id=END, length_penalty=penalty
    )
    return [tuple(row[:length].tolist()) for row, length in zip(*found[:2], strict=True)], found.scores


def log_p(row, tokens):
    state, total = END, 0.0
    for token in tokens:
        total, state = total + log_softmax(TABLE[row, state])[token], (state * WORDS + token) % 101
    return total


def by_lists(row, beams, penalty):
    alive, ended = [()], []
    while alive and (len(ended) < beams or log_p(row, alive[0]) > max(log_p(row, h) for h in ended)):
        words = range(WORDS) if len(alive[0]) + 1 < LIMITS[row] else [END]
        kept = sorted(((*h, w) for h in alive for w in words), key=lambda h: -log_p(row, h))[:beams]
        alive, ended = [h for h in kept if h[-1] != END], ended + [h for h in kept if h[-1] == END]
    return max(ended, key=lambda h: log_p(row, h) / len(h) ** penalty)


@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (2, 0.0), (3, 1.0)])
def test_a_narrow_beam(beams, penalty):
    assert search(beams, penalty)[0] == [by_lists(row, beams, penalty) for row in range(len(LIMITS))]


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_wide_beam_finds_the_best_of_all(penalty):
    found, scores = search(64, penalty)
    for row, limit in enumerate(LIMITS):
        every = [(*h, END) for length in range(limit) for h in itertools.product([0, 2, 3], repeat=length)]
        scored = {h: log_p(row, h) / len(h) ** penalty for h in every}
        assert found[row] == max(scored, key=scored.get)
        assert scores[row] == pytest.approx(scored[found[row]], abs=1e-5)
    assert found != search(1, penalty)[0]


@pytest.mark.parametrize("beams", [2, 3, 5])
def test_unlikely_hypotheses_that_end_early_do_not_cut_off_a_sure_one(beams):
    """As under label smoothing: the model is sure of eight tokens, and its second choice is always to end."""

    def step(time, tokens):
        return time + 1, jnp.where(
            (time < 8)[..., None], jnp.array([6.0, 1, 0, 0]), jnp.array([0, 6.0, 0, 0])
        )

    options = {"beams": beams, "width": 12, "end_id": END, "length_penalty": 1.0}
    found = beam_search(step, jnp.zeros((1, beams), int), jnp.array([12]), **options)
    assert found.tokens[0, : found.lengths[0]].tolist() == [0] * 8 + [END]
