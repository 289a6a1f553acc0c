"""A sweep that was stored in each format still reports and resumes. One of format 1 also grows."""

import csv
import io
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from seqjax.studies.trials import Trials
from seqjax.training import run
from tests.formats.make import INPUTS, KINDS, SWEEP

STORED = Path(__file__).parent / "1"
each_format = pytest.mark.parametrize(
    "stored", sorted(STORED.parent.glob("[0-9]*")), ids=lambda path: path.name
)


@pytest.fixture
def stored():
    return STORED


@pytest.fixture(autouse=True)
def folder(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(stored / "sweep", tmp_path / "sweep")


def contents(folder, pattern):
    return {path: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


@each_format
def test_it_reports_and_is_left_as_it_was(cli, folder, stored):
    before = contents(folder, "**/*")
    assert cli("report", "sweep", "--output_format=csv")[:2] == (0, (stored / "sweep.report.txt").read_text())
    assert contents(folder, "**/*") == before


@pytest.mark.parametrize("lost", ["result.json", "trials.json", "journal.log"])
@each_format
def test_it_resumes_without_training(cli, folder, stored, monkeypatch, lost):
    monkeypatch.setattr(run, "run_steps", lambda *_, **__: pytest.fail("trained"))
    (folder / lost).unlink()
    assert cli(*SWEEP.split())[:2] == (0, (stored / "sweep.output.txt").read_text())
    assert (folder / "best.cfg").read_text() == (stored / "sweep/best.cfg").read_text()


@pytest.mark.slow
def test_it_grows(cli, folder):
    before = contents(folder, "trial-*/**/*")
    status, output, log = cli(*SWEEP.split(), "--vary_cell=min_gru,elman,gru", "--seeds=0,1,2")
    assert status == 0 and len([*folder.glob("trial-*/result.json")]) == 9, log
    assert before.items() <= contents(folder, "trial-*/**/*").items()

    def loss(trial):
        results = folder.glob(f"{trial}-seed-*/result.json")
        return sum(json.loads(path.read_text())["valid"]["loss"] for path in results)

    order = sorted(["trial-001", "trial-002", "trial-003"], key=loss)
    assert json.loads(output)["best"]["runs"][0] == f"{order[0]}-seed-0"
    rows = csv.DictReader(io.StringIO(cli("report", "sweep", "--output_format=csv")[1]))
    assert [row["run"] for row in rows] == order


@pytest.mark.slow
def test_new_trials_keep_the_defaults_and_the_split_that_their_sweep_began_with(cli, tmp_path):
    # The stored classifier, as the first trial of a sweep.
    first = shutil.copytree(STORED / "classifier", tmp_path / "old/trial-001-seed-0")
    shutil.copy(STORED / "rows.csv", tmp_path)
    arguments = ["sweep", *KINDS["classifier"].split()[:-1], "--vary_cell=gru,elman", "--workdir=old"]
    flags = {"command": "train_classifier", "vary_cell": ["gru", "elman"], "search": "grid", "seeds": [0]}
    flags |= {"metric": "loss", "prune": False, "search_seed": 0, "train": [str(tmp_path / "rows.csv")]}
    flags |= {"steps": 4, "eval_every": 2, "hidden_size": 3, "batch_size": 2, "embedding_size": 2}
    (first.parent / "sweep.json").write_text(json.dumps({"format_version": 1, "flags": flags}))
    entry = {"number": 1, "settings": {"cell": "gru"}, "outcome": "finished", "valid": 1.0}
    (first.parent / "trials.json").write_text(json.dumps([entry]))
    status, output, log = cli(*arguments, "--seeds=1,0")
    assert status == 0 and json.loads(output)["trials"] == {"finished": 2}, log
    assert "--ngrams=2\n" in (first.parent / "best.cfg").read_text()
    assert "--ngrams=2\n" in (first.with_name("trial-001-seed-1") / "flags.cfg").read_text()
    second = first.with_name("trial-002-seed-0")
    assert "--ngrams=2\n" in (second / "flags.cfg").read_text()
    # Scored again, the stored run records the rows that it holds out.
    (first / "result.json").unlink()
    assert cli(*KINDS["classifier"].split(), f"--workdir={first}")[0] == 0
    assert len({json.loads((each / "run.json").read_text())["valid_sha256"] for each in (first, second)}) == 1


@pytest.mark.parametrize("kind", ["ar", "forecaster", "tagger", "translator", "vectors"])
@pytest.mark.slow
def test_a_finished_run_repeats_as_a_sweep_needs_it_to(cli, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "all"))
    before = contents(Path(kind), "**/[!.]*")
    status, output, log = cli(*KINDS[kind].split(), f"--workdir={kind}")
    assert status == 0 and "finished already" in log and "missing" not in log, log
    expected = json.loads(Path(kind, "result.json").read_text())
    expected["valid"].pop("coverage", None)
    assert json.loads(output) == expected and contents(Path(kind), "**/[!.]*") == before


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["finished", "unfinished"])
@pytest.mark.parametrize(("kind", "metric"), [("lm", "bits_per_character"), ("translator", "chrf")])
def test_a_corrected_metric_ranks_earlier_trials_beside_new_ones(cli, tmp_path, kind, metric, outcome):
    first = shutil.copytree(STORED / kind, tmp_path / "old/trial-001-seed-0")
    shutil.copy(STORED / INPUTS[kind], tmp_path)
    arguments = ["sweep", *KINDS[kind].split(), "--vary_cell=lstm,elman", f"--metric={metric}"]
    # Today's code writes the definition, and is stopped before it trains.
    with mock.patch.object(Trials, "run", side_effect=KeyboardInterrupt):
        cli(*arguments, "--workdir=new")
    shutil.copy(tmp_path / "new/sweep.json", first.parent)
    earlier = (first / "result.json").read_text()
    entry = {"number": 1, "settings": {"cell": "lstm"}, "outcome": outcome}
    (first.parent / "trials.json").write_text(json.dumps([entry | {"valid": 1.0}]))
    status, output, log = cli(*arguments, "--workdir=old")
    assert status == 0 and json.loads(output)["trials"] == {"finished": 2}, log
    assert (first.parent / "best.cfg").exists() and (first / "result.earlier.json").read_text() == earlier
    loss = json.loads((first / "result.json").read_text())["valid"]["loss"]
    assert loss == pytest.approx(json.loads(earlier)["valid"]["loss"], rel=1e-5)


def test_no_winner_is_named_whose_weights_are_gone(cli, folder):
    best = folder / json.loads((folder / "result.json").read_text())["best"]["runs"][-1]
    for weights in best.glob("checkpoints/*/params"):
        shutil.rmtree(weights)
    status, _, log = cli(*SWEEP.split())
    assert status == 2 and best.name in log, log


@pytest.mark.parametrize("name", ["flags.cfg", "metrics.jsonl"])
def test_a_file_that_was_cut_short_is_noticed_without_a_checksum(cli, tmp_path, name):
    path = shutil.copytree(STORED / "memory", tmp_path / "run") / name
    path.write_bytes(path.read_bytes()[:-9])
    status, _, log = cli(*KINDS["memory"].split(), "--workdir=run")
    assert status == 0 and f"{name} " in log and "damaged" in log and "finished already" not in log, log
