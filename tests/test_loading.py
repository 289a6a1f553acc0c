import jax
import numpy as np
import pytest

import seqjax
from seqjax.tasks import lm
from tests.arrays import assert_close
from tests.texts import config, write


def test_a_language_model_as_a_function(finished_run, tmp_path):
    function, params = seqjax.load(finished_run)
    tokens = function.encode(["the cat sees", "the"])
    _, logits = jax.jit(function)(params, tokens)
    losses = -np.take_along_axis(jax.nn.log_softmax(logits[0, :-1]), tokens[0, 1:, None], -1)
    expected = function.trained.evaluate(write(tmp_path / "a.txt", "the cat sees"))["loss"]
    assert losses.mean() == pytest.approx(expected, rel=1e-5)
    carry, _ = function(params, tokens[:, :5])
    assert_close(function(params, tokens[:, 5:], carry)[1], logits[:, 5:])


def test_a_classifier_as_a_function(classifier_run):
    function, params = seqjax.load(classifier_run)
    texts = ["the big, old spy", "tea"]
    logits = jax.jit(function)(params, function.encode(texts))
    assert_close(jax.nn.softmax(logits), function.trained.predict(texts).probabilities)


def test_a_masked_models_logits_do_not_depend_on_the_other_texts(text_file, tmp_path):
    settings = {"objective": "masked", "cell": "layer_norm_lstm", "init": "uniform", "learning_rate": 1e-6}
    lm.train(config(train=text_file, steps=1, **settings), tmp_path)
    function, params = seqjax.load(tmp_path)
    alone, padded = (
        function(params, function.encode(texts))[1][0] for texts in (["the"], ["the", "the cat"])
    )
    assert_close(padded[:5], alone, 1e-4)
    assert_close(params["reader"]["recurrent_0"]["weights"].forward.cell_gain, np.ones(16), 1e-4)
