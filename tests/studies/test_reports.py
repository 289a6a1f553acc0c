import csv
import io
import json
import shutil

import numpy as np
import pytest


@pytest.fixture
def runs(finished_run, tmp_path):
    def copy(name, loss, **settings):
        run = shutil.copytree(finished_run, tmp_path / "runs" / name)
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(record | {"settings": record["settings"] | settings}))
        (run / "result.json").write_text(json.dumps({"step": 12, "valid": {"loss": loss}}))
        return run

    for seed, loss in enumerate([2.0, 2.5, 3.5]):
        copy(f"lstm-{seed}", loss, seed=seed, log_every=seed + 1)
    copy("=a|$b^$", 1.0, cell="absent_module:Cell")
    (copy("_later", 0.0, seed=7) / "result.json").unlink()
    return tmp_path / "runs"


@pytest.mark.slow
def test_seeds_are_averaged_and_unfinished_runs_are_kept_apart(runs, cli, finished_run):
    status, output, _ = cli("report", runs, "--output_format=csv", "--metrics=loss", f"--plot={runs}/a.png")
    own, seeds, later = csv.DictReader(io.StringIO(output))
    assert list(own) == [
        "run",
        "cell",
        "parameters",
        "runs",
        "valid_loss",
        "valid_loss_std",
        "seconds",
        "status",
    ]
    assert (status, own["run"], own["cell"], own["valid_loss_std"]) == (
        0,
        "'=a|$b^$",
        "absent_module:Cell",
        "",
    )
    assert (seeds["run"], seeds["runs"], seeds["status"]) == ("lstm-0 and 2 more", "3", "finished")
    assert float(seeds["valid_loss"]) == pytest.approx(8 / 3)
    assert float(seeds["valid_loss_std"]) == pytest.approx(np.std([2, 2.5, 3.5], ddof=1))
    assert later["status"] == "unfinished at step 12 of 12"
    assert (
        float(later["valid_loss"]) == json.loads((finished_run / "result.json").read_text())["valid"]["loss"]
    )
    assert (runs / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_repeated_seed_is_no_further_sample(runs, cli):
    shutil.copytree(runs / "lstm-0", runs / "same")
    rows = csv.DictReader(io.StringIO(cli("report", runs, "--output_format=csv")[1]))
    assert {row["run"]: row["runs"] for row in rows}.items() >= {
        "same": "1",
        "lstm-0 and 2 more": "3",
    }.items()


def test_names_stay_text_in_markdown_and_on_a_terminal(runs, cli):
    markdown = cli("report", *runs.iterdir(), "--output_format=markdown")[1]
    assert r"| =a\|\$b^\$ | absent_module:Cell |" in markdown and r"| \_later |" in markdown
    assert "2.67 ± 0.76" in cli("report", f"--runs={runs}")[1]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("nowhere", "does not exist"),
        ("runs/lstm-0/run.json", "neither a run"),
        ("runs --metrics=bleu", "one of loss"),
    ],
)
def test_mistakes_are_named(runs, cli, monkeypatch, argument, message):
    monkeypatch.chdir(runs.parent)
    status, _, log = cli("report", *argument.split())
    assert status == 2 and message in log
