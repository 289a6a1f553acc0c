"""The parts of `unroll`'s contract that are the same for every cell."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax import GRU, LSTM, Bidirectional, Elman, Stack
from tests import reference
from tests.arrays import assert_close, assert_equal, inner, problem, random_like

CELL = LSTM(4)
NESTED = Stack([Bidirectional(LSTM(4), Stack([GRU(3), Elman(2)])), GRU(5, reset_after=True)])


@pytest.fixture(params=["reference", "scan", "auto"])
def implementation(request):
    return request.param


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("reverse", [False, True])
def test_nested_layers_match_the_equations(reverse, chunk_size):
    p = problem(NESTED)
    final, ys, carries = reference.unroll(NESTED, *p.inputs, p.mask, p.resets, reverse)
    options = {"mask": p.mask, "resets": p.resets, "reverse": reverse, "chunk_size": chunk_size}
    assert_close(seqjax.unroll(NESTED, *p.inputs, **options), (final, ys))
    assert_close(seqjax.unroll(NESTED, *p.inputs, **options, return_carries=True), (carries, ys))


@pytest.mark.slow
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("batch_shape", [(), (6,), (2, 3)])
def test_any_batch_axes_in_either_order(batch_shape, time_major, implementation):
    p = problem(CELL, batch=int(np.prod(batch_shape)))
    lengths = np.arange(len(p.xs)) + 2
    final, ys, _ = reference.unroll(CELL, *p.inputs, p.mask & (np.arange(7) < lengths[:, None]), p.resets)

    def rows(x):
        return x.reshape((*batch_shape, *x.shape[1:]))

    def steps(x):
        return np.moveaxis(rows(x), len(batch_shape), 0) if time_major else rows(x)

    result = seqjax.unroll(
        CELL,
        p.params,
        steps(p.xs),
        jax.tree.map(rows, p.carry),
        lengths=rows(lengths),
        mask=steps(p.mask),
        resets=steps(p.resets),
        time_major=time_major,
        implementation=implementation,
    )
    assert_close(result, (jax.tree.map(rows, final), steps(ys)))


@pytest.mark.parametrize(("batch", "steps"), [(4, 0), (0, 5)])
def test_nothing_to_do(batch, steps, implementation):
    p = problem(CELL, batch, steps)
    result, pull = jax.vjp(
        lambda *inputs: seqjax.unroll(CELL, *inputs, implementation=implementation), *p.inputs
    )
    assert_equal(result, (p.carry, np.zeros((batch, steps, 4))))
    assert_equal(pull(result), (jax.tree.map(np.zeros_like, p.params), p.xs, p.carry))


def test_float64_is_kept():
    p = problem(CELL)
    with jax.enable_x64():
        result = seqjax.unroll(CELL, *reference.to_float64(p.inputs))
    assert_close(result, reference.unroll(CELL, *p.inputs)[:2], 1e-12)


def test_one_hot_integers_are_inputs_too():
    p = problem(CELL)
    xs = np.eye(3, dtype=np.int32)[p.xs.argmax(-1)]
    grad = jax.grad(lambda params, xs: seqjax.unroll(CELL, params, xs)[1].sum())
    assert_close(grad(p.params, xs), grad(p.params, xs.astype(np.float32)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_nans])
def test_debugging_modes(mode, implementation):
    p = problem(CELL, steps=3)
    grad = jax.grad(lambda params: seqjax.unroll(CELL, params, p.xs, implementation=implementation)[1].sum())
    expected = grad(p.params)
    with mode(True):
        assert_close(grad(p.params), expected)


def test_export_with_symbolic_batch_and_length():
    p = problem(CELL)
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, time, 3"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda xs: seqjax.unroll(CELL, p.params, xs)))(xs)
    assert_close(exported.call(p.xs), seqjax.unroll(CELL, p.params, p.xs))


def test_chunks_save_less(implementation):
    p = problem(LSTM(32), batch=8, steps=1024, features=2)

    def temporary_bytes(chunk_size):
        def loss(params, xs):
            carry, _ = seqjax.unroll(
                LSTM(32), params, xs, chunk_size=chunk_size, implementation=implementation
            )
            return carry.h.sum()

        return jax.jit(jax.grad(loss)).lower(p.params, p.xs).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32) < temporary_bytes(None) / 8


@pytest.mark.slow
def test_dropout_needs_a_key_and_ignores_layout():
    stack = Stack([GRU(16), GRU(4)], dropout=0.5)
    p, key = problem(stack), jax.random.key(1)
    plain = reference.unroll(stack, *p.inputs)[1]
    assert_close(seqjax.unroll(stack, *p.inputs)[1], plain)
    _, dropped = seqjax.unroll(stack, *p.inputs, key=key)
    assert np.abs(dropped - plain).max() > 0.1
    assert np.abs(dropped - seqjax.unroll(stack, *p.inputs, key=jax.random.key(2))[1]).max() > 0.1
    assert_close(seqjax.unroll(stack, *p.inputs, key=key, chunk_size=3)[1], dropped)
    _, time_first = seqjax.unroll(stack, p.params, p.xs.swapaxes(0, 1), p.carry, key=key, time_major=True)
    assert_close(time_first.swapaxes(0, 1), dropped)


@dataclasses.dataclass(frozen=True)
class Unusual(seqjax.Cell):
    """A learned initial state, a counter, a tree of projections, shared weights and a wider output."""

    hidden_size: int

    @property
    def output_size(self):
        return 2 * self.hidden_size

    def init(self, key, input_size):
        size = self.hidden_size
        return {"in": jnp.zeros((input_size, size)), "w": jnp.zeros((size, size)), "start": jnp.zeros(size)}

    def initial_carry(self, params, batch_shape=()):
        h = jnp.broadcast_to(params["start"], (*batch_shape, self.hidden_size))
        return {"h": h, "count": jnp.zeros(batch_shape, jnp.int32)}

    def project(self, params, x):
        return x @ params["in"], x.sum(-1, keepdims=True) > 0

    def step(self, params, carry, projected):
        drive, positive = projected
        h = jnp.tanh(drive + jnp.sin(carry["h"] @ params["w"]) @ jnp.tanh(params["w"]).T)
        h = jnp.where(positive, h, drive * h / (1 + carry["count"][..., None]))
        return {"h": h, "count": carry["count"] + 1}, jnp.concatenate([h, h**2], -1)


def test_a_users_cell_gets_masks_resets_and_gradients():
    cell = Unusual(4)
    p = problem(cell)

    @jax.vmap
    def choose(flag, chosen, otherwise):
        return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)

    def by_hand(params, xs):
        ys = []
        fresh = carry = cell.initial_carry(params, (4,))
        for t in range(7):
            carry = choose(p.resets[:, t], fresh, carry)
            after, y = cell(params, carry, xs[:, t])
            carry = choose(p.mask[:, t], after, carry)
            ys.append(y * p.mask[:, t, None])
        return jnp.stack(ys, 1)

    def unrolled(params, xs):
        return seqjax.unroll(cell, params, xs, mask=p.mask, resets=p.resets)[1]

    weights = random_like(np.zeros((4, 7, 8)), 3)
    results = [
        jax.jit(jax.value_and_grad(lambda *inputs, f=f: inner(f(*inputs), weights), (0, 1)))(p.params, p.xs)
        for f in (unrolled, by_hand)
    ]
    assert_close(*results, 1e-4)
    assert results[0][1][0]["start"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xs": np.zeros(3)}, r"xs has shape \(3,\)"),
        (
            {"xs": np.zeros((4, 7, 2))},
            r"w_input has shape \(3, 16\); expected \(2, 16\).* xs with 2 features",
        ),
        ({"mask": np.ones((7, 4), bool)}, r"mask has shape \(7, 4\); expected \(4, 7\)"),
        ({"resets": np.ones(7, bool)}, r"resets has shape \(7,\); expected \(4, 7\)"),
        ({"lengths": np.ones(3, int)}, r"lengths has shape \(3,\); expected \(4,\)"),
        ({"lengths": np.ones(4)}, "lengths has type float32"),
        ({"lengths": [1, 2, 8, 3]}, "lengths holds 8; expected 0 to 7"),
        ({"carry": np.zeros((4, 4))}, r"carry holds the arrays \(carry\); expected \(carry.h, carry.c\)"),
        ({"carry": problem(CELL, batch=2).carry}, r"carry.h has shape \(2, 4\); expected \(4, 4\)"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"implementation": "cudnn"}, "implementation is 'cudnn'; expected one of auto, reference, scan"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    p = problem(CELL)
    with pytest.raises(ValueError, match=message):
        seqjax.unroll(CELL, p.params, **{"xs": p.xs} | change)


@pytest.mark.slow
def test_sharded_batches():
    # JAX fixes its number of devices at start-up, so these run in a process of their own.
    checks = Path(__file__).with_name("on_four_devices.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(checks)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_name_that_is_not_public_is_an_attribute_error():
    assert set(seqjax.__all__) <= set(dir(seqjax)) and not hasattr(seqjax, "make_plan")


@pytest.mark.slow
def test_importing_loads_nothing_heavier_than_jax():
    heavy = "flax", "optax", "orbax", "torch", "matplotlib", "tokenizers"
    code = f"import sys; from seqjax import *; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.slow
def test_importing_changes_no_global_setting():
    code = """
import logging, os, signal, sys, warnings
import jax, numpy

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    lists = sys.path, warnings.filters, logging.root.handlers
    return dict(jax.config.values), dict(os.environ), numpy.geterr(), handlers, *map(list, lists)

before = settings()
from seqjax import *
assert settings() == before
jax.config.update("jax_num_cpu_devices", 3)  # Too late, had a backend been started.
print(jax.device_count("cpu"))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3\n"


@pytest.mark.parametrize("option", [{"mask": [0, 0, -1e9]}, {"resets": [1, 1, 2]}])
def test_an_additive_mask_and_segment_ids_are_refused(option):
    with pytest.raises(ValueError, match="expected true or false"):
        seqjax.unroll(CELL, problem(CELL).params, jnp.ones((3, 3)), **option)
