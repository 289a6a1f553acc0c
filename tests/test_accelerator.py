"""The default device against a plain loop in float64 on the CPU, at a size that fills tensor cores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.cells.shapes import where_rows
from seqjax.kernels.fused import gpu
from seqjax.layers import BY_NAME
from tests import arrays
from tests.arrays import inner, problem, random_like

# Of the difference's norm, relative to the result's. TF32 keeps 10 bits of each operand, and a TPU 7.
TOLERANCES = {"highest": 1e-4, "default": 2e-2}
ON_A_TPU = TOLERANCES | {"highest": arrays.TPU_TOLERANCE}
MATRIX_STATES = ("mamba", "mlstm", "gated_deltanet")
# Not every carry of theirs is a state that they can reach, so they start from their own.
MODERN = ("lru", "rglru", "slstm", "attention", *MATRIX_STATES)
# The GPU kernel has no complex numbers and no room for a matrix state, and attention has no loop.
IN_THE_GPU_KERNEL = [name for name in BY_NAME if name not in ("lru", "attention", *MATRIX_STATES)]
needs_the_gpu_kernel = pytest.mark.skipif(
    getattr(jax.devices()[0], "compute_capability", None) != "9.0" or bool(gpu.build_error()),
    reason="the GPU kernel cannot run here",
)


def plain_loop(cell, params, xs, carry=None, *, mask, resets):
    def step(carry, inputs):
        x, real, reset = inputs
        carry = where_rows(reset, cell.initial_carry(params, x.shape[:1]), carry)
        after, y = cell(params, carry, x)
        return where_rows(real, (after, y), (carry, jnp.zeros_like(y)))

    carry = cell.initial_carry(params, xs.shape[:1]) if carry is None else carry
    carry, ys = jax.lax.scan(step, carry, [x.swapaxes(0, 1) for x in (xs, mask, resets)])
    return carry, ys.swapaxes(0, 1)


def values_and_gradients(unroll, cell, p, inputs):
    def loss(inputs):
        result = unroll(cell, *inputs, mask=p.mask, resets=p.resets)
        scored = result if len(inputs) == 3 else result[1]
        return inner(scored, random_like(scored, 3)), result

    return jax.tree.leaves(jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(inputs)))


def largest_error(name, size, implementation, precision):
    cell = BY_NAME[name](size, **{"window": 8} if name == "attention" else {})
    p = problem(cell, batch=16, steps=37, features=32, scale=0.8 * size**-0.5)
    inputs = p.inputs
    if name in MODERN:  # Random decays would forget at once, or overflow.
        initial = jax.device_get(jax.jit(cell.init, static_argnums=1)(jax.random.key(0), 32))
        inputs = jax.tree.map(lambda x, noise: x + noise / 2, initial, p.params), p.xs
    with jax.default_matmul_precision(precision):
        unroll = functools.partial(seqjax.unroll, implementation=implementation)
        found = values_and_gradients(unroll, cell, p, inputs)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = values_and_gradients(plain_loop, cell, p, jax.tree.map(np.float64, inputs))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]
    return np.max(errors)


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *((name, "auto") for name in BY_NAME),
        *((name, "associative") for name in ("min_gru", "lru")),
        *((name, "chunkwise") for name in MATRIX_STATES),
    ],
)
def test_the_device_agrees_with_the_cpu(name, implementation, precision):
    if (platform := arrays.default_platform()) == "cpu" and precision == "default":
        pytest.skip("a CPU has one precision")
    if platform == "tpu" and implementation == "auto":
        implementation = "scan"  # As it is there. A stand-in would get the kernel.
    tolerance = (ON_A_TPU if platform == "tpu" else TOLERANCES)[precision]
    assert largest_error(name, 64, implementation, precision) < tolerance


@pytest.mark.slow
@needs_the_gpu_kernel
@pytest.mark.parametrize("precision", ["default", "BF16_BF16_F32"])
@pytest.mark.parametrize(
    ("name", "size"),
    [*((name, 64) for name in IN_THE_GPU_KERNEL), ("gru", 100), ("lstm", 128), ("lstm", 256), ("elman", 512)],
)
def test_the_gpu_kernel_agrees_with_the_cpu(name, size, precision):
    assert largest_error(name, size, "fused", precision) < TOLERANCES["default"]


@pytest.mark.slow
@needs_the_gpu_kernel
@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_gpu_kernel_gives_the_same_bits_every_time(size):
    """A rare stale read between blocks would be within any tolerance."""
    cell = seqjax.LSTM(size)
    params, xs, _ = jax.device_put(problem(cell, batch=256, steps=500, scale=size**-0.5).inputs)
    with jax.default_matmul_precision("default"):
        first, *others = (seqjax.unroll(cell, params, xs, implementation="fused")[1] for _ in range(20))
    assert all(jnp.array_equal(first, each) for each in others)
