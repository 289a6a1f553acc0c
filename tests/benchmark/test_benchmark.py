import dataclasses
import importlib.metadata
import json
import sys

import numpy as np
import pytest

import seqjax
from seqjax import benchmark
from seqjax.benchmark import offline, timing, with_cudnn, with_flax
from seqjax.benchmark.cases import Case, Shape
from seqjax.benchmark.config import PEERS
from seqjax.benchmark.report import save_plot
from seqjax.kernels import fused
from seqjax.kernels.dispatch import IMPLEMENTATIONS
from tests.arrays import assert_close
from tests.marks import slow_but

SMALL = {"shapes": ["6x3x8x5"], "repeats": 2, "implementation": ["scan"]}


@pytest.fixture(autouse=True)
def no_large_product(monkeypatch):
    monkeypatch.setattr(timing, "matmul_flops_per_second", lambda platform, dtype: 1e9)


def by_method(results):
    return {row["method"]: row for row in results["rows"]}


def test_the_command_prints_a_table_and_writes_files(cli, tmp_path):
    arguments = "--shapes=6x3x8x5", "--cell=lstm", "--passes=forward", "--peers=flax", "--repeats=3"
    status, table, _ = cli(
        "benchmark", *arguments, f"--output={tmp_path}/b.json", f"--profile={tmp_path}/trace"
    )
    results = json.loads((tmp_path / "b.json").read_text())
    rows = by_method(results)
    speedup = np.median(rows["flax"]["samples"]) / np.median(rows["scan"]["samples"])
    assert status == 0 and rows["scan"]["speedup"] == {"flax": pytest.approx(speedup)}
    assert f"{speedup:.2f}x" in table
    assert rows["scan"]["gflops"] * rows["scan"]["seconds"] == pytest.approx(2 * 6 * 3 * (8 + 5) * 32 / 1e9)
    assert (tmp_path / "b.png").exists() and list((tmp_path / "trace").rglob("*.xplane.pb"))
    every = [rows["scan"] | {"method": name} for name in (*IMPLEMENTATIONS, *PEERS)]
    save_plot(results | {"rows": every}, tmp_path / "every.png")
    assert (tmp_path / "every.png").exists()


@pytest.mark.parametrize(
    "settings",
    slow_but(
        [
            {
                "cell": ["lstm"],
                "passes": ["training"],
                "bidirectional": True,
                "padding": 0.3,
                "num_layers": 2,
            },
            {"cell": ["gru"], "cell_options": ["reset_after=false"], "passes": ["step"], "vocab_size": 7},
            {
                "cell": ["elman"],
                "passes": ["training"],
                "time_major": True,
                "padding": 0.3,
                "dtype": "bfloat16",
            },
            {"cell": ["layer_norm_lstm"], "passes": ["training"], "num_layers": 2},
            {"cell": ["layer_norm_lstm"], "passes": ["step"], "dtype": "bfloat16"},
        ]
    ),
    ids=str,
)
@pytest.mark.slow
def test_the_peers_compute_the_same_function(torch, settings):
    rows = by_method(benchmark.run(benchmark.Config(**SMALL, **settings)))
    assert rows["scan"]["speedup"].keys() == {"flax", "torch"}, rows
    assert all(row["memory_bytes"] > 0 for row in rows.values())


def test_flax_is_given_resets_and_a_missing_peer_is_noted(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    config = benchmark.Config(
        **SMALL, cell=["elman"], passes=["forward"], resets=0.3, padding=0.2, bidirectional=True
    )
    rows = by_method(benchmark.run(config))
    assert rows["scan"]["speedup"].keys() == {"flax"} and rows["torch"]["note"] == "PyTorch is not installed"


@pytest.mark.parametrize("fault", ["wrong", "memory", "error"])
def test_a_peer_that_fails_is_noted_and_not_timed(monkeypatch, fault):
    build = with_flax.build

    def faulty(case):
        if fault == "memory":
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes.")
        if fault == "error":
            raise NotImplementedError("no such kernel\nin this build")
        return build(dataclasses.replace(case, cell=seqjax.Elman(8, activation="relu")))

    monkeypatch.setattr(with_flax, "build", faulty)
    rows = by_method(
        benchmark.run(benchmark.Config(**SMALL, cell=["elman"], passes=["forward"], peers=["flax"]))
    )
    notes = {"wrong": "outputs differ", "memory": "out of memory", "error": "NotImplementedError: no such"}
    assert notes[fault] in rows["flax"]["note"]
    assert "seconds" not in rows["flax"] and rows["scan"]["speedup"] == {}


def test_cudnns_weights_are_packed_as_jax_unpacks_them():
    from jax.experimental import rnn

    case = Case("lstm", seqjax.LSTM(8), Shape(6, 3, 8, 5), "forward", num_layers=2, bidirectional=True)
    xs, zeros, sizes = case.sequences().xs, np.zeros((4, 3, 8), np.float32), (5, 8, 2)
    weights = rnn.unpack_lstm_weights(with_cudnn.flat_weights(case), *sizes, True)
    ys, _, _ = rnn.lstm_ref(xs, zeros, zeros, *weights, np.full(3, 6, np.int32), *sizes, 0.0, True)
    assert_close(ys, seqjax.unroll(case.stack, case.params(), xs)[1])


@pytest.mark.slow
@pytest.mark.skipif(bool(fused.build_error()), reason="the fused kernel cannot run here")
def test_a_chaotic_cell_is_checked_on_a_short_sequence():
    settings = {"shapes": ("1500x8x128",), "passes": ("forward",), "peers": (), "repeats": 1}
    auto, scan = benchmark.run(benchmark.Config(cell=("layer_norm_lstm",), **settings))["rows"]
    assert auto["seconds"] > 0 and "over 16 steps" in auto["note"] and scan["note"] is None


@pytest.mark.parametrize(
    ("plugin", "advice"), [(None, "gpu-compiler extra"), ("0.4.0", "0.4.0 is installed"), ("same", "ptxas")]
)
def test_compile_for_says_what_to_install(cli, monkeypatch, tmp_path, plugin, advice):
    version = importlib.metadata.version("jaxlib") if plugin == "same" else plugin
    monkeypatch.setattr(offline, "_plugin", lambda: (13, version))
    monkeypatch.setattr(offline, "_toolkit", lambda: None)
    status, _, log = cli("benchmark", "--compile_for=h100", f"--output={tmp_path}/new/b.json")
    assert status == 2 and advice in log and "pip install" in log and not list(tmp_path.iterdir())
