"""What the GPU kernel needs no Mosaic for: its functions, what it refuses, and when it is chosen."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import seqjax
from seqjax.kernels import dispatch, tuning
from seqjax.kernels.fused import gpu
from seqjax.kernels.fused.gpu import operations, recurrence
from seqjax.kernels.interface import Request
from tests.arrays import problem
from tests.kernels.comparing import Function

SIZES = np.concatenate([np.geomspace(1e-30, 3e38, 2000), np.linspace(0, 20, 4001), [np.inf, np.nan]])
EVERYWHERE = np.concatenate([SIZES, -SIZES]).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "oracle", "absolute"),
    [
        ("expm1", np.expm1, 0),
        ("log1p", np.log1p, 0),
        ("asinh", np.arcsinh, 0),
        ("floor", np.floor, 0),
        ("sign", np.sign, 0),
        ("round", lambda x: np.trunc(x + np.copysign(0.5, x)), 0),
        ("erf", scipy.special.erf, 5e-7),
        ("erfc", scipy.special.erfc, 5e-7),
    ],
)
def test_the_functions_that_mosaic_lacks(name, oracle, absolute):
    with np.errstate(all="ignore"):
        expected = oracle(EVERYWHERE.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(jax.jit(operations.IN_MOSAIC[name])(EVERYWHERE), expected, 1e-6, absolute)


@pytest.mark.parametrize(("name", "oracle"), [("pow", np.power), ("rem", np.fmod)])
def test_powers_and_remainders(name, oracle):
    x, y = np.meshgrid(*[np.float32([-3, -2, -1, -0.75, 0, 0.5, 1, 2, 7.25, np.nan])] * 2)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(operations.IN_MOSAIC[name])(x, y), oracle(x, y), 2e-6)


def test_tf32_is_the_nearest_number_of_eleven_bits():
    fraction, exponent = np.frexp(EVERYWHERE.astype(np.float64))
    expected = np.ldexp(np.trunc(fraction * 2**11 + np.copysign(0.5, fraction)), exponent - 11)
    np.testing.assert_array_equal(operations.to_tf32(EVERYWHERE), expected)
    assert np.isnan(operations.to_tf32(np.int32(2**31 - 1).view(np.float32)))  # The GPU's own NaN.


def reason(cell, precision="default"):
    params = jax.eval_shape(lambda: cell.init(jax.random.key(0), cell.hidden_size))
    xs = jax.ShapeDtypeStruct((5, 2, cell.hidden_size), np.float32)
    with jax.default_matmul_precision(precision):
        return recurrence.unsupported_step(Request(cell, params, xs, None, False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "limit"),
    [
        ("Elman", None, 512),
        ("Elman", "bfloat16", 832),
        ("GRU", None, 256),
        ("GRU", "bfloat16", 512),
        ("LSTM", None, 256),
        ("LSTM", "bfloat16", 384),
    ],
)
def test_the_largest_sizes_that_the_docs_give(name, dtype, limit):
    assert reason(getattr(seqjax, name)(limit, dtype=dtype)) is None
    assert "KiB of shared memory" in reason(getattr(seqjax, name)(limit + 64, dtype=dtype))


def test_a_refusal_names_its_cause():
    assert "the precision HIGHEST" in reason(seqjax.Elman(4), "highest")
    assert "with its state in 64 tiles" in reason(Function(64, lambda h, x: (jnp.roll(h, 1, -1) * x,) * 2))
    assert "needs asin" in reason(Function(4, lambda h, x: (jnp.arcsin(h * x),) * 2))
    assert reason(Function(4, lambda h, x: (h * jnp.arcsin(x), jnp.roll(h, 1, -1)))) is None


@pytest.fixture
def card(monkeypatch):
    """A stand-in for the default device, with a kernel that is taken to work."""
    device = types.SimpleNamespace(device_kind="Some Card", compute_capability="9.0")
    monkeypatch.setattr(tuning, "default_platform", lambda: "gpu")
    monkeypatch.setattr(tuning, "default_device", lambda: device)
    monkeypatch.setattr(dispatch.loading, "incompatibility", lambda *_: None)
    seqjax.plan._plan.cache_clear()
    with jax.default_matmul_precision("default"):
        yield device
    seqjax.plan._plan.cache_clear()


def chosen(cell, batch=4, **options):
    xs = jax.ShapeDtypeStruct((batch, 10, 3), np.float32)
    return seqjax.which_implementation(cell, problem(cell).params, xs, **options)


def test_auto_takes_it_only_where_it_was_measured_to_win(card, monkeypatch):
    monkeypatch.setattr(gpu, "_OLDEST_JAX", (0,))
    assert (chosen(seqjax.GRU(7)), chosen(seqjax.GRU(7), implementation="fused")) == ("scan", "fused")
    table = {"Some Card": {"fused": {"10x8x8": "fused", "10x4096x8": "scan"}}}
    monkeypatch.setattr(tuning, "_table", lambda: table)
    assert [chosen(seqjax.GRU(8), batch) for batch in (4, 2000)] == ["fused", "scan"]
    assert chosen(seqjax.LSTM(600)) == "scan"


def test_it_says_what_it_needs(card, monkeypatch):
    monkeypatch.setattr(gpu, "_OLDEST_JAX", (99, 1))
    with pytest.raises(ValueError, match=r"needs JAX 99\.1 or later"):
        chosen(seqjax.GRU(7), implementation="fused")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="set JAX_PLATFORMS=cpu"):
        patch.setattr(gpu, "interpreter", lambda: "on")
        chosen(seqjax.GRU(7), implementation="fused")
    card.compute_capability = "8.0"
    with pytest.raises(ValueError, match="a Hopper GPU, and the default device is: Some Card"):
        chosen(seqjax.GRU(7), implementation="fused")
