import dataclasses
import importlib.metadata
import json
import sys
import types

import numpy as np
import pytest

import seqjax
from seqjax import benchmark
from seqjax.benchmark import offline, timing, with_cudnn, with_flax
from seqjax.benchmark.cases import Case, Shape
from seqjax.kernels import fused
from seqjax.studies.figures import Figures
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
    spread = np.hypot(*(np.std(rows[n]["samples"], ddof=1) / rows[n]["seconds"] for n in ("flax", "scan")))
    assert rows["scan"]["speedup_std"] == {"flax": pytest.approx(speedup * spread)}
    assert str(Figures(speedup, speedup * spread)) in table
    assert (
        str(Figures(1000 * rows["scan"]["seconds"], 1000 * np.std(rows["scan"]["samples"], ddof=1))) in table
    )
    assert rows["scan"]["gflops"] * rows["scan"]["seconds"] == pytest.approx(2 * 6 * 3 * (8 + 5) * 32 / 1e9)
    assert (tmp_path / "b.png").exists() and list((tmp_path / "trace").rglob("*.xplane.pb"))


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


@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ({"batch_size": "1..4"}, "128x1x256 128x2x256 128x4x256"),
        ({"shapes": "5x2x8", "sequence_length": ["log:3..20", 4]}, "3x2x8 4x2x8 6x2x8 12x2x8 20x2x8"),
        ({"shapes": "5x1..2x8..16"}, "5x1x8 5x1x16 5x2x8 5x2x16"),
        ({"shapes": "5x2x8x3", "hidden_size": range(3, 5), "batch_size": 7}, "5x7x3 5x7x4x3"),
        ({"shapes": ["5x2x8", "5x4x8", "5X2X8"], "batch_size": np.array([6])}, "5x6x8"),
    ],
    ids=str,
)
def test_sizes_are_lists_and_ranges(settings, shapes):
    cases = benchmark.Config(cell="lstm", passes="forward", **settings).cases()
    assert [str(case.shape) for case in cases] == shapes.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--batch_size=8..2", "the lower first"),
        ("--hidden_size=0", "positive whole numbers"),
        ("--hidden_size=1..100000 --cell=lstm", "the limits are"),
        ("--batch_size=1..256 --sequence_length=1..256", "the limit is 512"),
        ("--shapes=1..999999999x1..999999999x1..999999999x1..999999999", "the limit is 512"),
        ("--dtype=float32,float16", "one of float32, bfloat16"),
        ("--plot=a.jpg", ".png, .pdf or .svg"),
        ("--workdir=a --cell=gru", "takes no --cell"),
        ("--workdir=a", "holds no run"),
    ],
)
def test_mistakes_are_refused_before_any_timing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benchmark, "run", lambda config: pytest.fail("timed"))
    status, _, log = cli("benchmark", "--output=b.json", *arguments.split())
    assert status == 2 and message in log and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_one_run_takes_several_dtypes_and_sizes(cli, tmp_path):
    flags = ["--shapes=3x1..2x4", "--cell=elman", "--passes=forward", "--peers=", "--implementation=scan"]
    flags += ["--dtype=float32,bfloat16", "--repeats=2", f"--output={tmp_path}/b.json"]
    assert cli("benchmark", *flags, f"--plot={tmp_path}/curves.pdf")[0] == 0
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    expected = [(shape, dtype) for shape in ("3x1x4", "3x2x4") for dtype in ("float32", "bfloat16")]
    assert [(row["shape"], row["dtype"]) for row in rows] == expected
    assert rows[3]["speedup"] == {"float32": pytest.approx(rows[2]["seconds"] / rows[3]["seconds"])}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b.json", "curves.pdf"]


def test_a_slow_first_call_does_not_shorten_the_samples(monkeypatch):
    """A call takes 1 ms, or 5 ms straight after a pause. The very first takes a second."""
    clock = types.SimpleNamespace(now=0.0, cost=1.0)

    def call():
        clock.now, clock.cost = clock.now + clock.cost, 0.001

    fake = types.SimpleNamespace(
        perf_counter=lambda: clock.now, sleep=lambda _: setattr(clock, "cost", 0.005)
    )
    monkeypatch.setattr(timing, "time", fake)
    assert timing.time_interleaved({"a": call}, 3) == {"a": pytest.approx([0.001] * 3)}
