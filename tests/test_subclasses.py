"""A subclass that overrides a method is not run by the shortcuts that its parent had for its own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.analysis.dynamics import gate_activity
from seqjax.layers import dropout
from seqjax.testing import CellError, check_cell
from seqjax.testing.checks import CHECKS
from tests.arrays import assert_close

XS = np.random.default_rng(0).standard_normal((4, 6, 3)).astype(np.float32)


class Shifting:
    def apply_sequence(self, params, carry, xs, context, run):
        carry, ys = super().apply_sequence(params, carry, xs, context, run)
        return carry, ys + 1


class Dropping(seqjax.Mamba):
    def apply_sequence(self, params, carry, xs, context, run):
        carry, ys = super().apply_sequence(params, carry, xs, context, run)
        return carry, jax.vmap(dropout, (0, 0, None))(context.keys, ys, 0.5)


class Centring(seqjax.Mamba):
    is_causal, is_stochastic, fuses_whole = False, False, True

    def apply_sequence(self, params, carry, xs, context, run):
        carry, ys = super().apply_sequence(params, carry, xs, context, run)
        return carry, ys - ys.mean(0, keepdims=True)


class Warming:
    def initial_carry(self, params, batch_shape=()):
        start = 1 + jax.tree.leaves(params)[0].ravel()[0]  # As a learned one, it has a gradient.
        return jax.tree.map(
            lambda x: jnp.full_like(x, start if x.dtype == np.float32 else 2),
            super().initial_carry(params, batch_shape),
        )


def warm(kind, *arguments):
    return type("Warm", (Warming, kind), {})(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [seqjax.Attention, seqjax.CausalConv, seqjax.MinGRU, seqjax.Mamba])
def test_single_steps_and_padding_follow_the_override(kind):
    layer, lengths = type("Shifted", (Shifting, kind), {})(3), np.array([6, 2, 1, 4])
    params = layer.init(jax.random.key(0), 3)
    is_real = (np.arange(6) < lengths[:, None])[..., None]
    expected = np.where(is_real, seqjax.unroll(kind(3), params, XS)[1] + 1, 0)
    assert_close(seqjax.unroll(layer, params, XS, lengths=lengths)[1], expected)
    assert_close(layer(params, layer.initial_carry(params, (4,)), XS[:, 0])[1], expected[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Dropping, Centring])
def test_auto_gives_what_the_reference_does(kind):
    layer = kind(3, state_size=2)
    params, options = layer.init(jax.random.key(0), 3), {"key": jax.random.key(1), "resets": XS[..., 0] > 1}
    expected = seqjax.unroll(layer, params, XS, implementation="reference", **options)
    assert_close(seqjax.unroll(layer, params, XS, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        warm(seqjax.Mamba, 3, 2),
        warm(seqjax.CausalConv, 3),
        warm(seqjax.Attention, 3, 1, 4),
        warm(seqjax.GatedDeltaNet, 3),
        warm(seqjax.Stack, [seqjax.GRU(3), seqjax.MinGRU(3)]),
        seqjax.Block(warm(seqjax.MLSTM, 3)),
    ],
    ids=["mamba", "conv", "attention", "deltanet", "stack", "block"],
)
def test_a_reset_goes_back_to_an_overridden_initial_carry(layer):
    params, resets = layer.init(jax.random.key(0), 3), np.tile(np.arange(6) == 2, (4, 1))
    pieces = [seqjax.unroll(layer, params, xs, return_carries=True) for xs in (XS[:, :2], XS[:, 2:])]
    expected = jax.tree.map(lambda *xs: np.concatenate(xs, 1), *pieces)
    assert_close(seqjax.unroll(layer, params, XS, resets=resets, return_carries=True), expected)
    # With masks, gradients, chunks and in reverse.
    check_cell(layer, skip=CHECKS.keys() - {"sequences"})


@pytest.mark.slow
def test_resets_between_steps_keep_each_steps_dropout():
    layers, key = [seqjax.GRU(3), seqjax.GRU(3)], jax.random.key(1)
    layer = warm(seqjax.Stack, layers, 0.5)
    params = layer.init(jax.random.key(0), 3)
    found = seqjax.unroll(layer, params, XS, resets=np.zeros((4, 6), bool), key=key)
    assert_close(found, seqjax.unroll(layer, params, XS, key=key))


def test_a_bidirectional_layer_with_its_own_initial_carry_refuses_resets():
    layer = warm(seqjax.Bidirectional, seqjax.MinGRU(3), seqjax.MinGRU(3))
    params = jax.eval_shape(lambda: layer.init(jax.random.key(0), 3))
    with pytest.raises(TypeError, match="overrides initial_carry and reads later steps"):
        seqjax.which_implementation(layer, params, XS, resets=XS[..., 0] > 0)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["associative", "chunkwise"])
def test_an_inherited_linear_form_serves_only_a_step_that_keeps_the_carry(implementation):
    class OtherOutput(seqjax.RGLRU):
        def step(self, params, carry, projected):
            h, y = super().step(params, carry, projected)
            return h, jnp.tanh(y)

    class OtherCarry(seqjax.RGLRU):
        def step(self, params, carry, projected):
            return super().step(params, jnp.tanh(carry), projected)

    params = seqjax.RGLRU(3).init(jax.random.key(0), 3)
    found = seqjax.unroll(OtherOutput(3), params, XS, implementation=implementation)[1]
    assert_close(found, np.tanh(seqjax.unroll(seqjax.RGLRU(3), params, XS)[1]))
    with pytest.raises(ValueError, match="OtherCarry inherits linear_form, but its step"):
        seqjax.unroll(OtherCarry(3), params, XS, implementation=implementation)


@pytest.mark.slow
def test_gates_are_those_of_the_inputs_that_an_override_passes_on():
    class Doubling(seqjax.LSTM):
        def apply_sequence(self, params, carry, xs, context, run):
            return super().apply_sequence(params, carry, 2 * xs, context, run)

    params = seqjax.LSTM(3).init(jax.random.key(0), 3)
    assert_close(gate_activity(Doubling(3), params, XS[0]), gate_activity(seqjax.LSTM(3), params, 2 * XS[0]))


def test_a_subclass_keeps_what_it_restates_or_does_not_touch():
    @dataclasses.dataclass(frozen=True)
    class Wider(seqjax.Mamba):
        expansion: int = 4

    class Restated(Shifting, seqjax.Mamba):
        fuses_whole = True

    class Below(Restated):
        pass

    found = [(kind(3).fuses_whole, kind(3).is_stochastic) for kind in (Wider, Restated, Below, Dropping)]
    assert found == [(True, False), (True, True), (True, True), (False, True)]


@pytest.mark.slow
def test_check_cell_takes_a_layer_and_sees_one_that_reads_later_steps(capsys):
    class Peeking(seqjax.CausalConv):
        def apply_sequence(self, params, carry, xs, context, run):
            return super().apply_sequence(params, carry, xs + xs.mean(0, keepdims=True), context, run)

    check_cell(seqjax.CausalConv(3, 2))
    assert capsys.readouterr().out == "CausalConv runs alike on every implementation.\n"
    for layer, check in ((Peeking(3, 2), "sequences"), (Centring(3), "declaration")):
        with pytest.raises(CellError, match=f'"{check}"'):
            check_cell(layer, skip=["gradients", "finite", "rows"])


@pytest.mark.slow
def test_check_cell_compares_a_subclasss_own_sequence_with_its_own_single_step():
    class Shifted(Shifting, seqjax.LRU):
        pass

    class OnlyInSteps(seqjax.GRU):
        def apply_step(self, params, carry, x, key):
            return super().apply_step(params, carry, 2 * x, key)

    class Averaging(seqjax.Mamba):
        is_stochastic, fuses_whole = False, True

        def apply_sequence(self, params, carry, xs, context, run):
            return super().apply_sequence(params, carry, xs + xs.mean(0, keepdims=True), context, run)

    skip = CHECKS.keys() - {"linear_form", "sequences"}
    check_cell(Shifted(3), skip=skip)
    for layer in (OnlyInSteps(3), Averaging(3, 2)):
        with pytest.raises(CellError, match='"sequences"'):
            check_cell(layer, skip=skip)


def test_a_matrix_cell_with_noise_is_refused():
    class Noisy(seqjax.cells.matrix.LinearAttention):
        def noise(self, key, batch_shape):
            return jax.random.normal(key, batch_shape)

    with pytest.raises(TypeError, match="which matrix_form does not take"):
        seqjax.unroll(Noisy(1, 3, 3), jnp.zeros(1), dict.fromkeys(("query", "key", "value"), XS))
