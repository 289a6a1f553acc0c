"""Layers that are no cells: their cases, their arithmetic and their peers."""

import numpy as np
import pytest

import seqjax
from seqjax import benchmark
from seqjax.benchmark import timing, with_seqjax
from seqjax.benchmark.cases import Case, Shape
from seqjax.benchmark.runner import Unavailable
from seqjax.errors import UsageError
from seqjax.tasks import lm
from tests.texts import config

SMALL = {"shapes": "20x2x8", "repeats": 1}


@pytest.fixture(autouse=True)
def no_large_product(monkeypatch):
    monkeypatch.setattr(timing, "matmul_flops_per_second", lambda platform, dtype: 1e9)


def test_each_listed_cell_is_a_case_with_the_options_that_it_has():
    options = ["heads=2", "attention.window=5"]
    cases = benchmark.Config(
        **SMALL, cell=["gru", "mlstm", "attention"], cell_options=options, passes="forward"
    ).cases()
    assert {case.label: case.cell for case in cases} == {
        "gru": seqjax.GRU(8),
        "gru reset_after=true": seqjax.GRU(8, reset_after=True),
        "mlstm heads=2": seqjax.MLSTM(8, heads=2),
        "attention heads=2 attention.window=5": seqjax.Attention(8, heads=2, window=5),
    }
    with pytest.raises(UsageError, match="no option 'window'"):
        benchmark.Config(cell=["gru", "mamba"], cell_options="window=5").cases()


@pytest.mark.parametrize(
    ("layer", "products"),
    [
        (seqjax.LRU(16), 4 * 16 * 16),
        (seqjax.RGLRU(16), 2 * 4 * 4 * 4),
        (seqjax.SLSTM(16), 4 * (16 * 16 + 4 * 4 * 4)),
        (seqjax.Mamba(16), 32 * (3 * 16 + 4 + (1 + 2 * 16) + 1)),
        (seqjax.MLSTM(16), 32 * (3 * 16 + 4 + 3 * 4 + 3 * 8)),
        (seqjax.GatedDeltaNet(16), 16 * (5 * 16 + 3 * 4 + 4)),
        (seqjax.Block(seqjax.LRU(16), expansion=2), 4 * 16 * 16 + 3 * 16 * 32),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_weight_of_a_product_counts_once_a_step(layer, products):
    assert Case("", layer, Shape(5, 3, 16, 16), "training").flops() == 3 * 2 * 15 * products


@pytest.mark.parametrize("options", [{}, {"padding": 0.3, "resets": 0.2, "bidirectional": True}], ids=str)
def test_attention_counts_the_keys_that_it_sees(options):
    case = Case("", seqjax.Attention(8, window=4), Shape(9, 3, 8, 8), "forward", **options)
    _, _, lengths, resets = case.sequences()
    products = 0
    for row, t in np.ndindex(3, 9):
        if lengths is None or t < lengths[row]:
            seen = [
                s
                for s in range(max(0, t - 3), t + 1)
                if resets is None or not resets[row, s + 1 : t + 1].any()
            ]
            products += 4 * 8 * 8 + 2 * 8 * len(seen)
    assert case.flops() == 2 * products * (1 + case.bidirectional)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"cell": "gated_deltanet", "passes": "forward", "padding": 0.2, "resets": 0.1, "dtype": "bfloat16"},
        {"cell": "attention", "passes": "step", "block": True, "vocab_size": 7},
    ],
    ids=str,
)
def test_a_layer_is_timed_and_the_peers_say_that_they_lack_it(settings):
    rows = benchmark.run(benchmark.Config(**SMALL, implementation="chunkwise", **settings))["rows"]
    ours, *peers = rows
    assert ours["seconds"] > 0 and ("no recurrent cell" in (ours["note"] or "")) == ("block" in settings)
    assert peers and all("seconds" not in row and "failed" not in row["note"] for row in peers), rows


@pytest.mark.slow
def test_a_layer_is_timed_where_the_scan_does_not_fit(monkeypatch):
    def build(case, implementation, build=with_seqjax.build):
        if implementation == "scan" and case.shape.steps > 16:
            raise Unavailable("out of memory")
        return build(case, implementation)

    monkeypatch.setattr(with_seqjax, "build", build)
    auto, scan = benchmark.run(benchmark.Config(**SMALL, cell="mamba", passes="forward", peers=()))["rows"]
    assert auto["seconds"] > 0 and "cannot run the whole" in auto["note"] and scan["note"] == "out of memory"


@pytest.mark.slow
def test_a_runs_layers_are_timed_without_their_blocks(text_file, tmp_path):
    lm.train(config(train=text_file, steps=1, cell="rglru,attention", block=True), tmp_path)
    settings = {"passes": "training", "implementation": "auto", "peers": (), "repeats": 1}
    rows = benchmark.run(benchmark.Config(workdir=tmp_path, **settings))["rows"]
    assert [row["cell"] for row in rows if row["seconds"] > 0] == ["attention window=16", "rglru"]
