import jax
import numpy as np
import pytest

import seqjax
from seqjax.data.text.corpus import Text
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.tasks import lm
from seqjax.training.run_directory import RunDirectory
from tests.arrays import assert_close, random_like
from tests.texts import config, sentences, write


def test_a_language_model_as_a_function(finished_run, tmp_path):
    function, params = seqjax.load(finished_run)
    tokens = function.encode(["the cat sees", "the"]).tokens
    _, logits = jax.jit(function)(params, tokens)
    losses = -np.take_along_axis(jax.nn.log_softmax(logits[0, :-1]), tokens[0, 1:, None], -1)
    expected = function.trained.evaluate(write(tmp_path / "a.txt", "the cat sees"))["loss"]
    assert losses.mean() == pytest.approx(expected, rel=1e-5)
    carry, _ = function(params, tokens[:, :5])
    assert_close(function(params, tokens[:, 5:], carry)[1], logits[:, 5:])


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"num_layers": 2, "residual": True}, sentences(9)),
        ({"model": "feedforward", "order": 4}, sentences(9)),
        ({"model": "feedforward", "order": 2}, sentences(9)),
        ({"objective": "masked"}, "the" * 9),  # Its stand-in for a line break is also a letter.
    ],
    ids=["recurrent", "feedforward", "empty carry", "masked"],
)
@pytest.mark.slow
def test_each_text_of_a_batch_gets_its_own_carry_and_logits(settings, text, tmp_path):
    tokenizer, settings = Tokenizer.train("char", Text.of("", text), 99), config(**settings)
    model = settings.make_model(tokenizer.vocab_size)
    params = random_like(jax.eval_shape(model.init_params, jax.random.key(0)), 0)
    task = lm.Task(settings, preprocessor=tokenizer)
    trained = lm.TrainedModel(task, params, None, 0, RunDirectory(tmp_path))
    texts = ["", "t\n\n", "hee", "the " * 4]
    carry, logits = jax.jit(trained.as_function())(params, trained.encode(texts))
    for row, text in enumerate(texts):
        start = [tokenizer.start_id]
        tokens = np.array([*start, *tokenizer.encode(text), *start * (settings.objective == "masked")])
        alone = jax.jit(model.apply)({"params": params}, tokens)
        assert_close((jax.tree.map(lambda x: x[row], carry), logits[row, : len(tokens)]), alone)  # noqa: B023


def test_a_classifier_as_a_function(classifier_run):
    function, params = seqjax.load(classifier_run)
    texts = ["the big, old spy", "tea"]
    logits = jax.jit(function)(params, function.encode(texts))
    assert_close(jax.nn.softmax(logits), function.trained.predict(texts).probabilities)


@pytest.mark.slow
def test_a_masked_models_logits_do_not_depend_on_the_other_texts(text_file, tmp_path):
    settings = {"objective": "masked", "cell": "layer_norm_lstm", "init": "uniform", "learning_rate": 1e-6}
    lm.train(config(train=text_file, steps=1, **settings), tmp_path)
    function, params = seqjax.load(tmp_path)
    alone, padded = (
        function(params, function.encode(texts))[1][0] for texts in (["the"], ["the", "the cat"])
    )
    assert_close(padded[:5], alone, 1e-4)
    assert_close(function(params, function.encode(["the", "the cat"]).tokens)[1][0, :5], alone, 1e-4)
    assert_close(params["reader"]["recurrent_0"]["weights"].forward.cell_gain, np.ones(16), 1e-4)
