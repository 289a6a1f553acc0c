"""The GPU kernel in Mosaic's interpreter, with race detection on, against "reference"."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.cells.lookup import Lookup
from seqjax.kernels import dispatch
from seqjax.kernels.fused import gpu
from seqjax.kernels.fused.gpu import operations, placement
from tests.arrays import assert_an_unread_carry_does_not_matter, assert_close, problem, random_like
from tests.gpu.steps import GROUPS, Counting, drawn
from tests.kernels.comparing import Function, error, with_gradients
from tests.own_cells import Leaky, Timed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (gpu.build_error() is not None or int(os.environ.get("PJRT_NPROC", 0)) < 16)
        and not os.environ.get("SEQJAX_REQUIRE_GPU_COMPILER"),
        reason=gpu.build_error() or "the interpreter needs PJRT_NPROC=16",
    ),
]


@contextlib.contextmanager
def interpreting():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    mode = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    with mode, jax.default_matmul_precision("default"):
        yield


@pytest.fixture
def launches(monkeypatch):
    """Turns the interpreter on, and lists how each kernel was placed."""
    from seqjax.kernels.fused.gpu import kernel

    with interpreting():
        assert not dispatch.load_error("fused")  # This lowers a kernel of its own.
    found, run = [], kernel.run

    def spy(inputs, placement, **others):
        found.append((placement.scope, placement.workers, placement.units, placement.rows))
        return run(inputs, placement, **others)

    monkeypatch.setattr(kernel, "run", spy)
    with interpreting():
        yield found
    assert found
    jax.clear_caches()


@pytest.fixture
def exact(launches, monkeypatch):
    """Without the rounding to TF32, the interpreter's products are float32, and any other fault shows."""
    monkeypatch.setattr(operations, "to_tf32", lambda x: x)
    return launches


def difference(cell, inputs, **options):
    found, expected = (
        with_gradients(cell, inputs, implementation=each, **options) for each in ("fused", "reference")
    )
    assert jax.tree.map(jax.typeof, found[1]) == jax.tree.map(jax.typeof, expected[1])
    return error(found, expected)


def small(cell, batch=4, steps=4, **sizes):
    p = problem(cell, batch, steps, scale=cell.hidden_size**-0.5, **sizes)
    return p.inputs, {"mask": p.mask, "resets": p.resets}


@pytest.mark.parametrize(
    ("cell", "batch", "reverse", "expected"),
    [
        (seqjax.Elman(128), 11, False, ("block", 2, 64)),
        (seqjax.GRU(128), 4, True, ("block", 2, 64)),
        (seqjax.GRU(33, reset_after=True), 1, False, ("block", 1, 64)),
        (seqjax.LSTM(70), 4, True, ("block", 2, 64)),
        (seqjax.LSTM(128), 9, False, ("cluster", 2, 64)),
        (seqjax.GRU(256), 4, False, ("cluster", 4, 64)),
        (seqjax.LSTM(250), 4, True, ("cluster", 8, 32)),
        (seqjax.LayerNormLSTM(66), 4, False, ("cluster", 2, 64)),
        (seqjax.MogrifierLSTM(8, rounds=2), 4, True, ("block", 1, 64)),
        (seqjax.MinGRU(130), 4, True, ("grid", 3, 64)),
        (Leaky(1), 4, False, ("block", 1, 64)),
    ],
    ids=str,
)
def test_cells_with_masks_and_resets(exact, cell, batch, reverse, expected):
    inputs, flags = small(cell, batch)
    assert difference(cell, inputs, reverse=reverse, **flags) < 1e-5
    assert exact[-1] == (*expected, 8)


@pytest.mark.parametrize(("size", "expected"), [(128, ("block", 2)), (256, ("cluster", 4))])
def test_bfloat16_rounds_as_the_reference_does(launches, size, expected):
    """Sums in another order flip the rounding of a few operands. Not rounding at all is further off."""
    cell = seqjax.LSTM(size, dtype=jnp.bfloat16)
    inputs, _ = small(cell, steps=3)
    found, rounded, unrounded = (
        with_gradients(each, inputs, implementation=name)
        for each, name in ((cell, "fused"), (cell, "reference"), (seqjax.LSTM(size), "reference"))
    )
    assert error(found, rounded) < 3e-4 < 1e-3 < error(found, unrounded)
    assert {each[:2] for each in launches} == {expected}


def test_float32_has_the_error_of_tf32(launches):
    cell = seqjax.LSTM(40)
    assert 1e-5 < difference(cell, small(cell, steps=12)[0]) < 2**-10


@pytest.mark.parametrize("scope", ["block", "cluster"])
def test_a_large_batch_has_more_rows_in_a_block(exact, monkeypatch, scope):
    monkeypatch.setattr(placement, "_MULTIPROCESSORS", 1)
    monkeypatch.setattr(placement, "_MAX_WARPGROUPS", 4 if scope == "block" else 1)
    cell = seqjax.Elman(65)
    inputs, flags = small(cell, batch=17, steps=3)
    assert difference(cell, inputs, **flags) < 1e-5
    assert set(exact) == {(scope, 2, 64, 16)}


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_a_users_operations(exact, names):
    cell = drawn(names)
    inputs, flags = small(cell, steps=2)
    # As for the CPU's kernel. The reference itself is 3e-5 from its float64 result.
    assert difference(cell, inputs, **flags) < 2e-4


def test_integers_and_booleans(exact):
    cell = Counting(5)
    params, xs, _ = small(cell)[0]
    assert difference(cell, (params, xs), **small(cell)[1]) < 1e-5


def test_tokens_noise_and_dicts(exact):
    cell = Lookup(seqjax.Elman(6), 9)
    (params, _, carry), flags = small(cell)
    assert difference(cell, (params, np.arange(16).reshape(4, 4, 1) % 9, carry), **flags) < 1e-5
    cell = seqjax.ZoneoutLSTM(6)
    assert difference(cell, small(cell)[0], key=jax.random.key(1)) < 1e-5
    assert difference(Timed(6), small(Timed(6), features={"x": 3, "dt": 1})[0]) < 1e-5


def test_axes_carries_and_chunks(exact):
    cell = Leaky(6)
    (params, xs, _), flags = small(cell, batch=6, steps=5)
    xs, flags = jax.tree.map(lambda x: np.moveaxis(x.reshape(2, 3, *x.shape[1:]), 2, 0), (xs, flags))
    options = {"time_major": True, "reverse": True, **flags}
    assert difference(cell, (params, xs), return_carries=True, **options) < 1e-5
    assert difference(cell, (params, xs), chunk_size=2, **options) < 1e-5
    assert difference(cell, (params, xs[:, 0, 0])) < 1e-5
    assert difference(cell, (params, xs[:1, 0, 0])) < 1e-5


def test_nothing_leaks_from_padding_or_from_an_unused_output(exact):
    unroll = functools.partial(seqjax.unroll, implementation="fused")
    assert_an_unread_carry_does_not_matter(unroll, seqjax.Elman(5))
    # The lanes past the fifth hold 0 / 0, and the output's derivative is infinite.
    cell = Function(5, lambda h, x: (h * x / x / (h * x / x).sum(-1, keepdims=True), jnp.sqrt(h - h)))
    xs, carry = np.full((2, 3, 5), 2, np.float32), np.arange(1, 11, dtype=np.float32).reshape(2, 5)
    found, expected = (
        jax.grad(lambda h, name=name: unroll(cell, (), xs, h, implementation=name)[0][:, 0].sum())(carry)
        for name in ("fused", "reference")
    )
    assert_close(found, expected)


def test_transformations(exact):
    cell = seqjax.GRU(5)
    (params, xs, _), flags = small(cell, steps=3)
    direction, many = random_like(params, 4), jax.tree.map(lambda x: np.stack([x, -x]), params)

    @functools.partial(jax.jit, static_argnums=0)
    def results(implementation):
        def loss(params, xs, flags=None):
            return jnp.sin(
                seqjax.unroll(cell, params, xs, implementation=implementation, **flags or {})[1]
            ).sum()

        return (
            jax.jvp(lambda params: jax.value_and_grad(loss)(params, xs), (params,), (direction,)),
            jax.vmap(jax.grad(loss), (0, None))(many, xs),
            jax.grad(lambda xs: jax.vmap(loss, (None, 0, 0))(params, xs, flags).sum())(xs),
        )

    assert error(results("fused"), results("reference")) < 1e-5


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/gpu-kernel.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    with jax.default_matmul_precision("default"):
        exec(example, {})


def test_sharded_batches():
    program = "from tests.gpu.test_interpreted import on_four_devices; on_four_devices()"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def on_four_devices():
    from tests.gpu.steps import shardings

    operations.to_tf32 = lambda x: x
    cell = Leaky(5)
    (params, xs, _), _ = small(cell, batch=12, steps=3)
    expected = jax.grad(lambda *x: (seqjax.unroll(cell, *x)[1] ** 2).sum(), (0, 1))(params, xs)
    with interpreting():
        for gradient, context, layout in shardings(cell, jax.devices()):
            with context:
                lowered = jax.jit(gradient).lower(*(arguments := jax.device_put((params, xs), layout)))
                assert "callback" in lowered.as_text()
                assert error(lowered.compile()(*arguments), expected) < 1e-5


@pytest.mark.parametrize(
    ("warpgroups", "left_out"),
    [(4, "barrier"), (4, "parity"), (1, "barrier"), (1, "commit_smem"), (1, "wait_smem_to_gmem")],
)
def test_the_race_detector_misses_no_synchronisation_that_is_left_out(
    launches, monkeypatch, warpgroups, left_out
):
    from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import reset_gpu_interpret_mode_state

    from seqjax.kernels.fused.gpu.exchange import Exchange, plgpu

    monkeypatch.setattr(placement, "_MAX_WARPGROUPS", warpgroups)
    if left_out == "parity":
        monkeypatch.setattr(Exchange, "gathered", lambda self, operand, turn: self._gathered[operand].at[0])
    else:
        monkeypatch.setattr(
            *(Exchange, "_meet") if left_out == "barrier" else (plgpu, left_out), lambda *_: None
        )
    cell = seqjax.Elman(65)
    with pytest.raises(Exception, match="RACE DETECTED"):
        jax.block_until_ready(seqjax.unroll(cell, *small(cell, steps=3)[0], implementation="fused"))
    reset_gpu_interpret_mode_state()
