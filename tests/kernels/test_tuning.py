"""The table that "auto" follows on an accelerator, with a stand-in for the card."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import seqjax
from seqjax.kernels import tuning
from tests import reference
from tests.arrays import assert_close, inner, problem, random_like

ENTRY = {
    "scan": {"unroll": 4},
    "linear": {"8x4x8": "scan", "1024x4x8": "associative", "1024x512x1024": "scan"},
}


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(tuning, "default_platform", lambda: "gpu")
    monkeypatch.setattr(tuning, "_measured", lambda: ENTRY)
    seqjax.scan._unroll.clear_cache()
    yield
    seqjax.scan._unroll.clear_cache()


@pytest.mark.parametrize("reverse", [False, True])
def test_the_tuned_scan_matches_the_equations(card, reverse):
    cell = seqjax.LSTM(5)
    p = problem(cell, steps=11)
    options = {"mask": p.mask, "resets": p.resets, "reverse": reverse}

    def loss(inputs, unroll=seqjax.unroll):
        result = unroll(cell, *inputs, **options)[:2]
        return inner(result, result)

    direction = random_like(p.inputs, 3)
    expected = reference.derivative(lambda inputs: loss(inputs, reference.unroll), p.inputs, direction)
    assert_close(inner(jax.jit(jax.grad(loss))(p.inputs), direction), expected, 1e-4)
    # With room for four copies, eleven steps are five turns of two, and one more. Each has two tanh.
    assert jax.jit(loss).trace(p.inputs).lower(lowering_platforms=("tpu",)).as_text().count(".tanh ") == 2 * 3


@pytest.mark.parametrize(
    ("batch", "steps", "expected"),
    [(4, 20, "scan"), (2, 500, "associative"), (50_000, 500, "scan"), (4, 0, "scan")],
)
def test_auto_follows_the_nearest_measured_shape(card, batch, steps, expected):
    xs = jax.ShapeDtypeStruct((batch, steps, 3), np.float32)
    for cell, chosen in ((seqjax.MinGRU(5), expected), (seqjax.GRU(5), "scan")):
        assert seqjax.which_implementation(cell, problem(cell).params, xs) == chosen


@pytest.mark.slow
def test_the_tuner_adds_its_device_and_keeps_the_others(tmp_path):
    (table := tmp_path / "table.json").write_text(json.dumps({"another card": ENTRY}))
    script = Path(__file__).parents[2] / "launch/tune_accelerator.py"
    sizes = "--cell=elman", "--unroll=1", "--shapes=5x2x4", "--linear_shapes=5x2x4", "--fused_shapes=5x2x4"
    subprocess.run([sys.executable, script, f"--table={table}", *sizes, "--matrix_shapes=5x2x4"], check=True)
    entries = json.loads(table.read_text())
    entry = entries[jax.devices()[0].device_kind]
    assert entries["another card"] == ENTRY and entry["scan"] == {"unroll": 1}
    assert entry["linear"]["5x2x4"] in ("scan", "associative")
    assert entry["matrix"]["5x2x4"] in ("scan", "chunkwise")
    assert entry["fused"]["5x2x4"] in ("scan", "fused")
