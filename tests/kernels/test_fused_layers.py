"""Broadcasts, complex numbers, whole layers, attention and the chunkwise form, in each build of the kernel.

test_sanitized.py runs part of this file again.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.cells.matrix import LinearAttention
from seqjax.kernels import attention
from seqjax.kernels.fused import library
from seqjax.kernels.fused.adapted import compile_cell
from seqjax.kernels.interface import Request
from tests.arrays import assert_close, problem, random_like
from tests.kernels.comparing import Function, error, with_gradients
from tests.kernels.test_fused import build  # noqa: F401
from tests.marks import slow_but


def calls(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    return {name: text.count(f"@seqjax_{name}") for name in ("unroll", "chunkwise", "attention")}


def matrix_problem(heads, keys, values, steps, delta):
    cell, rng = LinearAttention(heads, keys, values), np.random.default_rng(0)
    sizes = {"query": keys, "key": keys, "value": values, "log_decay": 1} | ({"beta": 1} if delta else {})
    xs = {name: rng.standard_normal((3, steps, heads * n), np.float32) for name, n in sizes.items()}
    xs["key"] *= 0.7 / keys**0.5
    xs["log_decay"] = -0.2 * np.abs(xs["log_decay"])
    xs |= {"beta": np.abs(xs["beta"]) % 2} if delta else {}
    params = np.zeros(1, np.float32)
    flags = {"mask": rng.random((3, steps)) < 0.9, "resets": rng.random((3, steps)) < 0.02}
    return cell, (params, xs, random_like(cell.initial_carry(params, (3,)), 1)), flags


@pytest.mark.parametrize("shape", slow_but([(2, 17, 65), (1, 16, 16), (3, 5, 100), (2, 33, 7)]), ids=str)
def test_broadcasts_within_bounds_are_read_where_they_lie(shape):
    cell, inputs, flags = matrix_problem(*shape, steps=5, delta=True)
    found, expected = (
        with_gradients(cell, inputs, implementation=x, **flags) for x in ("fused", "reference")
    )
    assert error(found, expected) < 2e-6
    words = compile_cell(Request(cell, *inputs[:2], None, False)).step.forward([], [True], False, False).words
    slices = words[2 + 2 * words[0] + 8 * words[1 + 2 * words[0]]]
    assert (slices == 0) == (shape[-1] >= 16), "only rows shorter than a vector are gathered"


@pytest.mark.parametrize(
    "case",
    slow_but(
        [
            ((2, 19, 21), 101, True, False),
            ((1, 64, 65), 97, False, True),
            ((3, 1, 1), 64, True, True),
            ((1, 130, 100), 33, True, False),
            ((2, 5, 3), 1, False, False),
        ]
    ),
    ids=str,
)
def test_chunkwise_within_bounds_matches_the_steps(case):
    shape, steps, delta, reverse = case
    cell, inputs, flags = matrix_problem(*shape, steps, delta)
    flags["mask"][0], flags["resets"][0] = True, False
    found, expected = (
        with_gradients(cell, inputs, implementation=name, reverse=reverse, **flags)
        for name in ("chunkwise", "reference")
    )
    assert error(found, expected) < 5e-6
    assert calls(lambda x: seqjax.unroll(cell, *x, implementation="chunkwise"), inputs)["chunkwise"] == 1


@pytest.mark.parametrize(
    "case",
    slow_but([(150, 70, 2, 18), (67, 300, 1, 130), (1, 1, 3, 1), (64, 5, 2, 64)]),
)
def test_attention_within_bounds_matches_a_masked_softmax(case):
    steps, window, heads, size = case
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, n, heads * size), np.float32) for n in (steps, *[window + steps] * 2))
    times = np.arange(steps)
    reach = np.minimum([times + 3, times % 41], window - 1)

    def plain(q, k, v):
        distance = times[:, None] + window - np.arange(window + steps)
        visible = ((distance >= 0) & (distance <= reach[..., None]))[:, None]
        q, k, v = (x.reshape(2, -1, heads, size) for x in (q, k, v))
        return jax.nn.dot_product_attention(q, k, v, mask=visible).reshape(2, steps, -1)

    def ours(q, k, v):
        return attention.attend(q, k, v, jnp.asarray(reach), heads)

    def with_pullback(function):
        ys, pull = jax.vjp(function, q, k, v)
        return ys, pull(random_like(ys, 1))

    assert_close(*(jax.jit(with_pullback, static_argnums=0)(function) for function in (ours, plain)))
    assert calls(ours, q, k, v)["attention"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("layer", [seqjax.Attention(8), seqjax.GatedDeltaNet(8)], ids=["attention", "delta"])
def test_nan_reaches_no_earlier_step(layer):
    params, xs = layer.init(jax.random.key(0), 3), np.ones((2, 40, 3), np.float32)
    clean = seqjax.unroll(layer, params, xs)[1]
    xs[:, 21] = np.nan
    ys = seqjax.unroll(layer, params, xs)[1]
    assert_close(ys[:, :21], clean[:, :21])
    assert np.isnan(ys[:, 21:]).all()


def test_the_row_kernels_buffers_are_checked(build):  # noqa: F811
    def call(name, sizes, operands, results):
        function = jax.ffi.ffi_call(
            f"seqjax_{name}", [jax.ShapeDtypeStruct((1, n), np.float32) for n in results]
        )
        return jax.block_until_ready(function(*operands, instructions=build, sizes=np.array(sizes)))

    def ones(*sizes):
        return [np.ones((1, n), np.float32) for n in sizes]

    assert set(library.ROW_TARGETS) == {"seqjax_attention", "seqjax_chunkwise"}
    reach, matrix = np.int32([[0, 1]]), (2, 1, 3, 4, 0, 0, 0, 0, 0)
    call("attention", (2, 2, 1, 3, 0), [*ones(6, 12, 12), reach], [6])
    call("chunkwise", matrix, ones(12, 6, 6, 8, 2), [12, 8])
    for message, arguments in [
        ("outside its window", ("attention", (2, 2, 1, 3, 0), [*ones(6, 12, 12), reach + 1], [6])),
        ("outside its window", ("attention", (2, 2, 1, 3, 0), [*ones(6, 12, 12), reach - 1], [6])),
        ("v has shape", ("attention", (2, 2, 1, 3, 0), [*ones(6, 12, 6), reach], [6])),
        ("out of range", ("attention", (2, 0, 1, 3, 0), [*ones(6, 6, 6), reach], [6])),
        ("the outputs has shape", ("chunkwise", matrix, ones(12, 6, 6, 8, 2), [12, 6])),
        ("out of range", ("chunkwise", (*matrix[:-1], 2), ones(12, 6, 6, 8, 2), [12, 8])),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            call(*arguments)


@dataclasses.dataclass(frozen=True)
class Rotating(seqjax.Cell):
    """Complex weights, carry and outputs, and each operation on them that the kernel has."""

    hidden_size: int

    def init(self, key, input_size):
        size = self.hidden_size
        return jnp.zeros((input_size, size), jnp.complex64), jnp.zeros((size, size), jnp.complex64)

    def initial_carry(self, params, batch_shape=()):
        return jnp.broadcast_to(params[1][0], (*batch_shape, self.hidden_size))

    def project(self, params, x):
        return x @ params[0]

    def step(self, params, carry, projected):
        turn = jnp.exp(1j * projected.imag - projected.real**2)
        h = 0.2 * turn * (carry @ params[1]) - jnp.conj(projected) / (2 + carry * carry.conj())
        h = jnp.where(h.real > 0, h, jnp.roll(h, 1, -1)) + h.sum(-1, keepdims=True) / 9
        return h, {"complex": -h, "real": (h @ params[1]).real}


@pytest.mark.parametrize("return_carries", slow_but([False, True]))
def test_complex_numbers_are_fused(return_carries):
    cell, p = Rotating(5), problem(seqjax.Elman(5))
    shapes = cell.init(None, 3), jnp.zeros((4, 5))
    params, carry = jax.tree.map(
        lambda a, b: a + 1j * b, *(random_like(jax.tree.map(jnp.real, shapes), n) for n in (1, 2))
    )

    def run(implementation):
        options = {"mask": p.mask, "resets": p.resets, "return_carries": return_carries}
        result, pull = jax.vjp(
            lambda *x: seqjax.unroll(cell, *x, implementation=implementation, **options), params, p.xs, carry
        )
        return result, pull(result)

    assert_close(*(jax.jit(run, static_argnums=0)(name) for name in ("fused", "reference")), 1e-4)


def test_a_complex_function_that_the_kernel_lacks_is_named():
    cell = Function(3, lambda h, x: (jnp.tanh(h + x),) * 2, lambda shape: jnp.zeros(shape, jnp.complex64))
    with pytest.raises(ValueError, match="uses tanh with complex numbers"):
        seqjax.unroll(cell, (), np.ones((2, 4, 3), np.float32), implementation="fused")


@dataclasses.dataclass(frozen=True)
class Centred(seqjax.Layer):
    """Unless `fuses_whole`, it subtracts the mean over time, which no single step can do."""

    fuses_whole: bool = False
    cell: seqjax.Cell = seqjax.GRU(4)
    output_size = 4

    def init(self, key, input_size):
        return self.cell.init(key, input_size), jnp.ones((4, 4))

    def initial_carry(self, params, batch_shape=()):
        return self.cell.initial_carry(params[0], batch_shape)

    def apply_sequence(self, params, carry, xs, context, run):
        carry, ys = run(self.cell, params[0], carry, xs)
        return carry, (ys if self.fuses_whole else ys - ys.mean(0, keepdims=True)) @ params[1]


@pytest.mark.parametrize("fuses_whole", [False, True])
def test_only_a_layer_that_allows_it_is_fused_whole(fuses_whole):
    p = problem(layer := Centred(fuses_whole))
    found, expected = (with_gradients(layer, p.inputs, implementation=x) for x in ("auto", "reference"))
    assert error(found, expected) < 2e-6
    text = jax.jit(lambda x: seqjax.unroll(layer, *x)).lower(p.inputs).as_text()
    assert ("dot_general" not in text) == fuses_whole


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mamba", "MLSTM", "GatedDeltaNet", "Attention"])
def test_a_block_leaves_xla_no_product(name, monkeypatch):
    """With so many steps, its projections and its MLP are fused too."""
    monkeypatch.setattr("seqjax.kernels.tuning.usable_cores", lambda: 2)
    layer = seqjax.Block(getattr(seqjax, name)(12), final_norm=True)
    p = problem(layer, steps=70, scale=0.3)
    inputs, options = (p.params, p.xs), {"mask": p.mask, "resets": p.resets}
    found, expected = (
        with_gradients(layer, inputs, implementation=x, **options) for x in ("auto", "reference")
    )
    assert error(found, expected) < 2e-5
    assert not any(calls(lambda x: seqjax.unroll(layer, *x, implementation="reference"), inputs).values())
    assert "dot_general" not in jax.jit(lambda x: with_gradients(layer, x, **options)).lower(inputs).as_text()


@dataclasses.dataclass(frozen=True)
class InParts(Centred):
    def apply_sequence(self, params, carry, xs, context, run):
        return seqjax.layers.stepwise(run, self._cell, params[0], carry, xs)

    def _cell(self, params, carry, xs, context, run):
        return run(self.cell, params, carry, xs)


def test_a_fused_part_keeps_its_noise():
    p = problem(layer := InParts(cell=seqjax.ZoneoutLSTM(4)))
    noisy, expected = (
        seqjax.unroll(layer, *p.inputs, key=jax.random.key(0), implementation=x)
        for x in ("auto", "reference")
    )
    assert_close(noisy, expected)
    assert error(seqjax.unroll(layer, *p.inputs), expected) > 0.01
