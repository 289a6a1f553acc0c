import jax
import numpy as np
import pytest

import seqjax
from seqjax.kernels import fused
from seqjax.models.backbones import FeedForwardBackbone, RecurrentBackbone
from seqjax.models.language_model import LanguageModel
from tests.arrays import assert_close, random_like

TOKENS = np.random.default_rng(0).integers(7, size=(3, 11))


def random_params(model):
    return random_like(jax.eval_shape(model.init_params, jax.random.key(0)), 0)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [[seqjax.LSTM(9)], [seqjax.GRU(9, reset_after=True), seqjax.Elman(6)]])
def test_a_folded_embedding_changes_no_loss_or_gradient(layers):
    model, plain = (
        LanguageModel(7, 5, RecurrentBackbone(seqjax.Stack(layers), name)) for name in ("auto", "scan")
    )
    params = random_params(model)

    def run(model):
        def loss(params):
            bound = model.bind({"params": params})
            carry, states = bound.hidden_states(TOKENS[:, :-1])
            return bound.mean_loss(states, TOKENS[:, 1:]), carry

        return jax.jit(jax.value_and_grad(loss, has_aux=True))

    assert_close(run(model)(params), run(plain)(params))
    if jax.default_backend() == "cpu" and not fused.build_error():
        assert "3x10x5xf32" not in run(model).lower(params).as_text()


def test_a_feed_forward_model_reads_the_last_embeddings_side_by_side():
    model = LanguageModel(7, 5, FeedForwardBackbone(3, (6, 5)), tie_output=True)
    params = random_params(model)
    xs = np.pad(params["embedding"][TOKENS], [(0, 0), (2, 0), (0, 0)])
    ys = np.stack([xs[:, step : step + 3].reshape(3, 15) for step in range(11)], 1)
    for layer in params["reader"].values():
        ys = np.tanh(ys @ layer["kernel"] + layer["bias"])
    expected = ys @ params["embedding"].T + params["output_bias"]
    carry, first = model.apply({"params": params}, TOKENS[:, :1])
    assert_close(
        np.concatenate([first, model.apply({"params": params}, TOKENS[:, 1:], carry)[1]], 1), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3], ids=["embedded", "folded"])
@pytest.mark.parametrize("implementation", ["auto", "scan"])
@pytest.mark.parametrize(
    "cell", [seqjax.LSTM(9), seqjax.GRU(9), seqjax.Elman(9), seqjax.Elman(9, activation="relu")], ids=str
)
def test_a_token_out_of_range_gives_nan_from_there_on(cell, implementation, rows):
    model = LanguageModel(7, 5, RecurrentBackbone(seqjax.Stack([cell]), implementation))
    variables, apply = {"params": random_params(model)}, jax.jit(model.apply)
    expected = np.array(apply(variables, TOKENS[:rows])[1])
    expected[0, 4:] = np.nan
    for wrong in (7, 8, 10**6, -1, -8):
        tokens = TOKENS[:rows].copy()
        tokens[0, 4] = wrong
        np.testing.assert_array_equal(apply(variables, tokens)[1], expected)


def test_only_the_id_after_the_vocabulary_is_a_blank():
    model = LanguageModel(7, 5, FeedForwardBackbone(1, (6,)), has_mask_token=True)
    logits = model.apply({"params": random_params(model)}, np.array([-1, 0, 6, 7, 8]))[1]
    assert np.isnan(logits).any(1).tolist() == [True, False, False, False, True]
