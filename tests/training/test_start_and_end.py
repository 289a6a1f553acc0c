"""Step 0, the weights that a run starts from, and a run that ends blown up."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import seqjax
from seqjax.errors import Diverged, UsageError
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.divergence import describe_divergence
from tests.formats import make
from tests.texts import logged, snapshot
from tests.training.small import Stop, flags, stop_at, train


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for seed, name in enumerate("ab"):
        assert train(folder / name, seed=seed, learning_rate=0.02)["step"] == 4
    return folder


@pytest.fixture
def here(sources, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sources, tmp_path / "here"))
    return tmp_path / "here"


@pytest.mark.slow
def test_starting_weights_that_no_step_beats_are_kept(here):
    # This decay wipes the weights out at every step.
    result = train("tuned", init_from="a", learning_rate=1e-3, weight_decay=1000, steps=20, patience=2)
    assert result == json.loads((here / "a/result.json").read_text()) | {"step": 0}
    jax.tree.map(np.testing.assert_array_equal, seqjax.load("tuned")[1], seqjax.load("a")[1])
    assert [row["step"] for row in logged(here / "tuned") if "valid_loss" in row] == [0, 2, 4]


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 1])
def test_a_run_resumes_around_step_0(here, step):
    with pytest.raises(Stop):
        train("run", stop_at(step), learning_rate=0.02)
    assert Checkpoints(here / "run").steps() == [0]
    train("run", learning_rate=0.02)
    assert logged(here / "run") == logged(here / "a") and logged(here / "a")[0]["step"] == 0


@pytest.mark.slow
def test_step_0_has_every_figure_that_later_rows_have(tmp_path):
    rows = []
    train(tmp_path / "rarely", rows.append, log_every=2)
    train(tmp_path / "often", log_every=1)
    assert [row["step"] for row in rows] == [0, 2, 4] and rows[0].keys() == rows[-1].keys()
    assert rows[0]["loss"] == logged(tmp_path / "often")[1]["loss"]


@pytest.mark.slow
def test_other_starting_weights_are_refused_and_moved_ones_are_not(here):
    result, before = train("tuned", init_from="a"), snapshot(here / "tuned")
    for other, message in [("b", "--init_from=.*b holds others"), ("typo", "typo holds no weights")]:
        with pytest.raises(UsageError, match=message):
            train("tuned", init_from=other)
    (here / "a").rename("moved")
    assert train("tuned", init_from="moved") == train("tuned", init_from="a") == result
    (here / "a/checkpoints/4").mkdir(parents=True)
    assert train("tuned", init_from="a") == result
    shutil.rmtree("a")
    (here / "b").rename("a")
    with pytest.raises(UsageError, match="holds others"):
        train("tuned", init_from="a")
    assert snapshot(here / "tuned") == before


@pytest.mark.slow
def test_a_run_that_stands_in_for_its_source_is_mended(here):
    result = train("tuned", init_from="a", steps=2)
    shutil.rmtree("tuned/checkpoints/2")
    assert train("tuned", init_from="a", steps=2) == result and result["step"] == 2


@pytest.mark.slow
def test_a_source_that_trains_on_costs_no_work_and_gives_no_old_result(here):
    whole = train("whole", init_from="a")
    with pytest.raises(Stop):
        train("half", stop_at(3), init_from="a")
    assert train("a", learning_rate=0.02, steps=8)["step"] > 4
    assert train("half", init_from="a") == whole
    with pytest.raises(UsageError, match="has trained on since this run took its weights of step 4"):
        train("whole", init_from="a")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lm", "classifier", "tagger", "translator", "forecaster", "memory"])
def test_a_finite_blow_up_fails_every_time(cli, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    make.write_data(tmp_path)
    command = *make.KINDS[kind].split(), "--learning_rate=1e5", "--weight_decay=0", "--workdir=run"
    for _ in range(2):
        status, output, log = cli(*command)
        assert (status, output) == (1, "") and "diverged: it ends at step 4" in log, log
    assert not (tmp_path / "run/result.json").exists()
    assert "diverged at step 4 of 4" in cli("report", "run")[1]


@pytest.mark.slow
def test_a_sweep_records_a_blow_up(cli, tmp_path):
    assert cli("sweep", "train_memory", *flags(workdir=tmp_path), "--vary_learning_rate=0.01,1e5")[0] == 0
    outcomes = {trial["outcome"] for trial in json.loads((tmp_path / "trials.json").read_text())}
    assert outcomes == {"finished", "diverged"}


def test_a_report_shows_a_blown_up_run_of_format_1_as_diverged(cli, tmp_path):
    run = shutil.copytree(Path(make.__file__).parent / "1/memory", tmp_path / "run")
    assert "diverged" not in cli("report", run)[1]
    log = run / "metrics.jsonl"
    log.write_text(log.read_text().replace('"loss": 0.5890565514564514', '"loss": 4e28'))
    assert "diverged at step 4 of 4" in cli("report", run)[1]


@pytest.mark.slow
def test_a_blown_up_result_is_not_printed_again(here):
    with pytest.raises(Diverged):
        train("run", learning_rate=1e5)
    shutil.copy(here / "a/result.json", "run")
    with pytest.raises(Diverged):
        train("run", learning_rate=1e5)


@pytest.mark.parametrize(
    ("start", "training", "validation", "has_diverged"),
    [
        pytest.param(1.1, 0.01, 150, False, id="overfitted"),
        pytest.param(0.5, 400, 0.4, False, id="an outlier in the last batch"),
        pytest.param(1e-6, 9, 9, False, id="a perfect model is spoiled"),
        pytest.param(5e4, 0.3, 9e4, False, id="the series leaves its range"),
        pytest.param(None, 0.3, 9e4, False, id="and step 0 is unknown"),
        pytest.param(3, 29, 29, False, id="both, but not far"),
        pytest.param(3, 31, 31, True, id="both, just"),
        pytest.param(3, 400, 400, True, id="both"),
        pytest.param(0.7, 1e5, 0.7, True, id="calibration hides it"),
        pytest.param(3, 3, 1e9, True, id="in the last step"),
        pytest.param(1e30, 4e28, 4e28, True, id="from the start"),
    ],
)
def test_poor_runs_are_told_from_diverged_ones(start, training, validation, has_diverged):
    assert bool(describe_divergence({"loss": training, "valid_loss": validation}, start, 1e6)) == has_diverged
