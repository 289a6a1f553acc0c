import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as orbax
import pytest

import seqjax
from seqjax.interop.linen import Recurrent, RNNCell
from tests import reference
from tests.arrays import assert_close, problem
from tests.own_cells import Leaky


def test_the_module_runs_its_layer():
    stack = seqjax.Stack([seqjax.LSTM(8), seqjax.GRU(4)], dropout=0.5)
    module, p = Recurrent(stack), problem(stack)
    variables = {"params": {"weights": p.params}}
    assert jax.tree.map(np.shape, jax.eval_shape(module.init, jax.random.key(0), p.xs)) == jax.tree.map(
        np.shape, variables
    )
    expected = reference.unroll(stack, *p.inputs, p.mask)[:2]
    assert_close(module.apply(variables, p.xs, p.carry, mask=p.mask), expected)
    rngs = {"dropout": jax.random.key(0)}
    _, dropped = module.apply(variables, p.xs, p.carry, mask=p.mask, deterministic=False, rngs=rngs)
    assert np.abs(dropped - expected[1]).max() > 0.1


def test_the_cell_runs_under_flaxs_rnn_with_a_learned_carry():
    stack = seqjax.Stack([Leaky(4), seqjax.LSTM(5)])
    rnn, p = nn.RNN(RNNCell(stack), return_carry=True), problem(stack)
    variables = {"params": {"cell": {"weights": p.params}}}
    shapes = jax.eval_shape(rnn.init, jax.random.key(0), p.xs)
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, variables)

    def with_gradients(run):
        return jax.jit(jax.value_and_grad(lambda params: (run(params)[1] ** 2).sum()))(p.params)

    assert_close(
        with_gradients(lambda params: rnn.apply({"params": {"cell": {"weights": params}}}, p.xs)),
        with_gradients(lambda params: seqjax.unroll(stack, params, p.xs)),
    )


@pytest.mark.parametrize("make", [Recurrent, lambda cell: nn.RNN(RNNCell(cell), return_carry=True)])
def test_a_module_survives_an_update_and_a_checkpoint(make, tmp_path):
    cell = seqjax.LSTM(4)
    module, p = make(cell), problem(cell)
    shapes = jax.eval_shape(module.init, jax.random.key(0), p.xs)
    variables = jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(p.params))
    grads, sgd = (
        jax.jit(jax.grad(lambda v: (module.apply(v, p.xs)[1] ** 2).mean()))(variables),
        optax.sgd(0.1),
    )
    updated = optax.apply_updates(variables, sgd.update(grads, sgd.init(variables))[0])
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", updated)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", jax.tree.map(jax.numpy.zeros_like, updated))

    grads = jax.jit(jax.grad(lambda params: (seqjax.unroll(cell, params, p.xs)[1] ** 2).mean()))(p.params)
    expected = seqjax.unroll(cell, optax.tree.add_scale(p.params, -0.1, grads), p.xs)
    assert_close(module.apply(restored, p.xs), expected)


def test_dropout_needs_a_stream_only_if_there_is_some_and_no_key():
    cell = seqjax.GRU(4)
    for layer, options in (
        (cell, {"deterministic": False}),
        (seqjax.Stack([cell] * 2, 0.5), {"key": jax.random.key(0)}),
    ):
        p = problem(layer)
        outputs = Recurrent(layer).apply({"params": {"weights": p.params}}, p.xs, **options)
        assert_close(outputs, seqjax.unroll(layer, p.params, p.xs, key=options.get("key")))


def test_conversions_that_would_change_the_function_are_refused():
    ones = nn.GRUCell(4, carry_init=nn.initializers.ones)
    with pytest.raises(ValueError, match="carry_init"):
        seqjax.interop.from_flax(ones, {})
    rounding = seqjax.LSTM(4, dtype="bfloat16")
    with pytest.raises(ValueError, match="dtype=None"):
        seqjax.interop.to_linen(rounding, problem(rounding).params)
