"""What is particular to each of LRU, RGLRU, SLSTM, Mamba, MLSTM, GatedDeltaNet, Attention and Block."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seqjax import (
    LRU,
    MLSTM,
    RGLRU,
    SLSTM,
    Attention,
    Block,
    GatedDeltaNet,
    Mamba,
    TrainingConfig,
    stream,
    unroll,
)
from seqjax.errors import UsageError
from seqjax.training.roles import find_roles
from tests import reference
from tests.arrays import assert_close, assert_equal, inner, problem, random_like
from tests.marks import slow_but
from tests.test_conformance import CLASSIC, LAYERS

KINDS = {kind.__name__: kind for kind in (LRU, RGLRU, SLSTM, Mamba, MLSTM, GatedDeltaNet, Attention)}
MODERN = {name: layer for name, layer in LAYERS.items() if name not in (*CLASSIC, "gated-deltanet")}
KEY = jax.random.key(0)


def assert_matches_the_equations(layer, p, tolerance=1e-4, **options):
    """In values, and in the gradient along one direction."""

    def oracle(params, xs):
        return reference.unroll(layer, params, xs, p.carry, p.mask, p.resets)[:2]

    def loss(params, xs):
        result = unroll(layer, params, xs, p.carry, mask=p.mask, resets=p.resets, **options)
        return inner(result, weights), result

    expected, direction = oracle(p.params, p.xs), random_like((p.params, p.xs), 4)
    weights = random_like(expected, 3)
    grads, result = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(p.params, p.xs)
    assert_close(result, expected, tolerance)
    slope = reference.derivative(lambda each: inner(oracle(*each), weights), (p.params, p.xs), direction)
    assert_close(inner(grads, direction), slope, 10 * tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "mlstm", "gated-deltanet-negative"])
def test_masks_and_resets_over_several_chunks(name):
    p = problem(LAYERS[name], steps=150)
    p.resets[0], p.mask[2, 60:130] = np.isin(np.arange(150), [31, 32, 64, 127]), False
    assert_matches_the_equations(LAYERS[name], p)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lru", "mamba", "mlstm", "gated-deltanet-negative", "attention"])
def test_several_batch_axes_or_none_and_no_steps(name):
    layer, p = LAYERS[name], problem(LAYERS[name])
    expected = reference.unroll(layer, *p.inputs, p.mask, p.resets)[:2]
    for arrange in (lambda x: x.reshape(2, 2, *x.shape[1:]), lambda x: x[0]):
        xs, carry, mask, resets = jax.tree.map(arrange, (p.xs, p.carry, p.mask, p.resets))
        assert_close(
            unroll(layer, p.params, xs, carry, mask=mask, resets=resets), jax.tree.map(arrange, expected)
        )
    empty = unroll(layer, p.params, p.xs[:, :0], p.carry, mask=p.mask[:, :0], resets=p.resets[:, :0])
    assert_equal(empty, (p.carry, expected[1][:, :0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODERN)
def test_a_stream_goes_on_from_a_sequence(name):
    layer, p = MODERN[name], problem(MODERN[name])
    expected = reference.unroll(layer, *p.inputs, resets=p.resets)[:2]
    carry, ys = unroll(layer, p.params, p.xs[:, :2], p.carry, resets=p.resets[:, :2])
    step = stream(layer, p.params)
    for t in range(2, 7):
        carry, y = step(carry, p.xs[:, t], p.resets[:, t])
        ys = np.hstack([ys, y[:, None]])
    assert_close((carry, ys), expected)


@pytest.mark.slow
@pytest.mark.parametrize("window", [1, 70, 200])
def test_attention_over_any_window(window):
    layer = Attention(4, heads=1, window=window)
    p = problem(layer, steps=150)
    p.resets[0] = np.isin(np.arange(150), [63, 64, 128])
    assert_matches_the_equations(layer, p)


@pytest.mark.slow
def test_attentions_positions_and_window_count_real_steps():
    layer, p = LAYERS["attention"], problem(LAYERS["attention"], batch=1)
    mask = np.isin(np.arange(30), [2, 3, 9, 10, 20, 21, 28])[None]
    spread = np.full((1, 30, 3), np.nan, np.float32)
    spread[mask] = p.xs[0]
    carry, ys = unroll(layer, p.params, spread, mask=mask)
    assert_close((carry, ys[mask][None]), unroll(layer, p.params, p.xs))
    assert_equal(carry.position, np.array([7]))


@pytest.mark.slow
def test_attention_is_as_exact_at_a_late_position():
    layer = Attention(8, heads=1, window=3)
    p = problem(layer, batch=2)
    start = layer.initial_carry(p.params, (2,))
    late = start._replace(position=np.array([10**9, 2 * 10**9 + 1], np.int32))
    # From the third step on, the window holds nothing from before.
    expected = reference.unroll(layer, p.params, p.xs, start)[1][:, 2:]
    carry, ys = unroll(layer, p.params, p.xs[:, :-1], late)
    carry, y = layer(p.params, carry, p.xs[:, -1])
    assert_close(np.hstack([ys[:, 2:], y[:, None]]), expected)
    assert_equal(carry.position, late.position + 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "implementation"),
    [
        (SLSTM(4, heads=2), "auto"),
        (SLSTM(4, heads=2), "scan"),
        *((MLSTM(8, 4), how) for how in ("auto", "chunkwise")),
    ],
)
def test_gates_of_plus_and_minus_100(layer, implementation):
    """The four units, or heads, have each pair of signs for the input and forget gates."""
    p = problem(layer, steps=40, scale=0.3)
    p.params.bias[:8] = [100, 100, -100, -100, 100, -100, 100, -100]
    assert_matches_the_equations(layer, p, 1e-3, implementation=implementation)


def start(layer, features=None):
    return jax.device_get(jax.jit(layer.init, static_argnums=1)(KEY, features or layer.hidden_size))


def assert_uniform(values, low, high):
    """Kolmogorov's distance, at about the 0.1% level."""
    shares = (np.sort(values.ravel()) - low) / (high - low)
    assert shares[0] > -1e-3 and shares[-1] < 1 + 1e-3
    assert np.abs(shares - np.linspace(0, 1, len(shares))).max() < 2 / len(shares) ** 0.5


def assert_variance(variance, *arrays):
    for array in arrays:
        assert np.mean(array**2) == pytest.approx(variance, rel=5 * (2 / array.size) ** 0.5)


@pytest.mark.slow
class TestPublishedInitialisation:
    def test_lru(self):
        p = start(LRU(16, state_size=512, r_min=0.4, r_max=0.9, max_phase=0.3))
        squared_radius = np.exp(-2 * np.exp(p.nu))
        assert_uniform(squared_radius, 0.16, 0.81)
        assert_uniform(np.exp(p.theta), 0, 0.3)
        assert_close(np.exp(p.log_gamma), np.sqrt(1 - squared_radius))
        assert_variance(1 / 32, p.b_real, p.b_imag)
        assert_variance(1 / 512, p.c_real, p.c_imag)
        assert abs(np.corrcoef(p.b_real.ravel(), p.b_imag.ravel())[0, 1]) < 0.05

    def test_rglru(self):
        p = start(RGLRU(256, heads=2))
        assert_uniform(np.exp(-2 * reference.softplus(p.log_decay)), 0.9**2, 0.999**2)
        assert_variance(1 / 128, *p.w_gates)
        assert not p.bias.any() and p.w_input is None

    def test_slstm(self):
        p = start(SLSTM(16, heads=2))
        i, f, z, o = p.bias.reshape(4, 2, 8)
        assert_close(f, np.tile(5 - 12 * (np.arange(8) / 7) ** 0.3, (2, 1)))
        assert not np.any([i, z, o]) and not np.any(p.w_hidden)
        assert_variance(2 / (5 * 16), p.w_input)

    def test_mamba(self):
        p = start(Mamba(100))
        assert_close(np.exp(p.ssm.log_a), np.tile(np.arange(1, 17)[:, None], (1, 200)))
        assert_uniform(np.log10(reference.softplus(p.ssm.delta_bias)), -3, -1)
        assert_uniform(p.ssm.w_delta, -(7**-0.5), 7**-0.5)
        assert p.ssm.w_delta.shape == (7, 200) and p.conv.kernel.shape == (4, 200) and (p.ssm.d == 1).all()

    def test_mlstm(self):
        p = start(MLSTM(32, heads=4))
        assert_close(p.bias[4:], np.array([3, 4, 5, 6]))
        assert 0 < np.abs(p.bias[:4]).max() < 0.4 and not p.w_gates.any()
        assert_variance(2 / (5 * 32), p.w_input, p.w_gate, p.w_qkv)
        assert (p.cell.gain == 1).all() and (p.cell.skip == 1).all()

    def test_gated_deltanet(self):
        p = start(GatedDeltaNet(200, heads=200), 2).cell
        assert_uniform(np.exp(p.log_a), 0, 16)
        assert_uniform(np.log10(reference.softplus(p.delta_bias)), -3, -1)
        assert (p.gain == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "exempt"),
    [
        (LRU(4), {"b_real", "b_imag"}),
        (RGLRU(4, heads=2), {"w_gates.0", "w_gates.1"}),
        (Block(Mamba(4)), {"layer.ssm.log_a"}),
        (GatedDeltaNet(4), set()),
    ],
)
def test_matrices_that_take_no_weight_decay(layer, exempt):
    """Vectors take none in any layer."""
    config = TrainingConfig(weight_decay=0.1).with_defaults(steps=3, learning_rate=0.1)
    roles = find_roles(
        config, lambda key: layer.init(key, 4), lambda p: unroll(layer, p, jnp.ones((2, 4)))[1].sum(), {}
    )
    assert set(roles.no_decay) == exempt


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_width_gives_a_layer(kind):
    for size in range(1, 71):

        def step(layer=kind(size)):  # noqa: B008
            params = layer.init(KEY, 3)
            carry = layer.initial_carry(params, (2,))
            return carry, layer.apply_step(params, carry, jnp.zeros((2, 3)), None)

        before, (after, y) = jax.eval_shape(step)
        assert after == before and y.shape == (2, size)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("name", MODERN)
def test_parameters_of_another_type(name, dtype):
    layer, p = MODERN[name], problem(MODERN[name], scale=0.3)
    with jax.enable_x64(dtype == "float64"):
        params, xs = jax.tree.map(lambda x: x.astype(jnp.dtype(dtype)), (p.params, p.xs))
        _, ys = unroll(layer, params, xs, mask=p.mask, resets=p.resets)
        expected = reference.unroll(layer, params, xs, layer.initial_carry(params, (4,)), p.mask, p.resets)[1]
    error = np.linalg.norm(np.asarray(ys, np.float64) - expected) / np.linalg.norm(expected)
    # Attention's angles have float32's precision in any type.
    assert error < {"bfloat16": 0.05, "float64": 1e-7 if name == "attention" else 1e-12}[dtype]
    assert ys.dtype == dtype or (name, dtype) == ("lru", "bfloat16")  # No complex type is that narrow.


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_wrong_size_is_named(kind):
    for field in dataclasses.fields(kind):
        for wrong in (0, 2.5, "4") if field.type in (int, int | None) else ():
            with pytest.raises(ValueError, match=f"{field.name} is {wrong!r}; expected a positive integer"):
                kind(**{"hidden_size": 4, field.name: wrong})
    with pytest.raises(ValueError, match="input_size is 0"):
        kind(4).init(KEY, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LRU(4, r_min=0.9, r_max=0.5), "r_min is 0.9 and r_max 0.5"),
        (lambda: LRU(4, r_max=1), "r_max < 1"),
        (lambda: LRU(4, max_phase=0), "max_phase is 0"),
        (lambda: Attention(4, rotary_base=np.nan), "rotary_base is nan"),
        (lambda: Block(Mamba), "layer is <class"),
        (lambda: Block(Mamba(4), expansion=-1), "expansion is -1"),
        (lambda: Block(Mamba(4), epsilon=0), "epsilon is 0"),
    ],
)
def test_wrong_options_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("name", slow_but(["slstm-chunkwise", "slstm-associative", "mlstm-associative"]))
def test_a_parallel_form_that_a_layer_lacks_is_refused(name):
    name, implementation = name.split("-")
    with pytest.raises(
        UsageError, match=f'"{implementation}" cannot run this call: .* no method linear_form'
    ):
        unroll(LAYERS[name], *problem(LAYERS[name]).inputs, implementation=implementation)


@pytest.mark.parametrize(
    ("width", "heads", "size"), [(8, 1, 8), (16, 2, 8), (32, 4, 8), (256, 4, 64), (320, 5, 64), (512, 8, 64)]
)
def test_the_default_heads_that_stored_runs_rely_on(width, heads, size):
    """A run stores only the options given, and attention's parameters have one shape for any heads."""
    assert Attention(width).head_shape == (heads, size)
    cell = GatedDeltaNet(width).cell
    assert (cell.heads, cell.value_size) == (heads, size)


@pytest.mark.slow
def test_mlstm_is_exported_for_any_length():
    layer, xs = MLSTM(4), np.random.default_rng(0).standard_normal((2, 9, 3), np.float32)
    params = layer.init(jax.random.key(0), 3)
    run = jax.jit(lambda xs: unroll(layer, params, xs)[1])
    exported = jax.export.export(run)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("2,t,3"), np.float32))
    assert_close(exported.call(xs), run(xs))
