"""The kernel's own edges, in each build that this processor runs. test_sanitized.py runs this file again."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax import scan
from seqjax.cells.lookup import Lookup
from seqjax.kernels.fused import library, prepared
from tests import reference
from tests.arrays import assert_close, assert_equal, inner, problem, random_like
from tests.marks import slow_but

if sanitized := os.environ.get("SEQJAX_TEST_KERNEL"):
    library.locate = lambda: sanitized
try:
    BUILDS = library.runnable_instruction_sets()
except library.Unavailable as fault:
    if sanitized:
        raise
    pytest.skip(str(fault), allow_module_level=True)

CELLS = {
    "tanh": seqjax.Elman,
    "relu": lambda size: seqjax.Elman(size, activation="relu"),
    "gru": seqjax.GRU,
    "gru-reset-after": lambda size: seqjax.GRU(size, reset_after=True),
    "lstm": seqjax.LSTM,
    "layer-norm-lstm": seqjax.LayerNormLSTM,
    "mogrifier": lambda size: seqjax.MogrifierLSTM(size, rounds=2),
}
# Steps, batch, hidden units and features. Between them they reach every tile, and each way to share work.
SHAPES = {
    "ones": (1, 1, 1, 1),
    "odd": (5, 7, 19, 33),
    "three rows": (4, 3, 70, 5),
    "one wide row": (9, 1, 275, 130),
    "wide": (5, 13, 300, 270),
    "halves of a panel": (4, 6, 192, 20),
    "many rows": (3, 301, 40, 9),
    "several blocks": (150, 9, 21, 17),
}


# The quick tests run the build that this processor would choose.
@pytest.fixture(params=slow_but(BUILDS), autouse=True, scope="module")
def build(request):
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setenv("SEQJAX_INSTRUCTIONS", request.param)
        scan._unroll.clear_cache()
        yield request.param
    scan._unroll.clear_cache()


def fused(*arguments, **options):
    return seqjax.unroll(*arguments, implementation="fused", **options)


def sized(name, shape):
    steps, batch, hidden, features = shape
    cell = CELLS[name](hidden)
    return cell, problem(cell, batch, steps, features, scale=0.7 / np.sqrt(max(hidden, features)))


def assert_matches(ours, oracle, inputs):
    """Outside `jit`, so that each buffer is an allocation of its own, between the sanitizer's guards."""
    result, pull = jax.vjp(ours, inputs)
    assert_close(result, oracle(inputs))
    weights = random_like(result, 3)
    (grads,) = pull(weights)
    direction, structure = jax.tree.flatten(random_like(inputs, 4))
    for index, (grad, step) in enumerate(zip(jax.tree.leaves(grads), direction, strict=True)):
        along = structure.unflatten([d * (k == index) for k, d in enumerate(direction)])
        expected = reference.derivative(lambda x: inner(oracle(x), weights), inputs, along, 1e-8)
        found = np.sum(np.asarray(grad, np.float64) * step)
        assert abs(found - expected) <= 1e-5 * (np.linalg.norm(grad) + 1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", slow_but(CELLS, "gru", "lstm"))
@pytest.mark.slow
def test_any_sizes(name, shape):
    cell, p = sized(name, SHAPES[shape])
    assert_matches(lambda x: fused(cell, *x), lambda x: reference.unroll(cell, *x)[:2], p.inputs)
    assert_equal(fused(cell, *p.inputs), jax.vjp(lambda x: fused(cell, *x), p.inputs)[0])


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["odd", "wide", "many rows", "several blocks"])
@pytest.mark.parametrize(
    ("name", "reverse", "time_major", "chunk_size"),
    [("lstm", False, True, 2), ("gru", True, False, 4), ("gru-reset-after", True, True, None)],
)
def test_any_sizes_with_every_option(name, shape, reverse, time_major, chunk_size):
    cell, p = sized(name, SHAPES[shape])
    options = {"reverse": reverse, "time_major": time_major, "chunk_size": chunk_size}

    def order(x):
        return x.swapaxes(0, 1) if time_major else x

    def ours(inputs):
        params, xs, carry = inputs
        carry, ys = fused(
            cell, params, order(xs), carry, mask=order(p.mask), resets=order(p.resets), **options
        )
        return carry, order(ys)

    assert_matches(ours, lambda x: reference.unroll(cell, *x, p.mask, p.resets, reverse)[:2], p.inputs)


@pytest.mark.parametrize("name", ["gru-reset-after", "lstm"])
@pytest.mark.parametrize("implementation", ["fused", "scan"])
def test_a_lookup_equals_one_hot_inputs(name, implementation):
    cell, p = sized(name, (40, 9, 37, 11))
    tokens = np.where(p.mask, p.xs.argmax(-1), -99)[..., None]
    options = {"mask": p.mask, "implementation": implementation}
    assert_matches(
        lambda x: seqjax.unroll(Lookup(cell, 11), x[0], tokens, x[1], **options),
        lambda x: reference.unroll(cell, x[0], np.eye(11)[p.xs.argmax(-1)], x[1], p.mask)[:2],
        (p.params, p.carry),
    )


def test_everything_masked():
    cell, p = sized("lstm", SHAPES["odd"])
    result, pull = jax.vjp(lambda *x: fused(cell, *x, lengths=np.zeros(7, int)), *p.inputs)
    assert_equal(result, (p.carry, np.zeros((7, 5, 19))))
    assert_equal(pull(result), (*jax.tree.map(np.zeros_like, p.inputs[:2]), p.carry))


@pytest.mark.parametrize("argument", range(3))
@pytest.mark.parametrize("output", [lambda r: r[0].c, lambda r: r[1]], ids=["carry", "ys"])
def test_results_that_nobody_wants_are_left_out(argument, output):
    cell, p = sized("lstm", SHAPES["odd"])
    grad = jax.grad(lambda *x: jnp.sum(output(fused(cell, *x)) ** 2), argument)
    result, pull = jax.vjp(lambda *x: fused(cell, *x), *p.inputs)
    cotangent = jax.tree.map(lambda x: 2 * x * (x is output(result)), result)
    assert_close(jax.jit(grad)(*p.inputs), pull(cotangent)[argument])


@pytest.mark.parametrize("name", ["tanh", "gru", "gru-reset-after", "lstm"])
def test_huge_inputs_give_finite_results(name):
    cell, p = sized(name, SHAPES["odd"])
    result, pull = jax.vjp(lambda *x: fused(cell, *x), p.params, p.xs * 1e30, p.carry)
    assert_close(result, reference.unroll(cell, p.params, p.xs * 1e30, p.carry)[:2])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(pull(result)))


@pytest.mark.parametrize("name", CELLS)
def test_nan_spreads_along_its_own_row_only(name):
    cell, p = sized(name, SHAPES["odd"])
    p.xs[2, 3, 0] = np.nan
    expected = np.zeros((7, 5, 19), bool)
    expected[2, 3:] = True
    assert_equal(np.isnan(fused(cell, *p.inputs)[1]), expected)


@pytest.mark.parametrize("shape", ["one wide row", "wide", "many rows"])
def test_every_run_gives_the_same_bits(shape):
    cell, p = sized("lstm", SHAPES[shape])
    run = jax.jit(jax.value_and_grad(lambda x: jnp.sum(fused(cell, *x, mask=p.mask)[1] ** 2)))
    first = run(p.inputs)
    for again in [run(p.inputs) for _ in range(20)]:
        assert_equal(again, first)


def test_a_row_gives_the_same_bits_in_any_batch():
    cell, p = sized("lstm", SHAPES["wide"])
    assert_equal(fused(cell, p.params, p.xs[:1])[1], fused(cell, p.params, p.xs)[1][:1])


def test_an_index_out_of_range_gives_nan_and_no_gradient():
    cell, p = sized("lstm", SHAPES["odd"])
    tokens = np.zeros((7, 5, 1), np.int32)
    tokens[2, 3], tokens[4, 4] = 33, -1
    ys, pull = jax.vjp(lambda params: fused(Lookup(cell, 33), params, tokens)[1], p.params)
    assert np.argwhere(np.isnan(ys).all(-1)).tolist() == [[2, 3], [2, 4], [4, 4]]
    assert not np.asarray(pull(jnp.ones_like(ys))[0].w_input[1:]).any()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 300, 517), (3, 70, 61), (9, 4099, 1)])
def test_packed_products(rows, depth, columns):
    x, w = random_like((np.empty((rows, depth)), np.empty((columns, depth))), 0, 0.2)
    prepare, apply = prepared.split(lambda w, x: jnp.einsum("ik,jk->ij", x, 2 * w), w, x, (rows,))
    weights = prepare(w)
    assert_close(apply(weights, x), 2 * x.astype(np.float64) @ w.T)
    program = jax.jit(apply).lower(weights, x).as_text()
    assert "@seqjax_unroll" in program and "multiply" not in program
