"""Users' cells under "chunkwise" and "associative", over several chunks and on hard inputs.

"auto" runs the same cases, since it is what such a cell gets by default.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from tests import reference
from tests.arrays import assert_close, inner, random_like

HEADS, KEYS, VALUES, STEPS = 2, 3, 2, 135
EDGES = [0, 15, 16, 31, 32, 33, 63, 64, 127, 128, STEPS - 1]  # of chunks of any likely size


@dataclasses.dataclass(frozen=True)
class Memory(seqjax.MatrixCell):
    """Its inputs are its matrix form, and its one parameter is its initial carry."""

    hidden_size: int = HEADS * VALUES
    decays: int = 1
    delta_rule: bool = False

    def init(self, key, input_size):
        return jnp.zeros((HEADS, KEYS, VALUES))

    def initial_carry(self, params, batch_shape=()):
        return jnp.broadcast_to(params, (*batch_shape, *params.shape))

    def project(self, params, x):
        return x

    def matrix_form(self, params, projected):
        x = {name: x.reshape(*x.shape[:-1], HEADS, x.shape[-1] // HEADS) for name, x in projected.items()}
        return seqjax.MatrixForm(
            x["q"], x["k"], x["v"], x["log_decay"], x["beta"] if self.delta_rule else None
        )

    def draw(self, rng, shape):
        sizes = {"q": KEYS, "k": KEYS, "v": VALUES, "log_decay": self.decays, "beta": 1}
        xs = {name: rng.uniform(-0.5, 0.5, (*shape, HEADS * size)) for name, size in sizes.items()}
        return xs | {"log_decay": -0.02 + 0.04 * xs["log_decay"], "beta": 1 + 2 * xs["beta"]}

    def by_hand(self, params, states, x):
        q, k, v, log_decay, beta = (
            x[name].reshape(HEADS, -1) for name in ("q", "k", "v", "log_decay", "beta")
        )
        states = np.exp(log_decay)[..., None] * states
        u = beta * (v - np.einsum("hk,hkv->hv", k, states)) if self.delta_rule else v
        states = states + np.einsum("hk,hv->hkv", k, u)
        return states, np.einsum("hk,hkv->hv", q, states).ravel()


@dataclasses.dataclass(frozen=True)
class Diagonal(seqjax.Cell):
    """One state turns by a complex constant. The other is a matrix whose rows decay alike."""

    hidden_size: int = KEYS

    def init(self, key, input_size):
        return {"angle": jnp.zeros(KEYS), "start": jnp.zeros((HEADS, KEYS))}

    def initial_carry(self, params, batch_shape=()):
        start = jnp.broadcast_to(params["start"], (*batch_shape, HEADS, KEYS))
        return start[..., 0, :] * (1 + 1j), start

    def project(self, params, x):
        return x

    def linear_form(self, params, projected):
        v, decay = projected["v"], jnp.exp(projected["log_decay"])[..., None]
        return (0.98 * jnp.exp(1j * params["angle"]), decay), (v, v[..., None, :])

    def step(self, params, carry, projected):
        def advance(a, h, b):
            return jnp.broadcast_to(a, h.shape) * h + b

        decay, drive = self.linear_form(params, projected)
        z, rows = map(advance, decay, carry, drive)
        return (z, rows), z.imag + rows.sum(-2)

    def draw(self, rng, shape):
        return {
            "v": rng.uniform(-0.5, 0.5, (*shape, KEYS)),
            "log_decay": rng.uniform(-0.04, 0, (*shape, HEADS)),
        }

    def by_hand(self, params, state, x):
        z = 0.98 * np.exp(1j * params["angle"]) * state[0] + x["v"]
        rows = np.exp(x["log_decay"])[:, None] * state[1] + x["v"]
        return (z, rows), z.imag + rows.sum(0)


def by_hand(cell, inputs, mask, resets, reverse):
    params, xs, carry = reference.to_float64(inputs)
    start = params if isinstance(cell, Memory) else (params["start"][0] * (1 + 1j), params["start"])

    def step(state, row, t):
        return cell.by_hand(params, state, {name: x[row, t] for name, x in xs.items()})

    return reference.loop(step, carry, mask, resets, reverse, start)[:2]


def draw(cell, batch_shape=(3,), steps=STEPS):
    """Inputs, a mask and resets. Row 0 has neither padding nor a reset, and row 1 has both at the edges."""
    rng, shape = np.random.default_rng(0), (*batch_shape, steps)
    params = random_like(cell.init(None, None), 1)
    carry = random_like(jax.eval_shape(lambda: cell.initial_carry(params, batch_shape)), 2)
    mask, resets = rng.random(shape) < 0.7, rng.random(shape) < 0.05
    if shape == (3, STEPS):
        mask[:2], resets[:2] = True, False
        mask[1, [15, 32, 63, 64]], resets[1, EDGES] = False, True
        mask[2, 60:100], resets[2, 80] = False, True  # A whole chunk is padding, and has a reset.
    return (params, jax.tree.map(np.float32, cell.draw(rng, shape)), carry), mask, resets


@jax.jit(static_argnums=(0, 1, 2))
def results_and_gradients(cell, implementation, reverse, inputs, mask, resets, weights):
    def loss(inputs):
        options = {"mask": mask, "resets": resets, "reverse": reverse, "implementation": implementation}
        result = seqjax.unroll(cell, *inputs, **options)
        return inner(result, weights), result

    return jax.grad(loss, has_aux=True)(inputs)[::-1]


def assert_matches(cell, implementation, reverse, inputs, mask, resets, tolerance=1e-4):
    expected = by_hand(cell, inputs, mask, resets, reverse)
    weights = random_like(expected, 3)
    result, grads = results_and_gradients(cell, implementation, reverse, inputs, mask, resets, weights)
    assert_close(result, expected, tolerance)
    direction, structure = jax.tree.flatten(random_like(inputs, 4))
    for index in range(len(direction)):
        along = structure.unflatten([d * (k == index) for k, d in enumerate(direction)])
        slope = reference.derivative(
            lambda x: inner(by_hand(cell, x, mask, resets, reverse), weights), inputs, along
        )
        assert_close(inner(grads, along), slope, 3 * tolerance)


DELTA = Memory(delta_rule=True)
CASES = {
    "scalar": (Memory(), "chunkwise", True),
    "delta": (DELTA, "chunkwise", False),
    "delta-each-key": (Memory(decays=KEYS, delta_rule=True), "chunkwise", True),
    "delta-auto": (DELTA, "auto", False),
    "diagonal-associative": (Diagonal(), "associative", True),
    "diagonal-chunkwise": (Diagonal(), "chunkwise", False),
    "diagonal-auto": (Diagonal(), "auto", False),
}
pytestmark = pytest.mark.slow
every_case = pytest.mark.parametrize(("cell", "implementation", "reverse"), CASES.values(), ids=CASES)


@every_case
def test_masks_and_resets_in_chunks_and_on_their_edges(cell, implementation, reverse):
    assert_matches(cell, implementation, reverse, *draw(cell))


@every_case
def test_weak_decay_after_very_strong_decay(cell, implementation, reverse):
    inputs, mask, resets = draw(cell)
    log_decay = inputs[1]["log_decay"]
    log_decay[:, 32:45], log_decay[:, [5, 63, 64, 100]], log_decay[:, 110, 0] = -50, -np.inf, -1e30
    log_decay[:, 65:85] = -100.3  # A running sum of these leaves few digits for the steps after.
    assert_matches(cell, implementation, reverse, inputs, mask, resets, 2e-5)


@pytest.mark.parametrize("implementation", ["chunkwise", "auto"])
def test_one_key_that_repeats_with_beta_near_two(implementation):
    """Each step reflects the state, so that no error dies away. The powers of such a chunk's L are huge."""
    inputs, mask, resets = draw(DELTA)
    xs = inputs[1]
    xs["k"][:], xs["beta"][:], xs["log_decay"][:] = np.tile([0.6, 0, 0.8], HEADS), 1.999, -1e-4
    assert_matches(DELTA, implementation, False, inputs, mask, resets, 2e-4)


@every_case
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_sequence_from_there_on(cell, implementation, reverse, junk):
    inputs, mask, resets = draw(cell)
    resets[0, [20, 90]] = True
    expected = by_hand(cell, inputs, mask, resets, reverse)
    inputs[1]["v"][0, 50] = junk
    (carry, ys), _ = results_and_gradients(
        cell, implementation, reverse, inputs, mask, resets, random_like(expected, 3)
    )
    spoiled = np.zeros_like(mask)
    spoiled[0, slice(20, 51) if reverse else slice(50, 90)] = True
    assert not np.isfinite(ys)[spoiled].any()
    assert_close((carry, ys[~spoiled]), (expected[0], expected[1][~spoiled]), 1e-4)


@pytest.mark.parametrize("name", ["delta", "delta-auto", "diagonal-associative", "diagonal-chunkwise"])
@pytest.mark.parametrize(("batch_shape", "steps"), [((), 37), ((2, 3), 64), ((2,), 1), ((2,), 0)])
def test_any_batch_shape_and_length(name, batch_shape, steps):
    cell, implementation, reverse = CASES[name]
    (params, xs, carry), mask, resets = draw(cell, batch_shape, steps)
    options = {"mask": mask, "resets": resets, "reverse": reverse, "implementation": implementation}
    result = seqjax.unroll(cell, params, xs, carry, **options)
    if not steps:
        assert_close(result, (carry, np.zeros((2, 0, cell.hidden_size))))
        return

    def rows(tree):
        return jax.tree.map(lambda x: np.reshape(x, (-1, *x.shape[len(batch_shape) :])), tree)

    assert result[1].shape == (*batch_shape, steps, cell.hidden_size)
    assert_close(
        rows(result), by_hand(cell, (params, *rows((xs, carry))), *rows((mask, resets)), reverse), 1e-4
    )


@dataclasses.dataclass(frozen=True)
class Changed(Memory):
    log_decay: object = None

    def matrix_form(self, params, projected):
        form = super().matrix_form(params, projected)
        return form._replace(log_decay=self.log_decay and self.log_decay(form.log_decay))


def test_a_decay_may_be_left_out_but_not_its_last_axis():
    (params, xs, carry), *_ = draw(Memory(), (HEADS,), steps=5)
    expected = seqjax.unroll(Memory(), params, xs | {"log_decay": 0 * xs["log_decay"]}, carry)
    assert_close(seqjax.unroll(Changed(), params, xs, carry), expected)
    with pytest.raises(ValueError, match="the log_decay of Changed has shape"):
        seqjax.unroll(Changed(log_decay=lambda x: x[..., 0]), params, xs, carry)
