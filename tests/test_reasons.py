"""What keeps a cell off the fused kernel is named wherever its speed is at stake."""

import json

import jax
import pytest

import seqjax
from seqjax import benchmark
from seqjax.testing import check_cell
from seqjax.testing.checks import CHECKS
from tests.arrays import problem
from tests.own_cells import Sorting

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernel runs on a CPU")
CELL = "tests.own_cells:Sorting"


@pytest.fixture(scope="module")
def note():
    """With the reason that naming the kernel gives."""
    with pytest.raises(ValueError, match="cannot run this call") as caught:
        seqjax.unroll(Sorting(4), *problem(Sorting(4)).inputs, implementation="fused")
    return '"fused" cannot run Sorting: ' + str(caught.value).partition("this call: ")[2]


def test_check_cell_prints_it(note, capsys):
    check_cell(Sorting(4), skip=CHECKS.keys() - {"shapes"})
    assert capsys.readouterr().out == f'Sorting runs on the "scan" implementation; {note}.\n'
    check_cell(seqjax.LSTM(4), skip=CHECKS.keys())
    assert "cannot" not in capsys.readouterr().out


@pytest.mark.slow
def test_the_benchmark_notes_it(note):
    settings = {"shapes": ("3x2x4",), "passes": ("forward",), "peers": (), "repeats": 1}
    rows = benchmark.run(benchmark.Config(cell=(CELL,), implementation=("auto", "scan"), **settings))["rows"]
    assert [(row["implementation"], row["note"]) for row in rows] == [("scan", note), ("scan", None)]


@pytest.mark.slow
def test_a_run_logs_it(note, cli, tmp_path):
    status, _, log = cli(
        "train_memory", f"--cell={CELL}", "--hidden_size=4", "--steps=1", f"--workdir={tmp_path}"
    )
    assert status == 0 and note in log
    assert json.loads((tmp_path / "run.json").read_text())["implementation"] == "scan"
