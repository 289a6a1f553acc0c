import jax
import numpy as np
import pytest

import seqjax
from seqjax.kernels.fused.softmax import cross_entropy
from tests import reference
from tests.arrays import assert_close
from tests.kernels.test_fused import BUILDS

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernel runs on a CPU")


def problem(tokens, words, features):
    rng = np.random.default_rng(0)
    states, table, bias = (
        rng.standard_normal(s, "f") for s in ((tokens, features), (words, features), words)
    )
    targets = np.append(rng.integers(words, size=tokens - 1), words - 1).astype(np.int32)
    return [states, table / features**0.5, bias, targets, rng.random(tokens, "f") / tokens]


@pytest.mark.parametrize("instructions", BUILDS)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (17, 97, 3), (64, 96, 64), (531, 1733, 70), (40, 200, 300)], ids=str
)
def test_softmax_of_any_size(monkeypatch, instructions, sizes):
    monkeypatch.setenv("SEQJAX_INSTRUCTIONS", instructions)
    arrays = problem(*sizes)
    expected = reference.cross_entropy(*arrays)
    assert_close(cross_entropy(*arrays), expected)
    assert_close(cross_entropy(*arrays[:-1], None), expected[:1])


@pytest.mark.parametrize("instructions", BUILDS)
def test_softmax_in_mixed_precision(monkeypatch, instructions):
    """Rarely, a gradient that is near a tie rounds the other way."""
    monkeypatch.setenv("SEQJAX_INSTRUCTIONS", instructions)
    arrays = problem(300, 200, 70)
    with seqjax.mixed_precision():
        found = cross_entropy(*arrays)
    for ours, expected in zip(found, reference.cross_entropy(*arrays, reference.to_bfloat16), strict=True):
        assert np.linalg.norm(ours - expected) < 5e-5 * np.linalg.norm(expected)


def test_softmax_of_extreme_logits():
    states, table, bias, targets, weights = problem(20, 300, 4)
    bias[:200], bias[250], targets = -np.inf, 500, 200 + targets % 100
    arrays = states, table, bias, targets, weights
    assert_close(cross_entropy(*arrays), reference.cross_entropy(*arrays))
    states[3, 0] = np.nan
    assert np.isnan(cross_entropy(*arrays)[0]).tolist() == [row == 3 for row in range(20)]


@pytest.mark.parametrize("target", [-1, 9])
def test_softmax_targets_are_checked(target):
    arrays = problem(5, 9, 2)
    arrays[3][0] = target
    with pytest.raises(Exception, match="targets holds an index out of range"):
        jax.block_until_ready(cross_entropy(*arrays))
