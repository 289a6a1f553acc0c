"""Reports on stored runs whose records and results are edited, so that nothing is trained."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest

from seqjax.studies import ReportConfig, SweepConfig, report, sweep
from seqjax.training.run_directory import RunDirectory

STORED = Path(__file__).parents[1] / "formats" / "1"
OTHER_ROWS = {"data_sha256": {"train": "other"}, "data_files": {}}
SPELLED = {"unknown_share": 0.1}


@pytest.fixture
def copy(tmp_path):
    def make(kind, name, *, valid=None, test=None, files=None, **changes):
        """`changes` are of the record's entries, or else of its settings."""
        shutil.copytree(STORED / kind, path := tmp_path / name, ignore=shutil.ignore_patterns("checkpoints"))
        run = RunDirectory(path)
        record, result = run.record(), run.read_json("result.json")
        for key, value in changes.items():
            (record["settings"] if key in record["settings"] else record)[key] = value
        result |= {"valid": result["valid"] | (valid or {})} | ({"test": test} if test else {})
        for file, content in {"run.json": record, "result.json": result, **(files or {})}.items():
            run.write(file, json.dumps(content))
        return path

    return make


def rows_of(path, *metrics):
    return list(
        csv.DictReader(io.StringIO(report(ReportConfig(runs=path, metrics=metrics, output_format="csv"))))
    )


def given(train, valid, **changes):
    files = {"data_files": {"/t": train, "/v": valid}, "train": ["/t"]}
    return {"data_sha256": {"train": train, "valid": valid}, **files, **changes}


VOCABULARY = {"files": {"tokenizer.json": "other"}}
SIGNED = {"valid": {"bleu_signature": "tok:13a"}}
CASES = {
    # The run, the metric, what each of two copies changes, and whether they compare.
    "model": ("lm", "loss", {}, {"cell": "gru", "sequence_length": 3, "vocab_size": 999}, True),
    "vocabulary": ("lm", "perplexity", {}, VOCABULARY, False),
    "spelled": ("lm", "bits_per_character", {"valid": SPELLED}, {"valid": SPELLED, **VOCABULARY}, True),
    "not spelled": ("lm", "bits_per_character", {}, VOCABULARY, False),
    "corrected": ("lm", "bits_per_character", {}, {"valid": SPELLED}, False),
    "subwords": ("bpe", "bits_per_character", {}, {"valid": SPELLED, **VOCABULARY}, True),
    "masked": ("masked", "bits_per_character", {"valid": SPELLED}, {"valid": SPELLED, **VOCABULARY}, False),
    "objective": ("lm", "loss", {}, {"objective": "masked"}, False),
    "text": ("lm", "loss", {}, OTHER_ROWS, False),
    "continued text": ("lm", "loss", {}, {"training_endings": ["theirs", "own"]}, False),
    "training rows": ("classifier", "accuracy", given("a", "v"), given("b", "v", valid_sha256="r"), True),
    "validation rows": ("classifier", "accuracy", given("a", "v"), given("a", "w"), False),
    "split": ("classifier", "accuracy", {}, {"pinned": {}, "valid_sha256": "r"}, False),
    "same split": ("tagger", "accuracy", {"valid_sha256": "r"}, {"valid_sha256": "r", **OTHER_ROWS}, True),
    "other split": ("tagger", "loss", *({"pinned": {}, "valid_sha256": rows} for rows in "rs"), False),
    "horizon": ("ar", "mse", {}, {"horizon": 3}, False),
    "lookback": ("ar", "mse", {}, {"lookback": 3}, True),
    "windows": ("ar", "mse", {}, {"windows": {"valid": 3}}, False),
    "targets": ("ar", "mae", {}, {"files": {"columns.json": {"targets": ["wave"]}}}, False),
    "period": ("ar", "mae_original", {}, {"examples": {"train": 30, "valid": 20}}, False),
    "covariates": ("ar", "mse", {}, {"data_sha256": {"train": "more columns"}}, True),
    "scale": ("ar", "mse", given("a", "v"), given("b", "v"), False),
    "own units": ("ar", "mse_original", given("a", "v"), given("b", "v"), True),
    "interval": ("ar", "interval_width", {}, {"coverage": 0.5}, False),
    "target tokens": ("translator", "loss", {}, VOCABULARY, False),
    "unknown words": ("translator", "bits_per_character", {}, VOCABULARY, False),
    "spelled words": (
        "translator",
        "bits_per_character",
        {"valid": SPELLED},
        {"valid": SPELLED, **VOCABULARY},
        True,
    ),
    "corrected words": ("translator", "bits_per_character", {}, {"valid": SPELLED}, False),
    "translations": ("translator", "bleu", SIGNED, SIGNED | VOCABULARY, True),
    "signature": ("translator", "bleu", SIGNED, {"valid": {"bleu_signature": "tok:zh"}}, False),
    "unsigned": ("translator", "bleu", {}, SIGNED, False),
    "length": ("memory", "loss", {}, {"length": 9}, False),
    "problem": ("memory", "loss", {}, {"dataset": "copying"}, False),
}


@pytest.mark.parametrize(("kind", "metric", "first", "second", "compare"), CASES.values(), ids=CASES)
def test_runs_share_a_group_only_if_their_figures_mean_the_same(
    copy, tmp_path, kind, metric, first, second, compare
):
    copy(kind, "a", **first)
    copy(kind, "b", **second)
    assert [row.get("group") for row in rows_of(tmp_path, metric)] == ([None] * 2 if compare else ["1", "2"])


@pytest.mark.parametrize("files", [{"/corpus/valid.txt": "v"}, {"/valid.txt": "v", "/corpus/copy.txt": "v"}])
def test_a_stored_run_that_trained_on_its_validation_text_stands_apart(copy, tmp_path, files):
    changes = {"format_version": 1, "data_sha256": {"train": "t", "valid": "v"}}
    for name, others in {"clean": {"/valid.txt": "v"}, "leaky": files}.items():
        path = copy("lm", name, train=["/corpus"], data_files={"/corpus/a.txt": "a"} | others, **changes)
        record = json.loads((path / "run.json").read_text())
        record["settings"]["valid"] = [*others][:1]
        (path / "run.json").write_text(json.dumps(record))
    assert [row["group"] for row in rows_of(tmp_path)] == ["1", "2"]


@pytest.mark.slow
def test_groups_are_ranked_and_drawn_apart(copy, tmp_path):
    for name, kind, loss in [("a", "lm", 3), ("b", "memory", 0.5), ("c", "masked", 2), ("d", "lm", 1)]:
        copy(kind, name, valid={"loss": loss})
    assert [row["group"] + row["run"] for row in rows_of(tmp_path)] == ["1d", "1a", "2b", "3c"]
    for _ in range(2):
        table = report(ReportConfig(runs=tmp_path, plot=tmp_path / "a.png"))
    assert table.endswith("differ in their command, objective, vocabulary, so loss ranks only within one.\n")


@pytest.mark.parametrize(
    ("kind", "metric", "order"),
    [("tagger", "span_recall", "bac"), ("translator", "chrf", "bac"), ("ar", "mae", "abc")],
)
def test_each_metric_has_its_direction_and_what_is_not_finite_is_last(copy, tmp_path, kind, metric, order):
    for name, value in {"a": 0.2, "b": 0.7, "c": None}.items():
        copy(kind, name, valid={metric: value})
    assert "".join(row["run"] for row in rows_of(tmp_path, metric)) == order


def test_coverage_is_ranked_by_nearness_on_rows_that_did_not_fit_it(copy, tmp_path):
    for name, value in {"a": 0.5, "b": 1.0, "c": 0.88}.items():
        copy("ar", name, valid={"coverage": 0.9 if name == "a" else 0.1}, test={"coverage": value})
    rows = rows_of(tmp_path, "coverage")
    assert [row["run"] for row in rows] == ["c", "b", "a"] and "valid_coverage" not in rows[0]


def test_seeds_with_other_validation_rows_are_not_averaged(copy, tmp_path):
    copy("classifier", "a")
    copy("classifier", "b", seed=1)
    copy("classifier", "c", seed=2, pinned={}, valid_sha256="r")
    assert [(row["run"], row["runs"]) for row in rows_of(tmp_path)] == [("a and 1 more", "2"), ("c", "1")]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("source", [{"checksum": checksum} for checksum in (1, 2, 1, 2)]),
        ("cell_outputs", [{"case": [[1, output]]} for output in (0.5, 0.6, 0.500001, 0.6)]),
    ],
)
def test_seeds_of_other_starting_weights_or_code_are_not_averaged(copy, tmp_path, name, values):
    for seed, value in enumerate(values):
        copy("memory", str(seed), seed=seed, valid={"loss": seed}, **{name: value})
    assert [(float(row["valid_loss"]), row["runs"]) for row in rows_of(tmp_path)] == [(1, "2"), (2, "2")]


def test_files_keep_as_much_of_their_path_as_tells_them_apart(copy, tmp_path):
    paths = ["/x/en/train.txt", "/x/de/train.txt", "/y/de/train.txt", "/x/b.txt", "/x/b.txt"]
    for number, path in enumerate(paths):
        copy(
            "lm",
            str(number),
            train=[path],
            data_sha256={"train": number},
            data_files={path: f"{number}" * 64},
        )
    shown = ["en/train.txt", "x/de/train.txt", "y/de/train.txt", "b.txt (333333)", "b.txt (444444)"]
    assert [row["train"] for row in rows_of(tmp_path)] == shown


@pytest.mark.parametrize("outcome", ["unfinished", "finished"])
def test_a_half_trained_seed_has_its_own_line(tmp_path, outcome):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    entries = json.loads((folder / "trials.json").read_text())
    (folder / "trials.json").write_text(json.dumps([entries[0] | {"outcome": outcome}, entries[1]]))
    (folder / "trial-001-seed-1/result.json").unlink()
    log = folder / "trial-001-seed-1/metrics.jsonl"
    log.write_text("\n".join(lines := log.read_text().splitlines()[:2]))
    assert {row["run"]: float(row["valid_loss"]) for row in rows_of(folder)} == {
        "trial-002": entries[1]["valid"],
        "trial-001-seed-0": json.loads((folder / "trial-001-seed-0/result.json").read_text())["valid"][
            "loss"
        ],
        "trial-001-seed-1": json.loads(lines[1])["valid_loss"],
    }


@pytest.mark.slow
def test_a_sweep_over_horizons_names_no_winner(tmp_path):
    settings = {"train": STORED / "series.csv", "model": "ar", "split": [40, 20], "lookback": 4}
    result = sweep(
        "train_forecaster", settings, {"horizon": [1, 5], "order": [1, 2]}, SweepConfig(), tmp_path
    )
    assert "best" not in result and "horizon" in result["groups_differ_in"]
    assert [group["trials"] for group in result["groups"]] == [[1, 2], [3, 4]]
