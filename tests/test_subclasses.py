"""A subclass that overrides a method is not run by the shortcuts that its parent had for its own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.layers import dropout
from seqjax.testing import CellError, check_cell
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


class Warm(seqjax.Mamba):
    def initial_carry(self, params, batch_shape=()):
        return jax.tree.map(jnp.ones_like, super().initial_carry(params, batch_shape))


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
@pytest.mark.parametrize("kind", [Dropping, Centring, Warm])
def test_auto_gives_what_the_reference_does(kind):
    layer = kind(3, state_size=2)
    params, options = layer.init(jax.random.key(0), 3), {"key": jax.random.key(1), "resets": XS[..., 0] > 1}
    expected = seqjax.unroll(layer, params, XS, implementation="reference", **options)
    assert_close(seqjax.unroll(layer, params, XS, **options), expected)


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
    assert capsys.readouterr().out == "CausalConv has no cell.\n"
    for layer, check in ((Peeking(3, 2), "sequences"), (Centring(3), "declaration")):
        with pytest.raises(CellError, match=f'"{check}"'):
            check_cell(layer, skip=["gradients", "finite", "rows"])


def test_a_matrix_cell_with_noise_is_refused():
    class Noisy(seqjax.cells.matrix.LinearAttention):
        def noise(self, key, batch_shape):
            return jax.random.normal(key, batch_shape)

    with pytest.raises(TypeError, match="which matrix_form does not take"):
        seqjax.unroll(Noisy(1, 3, 3), jnp.zeros(1), dict.fromkeys(("query", "key", "value"), XS))
