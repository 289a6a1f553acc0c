import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.models.backbones import RecurrentBackbone
from seqjax.models.language_model import LanguageModel
from seqjax.models.sampling import Sample, SamplingConfig, choose_token, sample
from tests.arrays import random_like

PROBABILITIES = np.array([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-60}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
    ids=str,
)
def test_tokens_are_drawn_in_the_right_proportions(settings, weights):
    config = SamplingConfig(**{"temperature": 1} | settings)
    keys = jax.random.split(jax.random.key(0), 20_000)
    tokens = jax.jit(jax.vmap(lambda key: choose_token(key, jnp.log(PROBABILITIES), config)))(keys)
    shares, expected = np.bincount(tokens, minlength=4) / len(keys), np.array(weights) / sum(weights)
    np.testing.assert_allclose(shares, expected, atol=0.012)
    assert not shares[expected == 0].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "prompt", [[3], [3, 1, 4], [3, 1, 4, 1] * 16, [3, 1, 4, 1, 5] * 13, [2, 7, 1] * 50], ids=len
)
def test_greedy_samples_are_what_the_model_predicts(prompt):
    model = LanguageModel(9, 4, RecurrentBackbone(seqjax.Stack([seqjax.LSTM(32)] * 2)))
    params = random_like(jax.eval_shape(model.init_params, jax.random.key(0)), 3, scale=1.0)
    params["output_bias"][:] = 0  # which would make one token the likeliest everywhere
    config = SamplingConfig(length=12, num_samples=2, temperature=0)
    samples = [Sample(np.array(prompt), np.array([0, seed], np.uint32)) for seed in range(2)]
    first, second = (each.tokens for each in sample(model, params, samples, config, 0))
    _, logits = model.apply({"params": params}, np.array(prompt + first))
    assert first == second == (logits[len(prompt) - 1 : -1, 1:].argmax(-1) + 1).tolist()
    assert len(set(first)) > 1
