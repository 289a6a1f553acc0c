"""The GPU kernel, compiled for an H100."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.benchmark import offline
from seqjax.kernels.fused import gpu
from tests.arrays import problem
from tests.gpu.steps import GROUPS, Counting, drawn, shardings
from tests.kernels.comparing import Function, with_gradients
from tests.marks import needs_gpu_compiler

pytestmark = [
    pytest.mark.slow,
    needs_gpu_compiler,
    pytest.mark.skipif(
        gpu.build_error() is not None and not os.environ.get("SEQJAX_REQUIRE_GPU_COMPILER"),
        reason=str(gpu.build_error()),
    ),
]
BFLOAT16 = {"dtype": jnp.bfloat16}


@pytest.fixture(autouse=True)
def tf32():
    with jax.default_matmul_precision("default"):
        yield


def kernels_and_loops(text):
    return text.count('custom_call_target="mosaic_gpu'), text.count(" while(")


@pytest.mark.parametrize(
    ("cell", "batch", "steps"),
    [
        (seqjax.Elman(128), 1, 1),
        (seqjax.Elman(256, **BFLOAT16), 3000, 5),
        (seqjax.Elman(512), 20, 35),
        (seqjax.GRU(128), 7, 1009),
        (seqjax.GRU(256), 64, 128),
        (seqjax.GRU(448, reset_after=True, **BFLOAT16), 16, 20),
        (seqjax.LSTM(128, **BFLOAT16), 2000, 3),
        (seqjax.LSTM(256), 64, 128),
        (seqjax.LSTM(256, **BFLOAT16), 512, 8),
        (seqjax.LSTM(384, **BFLOAT16), 16, 20),
        (seqjax.LayerNormLSTM(128), 32, 20),
        (seqjax.MogrifierLSTM(64), 32, 20),
        (seqjax.MinGRU(1000), 32, 20),
        (Counting(100), 4, 5),
        *((drawn(names), 4, 5) for names in GROUPS),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_gradient_is_two_kernels_that_spill_no_registers(cell, batch, steps, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    p = problem(cell, batch, steps)

    def gradients(inputs, mask, resets):
        return with_gradients(cell, inputs, mask=mask, resets=resets, implementation="fused")

    compiled = offline.compile_for(gradients, p.inputs[:2], p.mask, p.resets)
    assert kernels_and_loops(compiled.as_text()) == (2, 0)
    reports = "".join(path.read_text() for path in tmp_path.glob("*.ptxas"))
    assert re.findall(r"(\d+) bytes spill stores", reports) == ["0", "0"] and "serialized" not in reports


def test_every_function_lowers():
    def step(h, x):
        h = jnp.floor(h) + jax.lax.round(h) + jnp.sign(h) + jnp.arcsinh(h) + h.astype(int) + jax.lax.erf(h)
        return jnp.round(h) + jnp.cos(x * h), h

    def run(xs):
        return seqjax.unroll(Function(3, step), (), xs, implementation="fused")

    assert kernels_and_loops(offline.compile_for(run, np.ones((2, 5, 3), np.float32)).as_text()) == (1, 0)


def test_an_ensemble_is_one_launch_even_with_64_bit_types():
    cell = seqjax.GRU(70)
    p = problem(cell)
    many = jax.tree.map(lambda x: np.stack([x] * 3), p.params)
    gradients = jax.vmap(jax.grad(lambda w: seqjax.unroll(cell, w, p.xs, implementation="fused")[1].sum()))
    with jax.enable_x64():
        assert kernels_and_loops(offline.compile_for(gradients, many).as_text()) == (2, 0)


@pytest.mark.parametrize("way", range(4))
def test_each_device_runs_its_own_rows(way):
    cell = seqjax.GRU(70)
    p = problem(cell, batch=64)
    gradient, context, layout = list(shardings(cell, offline.devices(count=4)))[way]
    arguments = (
        jax.tree.map(lambda x, s=sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), each)
        for each, sharding in zip((p.params, p.xs), layout, strict=True)
    )
    with context:
        text = offline.compile_for(gradient, *arguments).as_text()
    kernels = [line for line in text.splitlines() if 'custom_call_target="mosaic_gpu' in line]
    assert len(kernels) == 2 and all("f32[7,16,128]" in line for line in kernels)
    assert "all-reduce" in text and not re.search(
        r"all-gather|all-to-all|collective-permute|conditional\(", text
    )


def test_auto_does_not_take_it():
    cell = seqjax.LSTM(64)
    lowered = offline.lower(lambda inputs: seqjax.unroll(cell, *inputs), problem(cell).inputs)
    assert "mosaic" not in lowered.as_text()


def test_a_call_that_does_not_fit_is_refused_when_it_is_compiled():
    cell = seqjax.LSTM(512)
    with pytest.raises(ValueError, match=r"cannot run this call on a GPU: .* KiB of shared memory"):
        offline.lower(
            lambda inputs: seqjax.unroll(cell, *inputs, implementation="fused"), problem(cell).inputs
        )


@pytest.mark.parametrize("cell", [seqjax.MinGRU(70), seqjax.LSTM(128)], ids=str)
def test_a_huge_batch_is_within_the_limits_of_a_grid(cell, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    run = functools.partial(seqjax.unroll, cell, implementation="fused")
    offline.compile_for(run, problem(cell).params, jax.ShapeDtypeStruct((1_200_000, 2, 3), np.float32))
    (module,) = tmp_path.glob("*.before_layout_inference.txt")
    sizes = re.search(r" blocks\([^)]*\) in \(([^)]*)\)", module.read_text())[1]
    x, y, z = map(int, re.findall(r"= %c(\d+)", sizes))
    assert x > 65_535 > y * z
