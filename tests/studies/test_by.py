"""`report --by` and its plots, on runs whose scores and logs are written here."""

import csv
import io
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from seqjax.studies import ReportConfig, report, reports
from seqjax.studies.collecting import collect
from seqjax.training.run_directory import RunDirectory

STORED = Path(__file__).parents[1] / "formats" / "1"
RATES, SEEDS = (0.001, 0.01, 0.1), (0, 1, 2)
# By cell, rate and seed. The best single run and the best test score are not those of the best mean.
LOSSES = {
    "gru": [[2.0, 2.1, 2.3], [1.5, 1.6, 1.8], [1.0, 2.5, 2.5]],
    "lstm": [[1.9, 1.9, 2.0], [1.7, 1.7, 1.8], [1.2, 1.3, 1.5]],
}


@pytest.fixture
def sweep(tmp_path):
    record, entries = RunDirectory(STORED / "memory").record(), []
    for number, (cell, rate) in enumerate(itertools.product(LOSSES, RATES), 1):
        losses, settings = LOSSES[cell][RATES.index(rate)], {"cell": cell, "learning_rate": rate}
        entries.append(
            {"number": number, "settings": settings, "outcome": "finished", "valid": np.mean(losses)}
        )
        for seed, loss in enumerate(losses):
            (run := tmp_path / f"sweep/trial-{number:03d}-seed-{seed}").mkdir(parents=True)
            own = record["settings"] | settings | {"seed": seed, "hidden_size": len(cell), "steps": 30}
            rows = [
                {"step": step, "seconds": step * (1 + seed), "valid_loss": loss + (30 - step) / 10}
                | {"tokens_per_second": 100 * (1 + seed) if step > 10 else 1}
                for step in (0, 10, 20, 30)
            ]
            (run / "run.json").write_text(
                json.dumps(record | {"settings": own, "parameters": 1000 * len(cell)})
            )
            (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            (run / "result.json").write_text(
                json.dumps({"step": 30, "valid": {"loss": loss}, "test": {"loss": 9 - loss}})
            )
    flags = {"command": "train_memory", "metric": "loss", "seeds": SEEDS}
    (tmp_path / "sweep/sweep.json").write_text(json.dumps({"format_version": 2, "flags": flags}))
    (tmp_path / "sweep/trials.json").write_text(json.dumps(entries))
    (tmp_path / "sweep/result.json").write_text(json.dumps({"best": {"trial": 6}}))
    return tmp_path / "sweep"


def rows_of(path, **settings):
    return [*csv.DictReader(io.StringIO(report(ReportConfig(runs=path, output_format="csv", **settings))))]


def figure_of(path, monkeypatch, **settings):
    figures = []
    monkeypatch.setattr(reports, "save_picture", lambda path, figure, writer: figures.append(figure))
    report(ReportConfig(runs=path, plot=path / "a.pdf", **settings))
    return figures[0]


def labels(figure):
    return [text.get_text().strip() for legend in figure.subfigs[0].legends for text in legend.get_texts()]


@pytest.mark.parametrize("is_a_sweep", [True, False])
def test_each_value_gets_its_best_mean_on_validation_data(sweep, is_a_sweep):
    if not is_a_sweep:
        (sweep / "sweep.json").unlink()
    rows = rows_of(sweep, by="cell")
    assert [(row["cell"], row["learning_rate"], row["parameters"], row["runs"]) for row in rows] == [
        ("lstm", "0.1", "4000", "3"),
        ("gru", "0.01", "3000", "3"),
    ]
    for row, losses in zip(rows, [LOSSES["lstm"][2], LOSSES["gru"][1]], strict=True):
        names = ["valid_loss", "valid_loss_std", "test_loss", "tokens_per_second", "tokens_per_second_std"]
        expected = [np.mean(losses), np.std(losses, ddof=1), 9 - np.mean(losses), 200, 100]
        assert [float(row[name]) for name in names] == pytest.approx(expected)


def test_numbers_rise_and_several_settings_cross(sweep):
    assert [(row["learning_rate"], row["cell"]) for row in rows_of(sweep, by="learning_rate")] == [
        ("0.001", "lstm"),
        ("0.01", "gru"),
        ("0.1", "lstm"),
    ]
    assert [row["cell"] for row in rows_of(sweep, by=["cell", "learning_rate"])] == ["lstm"] * 3 + ["gru"] * 3


def test_only_a_winner_at_the_edge_is_named(sweep, cli):
    status, output, log = cli("report", sweep, "--by=cell", "--output_format=latex")
    assert status == 0 and r"lstm & 4 & 0.1 & 4,000 & $1.33 \pm 0.15$" in output and "over 3 seeds" in log
    assert "--cell=lstm, the best --learning_rate=0.1 is at the edge" in log and "gru" not in log


def test_columns_are_chosen_from_all_that_is_known(sweep):
    columns = ["run", "batch_size", "test_loss", "parameters"]
    assert [*rows_of(sweep, by="cell", columns=columns)[0]] == [*columns[:3], "test_loss_std", "parameters"]


def test_a_setting_with_a_columns_name_keeps_its_value(sweep):
    for path in sweep.glob("*/run.json"):
        record = json.loads(path.read_text())
        record["settings"]["parameters"] = 999 * len(record["settings"]["cell"])
        path.write_text(json.dumps(record))
    rows = rows_of(sweep, by="parameters")
    assert [(row["parameters_setting"], row["parameters"]) for row in rows] == [
        ("2997", "3000"),
        ("3996", "4000"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run.json", "{", "run.json is not valid JSON"),
        ("run.json", '{"format_version": 99}', "Upgrade seqjax"),
        ("run.json", '{"format_version": 2, "command": "train_memory", "settings": {}}', "is damaged"),
        ("result.json", "[]", "result.json is damaged"),
        ("result.json", '{"step": 1, "valid": {"loss": [1]}}', "is damaged"),
        ("metrics.jsonl", '{"step": 1}', "is damaged"),
    ],
)
@pytest.mark.parametrize("by", [(), "cell"])
def test_a_run_that_cannot_be_read_is_a_row_with_its_cause(sweep, name, content, cause, by):
    (sweep / "trial-006-seed-2" / name).write_text(content)
    best, *_, lost = rows_of(sweep, by=by)
    assert (float(best["valid_loss"]), best["runs"], best["status"]) == (1.25, "2", "finished")
    assert (lost["cell"], lost["status"], lost["valid_loss"]) == ("lstm", "unreadable", "")
    assert cause in lost["cause"] and "trial-006-seed-2" in lost["cause"]


def test_a_damaged_sweep_and_a_run_without_its_record_are_rows(sweep):
    shutil.copytree(STORED / "memory", sweep.parent / "whole")
    (shutil.copytree(STORED / "memory", sweep.parent / "lost") / "run.json").unlink()
    (sweep / "sweep.json").write_text("[")
    assert {row["run"]: row["status"] for row in rows_of(sweep.parent)} == {
        "whole": "finished",
        "lost": "unreadable",
        "sweep": "unreadable",
    }


def test_a_trial_with_a_diverged_seed_does_not_win_and_a_value_that_failed_keeps_its_row(sweep, cli):
    entries = json.loads((sweep / "trials.json").read_text())
    entries[5]["outcome"] = "diverged"
    entries.append(
        {
            "number": 7,
            "settings": {"cell": "elman", "learning_rate": 0.1},
            "outcome": "failed",
            "message": "why",
        }
    )
    (sweep / "trials.json").write_text(json.dumps(entries))
    assert [(row["cell"], row["learning_rate"], row["cause"]) for row in rows_of(sweep, by="cell")] == [
        ("gru", "0.01", ""),
        ("lstm", "0.01", ""),
        ("elman", "0.1", "why"),
    ]
    assert "left out: 3 diverged" in cli("report", sweep, "--by=cell")[2]


def test_chosen_columns_hide_no_status_and_a_trial_without_a_run_has_the_sweeps_settings(sweep):
    definition = json.loads((sweep / "sweep.json").read_text())
    definition["flags"]["num_layers"] = 2
    (sweep / "sweep.json").write_text(json.dumps(definition))
    entries = json.loads((sweep / "trials.json").read_text())
    entries.append({"number": 7, "settings": {"cell": "elman"}, "outcome": "failed"})
    (sweep / "trials.json").write_text(json.dumps(entries))
    assert rows_of(sweep, by="num_layers", columns="num_layers") == [
        {"num_layers": "1", "status": "finished"},
        {"num_layers": "2", "status": "failed"},
    ]
    assert [row["hidden_size"] for row in rows_of(sweep, by="hidden_size")] == ["3", "4"]


def test_latex_repeats_the_loss_in_other_units_only_if_asked():
    config = {"runs": STORED / "lm", "output_format": "latex"}
    table = report(ReportConfig(**config))
    assert "valid loss" in table and "perplexity" not in table
    assert "valid perplexity" in report(ReportConfig(**config, metrics=["loss", "perplexity"]))


def test_gaps_in_a_sweep_show(sweep, cli):
    log = cli("report", sweep, "--by=cell")[2]
    assert "seeds." not in log and "not finished" not in log
    for run in sweep.glob("trial-*-seed-[12]"):
        shutil.rmtree(run)
    (sweep / "result.json").unlink()
    assert [row["runs"] for row in rows_of(sweep, by="cell")] == ["1", "1"]
    log = cli("report", sweep, "--by=cell")[2]
    assert "With --cell=gru, the best trial has only 1 of its 3 seeds" in log and "has not finished" in log


def test_latex_has_the_other_scores_on_test_data_alone_and_says_when_it_is_too_wide(sweep, cli):
    for path in sweep.glob("*/result.json"):
        path.write_text(path.read_text().replace('"loss"', '"accuracy": 0.5, "loss"'))
    _, output, log = cli("report", sweep, "--by=cell", "--output_format=latex")
    assert "valid loss & test loss & test accuracy" in output and "inches wide" in log
    assert (
        "inches"
        not in cli("report", sweep, "--by=cell", "--output_format=latex", "--columns=cell,test_loss")[2]
    )


def test_a_baseline_does_not_pass_for_a_cell():
    assert {row["cell"] for row in rows_of([STORED / "lm", STORED / "ngram"], by="cell")} == {"lstm", "ngram"}


def test_times_of_two_definitions_are_not_mixed_without_a_word(sweep, cli):
    assert "count compiling" not in cli("report", sweep)[2]
    record = json.loads((path := sweep / "trial-001-seed-0/run.json").read_text())
    path.write_text(json.dumps(record | {"pinned": {}}))
    assert "count compiling" in cli("report", sweep)[2]


def test_the_parameters_of_a_run_that_did_not_record_them_are_counted():
    # The memory problem has 2 inputs and 1 output.
    for row in rows_of(STORED / "sweep", by="cell", columns=["cell", "hidden_size", "parameters"]):
        width, gates = int(row["hidden_size"]), {"elman": 1, "gru": 3}[row["cell"]]
        assert int(row["parameters"]) == gates * width * (2 + width + 1) + width + 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--by=cel", "Those that differ are cell, hidden_size, learning_rate"),
        ("--by=seed", "means over the seeds"),
        ("--columns=cell,speed", "--columns=speed: expected"),
        ("--against=cell", "give --plot"),
        ("--against=size --plot=a.png", "--against=size: the runs have no such setting"),
        ("--plot=a.jpg", ".png, .pdf or .svg"),
    ],
)
def test_mistakes_are_named(sweep, cli, monkeypatch, flags, message):
    monkeypatch.chdir(sweep)
    status, output, log = cli("report", sweep, *flags.split())
    assert (status, output) == (2, "") and message in log


def test_the_figure_has_a_mean_and_a_band_for_each_row_and_the_score_against_the_rate(sweep, monkeypatch):
    figure = figure_of(sweep, monkeypatch, by="cell")
    by_step, by_time, by_rate = figure.subfigs[0].axes
    assert labels(figure) == ["lstm", "gru"]
    curves = np.add.outer(LOSSES["lstm"][2], [2, 1, 0])
    np.testing.assert_allclose(by_step.lines[0].get_xydata().T, [[10, 20, 30], curves.mean(0)])
    np.testing.assert_allclose(by_time.lines[0].get_xdata(), [20, 40, 60])
    band = by_step.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(curves[:, 0].mean() + curves[:, 0].std(ddof=1))
    assert (by_rate.get_xlabel(), by_rate.get_xscale()) == ("learning rate", "log")
    for bars, cell in zip(by_rate.containers, ["lstm", "gru"], strict=True):
        np.testing.assert_allclose(bars.lines[0].get_xydata().T, [RATES, np.mean(LOSSES[cell], 1)])


def test_labels_name_only_what_was_varied(sweep, monkeypatch):
    assert labels(figure_of(sweep, monkeypatch))[0] == "lstm, learning rate 0.1"
    assert labels(figure_of(sweep, monkeypatch, against="learning_rate")) == ["lstm", "gru"]
    assert len(labels(figure_of(sweep, monkeypatch, against="parameters"))) == 6


def test_against_the_size_each_point_has_its_count(sweep, monkeypatch):
    (axes,) = figure_of(sweep, monkeypatch, by="learning_rate", against="parameters").subfigs[0].axes
    expected = [[3000, np.mean(LOSSES["gru"][0])], [4000, np.mean(LOSSES["lstm"][0])]]
    np.testing.assert_allclose(axes.containers[0].lines[0].get_xydata(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "start"), [("a.pdf", b"%PDF"), ("a.SVG", b"<?xml")])
def test_a_vector_figure_is_the_same_each_time_and_has_no_type_3_font(sweep, cli, name, start):
    for path in sweep.glob("*/run.json"):
        path.write_text(path.read_text().replace('"gru"', r'"$\\bad_{:Cell$"'))
    versions = []
    for _ in range(2):
        assert (
            cli("report", sweep, "--by=cell", "--against=learning_rate,cell", f"--plot={sweep / name}")[0]
            == 0
        )
        versions.append((sweep / name).read_bytes())
    assert versions[0] == versions[1] and versions[0].startswith(start) and b"/Type3" not in versions[0]


def test_runs_and_sweeps_inside_a_run_are_reported_but_not_its_copies(sweep):
    outer, trial = sweep.parent / "outer", sweep / "trial-001-seed-0"
    for name in ("", "steps-20", "steps-20-2", "more/inner"):
        shutil.copytree(trial, outer / name)
    shutil.copytree(trial, sweep / "by_hand")
    shutil.move(sweep, outer)
    found = [str(run.path.relative_to(outer)) for run in collect([outer])]
    trials = [f"sweep/trial-{number:03d}-seed-{seed}" for number in range(1, 7) for seed in SEEDS]
    assert found == [".", "more/inner", *trials, "sweep/by_hand"]


def test_runs_made_by_hand_have_an_edge_only_where_they_search(sweep, caplog):
    (sweep / "sweep.json").unlink()
    for path in sweep.glob("trial-00[1-3]-*/run.json"):  # The GRU's differ in two settings at once.
        record = json.loads(path.read_text())
        record["settings"]["steps"] = {0.001: 40, 0.01: 20, 0.1: 30}[record["settings"]["learning_rate"]]
        path.write_text(json.dumps(record))
    rows_of(sweep, by="cell")
    assert caplog.text.count("at the edge") == 1 and "--cell=lstm, the best --learning_rate" in caplog.text
