"""The worked values of feed-forward networks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from seqjax.models import feedforward
from seqjax.models.feedforward import FeedForward

CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.float32)


def run(x, *layers, activation="relu"):
    """Each layer is a matrix with a row for each unit, and their biases."""
    names = [*(f"hidden_{index}" for index in range(len(layers) - 1)), "output"]
    params = {
        name: {"kernel": jnp.array(w, float).T, "bias": jnp.array(b, float)}
        for name, (w, b) in zip(names, layers, strict=True)
    }
    *hidden, output = (len(b) for _, b in layers)
    return FeedForward(tuple(hidden), output, activation).apply({"params": params}, jnp.asarray(x))


def test_one_sigmoid_unit():
    unit, x = ([[0.2, 0.3, 0.9]], [0.5]), [0.5, 0.6, 0.1]
    assert run(x, unit)[0] == pytest.approx(0.87)
    assert run(x, unit, ([[1]], [0]), activation="sigmoid")[0] == pytest.approx(0.705, abs=5e-4)
    assert run(x, unit, ([[1]], [0]), activation="tanh")[0] == pytest.approx(np.tanh(0.87))


def test_one_unit_computes_and_and_or_and_two_compute_xor():
    assert (run(CORNERS, ([[1, 1]], [-1]))[:, 0] > 0).tolist() == [0, 0, 0, 1]
    assert (run(CORNERS, ([[1, 1]], [0]))[:, 0] > 0).tolist() == [0, 1, 1, 1]
    assert run(CORNERS, ([[1, 1], [1, 1]], [0, -1]), ([[1, -2]], [0]))[:, 0].tolist() == [0, 1, 1, 0]


def test_layers_with_no_activation_equal_one_layer(monkeypatch):
    monkeypatch.setitem(feedforward.ACTIVATIONS, "none", lambda z: z)
    w1, b1, w2, b2 = (np.random.default_rng(0).normal(size=shape) for shape in [(3, 2), 3, (4, 3), 4])
    merged = run(CORNERS, (w2 @ w1, w2 @ b1 + b2))
    np.testing.assert_allclose(run(CORNERS, (w1, b1), (w2, b2), activation="none"), merged, atol=1e-5)
    assert not np.allclose(run(CORNERS, (w1, b1), (w2, b2)), merged, atol=1e-2)


@pytest.mark.parametrize("y", [0, 1])
def test_the_slope_of_cross_entropy_is_output_minus_target(y):
    def loss(bias):
        # Two classes with the first logit at zero are one sigmoid unit.
        logits = run([0.5, 0.6, 0.1], ([[0, 0, 0], [0.2, 0.3, 0.9]], [0, bias]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.array(y))

    assert jax.grad(loss)(0.5) == pytest.approx(0.705 - y, abs=5e-4)


def test_gradients_flow_back_through_a_small_graph():
    def c_times_a_plus_2b(a, b, c):
        return run([a, b], ([[1, 2]], [0]), ([[c]], [0]))[0]

    assert jax.value_and_grad(c_times_a_plus_2b, (0, 1, 2))(3.0, 1.0, -2.0) == (-10, (-2, -4, 5))
