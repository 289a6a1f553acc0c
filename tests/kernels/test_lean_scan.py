"""The loop that an accelerator gets, run on a CPU. `tests/gpu` counts its launches."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import pytest

import seqjax
from seqjax.kernels import barriers, tuning
from seqjax.kernels.unrolling import steps_in_a_turn
from tests import own_cells, reference
from tests.arrays import assert_an_unread_carry_does_not_matter, assert_close, inner, problem, random_like
from tests.marks import slow_but
from tests.test_conformance import CELLS

LSTM = seqjax.LSTM(5)


@contextlib.contextmanager
def as_on_an_accelerator():
    """Seven steps are then two turns of three, and one left over."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqjax.execution._by_platform", lambda on_a_cpu, elsewhere: elsewhere())
        patch.setattr(tuning, "most_unrolled_steps", lambda: 4)
        seqjax.scan._unroll.clear_cache()
        try:
            yield
        finally:
            seqjax.scan._unroll.clear_cache()


@pytest.fixture
def lean():
    with as_on_an_accelerator():
        yield


def loss_of(cell, implementation="auto", **options):
    def loss(inputs):
        result = seqjax.unroll(cell, *inputs, implementation=implementation, **options)
        return inner(result, jax.tree.map(jnp.conj, result)).real

    return loss


def assert_like_the_reference(transform, cell, inputs, tolerance=1e-4, **options):
    ours, plain = (jax.jit(transform(loss_of(cell, how, **options))) for how in ("auto", "reference"))
    assert "seqjax_deferred" in str(
        jax.make_jaxpr(loss_of(cell, **options))(jax.tree.map(jnp.asarray, inputs))
    )
    assert_close(ours(inputs), plain(inputs), tolerance)


@pytest.mark.parametrize("name", slow_but(CELLS, "lstm"))
def test_values_and_gradients_match_the_equations(lean, name):
    cell, p = CELLS[name], problem(CELLS[name])
    options = {"mask": p.mask, "resets": p.resets, "reverse": name.startswith(("gru", "lstm"))}

    def expected(inputs):
        result = reference.unroll(cell, *inputs, **options)[:2]
        return inner(result, jax.tree.map(lambda x: x.conj(), result))

    direction = random_like(p.inputs, 3)
    value, gradient = jax.jit(jax.value_and_grad(loss_of(cell, **options)))(p.inputs)
    slope = reference.derivative(expected, p.inputs, direction)
    assert_close((value, inner(gradient, direction)), (expected(p.inputs), slope), 1e-4)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -0.1, 0.1),))


@dataclasses.dataclass(frozen=True)
class Awkward(own_cells.Leaky):
    """It counts, keeps an infinity, clips its gradients, and multiplies two arrays side by side."""

    def initial_carry(self, params, batch_shape=()):
        h = super().initial_carry(params, batch_shape)
        return h, jnp.zeros(batch_shape, jnp.int32), jnp.full_like(h, -jnp.inf)

    def step(self, params, carry, projected):
        h, count, lowest = carry
        lowest = jnp.minimum(lowest, jax.lax.stop_gradient(h))
        both = jnp.concatenate([clipped(h), jnp.sin(h)], -1) @ jnp.concatenate([params["w"], params["w"].T])
        h = jnp.tanh(projected + both + jnp.exp(lowest)) / (1 + count[..., None])
        return (h, count + 1, lowest), h


@pytest.mark.slow
@pytest.mark.parametrize("kind", [own_cells.Leaky, own_cells.Rotating, own_cells.Scored, Awkward])
def test_a_users_cell(lean, kind):
    cell, p = kind(3), problem(LSTM)
    params = cell.init(jax.random.key(0), 3)

    def gradient(how):
        def loss(params, xs):
            ys = seqjax.unroll(cell, params, xs, mask=p.mask, resets=p.resets, implementation=how)[1]
            return inner(ys, ys)

        return jax.jit(jax.value_and_grad(loss, (0, 1)))

    assert "seqjax_deferred" in str(gradient("scan").trace(params, p.xs).jaxpr)
    assert_close(gradient("scan")(params, p.xs), gradient("reference")(params, p.xs), 1e-4)


def along_itself(function):
    return lambda inputs: jax.jvp(function, (inputs,), (inputs,))


def over_rows(function):
    return lambda inputs: jax.vmap(lambda *row: function((inputs[0], *row)))(*inputs[1:])


def over_two_of_everything(function):
    return lambda inputs: jax.vmap(function)(jax.tree.map(lambda x: jnp.stack([x, -x]), inputs))


TRANSFORMS = {
    "jvp": along_itself,
    "jvp of grad": lambda loss: along_itself(jax.grad(loss)),
    "grad of grad": lambda loss: jax.grad(lambda x: inner(jax.grad(loss)(x), x)),
    "vmap of grad": lambda loss: over_rows(jax.grad(loss)),
    "grad of vmap": lambda loss: jax.grad(lambda x: over_rows(loss)(x).sum()),
    "vmap over parameters": lambda loss: over_two_of_everything(jax.grad(loss)),
    "checkpoint": lambda loss: jax.grad(jax.checkpoint(loss)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(lean, name):
    assert_like_the_reference(TRANSFORMS[name], LSTM, problem(LSTM).inputs)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"chunk_size": 3}, {"return_carries": True}, {"key": 0}], ids=str)
def test_options(lean, options):
    cell = seqjax.ZoneoutLSTM(4)
    options = {name: jax.random.key(x) if name == "key" else x for name, x in options.items()}
    assert_like_the_reference(jax.value_and_grad, cell, problem(cell).inputs, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(11, "float32"), (6, "float32"), (11, "bfloat16")])
def test_padded_or_split_operands_and_blocks_without_riders(lean, monkeypatch, size, dtype):
    monkeypatch.setattr(barriers, "_LONGEST_WHOLE_SUM", 0)
    monkeypatch.setattr(barriers, "_MOST_WASTED_FLOPS", 0)
    cell = seqjax.LSTM(size, dtype=dtype)
    # A sum in another order may round the next operand the other way.
    assert_like_the_reference(
        jax.value_and_grad, cell, problem(cell).inputs, 1e-4 if dtype == "float32" else 1e-2
    )


@pytest.mark.slow
def test_not_even_nan_crosses_a_reset(lean):
    assert_an_unread_carry_does_not_matter(seqjax.unroll, LSTM)


def test_an_effect_happens_once_a_step(lean):
    calls = []

    class Counted(own_cells.Leaky):
        def step(self, params, carry, projected):
            jax.debug.callback(lambda: calls.append(1))
            return super().step(params, carry, projected)

    p = problem(Counted(3))
    jax.block_until_ready(seqjax.unroll(Counted(3), *p.inputs))
    jax.effects_barrier()
    assert len(calls) == 7


def test_a_loop_holds_a_bounded_number_of_steps():
    for steps in range(1, 3000):
        size = steps_in_a_turn(steps, 16)
        assert min(steps, 8) <= size <= size + steps % size <= 16


def lowered_for(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def test_a_cpu_never_makes_the_loop(monkeypatch):
    p = problem(LSTM, steps=6)
    monkeypatch.setattr("seqjax.kernels.deferred.with_scans_unrolled", None)
    assert "seqjax_deferred" in str(jax.make_jaxpr(jax.grad(loss_of(LSTM)))(p.inputs))
    assert "barrier" not in lowered_for("cpu", jax.grad(loss_of(LSTM)), p.inputs)


def test_the_precision_is_that_of_the_call_and_not_of_the_lowering():
    def loss(inputs):
        with jax.default_matmul_precision("high"):
            return loss_of(LSTM)(inputs)

    text = lowered_for("cuda", jax.grad(loss), problem(LSTM, steps=2).inputs)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("[HIGH, HIGH]" in line for line in products)


@pytest.mark.slow
def test_a_tpu_gets_the_same_turns_without_barriers():
    p = problem(LSTM, steps=48)
    gpu, tpu = (lowered_for(platform, jax.grad(loss_of(LSTM)), p.inputs) for platform in ("cuda", "tpu"))
    assert "barrier" in gpu and "barrier" not in tpu
    assert tpu.count("stablehlo.dot_general") == gpu.count("stablehlo.dot_general") > 2 * 16
    assert gpu.count("stablehlo.while") == tpu.count("stablehlo.while") == 2
