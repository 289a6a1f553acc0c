"""A name that a release of JAX moves costs speed, and nothing else."""

import dataclasses
import pkgutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import seqjax
from seqjax.kernels import dispatch, fused, loading
from tests import reference
from tests.arrays import assert_close, inner, problem, random_like

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or bool(fused.build_error()), reason="the fused kernel cannot run here"
)

# Some are read on import, and some only while tracing or lowering.
LOSES = {
    "jax.interpreters.partial_eval:dce_rules": "fused",
    "jax.interpreters.batching:bdim_at_front": "fused",
    "jax.interpreters.ad:is_undefined_primal": "fused",
    "jax.interpreters.mlir:ir_attribute": "fused",
    "jax.extend.core:Literal": "both",
    "jax.interpreters.ad:zeros_like_aval": "scan",
}
LAZY = "hoisted_scan", "traced_step", "fused.recurrence", "fused.primitives", "fused.lowering"
LAZY += ("lean_scan", "deferred", "unrolling", "barriers")
LAZY += ("fused.by_rows", "fused.adapted", "fused.compiler.program", "fused.compiler.translation")


@dataclasses.dataclass(frozen=True)
class Sorted(seqjax.MinGRU):
    """A minGRU, but for an operation that the kernel lacks."""

    def step(self, params, carry, projected):
        h, _ = super().step(params, carry, projected)
        return h, jnp.sort(jnp.stack([h, h], -1))[..., 0]


@pytest.fixture
def lost(request, monkeypatch):
    """Removes a name, in a process that seems not to have loaded any implementation yet."""
    module, name = request.param.split(":")
    # All are imported before any is unloaded, since one may import another.
    for each in [pkgutil.resolve_name(f"seqjax.kernels.{each}").__name__ for each in LAZY]:
        monkeypatch.delitem(sys.modules, each)
        monkeypatch.delattr(each)
    monkeypatch.delattr(pkgutil.resolve_name(module), name)
    caches = loading.incompatibility, dispatch._warn_once
    for cache in caches:
        cache.cache_clear()
    yield LOSES[request.param]
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("lost", LOSES, indirect=True)
def test_only_that_implementation_is_lost(lost, caplog, request, monkeypatch):
    # A size of its own, so that no earlier trace is reused.
    size = 11 + list(LOSES).index(request.node.callspec.id)
    stack = seqjax.Stack([seqjax.Elman(size), Sorted(2)])
    p = problem(stack, scale=0.3)
    expected = {"fused": "scan", "scan": "fused+reference", "both": "reference"}[lost]
    assert seqjax.which_implementation(stack, *p.inputs) == expected

    def loss(inputs, unroll=seqjax.unroll):
        return (unroll(stack, *inputs, mask=p.mask)[1] ** 2).sum()

    @jax.jit
    def slopes(inputs, direction):
        # Forward mode is one of the things for which the kernel falls back on a loop.
        return inner(jax.grad(loss)(inputs), direction), jax.jvp(loss, (inputs,), (direction,))[1]

    monkeypatch.setitem(reference.STEPS, Sorted, reference.STEPS[seqjax.MinGRU])
    direction = random_like(p.inputs, 3)
    slope = reference.derivative(lambda inputs: loss(inputs, reference.unroll), p.inputs, direction)
    assert_close(slopes(p.inputs, direction), (slope, slope), 1e-4)
    for name, warning in zip(["fused", "scan"] if lost == "both" else [lost], caplog.messages, strict=True):
        assert f'without its "{name}" implementation' in warning and jax.__version__ in warning
        with pytest.raises(ValueError, match=f'"{name}" cannot run this call: it does not work with JAX'):
            seqjax.unroll(stack.layers[0], p.params[0], p.xs, implementation=name)


@pytest.mark.slow
def test_a_model_trains_with_none_of_the_unstable_names(text_file, tmp_path):
    program = """
import sys
import flax.linen, jax.extend.core, optax, orbax.checkpoint
from jax.interpreters import ad, batching, mlir, partial_eval

for module in (jax.extend.core, ad, batching, mlir, partial_eval):
    vars(module).clear()
from seqjax.__main__ import main
sys.exit(main(sys.argv[1:]))
"""
    flags = f"--train={text_file}", f"--workdir={tmp_path}", "--steps=2", "--hidden_size=4"
    done = subprocess.run([sys.executable, "-c", program, "train_lm", *flags], capture_output=True, text=True)
    assert done.returncode == 0 and "with the reference implementation" in done.stderr, done.stderr


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_loses_nothing():
    program = """
import threading, jax, seqjax

def work():
    threading.main_thread().join()
    cell = seqjax.MinGRU(4)
    print(seqjax.which_implementation(cell, cell.init(jax.random.key(0), 3), jax.numpy.ones((2, 5, 3))))

seqjax.which_implementation
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "fused\n" and "slower" not in done.stderr, done.stderr
