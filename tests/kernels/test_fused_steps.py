"""Any step in the kernel, against "reference". test_sanitized.py runs this file again."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import seqjax
from tests.arrays import assert_close, assert_equal, problem
from tests.kernels import random_steps
from tests.kernels.comparing import Function, error, with_gradients
from tests.kernels.random_steps import Drawn
from tests.kernels.test_fused import build, fused  # noqa: F401


def assert_equals_the_reference(cell, inputs, tolerance=2e-4, **options):
    found, expected = (
        with_gradients(cell, inputs, implementation=each, **options) for each in ("fused", "reference")
    )
    assert jax.tree.map(lambda x: (x.shape, x.dtype), found) == jax.tree.map(
        lambda x: (x.shape, x.dtype), expected
    )
    assert error(found, expected) <= tolerance


def drawn_problem(cell, batch=4, steps=4):
    p = problem(cell, batch, steps, scale=cell.hidden_size**-0.5)
    return p.inputs, {"mask": p.mask, "resets": p.resets}


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, len(random_steps.OPERATIONS), 8))
def test_every_operation(first):
    """Each gets the carry and the input, and the step's result is their sum."""
    lines = []
    for index, name in enumerate(list(random_steps.OPERATIONS)[first : first + 8]):
        lines += [(name, 2 * index, 2 * index + 1), ("add", 0, 1)]
    cell = Drawn(38, (), tuple(lines))
    inputs, options = drawn_problem(cell, steps=3)
    assert_equals_the_reference(cell, inputs, **options)


@pytest.mark.slow
def test_every_kind_of_product_in_mixed_precision():
    names = list(random_steps.OPERATIONS)
    lines = []
    for index, name in enumerate(names[names.index("product") :]):
        lines += [(name, 2 * index, 2 * index + 1), ("add", 0, 1)]
    cell = Drawn(6, (), tuple(lines))
    with seqjax.mixed_precision():
        assert_equals_the_reference(cell, drawn_problem(cell, steps=1)[0])


def random_steps_match(examples):
    @settings(max_examples=int(os.environ.get("SEQJAX_TEST_STEPS", examples)), phases=[Phase.generate])
    @given(random_steps.cells, st.sampled_from([4, 1, 19]), st.booleans(), st.sampled_from([None, 3]))
    def check(cell, batch, reverse, chunk_size):
        inputs, options = drawn_problem(cell, batch)
        run = functools.partial(with_gradients, cell, reverse=reverse, chunk_size=chunk_size, **options)
        expected = run(inputs, implementation="reference")
        if not (difference := error(run(inputs, implementation="fused"), expected)) <= 2e-4:
            # A step that amplifies rounding is no test: the reference itself leaves its float64 result.
            with jax.enable_x64():
                assume(
                    error(expected, run(jax.tree.map(np.float64, inputs), implementation="reference")) < 2e-5
                )
            pytest.fail(f"the kernel is off by {difference:.1e}")

    check()


def test_a_few_random_steps():
    random_steps_match(4)


@pytest.mark.slow
def test_many_random_steps():
    random_steps_match(20)


def elementwise(function, x):
    cell = Function(1, lambda carry, x: (carry, function(x)))
    return np.asarray(fused(cell, (), x[None, None])[1][0, 0])


MAGNITUDES = np.concatenate([np.geomspace(1e-30, 3e38, 4000), np.linspace(0, 100, 8001), [np.inf, np.nan]])
EVERYWHERE = np.concatenate([MAGNITUDES, -MAGNITUDES]).astype(np.float32)
FUNCTIONS = {
    jnp.tanh: np.tanh,
    jax.nn.sigmoid: scipy.special.expit,
    jnp.exp: np.exp,
    jnp.expm1: np.expm1,
    jnp.log: np.log,
    jnp.log1p: np.log1p,
    jnp.sqrt: np.sqrt,
    jax.lax.rsqrt: lambda x: 1 / np.sqrt(x),
    jax.lax.erf: scipy.special.erf,
    jax.lax.erfc: scipy.special.erfc,
    jnp.sin: np.sin,
    jnp.cos: np.cos,
    jnp.arcsinh: np.arcsinh,
    jnp.arcsin: np.arcsin,
    jnp.arccos: np.arccos,
    jnp.floor: np.floor,
    jnp.ceil: np.ceil,
    jnp.round: np.round,
    jnp.sign: np.sign,
    jax.nn.relu: lambda x: np.maximum(x, 0),
}


def test_functions_are_accurate_at_every_size():
    cell = Function(1, lambda carry, x: (carry, [each(x) for each in FUNCTIONS]))
    results = fused(cell, (), EVERYWHERE[None, None])[1]
    for (function, oracle), found in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = oracle(EVERYWHERE.astype(np.float64))
            expected = np.where(np.isinf(rounded := expected.astype(np.float32)), rounded, expected)
        np.testing.assert_allclose(found[0, 0], expected, rtol=5e-7, atol=1e-37, err_msg=str(function))


def test_rounding_to_bfloat16_is_exact():
    x = np.concatenate([EVERYWHERE, 1 + np.arange(1024, dtype=np.float32) / 1024])
    found = elementwise(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), x)
    np.testing.assert_array_equal(found, x.astype(jnp.bfloat16).astype(np.float32))


def test_gradients_at_kinks_and_ties_are_those_of_jax():
    def step(carry, x):
        ties = x.max(-1, keepdims=True) + jnp.maximum(x, 1) + jnp.clip(x, -1, 0)
        return carry, ties + jax.nn.relu(x) + jnp.abs(x) + jax.nn.leaky_relu(x)

    assert_equals_the_reference(Function(1, step), ((), np.float32([[[0, 1, 1, -1, 0.5]]])), 1e-6)


def test_integers_and_booleans_in_the_carry_and_the_outputs():
    """The count is past 2^24, where a float would stop."""

    def start(shape):
        count = jnp.full(shape[:-1], 2**24 + 1, jnp.int32)
        return jnp.zeros(shape, jnp.float32), count, jnp.zeros(shape, bool)

    def step(carry, x):
        h, count, fired = carry
        h = jnp.where((count % 3 == 0)[..., None] | fired, h, jnp.tanh(h + x))
        return (h, count + 1 + (h[..., 0] > 0), h > 0.5), (
            h * jnp.minimum(count - 2**24, 3)[..., None],
            -1 * count,
        )

    p = problem(seqjax.Elman(3))
    options = {"mask": p.mask, "resets": p.resets, "return_carries": True}
    assert_equals_the_reference(Function(3, step, start), ((), p.xs), **options)


def test_integer_results_are_exact_at_the_extremes():
    def step(carry, x):
        whole = x.astype(jnp.int32)
        indices = [
            each(jnp.stack([x, jnp.abs(x), x[..., ::-1]], -1), -1) for each in (jnp.argmax, jnp.argmin)
        ]
        pairs = whole, whole[..., ::-1]
        sums = jnp.cumsum(whole, -1), whole.sum(-1), whole.min(-1), jax.lax.cummax(whole, 1)
        return carry, (whole, jax.lax.div(*pairs), jnp.floor_divide(*pairs), -whole, indices, sums)

    xs = np.float32([[[-1, 0, 2.9, -7.5, 1e9, 2**31, np.inf, np.nan, 3, -0.5, 3, 2, 7, -3e9]]])
    assert_equal(
        *(seqjax.unroll(Function(1, step), (), xs, implementation=each) for each in ("fused", "reference"))
    )


def test_indexing_follows_the_rows_to_any_axis():
    def step(carry, x):
        by_unit = jnp.tanh(carry + x).T.reshape(2, 3, -1)
        h = by_unit.at[np.array([1, 0]), np.array([2, 2])].set(by_unit[:, 0] ** 2)[:, np.array([2, 0, 2])]
        return (h := h.reshape(6, -1).T), h

    assert_equals_the_reference(Function(6, step), ((), problem(seqjax.Elman(1), features=6).xs))


@pytest.mark.parametrize(
    "index", [np.arange(1024) // 2, np.minimum(np.arange(1024), 500)], ids=["pairs", "one"]
)
def test_wide_layers_may_repeat_an_index(index):
    def step(carry, x):
        z = jnp.tanh(carry + x)
        return (h := z.at[..., index].add(z / 100) * z[..., index]), h

    assert_equals_the_reference(Function(1024, step), ((), problem(seqjax.Elman(1), 2, 3, features=1024).xs))


def test_an_unused_output_adds_nothing_to_the_gradient():
    """Not even 0 * inf, whether it comes from an output or from a sum that the carry keeps."""

    def step(carry, x):
        h = jnp.tanh(carry[0] + x)
        return (h, carry[1] + jnp.sqrt(0 * h)), {"h": h, "log": jnp.log(0 * h), "infinite": h * jnp.inf}

    cell, xs = Function(3, step, lambda shape: (jnp.zeros(shape),) * 2), problem(seqjax.Elman(3)).xs

    def gradient(cell, implementation):
        return jax.grad(lambda xs: seqjax.unroll(cell, (), xs, implementation=implementation)[1]["h"].sum())(
            xs
        )

    clean = Function(3, lambda carry, x: (h := jnp.tanh(carry + x), {"h": h}))
    assert_close(gradient(cell, "fused"), gradient(clean, "reference"))


def test_no_operation_writes_over_its_neighbour():
    """These are computed in place, side by side, and end within a vector."""

    def step(carry, x):
        ahead = jnp.exp(carry[..., :16])
        sums = jnp.tanh(x + carry[..., :1]).reshape(*x.shape[:-1], 8, 3, 2).sum(-2).reshape(ahead.shape)
        uneven = jnp.concatenate(
            [jnp.tanh(ahead @ np.ones((16, 13), np.float32) / 50), jnp.sin(carry[..., :3])], -1
        )
        h = jnp.tanh(
            jnp.concatenate(
                [(x + ahead[..., :1]).reshape(*x.shape[:-1], 8, 3, 2).max(-2).reshape(ahead.shape), ahead], -1
            )
        )
        return h, (sums * sums, uneven * uneven * jnp.cos(uneven), jnp.tanh(ahead))

    assert_equals_the_reference(Function(32, step), ((), problem(seqjax.Elman(1), features=48).xs))


def test_xla_runs_a_projection_that_the_kernel_cannot():
    def before(x):
        return {"sorted": jnp.sort(x), "outer": jnp.sort(x)[..., None] * x[..., None, :]}

    def step(carry, x):
        h = jnp.tanh(x["sorted"] + jnp.einsum("...ij,...j->...i", x["outer"], carry))
        return h, h

    p = problem(seqjax.Elman(3))
    xs = np.where(p.mask[..., None], p.xs, np.nan)
    assert_equals_the_reference(Function(3, step, before=before), ((), xs), mask=p.mask)


@pytest.mark.parametrize("where", ["products", "everywhere"])
def test_bfloat16_rounds_as_the_reference_does(where):
    cell = seqjax.GRU(24, dtype=jnp.bfloat16)
    p = problem(cell, scale=0.2)
    inputs = jax.tree.map(lambda x: x.astype(jnp.bfloat16), p.inputs) if where == "everywhere" else p.inputs
    assert_equals_the_reference(cell, inputs, 0.03 if where == "everywhere" else 0.01, mask=p.mask)
    if where == "products":  # One step, so that no rounding has a chance to go the other way.
        cell, xs = seqjax.LSTM(24, dtype=jnp.bfloat16), p.xs[:, :1]
        params, _, carry = problem(cell, scale=0.2).inputs
        assert_close(
            fused(cell, params, xs, carry),
            seqjax.unroll(cell, params, xs, carry, implementation="reference"),
            1e-6,
        )


@jax.custom_vjp
def clip_by_the_norm_of_the_batch(x):
    return x


clip_by_the_norm_of_the_batch.defvjp(lambda x: (x, None), lambda _, g: (g / (1 + jnp.linalg.norm(g)),))


def with_bias_gradient(rule):
    add = jax.custom_vjp(lambda x, bias: x + bias[None])
    add.defvjp(lambda x, bias: (add(x, bias), None), lambda _, g: (g, rule(g)))
    return lambda x: add(x, jnp.ones(3))


def printing(x):
    jax.debug.callback(lambda x: None, x)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "uses sort"),
        (lambda x: jnp.fft.fft(x).real, "uses fft"),
        (lambda x: x.astype(jnp.float16).astype(jnp.float32), "computes in float16"),
        (lambda x: x * (x.astype(jnp.int32) | 1), "or with int32"),
        (lambda x: jnp.take_along_axis(x, x.argmax(-1, keepdims=True), -1) + x, "uses gather"),
        (lambda x: x[..., np.array([0, 1, 3])], "uses gather"),
        (printing, "uses debug_callback"),
        (lambda x: x - x.mean(0, keepdims=True), "across the rows"),
        (lambda x: x[::-1], "rev across the rows"),
        (lambda x: jnp.roll(x, 1, 0), "across the rows"),
        (lambda x: x.T.reshape(x.shape), "reshape across the rows"),
        (lambda x: x @ (x.T @ x), "across the rows"),
        (lambda x: x + jnp.arange(len(x))[:, None], "iota across the rows"),
        (lambda x: jnp.cumsum(x, 0), "cumsum across the rows"),
        (lambda x: x + x.argmax(0, keepdims=True), "argmax across the rows"),
        (lambda x: x.at[2].set(0), "uses scatter"),
        (lambda x: x.at[1:].add(1), "uses scatter-add"),
        (lambda x: x[np.arange(len(x)) // 2], "uses gather"),
        (lambda x: jnp.roll(x.ravel(), 1).reshape(x.shape), "across the rows"),
        (lambda x: x.ravel()[::-1].reshape(x.shape), "rev across the rows"),
        (lambda x: jnp.cumsum(x.ravel()).reshape(x.shape), "cumsum across the rows"),
        (lambda x: x.reshape(3, -1).T, "reshape across the rows"),
        (lambda x: jnp.stack(jnp.split(x.ravel(), 3), -1), "split across the rows"),
        (lambda x: x.ravel()[::3, None] * x, "across the rows"),
        (lambda x: x + np.linspace(0, 1, len(x), dtype=np.float32)[:, None], "constant that has them"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "uses random_bits"),
        (clip_by_the_norm_of_the_batch, "across the rows"),
        (lambda x: x.at[..., :2].apply(jnp.sin), "uses scatter"),
        (lambda x: jnp.ones((len(x), len(x))) @ x, "across the rows"),
        (lambda x: x / len(x), "number of rows"),
        (lambda x: x * np.full((1, 3), x.size**-0.5, np.float32), "number of rows"),
        (lambda x: x * jnp.bfloat16(1 / len(x)), "number of rows"),
        (lambda x: jnp.sin(x) if len(x) < 20_000 else jnp.cos(x), "number of rows"),
        (with_bias_gradient(lambda g: g.mean(0)), "number of rows"),
        (with_bias_gradient(lambda g: g.sum(0).astype(int).astype(g.dtype)), "across the rows"),
        (with_bias_gradient(lambda g: jax.lax.div((g > 0).sum(0), 2).astype(g.dtype)), "across the rows"),
    ],
)
def test_any_other_step_runs_on_the_scan_and_the_reason_names_why(function, reason):
    cell = Function(3, lambda carry, x: (h := jnp.tanh(function(carry + x)), h))
    xs = problem(seqjax.Elman(3)).xs
    assert seqjax.which_implementation(cell, (), xs) == "scan"
    with pytest.raises(ValueError, match=reason):
        fused(cell, (), xs)


@dataclasses.dataclass(frozen=True)
class Wrapped(seqjax.Elman):
    product: object = None

    def step(self, params, carry, projected):
        h = jnp.tanh(projected + self.product(carry, params.w_hidden))
        return h, h


@pytest.mark.parametrize("size", [5, 70])
@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_a_product_of_another_type_is_blamed_on_its_type(dtype, size):
    cell = Wrapped(size, product=lambda h, w: (h.astype(dtype) @ w.astype(dtype)).real.astype(h.dtype))
    with pytest.raises(ValueError, match=f"{dtype}, which the kernel lacks"):
        fused(cell, *problem(cell).inputs)


def test_a_product_that_a_checkpoint_hides_is_found():
    cell = Wrapped(70, product=jax.checkpoint(jnp.matmul))
    assert_equals_the_reference(cell, problem(cell, scale=0.1).inputs)


@pytest.mark.parametrize(("size", "wrap"), [(5, lambda f: f), (70, jax.jit)])
def test_a_custom_vjp_on_weights_sees_each_steps_gradient(size, wrap):
    cell = Wrapped(size, product=lambda h, w: h @ wrap(random_steps.clip_gradient)(w))
    p = problem(cell, scale=size**-0.5)

    def gradient(implementation):
        return jax.grad(lambda w: seqjax.unroll(cell, w, p.xs, implementation=implementation)[1].sum())(
            p.params
        )

    expected = gradient("reference")
    assert np.abs(expected.w_hidden).max() > 0.5
    assert_close(gradient("auto"), expected, 1e-4)


@pytest.mark.slow
def test_an_edited_cell_is_compiled_again_when_jax_forgets_it():
    gain = [1.0]
    cell, xs = Function(1, lambda carry, x: (carry, gain[0] * x)), np.ones((2, 2, 1), np.float32)
    assert_equal(fused(cell, (), xs)[1], xs)
    gain[0] = 2.0
    jax.clear_caches()
    assert_equal(fused(cell, (), xs)[1], 2 * xs)
