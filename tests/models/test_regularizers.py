"""Each regulariser's defining property, seen through a model that its settings describe."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seqjax.kernels import fused
from seqjax.tasks import lm
from tests import reference
from tests.arrays import assert_close, random_like

WORDS, SIZE = 40, 32
TOKENS = np.random.default_rng(0).integers(WORDS, size=(16, 12))
WEIGHTS = np.full(16, 1 / 16, np.float32)
PLACES = ["input_dropout", "hidden_dropout", "output_dropout"]


def build(**settings):
    sizes = {"hidden_size": SIZE, "embedding_size": SIZE, "num_layers": 2}
    model = lm.Config(**sizes | settings).make_model(WORDS)
    return model, random_like(jax.eval_shape(model.init_params, jax.random.key(0)), 0)


def bound(model, params, seed=0):
    return model.bind({"params": params}, rngs={"dropout": jax.random.key(seed)})


def training_loss(model, params):
    module = bound(model, params)
    return sum(module.training_loss(module.hidden_states(TOKENS, deterministic=False)[1], TOKENS, WEIGHTS))


def transparent(**settings):
    """Layers that hand their positive inputs on unchanged, so that every mask shows in the output."""
    model, params = build(cell="elman", cell_options=["activation=relu"], **settings)
    params["embedding"] = np.ones((WORDS, SIZE), np.float32)
    for layer in params["reader"].values():
        w_input, w_hidden, bias = layer["weights"]
        w_input[:], w_hidden[:], bias[:] = np.eye(SIZE), 0, 0
    return model, params


def factors(place, seed=0, **settings):
    """What each feature is multiplied by, `[B, T, features]`, on its way to the output layer."""
    model, params = transparent(**{place: 0.25}, **settings)
    module = bound(model, params, seed)
    states = module.hidden_states(TOKENS, deterministic=False)[1]
    if place != "output_dropout":
        return np.asarray(states)
    reached = jax.grad(lambda states: bound(model, params, seed).training_loss(states, TOKENS, WEIGHTS)[0])(
        states
    )
    return np.where(reached != 0, 4 / 3, 0)


@pytest.mark.slow
@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_locked_dropout_keeps_one_mask_along_a_sequence(place, locked):
    mask = factors(place, locked_dropout=locked)
    assert np.unique(mask) == pytest.approx([0, 4 / 3]) and np.mean(mask == 0) == pytest.approx(
        0.25, abs=0.06
    )
    assert (mask == mask[:, :1]).all() == locked
    assert (mask[0] != mask[1]).any() and (mask != factors(place, seed=1, locked_dropout=locked)).any()


def test_embedding_dropout_takes_a_word_whole_and_everywhere():
    mask = factors("embedding_dropout")
    by_word = [np.unique(mask[word == TOKENS]).item() for word in np.unique(TOKENS)]
    assert np.unique(by_word) == pytest.approx([0, 4 / 3]) and 4 <= by_word.count(0) <= 16


def test_weight_dropout_runs_a_window_with_one_thinned_recurrent_matrix():
    model, params = build(weight_dropout=0.25)
    states = bound(model, params).hidden_states(TOKENS, deterministic=False)[1]
    grads = jax.grad(lambda p: bound(model, p).hidden_states(TOKENS, deterministic=False)[1].sum())(params)
    thinned, masks = [], []
    for weights, slopes in zip(
        *(model.reader.weights(tree["reader"]) for tree in (params, grads)), strict=True
    ):
        masks.append(np.asarray(slopes.w_hidden != 0))
        assert masks[-1].mean() == pytest.approx(0.75, abs=0.03) and slopes.w_input.all()
        thinned.append(weights._replace(w_hidden=weights.w_hidden * masks[-1] / 0.75))
    arguments = reference.to_float64((tuple(thinned), params["embedding"][TOKENS]))
    assert_close(states, reference.unroll(model.reader.stack, *arguments, model.initial_carry(params, 16))[1])
    assert (masks[0] != masks[1]).any()


@pytest.mark.slow
def test_penalties_add_their_gradients_and_leave_the_reported_loss():
    states = np.random.default_rng(1).standard_normal((16, 12, SIZE), "f")

    def value_and_grad(**settings):
        model, params = build(output_dropout=0.5, **settings)

        def parts(states):
            return bound(model, params).training_loss(states, TOKENS, WEIGHTS)

        return parts(states)[0], jax.grad(lambda states: sum(parts(states)))(states)

    plain, activation, temporal = (
        value_and_grad(**settings)
        for settings in ({}, {"activation_penalty": 2e3}, {"temporal_penalty": 3e3})
    )
    assert plain[0] == activation[0] == temporal[0]
    # One is on the output after dropout, and the other on the output before it.
    assert_close(
        activation[1] - plain[1], 2e3 * 2 * states * (np.asarray(plain[1]) != 0) / 0.5**2 / states.size
    )
    changes = np.diff(states, axis=1)
    pulls = -np.diff(np.pad(changes, [(0, 0), (1, 1), (0, 0)]), axis=1)
    assert_close(temporal[1] - plain[1], 3e3 * 2 * pulls / changes.size)


def test_scoring_has_no_noise_and_training_stays_fused():
    noise = {"embedding_dropout": 0.1, "weight_dropout": 0.5, "dropout": 0.3, "locked_dropout": True}
    (noisy, params), (plain, _) = build(**noise, activation_penalty=2, temporal_penalty=1), build()
    assert jnp.array_equal(
        noisy.apply({"params": params}, TOKENS)[1], plain.apply({"params": params}, TOKENS)[1]
    )
    if jax.default_backend() == "cpu" and not fused.build_error():
        program = jax.jit(jax.grad(lambda params: training_loss(noisy, params))).lower(params).compile()
        assert program.as_text().count('custom_call_target="seqjax_unroll"') == 4  # two layers, both ways


def test_a_place_takes_the_general_rate_unless_it_has_its_own():
    noise = build(dropout=0.3, hidden_dropout=0)[0].regularizers
    assert [getattr(noise, place) for place in PLACES] == [0.3, 0, 0.3]


def test_a_last_layer_as_wide_as_the_embedding_is_tied_directly():
    _, params = build(embedding_size=8, last_hidden_size=8, tie_output=True)
    assert params.keys() == {"embedding", "reader", "output_bias"}
    assert [len(layer["weights"].w_hidden) for layer in params["reader"].values()] == [SIZE, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "bounds"), [(0.3, [0.3] * 9), (None, [0.1, 0, 0.1, *[1 / 8] * 3, *[1 / 4] * 3])]
)
def test_uniform_initialisation_fills_its_bounds(scale, bounds):
    config = lm.Config(init="uniform", init_scale=scale, hidden_size=64, last_hidden_size=16, num_layers=2)
    leaves = jax.tree.leaves(config.init_params(config.make_model(200), jax.random.key(0)))
    for leaf, bound in zip(leaves, bounds, strict=True):
        assert 0.85 * bound <= min(leaf.max(), -leaf.min()) and np.abs(leaf).max() <= np.float32(bound)
        assert float(leaf.std()) == pytest.approx(bound / 3**0.5, rel=0.15)
