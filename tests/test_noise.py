"""Cells that draw random numbers."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax import Bidirectional, Stack, ZoneoutLSTM, unroll
from seqjax.interop import linen
from seqjax.models import classifier, forecaster, tagger, translator
from seqjax.models.backbones import RecurrentBackbone
from seqjax.models.cell_outputs import agree, cell_outputs
from seqjax.models.language_model import LanguageModel
from seqjax.models.recall import Recall
from tests import reference
from tests.arrays import assert_close, assert_equal, inner, problem, random_like
from tests.marks import slow_but
from tests.own_cells import Leaky

CELL, KEY = ZoneoutLSTM(5, cell_rate=0.4, hidden_rate=0.3), jax.random.key(3)
P = problem(CELL)


@dataclasses.dataclass(frozen=True)
class Shaken(seqjax.MinGRU):
    """Its output is its noise, which its carry takes in too."""

    def noise(self, key, batch_shape):
        return jax.random.normal(key, (*batch_shape, self.hidden_size))

    def step(self, params, carry, projected, noise):
        h, y = super().step(params, carry, projected)
        return (h, y) if noise is None else (h + noise, noise)


def zoneout(params, xs, carry, draws, reverse):
    params, xs, carry = reference.to_float64((params, xs, carry))

    def step(state, row, t):
        new = reference.lstm(CELL, params, state, xs[row, t])
        state = type(state)(*(np.where(d[row], *pair) for d, *pair in zip(draws[t], state, new, strict=True)))
        return state, state.h

    return reference.loop(step, carry, P.mask, P.resets, reverse)[:2]


@pytest.mark.parametrize(
    "options",
    slow_but(
        [{"implementation": "scan"}, {"implementation": "reference"}, {"reverse": True, "chunk_size": 3}]
    ),
    ids=str,
)
def test_zoneout_matches_the_equations(options):
    draws = [jax.device_get(CELL.noise(jax.random.fold_in(KEY, t), (4,))) for t in range(7)]
    reverse, direction = options.get("reverse", False), random_like(P.inputs, 3)
    options = options | {"mask": P.mask, "resets": P.resets, "key": KEY}

    def loss(inputs):
        result = unroll(CELL, *inputs, **options)
        return inner(result, result), result

    def expected_loss(inputs):
        result = zoneout(*inputs, draws, reverse)
        return inner(result, result)

    grads, result = jax.jit(jax.grad(loss, has_aux=True))(P.inputs)
    assert_close(result, zoneout(*P.inputs, draws, reverse))
    assert_close(inner(grads, direction), reference.derivative(expected_loss, P.inputs, direction), 1e-4)


def test_a_step_without_a_key_is_the_mean_of_steps_with_one():
    carry, x = jax.tree.map(lambda x: np.repeat(x[:1], 20_000, 0), (P.carry, P.xs[:, 0]))
    mean = jax.jit(lambda: jax.tree.map(lambda x: x.mean(0), CELL(P.params, carry, x, key=KEY)[0]))()
    expected = reference.unroll(CELL, P.params, P.xs[:, :1], P.carry)[0]
    assert_close(mean, jax.tree.map(lambda x: x[0], expected), 0.01)


def test_every_step_row_layer_and_direction_has_its_own_draws():
    layer = Stack([Bidirectional(Shaken(2)), Bidirectional(Shaken(2))])
    p = problem(layer)
    # With this bias each carry forgets its past and takes nothing in, so it shows the draws.
    params = jax.tree.map(lambda x: np.float32([50, 50, 0, 0]) if x.ndim == 1 else 0 * x, p.params)
    draws = np.array(jax.tree.leaves(unroll(layer, params, p.xs, key=KEY, return_carries=True)[0]))
    assert draws.shape == (4, 4, 7, 2) and len(np.unique(draws)) == draws.size


@pytest.mark.slow
def test_draws_depend_on_neither_padding_nor_layout():
    layer = Stack([seqjax.GRU(2), Shaken(2)])
    p = problem(layer)
    _, draws = unroll(layer, *p.inputs, key=KEY)
    longer, lengths = np.pad(p.xs, [(0, 0), (0, 2), (0, 0)]).swapaxes(0, 1), np.array([7, 2, 0, 5])
    _, ys = unroll(layer, p.params, longer, lengths=lengths, key=KEY, time_major=True, chunk_size=4)
    assert_close(ys.swapaxes(0, 1)[:, :7], np.where((np.arange(7) < lengths[:, None])[..., None], draws, 0))
    assert_close(layer(p.params, p.carry, p.xs[:, 4], key=jax.random.fold_in(KEY, 4))[1], draws[:, 4])


def test_a_linear_form_is_refused_with_noise_and_used_without():
    p = problem(cell := Shaken(2))
    with pytest.raises(ValueError, match="Shaken draws noise, which linear_form does not take"):
        unroll(cell, *p.inputs, key=KEY, implementation="associative")
    expected = reference.unroll(seqjax.MinGRU(2), *p.inputs)[:2]
    assert_close(unroll(cell, *p.inputs, implementation="associative"), expected)


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (lambda self, key, batch: jax.random.normal(key, (2,)), r"expected it to start with \(4,\)"),
        (lambda self, key, batch: jax.random.split(key, batch), "holds a PRNG key"),
    ],
)
def test_wrong_noise_is_named(noise, message):
    cell = type("Wrong", (Shaken,), {"noise": noise})(2)
    with pytest.raises((TypeError, ValueError), match=message):
        unroll(cell, *problem(cell).inputs, key=KEY)


def test_a_field_named_noise_is_only_a_field():
    cell = dataclasses.make_dataclass("Rated", [("noise", float, 0.1)], bases=(Leaky,), frozen=True)(2)
    p = problem(cell)
    assert_equal(unroll(cell, *p.inputs, key=KEY), unroll(Leaky(2), *p.inputs))


@pytest.mark.slow
def test_the_fingerprint_covers_a_cell_with_noise():
    stored = cell_outputs(Shaken(4), associative=False)
    assert stored and agree(stored, cell_outputs(seqjax.MinGRU(4), associative=False))


@pytest.mark.slow
def test_linen_draws_noise_unless_deterministic():
    weights, expected = {"weights": P.params}, reference.unroll(CELL, *P.inputs)[1]

    @jax.jit
    def outputs(key):
        found, rngs = [], {"dropout": key}
        for quiet in (True, False):
            rnn = nn.RNN(linen.RNNCell(CELL, quiet), split_rngs={"params": False, "dropout": True})
            whole = linen.Recurrent(CELL).bind({"params": weights}, rngs=rngs)
            found.append(whole(P.xs, P.carry, deterministic=quiet)[1])
            found.append(rnn.apply({"params": {"cell": weights}}, P.xs, initial_carry=P.carry, rngs=rngs))
        return found

    assert [np.allclose(ys, expected, atol=1e-5) for ys in outputs(KEY)] == [True, True, False, False]


@pytest.mark.slow
def test_nnx_draws_noise_until_eval(nnx):
    from seqjax.interop.nnx import Recurrent, RNNCell

    expected = reference.unroll(CELL, *P.inputs)[1]
    whole, single = (kind(CELL, 3, rngs=nnx.Rngs(0), params=P.params) for kind in (Recurrent, RNNCell))
    assert not np.allclose(whole(P.xs, P.carry)[1], expected, atol=0.01)
    assert not np.allclose(single(P.carry, P.xs[:, 0])[1], expected[:, 0], atol=0.01)
    whole.eval(), single.eval()
    assert_close((whole(P.xs, P.carry)[1], single(P.carry, P.xs[:, 0])[1]), (expected, expected[:, 0]))


@dataclasses.dataclass(frozen=True)
class Watched(seqjax.GRU):
    """Notes whether each of its steps was traced with noise. A built-in cell's subclass could be folded."""

    log: tuple = ()

    def noise(self, key, batch_shape):
        return jnp.zeros(batch_shape)

    def step(self, params, carry, projected, noise):
        self.log[0](noise is not None)
        return super().step(params, carry, projected)


def models(cell):
    """Each command's model without dropout, its inputs, and the method that training calls."""
    stack, tokens, lengths = Stack([cell]), jnp.zeros((2, 6), int), jnp.array([6, 3])
    none = jnp.zeros((2, 6, 0))
    return {
        "lm": (LanguageModel(3, 4, RecurrentBackbone(stack)), tokens, "hidden_states"),
        "classifier": (
            classifier.Classifier(2, "mean", stack, table_size=3, embedding_size=4),
            classifier.Inputs(lengths, tokens),
            "__call__",
        ),
        "tagger": (
            tagger.Tagger(2, stack, 3, 4, character_count=3, character_cell=cell),
            tagger.Inputs(lengths, tokens, jnp.zeros((2, 2, 9), int), tokens),
            "__call__",
        ),
        "translator": (
            translator.Translator((cell,), 3, 0, 4, source_vocab_size=3),
            translator.Inputs(tokens, lengths, tokens, lengths),
            "teacher_forcing",
        ),
        "forecaster": (
            forecaster.Forecaster(stack, 6, 2, 4, stepwise=True),
            forecaster.Inputs(jnp.ones((2, 6, 1)), none, none, *[jnp.zeros((2, 12, 0))] * 2),
            "__call__",
        ),
        "memory": (Recall(stack, 1, 1), jnp.ones((2, 6, 2)), "__call__"),
    }


@pytest.mark.parametrize("name", ["lm", "classifier", "tagger", "translator", "forecaster", "memory"])
def test_every_model_gives_noise_in_training_and_none_in_evaluation(name):
    seen = []
    model, inputs, method = models(Watched(4, log=(lambda flag: seen.append(flag),)))[name]

    def run(variables, quiet):
        return model.apply(variables, inputs, deterministic=quiet, method=method, rngs={"dropout": KEY})

    variables = jax.eval_shape(lambda: model.init(KEY, inputs, method=method))
    assert set(seen) == {False}
    jax.eval_shape(lambda variables: run(variables, True), variables)
    assert set(seen) == {False}
    # A cell of its own, so that no trace from evaluation is reused unseen.
    seen.clear()
    model, _, _ = models(Watched(4, log=(lambda flag: seen.append(flag),)))[name]
    jax.eval_shape(lambda variables: run(variables, False), variables)
    assert set(seen) == {True}
