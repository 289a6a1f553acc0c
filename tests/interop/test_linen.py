import jax
import numpy as np

import seqjax
from seqjax.interop.linen import Recurrent
from tests import reference
from tests.arrays import assert_close, problem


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
