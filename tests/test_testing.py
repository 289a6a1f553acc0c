import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.testing import CellError, check_cell
from seqjax.testing.checks import CHECKS
from tests.models.own_layers import Fading
from tests.own_cells import Leaky, Scored, Timed

# One for each impure cell, so that no test's draws depend on which tests ran before it.
INIT_RNG, PROJECT_RNG, STEP_RNG = (np.random.default_rng(seed) for seed in range(3))


def planted(base=Leaky, **methods):
    """A cell in which each of these methods gets the true one's result, and then its arguments."""

    def wrap(name, change):
        return lambda self, *arguments: change(getattr(base, name)(self, *arguments), *arguments)

    return type("Planted", (base,), {name: wrap(name, change) for name, change in methods.items()})(5)


@dataclasses.dataclass(frozen=True)
class WithAList(Leaky):
    sizes: list = dataclasses.field(default_factory=list)


@jax.custom_vjp
def reverse_mode_only(x):
    return x


reverse_mode_only.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))


class WrongLinearForm(seqjax.MinGRU):
    def step(self, params, carry, projected):
        return (jnp.tanh(super().step(params, carry, projected)[0]),) * 2


class Stabilised(Leaky):
    """A mean weighted by exponential gates, with their running maximum in the carry, as in the sLSTM."""

    def initial_carry(self, params, batch_shape=()):
        zeros = jnp.zeros((*batch_shape, self.hidden_size))
        return zeros, zeros, zeros - jnp.inf

    def step(self, params, carry, projected):
        c, n, m = carry
        forget, gate = jax.nn.log_sigmoid(projected) + m, projected + c @ params["w"]
        m = jnp.maximum(forget, gate)
        f, i = jnp.exp(forget - m), jnp.exp(gate - m)
        c, n = f * c + i * jnp.tanh(projected), f * n + i
        return (c, n, m), c / n


class Impure(Leaky):
    """Half of its carry stays at -inf, and the other half differs from call to call."""

    def initial_carry(self, params, batch_shape=()):
        return jnp.full((*batch_shape, self.hidden_size), -jnp.inf)

    def step(self, params, carry, projected):
        return carry.at[..., 0].set(STEP_RNG.random()), projected


FAULTS = [
    ("declaration", Leaky),
    ("declaration", WithAList(5)),
    ("init", planted(init=lambda params, *_: params | {"start": INIT_RNG.random(5, "f")})),
    ("init", planted(init=lambda params, *_: params | {"rate": 0.5})),
    ("shapes", planted(initial_carry=lambda carry, params, _: params["start"])),
    ("shapes", planted(step=lambda result, *_: (result[0].astype(jnp.bfloat16), result[1]))),
    ("shapes", planted(step=lambda result, *_: (result[0], result[1][..., :2]))),
    ("shapes", planted(project=lambda projected, *_: projected[:, :])),
    ("purity", planted(project=lambda projected, *_: projected + PROJECT_RNG.random())),
    ("purity", Impure(5)),
    ("finite", planted(step=lambda result, *_: (result[0], result[1] - jnp.inf))),
    ("rows", planted(project=lambda projected, *_: projected - projected.mean(0))),
    (
        "finite",
        planted(project=lambda projected, *_: projected / jnp.linalg.norm(projected, axis=-1)[..., None]),
    ),
    ("gradients", planted(project=lambda projected, *_: jax.lax.stop_gradient(projected))),
    ("linear_form", WrongLinearForm(5)),
    ("sequences", planted(project=lambda projected, *_: projected - projected.mean())),
    ("transformations", planted(step=lambda result, *_: jax.tree.map(reverse_mode_only, result))),
]


@pytest.mark.parametrize(("check", "cell"), FAULTS, ids=[check for check, _ in FAULTS])
def test_a_planted_fault_is_caught(check, cell):
    with pytest.raises(CellError, match=f'fails the check "{check}"') as caught:
        check_cell(cell, skip=CHECKS.keys() - {check})
    assert caught.value.check == check


def test_every_check_has_a_planted_fault():
    assert {check for check, _ in FAULTS} == CHECKS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("cell", [Leaky(5), seqjax.GRU(2, dtype=jnp.bfloat16)], ids=str)
def test_a_sound_cell_passes(cell):
    check_cell(cell)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "input_size"),
    [(Stabilised(3), 3), (Timed(3), {"x": 2, "dt": 1}), (seqjax.ZoneoutLSTM(2), 3)],
    ids=["-inf", "dicts", "noise"],
)
def test_the_wider_protocol_passes(cell, input_size):
    check_cell(cell, input_size=input_size, skip=["transformations"])


@pytest.mark.slow
@pytest.mark.parametrize("cell", [seqjax.LRU(2), seqjax.RGLRU(2, 2), seqjax.SLSTM(2, 1), Fading(2)], ids=str)
def test_modern_cells_pass(cell):
    check_cell(cell)


@pytest.mark.slow
def test_a_matrix_cell_is_checked_chunkwise():
    cell = planted(Fading, step=lambda result, *_: (result[0], 2 * result[1]))
    with pytest.raises(CellError, match='"sequences"'):
        check_cell(cell, skip=CHECKS.keys() - {"sequences"})


def test_outputs_need_no_sizes_but_must_match_those_given():
    only_shapes = CHECKS.keys() - {"shapes"}
    check_cell(Scored(3), skip=only_shapes)
    wrong = type("Wrong", (Timed,), {"output_size": {"x": 3, "dt": 2}})(3)
    with pytest.raises(CellError, match="by output_size"):
        check_cell(wrong, input_size={"x": 2, "dt": 1}, skip=only_shapes)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_in_the_carry_is_pointed_to_noise(make_key):
    cell = planted(initial_carry=lambda carry, _, batch: (carry, jax.random.split(make_key(0), batch)))
    with pytest.raises(CellError, match=r'"shapes": carry\[1\] is a PRNG key.* a method noise'):
        check_cell(cell)


def test_an_unknown_check_is_named():
    with pytest.raises(ValueError, match="skip holds 'gradient'; expected some of declaration"):
        check_cell(Leaky(5), skip=["gradient"])
