import importlib
import sys

import jax
import numpy as np
import pytest
from flax import linen

import seqjax
from seqjax.interop import from_flax, to_linen, to_nnx
from tests import reference
from tests.arrays import assert_close, problem, random_like

KINDS = [
    ("LSTMCell", {}),
    ("OptimizedLSTMCell", {}),
    ("GRUCell", {}),
    ("SimpleCell", {"activation_fn": linen.relu}),
    ("SimpleCell", {"residual": True}),
]


def one_step(cell, params):
    """A random carry in Flax's order, an input, and the oracle's output."""
    p = problem(cell, steps=1)
    carry = tuple(reversed(p.carry)) if isinstance(cell, seqjax.LSTM) else p.carry
    return (carry, p.xs[:, 0]), reference.unroll(cell, params, p.xs, p.carry)[1][:, 0]


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_linen_cells_in_both_directions(name, options):
    theirs = getattr(linen, name)(5, **options)
    shapes = jax.eval_shape(linen.RNN(theirs).init, jax.random.key(0), np.zeros((1, 2, 3), np.float32))
    variables = random_like(shapes, 0)
    cell, params = from_flax(theirs, variables)
    arguments, expected = one_step(cell, params)
    assert_close(theirs.apply({"params": variables["params"]["cell"]}, *arguments)[1], expected)
    back, variables = to_linen(cell, params)
    assert_close(back.apply(variables, *arguments)[1], expected)


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_nnx_cells_in_both_directions(nnx, name, options):
    graph, state = nnx.split(nnx.eval_shape(lambda: getattr(nnx, name)(3, 5, rngs=nnx.Rngs(0), **options)))
    theirs = nnx.merge(graph, random_like(state, 0))
    cell, params = from_flax(theirs)
    arguments, expected = one_step(cell, params)
    assert_close(theirs(*arguments)[1], expected)
    assert_close(to_nnx(cell, params)(*arguments)[1], expected)


def test_what_would_change_the_function_is_refused(nnx):
    before, after = seqjax.GRU(5), seqjax.GRU(5, reset_after=True)
    for convert in (to_linen, to_nnx):
        with pytest.raises(ValueError, match="before the recurrent product"):
            convert(before, problem(before).params)
    with pytest.raises(ValueError, match="hidden_bias"):
        to_nnx(after, problem(after).params)
    with pytest.raises(ValueError, match="gate_fn"):
        from_flax(linen.GRUCell(5, gate_fn=linen.hard_sigmoid), {})
    with pytest.raises(TypeError, match="is a MGUCell"):
        from_flax(linen.MGUCell(5), {})


def test_an_nnx_that_cannot_be_imported_is_explained_and_costs_nothing_else(monkeypatch):
    monkeypatch.delitem(sys.modules, "seqjax.interop.nnx", raising=False)
    monkeypatch.delattr("flax.nnx", raising=False)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    message = rf"cannot import NNX on JAX {jax.__version__} .* install an earlier JAX"
    with pytest.raises(ImportError, match=message):
        importlib.import_module("seqjax.interop.nnx")
    cell = seqjax.LSTM(5)
    with pytest.raises(ImportError, match=message):
        to_nnx(cell, problem(cell).params)
    assert from_flax(*to_linen(cell, problem(cell).params))[0].hidden_size == 5
