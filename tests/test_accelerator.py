"""The default device against a plain loop in float64 on the CPU, at a size that fills tensor cores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.cells import BY_NAME
from seqjax.cells.shapes import where_rows
from tests import arrays
from tests.arrays import inner, problem, random_like

# Of the difference's norm, relative to the result's. TF32 keeps 10 bits of each operand, and a TPU 7.
TOLERANCES = {"highest": 1e-4, "default": 2e-2}
ON_A_TPU = TOLERANCES | {"highest": arrays.TPU_TOLERANCE}


def plain_loop(cell, params, xs, carry, mask, resets):
    def step(carry, inputs):
        x, real, reset = inputs
        carry = where_rows(reset, cell.initial_carry(params, x.shape[:1]), carry)
        after, y = cell(params, carry, x)
        return where_rows(real, (after, y), (carry, jnp.zeros_like(y)))

    carry, ys = jax.lax.scan(step, carry, [x.swapaxes(0, 1) for x in (xs, mask, resets)])
    return carry, ys.swapaxes(0, 1)


def values_and_gradients(unroll, cell, p, inputs):
    def loss(inputs):
        result = unroll(cell, *inputs, mask=p.mask, resets=p.resets)
        return inner(result, random_like(result, 3)), result

    return jax.tree.leaves(jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(inputs)))


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("name", "implementation"), [*((name, "auto") for name in BY_NAME), ("min_gru", "associative")]
)
def test_the_device_agrees_with_the_cpu(name, implementation, precision):
    if (platform := arrays.default_platform()) == "cpu" and precision == "default":
        pytest.skip("a CPU has one precision")
    if platform == "tpu" and implementation == "auto":
        implementation = "scan"  # As it is there. A stand-in would get the kernel.
    cell = BY_NAME[name](64)
    p = problem(cell, batch=16, steps=37, features=32, scale=0.1)
    with jax.default_matmul_precision(precision):
        unroll = functools.partial(seqjax.unroll, implementation=implementation)
        found = values_and_gradients(unroll, cell, p, p.inputs)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = values_and_gradients(plain_loop, cell, p, jax.tree.map(np.float64, p.inputs))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]
    assert np.max(errors) < (ON_A_TPU if platform == "tpu" else TOLERANCES)[precision]
