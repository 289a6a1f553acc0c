import jax
import numpy as np
import optax
import pytest

import seqjax
from seqjax.models import softmax
from seqjax.models.translator import Inputs, Translator

RNG = np.random.default_rng(0)
INPUTS = Inputs(
    RNG.integers(7, size=(2, 5)), np.array([5, 3]), RNG.integers(9, size=(2, 4)), np.array([4, 4])
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ((seqjax.LSTM(6),) * 2, {"residual": True}),
        ((seqjax.GRU(6), seqjax.GRU(3)), {"attention": False}),
        ((seqjax.MinGRU(5),), {}),
    ],
)
def test_steps_equal_teacher_forcing_and_padding_is_not_read(cells, options):
    model = Translator(cells, 9, 1, 4, source_vocab_size=7, **options)
    variables = jax.jit(model.init)(jax.random.key(0), INPUTS)

    @jax.jit
    def by_steps(inputs):
        bound = model.bind(variables)
        memory, carry, tokens, logits = (
            bound.encode(inputs),
            bound.initial_carry((1, 1)),
            np.ones((1, 1), int),
            [],
        )
        for index in range(4):
            carry, found = bound.step(memory, carry, tokens)
            tokens, logits = inputs.target[:, index, None], [*logits, found[0, 0]]
        return logits

    alone = Inputs(INPUTS.source[1:, :3], np.array([3]), INPUTS.target[1:])
    np.testing.assert_allclose(jax.jit(model.apply)(variables, INPUTS)[1], by_steps(alone), atol=1e-5)


def test_smoothing_against_optax():
    output = softmax.Output(*(RNG.normal(size=shape).astype("f") for shape in ((9, 3), 9)))
    states, targets = RNG.normal(size=(2, 4, 3)).astype("f"), INPUTS.target
    ours = softmax.token_losses(output, states, targets, "auto") + 0.2 * softmax.smoothing_term(
        output, states, targets
    )
    theirs = optax.softmax_cross_entropy(
        output.logits(states), optax.smooth_labels(np.eye(9, dtype="f")[targets], 0.2)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
