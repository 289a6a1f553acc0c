"""The default device against a plain loop in float64 on the CPU, at a size that fills tensor cores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.cells import BY_NAME
from seqjax.cells.shapes import where_rows
from seqjax.kernels.fused import gpu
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


def largest_error(cell, implementation, precision):
    p = problem(cell, batch=16, steps=37, features=32, scale=0.8 * cell.hidden_size**-0.5)
    with jax.default_matmul_precision(precision):
        unroll = functools.partial(seqjax.unroll, implementation=implementation)
        found = values_and_gradients(unroll, cell, p, p.inputs)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = values_and_gradients(plain_loop, cell, p, jax.tree.map(np.float64, p.inputs))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]
    return np.max(errors)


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
    tolerance = (ON_A_TPU if platform == "tpu" else TOLERANCES)[precision]
    assert largest_error(BY_NAME[name](64), implementation, precision) < tolerance


@pytest.mark.slow
@pytest.mark.skipif(arrays.default_platform() != "gpu", reason="tests/gpu has the kernel's other tests")
@pytest.mark.parametrize("precision", ["default", "BF16_BF16_F32"])
@pytest.mark.parametrize(
    ("name", "size"),
    [*((name, 64) for name in BY_NAME), ("gru", 100), ("lstm", 128), ("lstm", 256), ("elman", 512)],
)
def test_the_gpu_kernel_agrees_with_the_cpu(name, size, precision):
    if jax.devices()[0].compute_capability != "9.0" or gpu.build_error():
        pytest.skip("the kernel cannot run here")
    assert largest_error(BY_NAME[name](size), "fused", precision) < TOLERANCES["default"]
