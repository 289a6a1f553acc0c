"""Complex parameters are trained downhill."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.data.text.corpus import read_text
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.data.text.windows import scoring_windows
from seqjax.tasks import lm
from seqjax.tasks.lm import dynamic
from seqjax.testing import check_cell
from seqjax.training.config import TrainingConfig
from seqjax.training.roles import Roles
from seqjax.training.step import initial_state, make_accumulator, make_train_step
from tests import own_cells, texts
from tests.arrays import assert_close

START, TARGET = np.random.default_rng(0).standard_normal((2, 4, 12), "f").view(np.complex64)
ROLES = Roles(muon=["recurrent"])


def loss(params, buffers, carry, batch, key):
    value = jnp.sum(jnp.abs(params["recurrent"] - TARGET) ** 2)
    return value, ({"loss": value}, buffers, carry)


def trained(steps, **settings):
    config = TrainingConfig(schedule="constant", **settings).with_defaults(steps, learning_rate=0.1)
    state = initial_state(lambda key: ({"recurrent": jnp.array(START)}, None, None), config, roles=ROLES)
    step, accumulate = make_train_step(loss, config, roles=ROLES), make_accumulator(loss, config)
    for count in range(steps):
        state, sums = accumulate(state, None, 0, None) if config.accumulation_steps > 1 else (state, None)
        state = step(state, None, count, None, sums)
    return state


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_clipped_sgd_equals_pytorchs(torch, momentum):
    weights = torch.tensor(START, requires_grad=True)
    oracle, norms = torch.optim.SGD([weights], lr=0.1, momentum=momentum), []
    for _ in range(4):
        oracle.zero_grad()
        ((weights - torch.tensor(TARGET)).abs() ** 2).sum().backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_([weights], 1.0)))
        oracle.step()
    state = trained(4, optimizer="sgd", momentum=momentum, accumulation_steps=2)
    assert_close(state.params["recurrent"], weights.detach().numpy())
    assert float(state.train_metrics.grad_norm) == pytest.approx(sum(norms), rel=1e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_every_optimiser_nears_the_minimum_in_both_parts(optimizer):
    state = trained(200, optimizer=optimizer, averaging="tail", weight_decay=0.001)
    assert np.abs(state.params["recurrent"] - TARGET).max() < 0.1 < np.abs((START - TARGET).imag).mean()


@pytest.mark.slow
def test_a_complex_cell_has_the_gradients_of_single_steps():
    check_cell(own_cells.Rotating(5))


@pytest.mark.slow
def test_a_complex_cell_learns_resumes_and_loads(tmp_path, text_file):
    settings = {"train": text_file, "cell": "tests.own_cells:Rotating", "schedule": "constant"}
    settings |= {"averaging": "tail", "average_start": 10, "eval_every": 20, "checkpoint_every": 20}
    settings |= {"learning_rate": 0.02, "weight_dropout": 0.1}
    early = lm.train(texts.config(**settings, steps=20), tmp_path / "resumed")
    for name in ("resumed", "whole"):
        result = lm.train(texts.config(**settings, steps=60), tmp_path / name)
    assert texts.outcome(tmp_path / "resumed") == texts.outcome(tmp_path / "whole")
    assert result["valid"]["loss"] < min(1.0, early["valid"]["loss"])
    assert sum(map(jnp.iscomplexobj, jax.tree.leaves(seqjax.load(tmp_path / "whole")[1]))) == 2


@pytest.mark.slow
def test_dynamic_evaluation_moves_complex_parameters_downhill(text_file):
    settings, text = (
        texts.config(cell="tests.own_cells:Rotating").with_text_defaults(),
        read_text([text_file]),
    )
    tokenizer = Tokenizer.train("char", text, 100)
    model, config = settings.make_model(tokenizer.vocab_size), dynamic.DynamicConfig(dynamic_decay=0)
    params = model.init_params(jax.random.key(0))
    batch = next(iter(scoring_windows(tokenizer.tokenize(text).tokens, 0, 1, 32)))

    def mean_loss(params):
        bound = model.bind({"params": params})
        return bound.mean_loss(bound.hidden_states(batch.inputs)[1], batch.targets)

    state = jax.tree.map(jnp.copy, params), dynamic._RMSPROP.init(params), model.initial_carry(params, 1)
    (after, *_), _ = dynamic._score_and_adapt(model, config, params, state, batch)
    imaginary = jax.tree.map(lambda a, b: a + (b - a - (b - a).real), params, after)
    assert mean_loss(imaginary) < mean_loss(params)
