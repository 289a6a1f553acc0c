"""`report --across`, on runs whose scores are written here."""

import csv
import io
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from seqjax.errors import UsageError
from seqjax.studies import ReportConfig, report, reports
from seqjax.training.run_directory import RunDirectory

STORED = Path(__file__).parents[1] / "formats" / "1"
CELLS, PROBLEMS, RATES = ("lstm", "attention"), ("parity", "mqar"), (0.1, 0.01)
# By cell, problem, rate and seed.
LOSSES, ACCURACIES = np.random.default_rng(0).random((2, 2, 2, 2, 3))
CHOSEN = np.take_along_axis(ACCURACIES, LOSSES.mean(-1).argmin(-1)[..., None, None], 2)[::-1, ::-1, 0]


@pytest.fixture
def runs(tmp_path):
    record = RunDirectory(STORED / "memory").record()
    for place in itertools.product(*map(range, LOSSES.shape)):
        cell, problem, rate, seed = place
        (run := tmp_path / "".join(map(str, place))).mkdir()
        length = 20 + problem
        own = {"cell": CELLS[cell], "dataset": PROBLEMS[problem], "learning_rate": RATES[rate], "seed": seed}
        own |= {"length": length, "test_length": length}
        (run / "run.json").write_text(
            json.dumps(record | {"settings": record["settings"] | own, "parameters": 9})
        )
        (run / "metrics.jsonl").write_text("")
        test = {"loss": -LOSSES[place], "accuracy": ACCURACIES[place]}
        (run / "result.json").write_text(
            json.dumps({"step": 4, "valid": {"loss": LOSSES[place]}, "test": test})
        )
    return tmp_path


def table(runs, **settings):
    usual = {"by": ["cell", "cell_options"], "across": "dataset", "columns": ["test_accuracy"]}
    return report(ReportConfig(runs=runs, **{"output_format": "csv"} | usual | settings))


def rows_of(runs, **settings):
    return [*csv.DictReader(io.StringIO(table(runs, **settings)))]


def test_each_entry_is_the_best_by_validation(runs):
    rows = rows_of(runs)
    assert [row["cell"] for row in rows] == ["attention", "lstm"]
    for suffix, expected in {"": CHOSEN.mean(-1), "_std": CHOSEN.std(-1, ddof=1)}.items():
        np.testing.assert_allclose(
            [[float(row[name + suffix]) for name in ("mqar", "parity")] for row in rows], expected
        )
    assert float(rows_of(runs, columns=[])[1]["parity"]) == pytest.approx(-LOSSES[0, 0].mean(-1).min())
    assert "mqar learning_rate" in rows_of(runs, columns=["learning_rate", "valid_loss"])[0]
    assert table(runs, by=["cell"], output_format="latex").splitlines()[2] == r"cell & mqar & parity \\"


def test_an_entry_that_is_unfinished_or_does_not_compare_says_so(runs):
    for path in runs.glob("00*/result.json"):
        path.unlink()
    for path in runs.glob("11*/run.json"):
        path.write_text(path.read_text().replace('"length": 21', '"length": 19'))
    attention, lstm = rows_of(runs, by=["cell"])
    assert (lstm["parity"], lstm["parity status"]) == ("", "unfinished")
    assert attention["mqar group"] != lstm["mqar group"]


def test_runs_that_do_not_compare_share_no_entry(runs):
    with pytest.raises(UsageError, match=r"do not compare.*dataset, length"):
        table(runs, by=["cell"], across="learning_rate")


@pytest.mark.parametrize(
    "settings", [{"by": []}, {"across": "cell"}, {"across": "colour"}, {"across": "seed"}]
)
def test_wrong_flags_are_named(runs, settings):
    with pytest.raises(UsageError, match="--across="):
        table(runs, **settings)


@pytest.mark.slow
def test_the_bars_are_the_table(runs, monkeypatch):
    figures = []
    monkeypatch.setattr(reports, "save_picture", lambda path, figure, writer: figures.append(figure))
    for path in runs.glob("00*"):
        shutil.rmtree(path)
    table(runs, plot=runs / "bars.png")
    assert [axes.get_title() for axes in figures[0].axes] == ["mqar", "parity"]
    expected = CHOSEN.mean(-1).T
    expected[1, 1] = np.nan
    np.testing.assert_allclose(
        [[bar.get_width() for bar in axes.patches] for axes in figures[0].axes], expected
    )
    assert [label.get_text() for label in figures[0].axes[0].get_yticklabels()] == ["attention", "lstm"]
