"""`mixed_precision`, against NumPy that rounds each product's operands."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.cells import BY_NAME, precision
from seqjax.cells.kalman import KalmanFilter
from seqjax.errors import UsageError
from tests import own_cells
from tests.arrays import assert_close, assert_equal, problem, random_like
from tests.marks import slow_but
from tests.reference import to_bfloat16

IMPLEMENTATIONS = ["reference", "scan", *["fused"] * (jax.default_backend() == "cpu")]


def product(a, b):
    return to_bfloat16(a) @ to_bfloat16(b)


def operand_types(lowered):
    """Of each product in a lowered program: the types of its two operands and its result."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).* : (.*)", lowered.as_text())
    return {tuple(re.findall(r"tensor<(?:\d+x)*(\w+)", line)) for line in lines}


ROUNDED = {("bf16", "bf16", "f32")}


def value_and_vjp(function, arguments, cotangent):
    result, pull = jax.vjp(function, *arguments)
    return result, pull(cotangent)


@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(32, 64, 48), (1, 64, 48), (32, 64, 1), (32, 1, 48), (2, 3, 4)]
)
def test_a_product_and_its_derivatives_round_their_operands_and_not_their_sums(rows, inner, columns):
    a, b, g = random_like([np.zeros(s) for s in ((rows, inner), (inner, columns), (rows, columns))], 0)
    multiply = seqjax.mixed_precision()(jnp.matmul)
    expected = product(a, b), (product(g, b.T), product(a.T, g))
    for run in (value_and_vjp, jax.jit(value_and_vjp, static_argnums=0)):
        assert_close(run(multiply, (a, b), g), expected, 2e-6)
    assert_close(jax.jvp(lambda a: multiply(a, b), (a,), (a + 1,))[1], product(a + 1, b), 2e-6)
    assert_close(jnp.matmul(a, b), np.float64(a) @ b, 1e-5)


def test_a_product_with_a_transposed_result_runs():
    """With operands of type bfloat16, JAX 0.10 cannot run it on a CPU."""
    a, b = random_like([np.zeros((9, 12, 20)), np.zeros((20, 30))], 0)
    with seqjax.mixed_precision():
        assert_close(jnp.einsum("tbi,ij->btj", a, b), product(a, b).swapaxes(0, 1), 2e-6)


def test_a_convolution_rounds_its_operands():
    signal, kernel, g = random_like([np.zeros(size) for size in (20, 5, 16)], 0)
    x, k, d = map(to_bfloat16, (signal, kernel, g))
    correlate = seqjax.mixed_precision()(functools.partial(jnp.correlate, mode="valid"))
    expected = np.correlate(x, k), (np.convolve(d, k), np.correlate(x, d))
    assert_close(value_and_vjp(correlate, (signal, kernel), g), expected, 2e-6)


@pytest.mark.parametrize("dtype", ["complex64", "int32", "float64"])
def test_other_types_of_product_stay_exact(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(300, 1000, (2, 8, 8)) * (1 + 1j if dtype == "complex64" else 1)).astype(dtype)
    with jax.enable_x64(dtype == "float64"), seqjax.mixed_precision():
        assert_equal(jnp.matmul(a, b), a @ b)


def test_a_product_that_names_its_precision_stays_exact():
    table = random_like(np.zeros((5, 3)), 0)
    with seqjax.mixed_precision():
        assert_equal(jnp.dot(jnp.eye(5), table, precision="highest"), table)
        assert_equal(jnp.dot(jnp.eye(5), table), to_bfloat16(table))


def test_only_bfloat16_is_mixed():
    with seqjax.mixed_precision(jnp.float32):
        assert jax.config.jax_default_matmul_precision == "highest"
    with pytest.raises(ValueError, match="expected bfloat16 or float32"), seqjax.mixed_precision("float16"):
        pass


def test_a_jax_without_the_lowering_rules_gives_a_clear_error(monkeypatch):
    monkeypatch.delattr("jax.interpreters.mlir._lowerings")
    with pytest.raises(UsageError, match="mixed precision does not work with JAX"):
        precision.mixed.__wrapped__()


def leaky_by_hand(cell, params, xs, h, d_ys):
    """The outputs, and backpropagation through time."""
    u, w, steps = params["u"], params["w"], []
    for x in xs.swapaxes(0, 1):
        z = np.tanh(product(x, u) + product(h, w))
        steps.append((x, h, z, h := h + cell.leak * (z - h)))
    d_u, d_w, d_h, d_xs = 0, 0, 0, []
    for (x, h, z, _), d_y in zip(steps[::-1], d_ys.swapaxes(0, 1)[::-1], strict=True):
        d_h = d_h + d_y
        d = cell.leak * d_h * (1 - z**2)
        d_u, d_w, d_h = d_u + product(x.T, d), d_w + product(h.T, d), (1 - cell.leak) * d_h + product(d, w.T)
        d_xs.insert(0, product(d, u.T))
    d_params = {"u": d_u, "w": d_w, "start": np.zeros(cell.hidden_size)}
    return np.stack([step[-1] for step in steps], 1), (d_params, np.stack(d_xs, 1), d_h)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_cell_of_your_own(implementation):
    """The gradient is taken outside, so rules that are traced late must remember the precision."""
    cell = own_cells.Leaky(6)
    inputs, d_ys = problem(cell, steps=3).inputs, random_like(np.zeros((4, 3, 6)), 5)

    def exact(*inputs):
        return seqjax.unroll(cell, *inputs, implementation=implementation)[1]

    before = value_and_vjp(exact, inputs, d_ys)
    found = value_and_vjp(seqjax.mixed_precision()(exact), inputs, d_ys)
    assert_close(found, leaky_by_hand(cell, *inputs, d_ys), 2e-6)
    assert np.abs(found[0] - before[0]).max() > 1e-4
    assert_equal(value_and_vjp(exact, inputs, d_ys), before)


@dataclasses.dataclass(frozen=True)
class Attending(own_cells.Leaky):
    """It has an exact product, one with the weights on the left, and one without weights."""

    def step(self, params, carry, projected):
        key = jnp.dot(carry, params["w"], precision="highest")
        query = jnp.einsum("ij,...j->...i", params["w"], projected)
        h = jnp.tanh(projected + jnp.einsum("...i,...i->...", key, query)[..., None])
        return h, h


CELLS = {name: kind(6) for name, kind in BY_NAME.items()} | {"attending": Attending(6)}


def gradient(cell, p, **options):
    def loss(*inputs):
        ys = seqjax.unroll(cell, *inputs, mask=p.mask, resets=p.resets, **options)[1]
        return jnp.sum(ys * random_like(ys, 3)), ys

    return jax.grad(loss, (0, 1, 2), has_aux=True)


@pytest.mark.parametrize("name", slow_but(CELLS, "attending"))
def test_implementations_round_alike(name):
    """Far more closely than any of them agrees with float32."""
    cell, p = CELLS[name], problem(CELLS[name], steps=3)
    others = [*IMPLEMENTATIONS[1:], *["associative"] * hasattr(cell, "linear_form")]
    with seqjax.mixed_precision():
        expected = jax.jit(gradient(cell, p, implementation="reference"))(*p.inputs)
        for implementation in others:
            assert_close(jax.jit(gradient(cell, p, implementation=implementation))(*p.inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "implementation"),
    [
        (seqjax.Mamba(8, state_size=4), "auto"),
        (seqjax.MLSTM(8), "auto"),
        (seqjax.GatedDeltaNet(8, negative_eigenvalues=True), "auto"),
        (seqjax.GatedDeltaNet(8, negative_eigenvalues=True), "chunkwise"),
        (seqjax.Block(seqjax.Attention(8, window=5)), "auto"),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_a_layer_in_mixed_precision_stays_near_float32(layer, implementation):
    p = problem(layer, steps=40, scale=0.3)
    exact = jax.jit(gradient(layer, p, implementation=implementation))(*p.inputs)
    with seqjax.mixed_precision():
        rounded = jax.jit(gradient(layer, p, implementation=implementation))(*p.inputs)
    assert np.abs(rounded[1] - exact[1]).max() > 1e-5
    for rough, fine in zip(*map(jax.tree.leaves, (rounded, exact)), strict=True):
        assert rough.dtype == np.float32 and np.linalg.norm(rough - fine) <= 0.1 * np.linalg.norm(fine)


@pytest.mark.parametrize("implementation", slow_but([*IMPLEMENTATIONS[::-1], "associative"]))
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_program_keeps_the_precision_that_it_was_traced_with(implementation, platform):
    if (implementation, platform) == ("fused", "cuda"):  # tests/gpu has that kernel.
        implementation = "auto"
    cell = seqjax.MinGRU(5) if implementation == "associative" else own_cells.Leaky(5)
    p = problem(cell)
    for traced, lowered, expected in [
        ("bfloat16", "float32", ROUNDED),
        ("float32", "bfloat16", {("f32",) * 3}),
    ]:
        with seqjax.mixed_precision(traced):
            program = jax.jit(gradient(cell, p, implementation=implementation)).trace(*p.inputs)
        with seqjax.mixed_precision(lowered):
            assert operand_types(program.lower(lowering_platforms=(platform,))) == expected


@pytest.mark.parametrize("name", slow_but(["elman", "gru", "lstm"]))
def test_the_dtype_field_is_mixed_precision_for_one_cell(name):
    cell, p = CELLS[name], problem(CELLS[name], steps=3)
    with seqjax.mixed_precision():
        expected = jax.jit(gradient(cell, p, implementation="reference"))(*p.inputs)
    for implementation in IMPLEMENTATIONS:
        function = jax.jit(
            gradient(dataclasses.replace(cell, dtype="bfloat16"), p, implementation=implementation)
        )
        assert_close(function(*p.inputs), expected)
        assert operand_types(function.trace(*p.inputs).lower(lowering_platforms=("tpu",))) == ROUNDED


@pytest.mark.parametrize("cell", [own_cells.Rotating(4), KalmanFilter(4)], ids=["complex", "kalman"])
def test_cells_that_must_stay_exact_do(cell):
    params, xs = (
        jax.jit(cell.init, static_argnums=1)(jax.random.key(0), 2),
        random_like(np.zeros((3, 4, 2)), 0),
    )
    expected = seqjax.unroll(cell, params, xs, implementation="reference")
    with seqjax.mixed_precision():
        assert_close(seqjax.unroll(cell, params, xs), expected)


@pytest.mark.parametrize("size", [6, 300], ids=["XLA", "kernel"])
def test_a_stream_keeps_the_precision_that_it_was_made_with(size):
    cell = own_cells.Leaky(size, leak=1.0)
    params, xs, h = problem(cell, scale=size**-0.5).inputs
    x, exact = xs[:, 0], seqjax.stream(cell, params)
    with seqjax.mixed_precision():
        rounding = seqjax.stream(cell, params)
        assert_close(exact(h, x)[1], np.tanh(x @ params["u"] + h @ params["w"]), 2e-6)
    assert_close(rounding(h, x)[1], np.tanh(product(x, params["u"]) + product(h, params["w"])), 2e-6)
