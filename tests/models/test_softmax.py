import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.models import softmax
from tests import reference
from tests.arrays import assert_close, random_like


def problem(shape, words, features):
    output, states = random_like(
        (softmax.Output(np.zeros((words, features)), np.zeros(words)), np.zeros((*shape, features))), 0, 1.0
    )
    return output, states, np.random.default_rng(1).integers(words, size=shape, dtype=np.int32)


@pytest.mark.parametrize("implementation", ["auto", "scan"])
@pytest.mark.parametrize(("shape", "words"), [((3, 5), 7), ((7, 43), 501)])
def test_losses_and_gradients_equal_the_definitions(monkeypatch, implementation, shape, words):
    monkeypatch.setattr(softmax, "_MAX_LOGITS_ON_A_CPU", 40_000)
    output, states, targets = problem(shape, words, 9)
    weights = np.full(targets.size, 3 / targets.size)
    losses, d_states, *d_output = reference.cross_entropy(
        states.reshape(-1, 9), *output, targets.ravel(), weights
    )

    def tripled(output, states):
        return 3 * softmax.mean_loss(output, states, targets, implementation)

    assert_close(softmax.token_losses(output, states, targets, implementation), losses.reshape(shape))
    assert_close(jax.jit(tripled)(output, states), 3 * losses.mean())
    expected = 3 * losses.mean(), (softmax.Output(*d_output), d_states.reshape(states.shape))
    assert_close(jax.jit(jax.value_and_grad(tripled, (0, 1)))(output, states), expected)


@pytest.mark.parametrize("implementation", ["auto", "scan"])
def test_mixed_precision_rounds_the_operands_of_all_three_products(implementation):
    output, states, targets = problem((14,), 501, 9)
    losses, d_states, *d_output = reference.cross_entropy(
        states, *output, targets, np.full(14, 1 / 14), reference.to_bfloat16
    )
    loss = seqjax.mixed_precision()(lambda *arrays: softmax.mean_loss(*arrays, targets, implementation))
    assert_close(jax.jit(loss)(output, states), losses.mean(), 2e-6)
    assert_close(jax.grad(jax.jit(loss), (0, 1))(output, states), (softmax.Output(*d_output), d_states), 2e-6)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("tokens", "words", "chunk"), [(5600, 10_000, 5600), (2**15, 2**15, 2**12)])
def test_chunks_are_sized_for_the_platform_that_is_compiled_for(platform, tokens, words, chunk):
    floats = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((words, 16), (words,), (tokens, 16))]
    arrays = softmax.Output(*floats[:2]), floats[2], jax.ShapeDtypeStruct((tokens,), np.int32)
    gradient = jax.jit(jax.grad(lambda *arrays: softmax.mean_loss(*arrays, "auto"), (0, 1)))
    text = jax.export.export(gradient, platforms=[platform])(*arrays).mlir_module()
    assert max(map(int, re.findall(rf"tensor<(\d+)x{words}xf32>", text))) == chunk


@pytest.mark.parametrize("implementation", ["auto", "scan"])
def test_the_gradient_of_a_weight_is_its_loss(implementation):
    output, states, targets = problem((3, 5), 501, 9)
    weights = np.random.default_rng(2).integers(3, size=(3, 5))
    losses, d_states, *_ = reference.cross_entropy(
        states.reshape(-1, 9), *output, targets.ravel(), weights.ravel()
    )

    def loss(weights, states=states):
        return softmax.weighted_loss(output, states, targets, weights, implementation)

    for differentiate in (jax.grad, jax.jacfwd):
        assert_close(jax.jit(differentiate(loss))(weights.astype("f")), losses.reshape(3, 5))
    assert_close(jax.jit(jax.grad(loss, 1))(weights, states), d_states.reshape(states.shape))


@pytest.mark.parametrize("implementation", ["auto", "scan"])
def test_a_target_out_of_range_has_a_loss_of_nan(implementation):
    output, states, targets = problem((3, 5), 501, 9)
    expected = reference.cross_entropy(states.reshape(-1, 9), *output, targets.ravel(), np.ones(15))[0]
    targets[0, :3], expected[:3] = (-1, 501, -600), np.nan

    @jax.jit
    def run(output, states):
        loss, grad = jax.value_and_grad(softmax.mean_loss, 1)(output, states, targets, implementation)
        sampled, places = softmax.sample_words(jax.random.key(0), output, jnp.asarray(targets), 10)
        others = softmax.token_losses(sampled, states, places, implementation), grad[..., 0]
        losses = softmax.token_losses(output, states, targets, implementation)
        return loss, losses, (*others, softmax.smoothing_term(output, states, targets))

    loss, losses, others = run(output, states)
    np.testing.assert_allclose(losses.ravel(), expected, rtol=1e-5, atol=1e-5)
    assert np.isnan(loss) and all((np.isnan(each) == np.isnan(losses)).all() for each in others)


@pytest.mark.parametrize("implementation", ["auto", "scan"])
def test_a_batchs_logits_are_never_held_at_once(implementation):
    output, states, targets = jax.eval_shape(lambda: problem((64, 128), 30_000, 16))
    gradient = jax.jit(jax.grad(lambda *arrays: softmax.mean_loss(*arrays, implementation), (0, 1)))
    memory = gradient.lower(output, states, targets).compile().memory_analysis().temp_size_in_bytes
    assert memory < 4 * 64 * 128 * 30_000 / 10


def test_a_sample_holds_the_targets_and_estimates_the_denominator_without_bias():
    output, states, targets = problem((6,), 60, 2)
    output = jax.tree.map(jnp.asarray, output)

    def draw(key):
        sampled, places = softmax.sample_words(key, output, jnp.asarray(targets), 10)
        assert sampled.table.shape == (16, 2)
        logits = sampled.logits(states)
        return logits[jnp.arange(6), places], jnp.exp(logits).sum(1)

    chosen, sums = map(np.asarray, jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 20_000)))
    logits = np.asarray(output.logits(states))
    assert_close(chosen, np.tile(logits[np.arange(6), targets], (len(chosen), 1)))
    assert (np.abs(sums.mean(0) - np.exp(logits).sum(1)) < 4 * sums.std(0) / len(sums) ** 0.5).all()
    assert softmax.sample_words(jax.random.key(0), output, targets, 54)[0] is output
