"""A sweep that was stored in format 1 still reports, resumes and grows."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest

from seqjax.tasks import classifier, memory
from tests.formats.make import SWEEP

STORED = Path(__file__).parent / "1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(STORED / "sweep", tmp_path / "sweep")


def contents(folder, pattern):
    return {path: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def test_it_reports_and_is_left_as_it_was(cli, folder):
    before = contents(folder, "**/*")
    assert cli("report", "sweep", "--output_format=csv")[:2] == (0, (STORED / "sweep.report.txt").read_text())
    assert contents(folder, "**/*") == before


@pytest.mark.parametrize("lost", ["result.json", "trials.json", "journal.log"])
def test_it_resumes_without_training(cli, folder, monkeypatch, lost):
    monkeypatch.setattr(memory, "train", lambda *_, **__: pytest.fail("trained"))
    (folder / lost).unlink()
    assert cli(*SWEEP.split())[:2] == (0, (STORED / "sweep.output.txt").read_text())
    assert (folder / "best.cfg").read_text() == (STORED / "sweep/best.cfg").read_text()


def test_it_grows(cli, folder):
    # As if it had been given a third cell, and stopped after two trials.
    definition = json.loads((folder / "sweep.json").read_text())
    definition["flags"]["vary_cell"].append("min_gru")
    (folder / "sweep.json").write_text(json.dumps(definition))
    before = contents(folder, "trial-*/**/*")
    status, output, log = cli(*SWEEP.split(), "--vary_cell=elman,gru,min_gru", "--trials=3")
    assert status == 0 and log.count("Starting") == 2, log
    assert before.items() <= contents(folder, "trial-*/**/*").items()

    def loss(trial):
        results = folder.glob(f"{trial}-seed-*/result.json")
        return sum(json.loads(path.read_text())["valid"]["loss"] for path in results)

    order = sorted(["trial-001", "trial-002", "trial-003"], key=loss)
    assert json.loads(output)["best"]["runs"][0] == f"{order[0]}-seed-0"
    rows = csv.DictReader(io.StringIO(cli("report", "sweep", "--output_format=csv")[1]))
    assert [row["run"] for row in rows] == order


def test_new_trials_keep_the_defaults_that_their_sweep_began_with(cli, tmp_path, monkeypatch):
    # The stored classifier, as the first trial of a sweep.
    first = shutil.copytree(STORED / "classifier", tmp_path / "old/trial-001-seed-0")
    flags = {"command": "train_classifier", "vary_cell": ["gru", "elman"], "search": "grid", "seeds": [0]}
    flags |= {"metric": "loss", "prune": False, "search_seed": 0}
    (first.parent / "sweep.json").write_text(json.dumps({"format_version": 1, "flags": flags}))
    entry = {"number": 1, "settings": {"cell": "gru"}, "outcome": "finished", "valid": 1.0}
    (first.parent / "trials.json").write_text(json.dumps([entry]))
    configs = []
    monkeypatch.setattr(classifier, "train", lambda config, *_, **__: configs.append(config))
    assert cli("sweep", "train_classifier", "--vary_cell=gru,elman", "--workdir=old")[0] == 0
    assert [(config.cell, config.ngrams) for config in configs] == [("elman", 2)]
    assert "--ngrams=2\n" in (first.parent / "best.cfg").read_text()
