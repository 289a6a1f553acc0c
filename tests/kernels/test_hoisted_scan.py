import itertools

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import seqjax
from seqjax.kernels.hoisted_scan import hoisted_scan
from seqjax.kernels.tuning import ScanTuning
from tests.arrays import assert_close, inner, problem


def value_and_gradient(scan, cell, p):
    def loss(params, xs, carry):
        result = scan(cell, params, xs.swapaxes(0, 1), carry)
        return inner(result, result)

    return jax.jit(lambda *inputs: (loss(*inputs), jax.grad(loss, (0, 1, 2))(*inputs)))(*p.inputs)


@pytest.mark.slow
@pytest.mark.parametrize(("hoist", "flatten"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("cell", [seqjax.LSTM(4), seqjax.GRU(4)], ids=str)
def test_every_tuning_equals_a_plain_scan(cell, hoist, flatten):
    tuning = ScanTuning(hoist_for_inference=hoist, hoist_for_training=hoist, flatten_rows=flatten)

    def tuned(cell, params, xs, carry):
        def step(carry, projected, flags):
            return cell.step(params, carry, projected)

        return hoisted_scan(cell.project, step, params, carry, xs, None, False, tuning)

    def plain(cell, params, xs, carry):
        return jax.lax.scan(lambda carry, x: cell(params, carry, x), carry, xs)

    p = problem(cell)
    assert_close(value_and_gradient(tuned, cell, p), value_and_gradient(plain, cell, p), 1e-4)


def carried_shapes(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "scan":
            yield from (var.aval.shape for var in eqn.outvars)
        for inner_jaxpr in jaxprs_in_params(eqn.params):
            yield from carried_shapes(inner_jaxpr)


@pytest.mark.parametrize(
    "cell", [seqjax.LSTM(5), seqjax.GRU(5), seqjax.Elman(5, dtype=jnp.bfloat16)], ids=str
)
def test_no_loop_accumulates_a_weight_gradient(cell):
    p = problem(cell)
    grad = jax.grad(lambda params: seqjax.unroll(cell, params, p.xs, implementation="scan")[1].sum())
    shapes = list(carried_shapes(jax.make_jaxpr(grad)(p.params)))
    assert (4, 5) in shapes
    assert not [shape for shape in shapes if len(shape) == 2 and shape[0] != 4]
