import dataclasses

import jax
import numpy as np
import pytest

import seqjax
from seqjax.kernels import fused
from seqjax.models.language_model import LanguageModel
from tests.arrays import assert_close, random_like


@pytest.mark.parametrize("layers", [[seqjax.LSTM(9)], [seqjax.GRU(9, reset_after=True), seqjax.Elman(6)]])
def test_a_folded_embedding_changes_no_loss_or_gradient(layers):
    model = LanguageModel(7, 5, seqjax.Stack(layers))
    params = random_like(jax.eval_shape(model.fresh_params, jax.random.key(0)), 0)
    tokens = np.random.default_rng(0).integers(7, size=(3, 11))

    def run(model):
        def loss(params):
            carry, losses = model.bind({"params": params}).losses(tokens[:, :-1], tokens[:, 1:])
            return losses.mean(), carry

        return jax.jit(jax.value_and_grad(loss, has_aux=True))

    assert_close(run(model)(params), run(dataclasses.replace(model, implementation="scan"))(params))
    if jax.default_backend() == "cpu" and not fused.installation_fault(announce=False):
        assert "3x10x5xf32" not in run(model).lower(params).as_text()
