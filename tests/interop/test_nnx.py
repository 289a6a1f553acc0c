import jax
import numpy as np
import optax
import orbax.checkpoint as orbax
import pytest

import seqjax
from tests import reference
from tests.arrays import assert_close, problem
from tests.own_cells import Leaky

bridge = pytest.importorskip("seqjax.interop.nnx", exc_type=ImportError)
nnx, Recurrent, RNNCell = bridge.nnx, bridge.Recurrent, bridge.RNNCell
STACK = seqjax.Stack([Leaky(4), seqjax.GRU(5)])


def test_the_module_runs_its_layer_with_dropout_until_it_is_told_not_to():
    layer = seqjax.Stack([seqjax.Bidirectional(seqjax.LSTM(3)), seqjax.GRU(4)], dropout=0.5)
    p = problem(layer)
    module = Recurrent(layer, 3, rngs=nnx.Rngs(0), params=p.params)
    run = nnx.jit(lambda module: module(p.xs, p.carry, mask=p.mask, resets=p.resets))
    assert np.abs(run(module)[1] - run(module)[1]).max() > 0.1
    expected = reference.unroll(layer, *p.inputs, p.mask, p.resets)[:2]
    assert_close(run(nnx.view(module, deterministic=True)), expected)
    module.eval()
    assert_close(run(module), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: Recurrent(STACK, 3, **options),
        lambda **options: nnx.RNN(RNNCell(STACK, 3, **options), return_carry=True),
    ],
    ids=["sequence", "cell"],
)
def test_a_module_survives_splitting_an_update_and_a_checkpoint(make, tmp_path):
    p = problem(STACK)
    module = nnx.merge(*nnx.split(make(params=p.params)))
    optimizer = nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def update(module, optimizer):
        optimizer.update(module, nnx.grad(lambda module: (module(p.xs)[1] ** 2).mean())(module))

    update(module, optimizer)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(module, nnx.Param))
        checkpointer.wait_until_finished()
        fresh = make(params=jax.tree.map(np.zeros_like, p.params))
        nnx.update(fresh, checkpointer.restore(tmp_path / "saved", nnx.state(fresh, nnx.Param)))

    grads = jax.jit(jax.grad(lambda params: (seqjax.unroll(STACK, params, p.xs)[1] ** 2).mean()))(p.params)
    assert_close(fresh(p.xs), seqjax.unroll(STACK, optax.tree.add_scale(p.params, -0.1, grads), p.xs))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="needs the whole sequence"):
        RNNCell(seqjax.Bidirectional(Leaky(2)), 3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="rngs is None"):
        Recurrent(Leaky(2), 3)
    with pytest.raises(ValueError, match=r"has shape \(3, 2\); expected \(4, 2\)"):
        Recurrent(Leaky(2), 4, params=problem(Leaky(2)).params)
