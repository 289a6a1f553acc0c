"""A sweep that grows ends as a fresh one of the larger command does, and repeats no finished run."""

import shutil

import pytest

from seqjax.errors import Diverged, UsageError
from seqjax.studies import Range, SweepConfig, folder, sweep, trials
from tests.studies.test_failures import raising
from tests.studies.test_sweeps import Killed, read
from tests.texts import snapshot

SMALL = {"learning_rate": 0.1}, {"hidden_size": [2, 4]}, (0,)
LARGER = {
    "values": ({"learning_rate": 0.1}, {"hidden_size": [8, 4, 3, 2]}, (0,)),
    "seeds": ({"learning_rate": 0.1}, {"hidden_size": [2, 4]}, (1, 0)),
    "a fixed flag": ({}, {"hidden_size": [4, 2], "learning_rate": [0.01, 0.1]}, (0, 1)),
    "a default": ({"learning_rate": 0.1}, {"hidden_size": [2, 4], "num_layers": [2, 1]}, (0,)),
    "a derived default": ({"learning_rate": 0.1}, {"hidden_size": [2, 4], "steps": [9, 6]}, (0,)),
    "flagfiles": (
        {},
        {
            "hidden_size": [2, 4],
            "flagfile": {"slow": {"learning_rate": 0.01}, "fast": {"learning_rate": 0.1}},
        },
        (0,),
    ),
}


def run(definition, path, **config):
    settings, vary, seeds = definition
    return sweep("train_memory", settings, vary, SweepConfig(seeds=seeds, **config), path)


def unnumbered(result):
    return result | {"best": {k: v for k, v in result["best"].items() if k not in ("trial", "runs")}}


def runs(path):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.glob("trial-*/*.json*")}


def scores(path):
    return {repr(entry["settings"]): entry.get("valid") for entry in read(path / "trials.json")}


@pytest.mark.slow
@pytest.mark.parametrize("larger", LARGER.values(), ids=LARGER)
def test_it_ends_as_a_fresh_sweep_does(trained, tmp_path, larger):
    fresh, needed = run(larger, tmp_path / "fresh"), sorted(trained)
    trained.clear()
    run(SMALL, grown := tmp_path / "grown")
    before = runs(grown)
    assert unnumbered(run(larger, grown)) == unnumbered(fresh)
    assert sorted(trained) == needed and before.items() <= runs(grown).items()
    assert scores(grown) == scores(tmp_path / "fresh")
    assert [entry["settings"]["hidden_size"] for entry in read(grown / "trials.json")[:2]] == [2, 4]
    assert read(grown / "sweep.json") == read(tmp_path / "fresh/sweep.json")
    before = snapshot(grown)
    with pytest.raises(UsageError, match=r"cannot resume the sweep.*: its --"):
        run(SMALL, grown)
    assert snapshot(grown) == before


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (({"learning_rate": 0.1}, {"hidden_size": [4, 8]}, (0,)), r"its --vary_hidden_size is \[2, 4\]"),
        (({"learning_rate": 0.1}, {"hidden_size": [2, 4]}, (1, 2)), r"its --seeds is \[0\]"),
        (({}, {"hidden_size": [2, 4], "learning_rate": [1, 2]}, (0,)), "its --learning_rate is 0.1"),
        (
            (SMALL[0], SMALL[1] | {"num_layers": [2, 3]}, (0,)),
            "--vary_num_layers needs the value that trial 1",
        ),
    ],
)
def test_what_leaves_a_trial_out_is_refused(trained, tmp_path, other, message):
    run(SMALL, tmp_path)
    with pytest.raises(UsageError, match=message):
        run(other, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("larger", ["seeds", "a fixed flag"])
def test_a_kill_as_it_grows(trained, tmp_path, monkeypatch, larger):
    run(SMALL, grown := tmp_path / "grown")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(folder, "define", lambda *_: (_ for _ in ()).throw(Killed()))
        run(LARGER[larger], grown)
    assert not (grown / "best.cfg").exists()
    result = run(LARGER[larger], grown)
    assert len(trained) == len({*trained})
    assert unnumbered(result) == unnumbered(run(LARGER[larger], tmp_path / "fresh"))


@pytest.mark.slow
@pytest.mark.parametrize("larger", ["values", "seeds", "a fixed flag", "flagfiles"])
def test_a_worker_with_the_older_command_finishes_its_trial_and_names_the_best(trained, tmp_path, larger):
    grown, others = tmp_path / "grown", []
    trials.train.first = lambda config, count: count == 1 and others.append(run(LARGER[larger], grown))
    result = run(SMALL, grown)
    assert others[0]["trials"]["unfinished"] == 1 and len(trained) == len({*trained})
    assert unnumbered(result) == unnumbered(run(LARGER[larger], tmp_path / "fresh"))
    assert scores(grown) == scores(tmp_path / "fresh")
    flags = [(path / "best.cfg").read_text().splitlines()[1:] for path in (grown, tmp_path / "fresh")]
    assert flags[0] == flags[1]


def test_an_older_worker_trains_only_what_its_own_command_gives(trained, tmp_path):
    def first(config, count):
        if count == 2:
            raise Killed
        if count == 1:
            with pytest.raises(Killed):
                run(LARGER["values"], tmp_path)

    trials.train.first = first
    assert run(SMALL, tmp_path)["trials"] == {"finished": 2, "unfinished": 1}
    assert [size for size, *_ in trained] == [2, 8, 4]


@pytest.mark.slow
def test_more_seeds_leave_pruned_and_diverged_trials_and_prune_no_finished_one(trained, tmp_path):
    vary = {"learning_rate": [0.9, 0.02, 0.03, 0.04, 4.0, 10, 0.01]}
    run(({}, vary, (0,)), tmp_path, prune=True)
    trained.clear()
    result = run(({}, vary, (1, 0)), tmp_path, prune=True)
    assert result["trials"] == {"finished": 5, "pruned": 1, "diverged": 1}
    assert [call[1:] for call in trained] == [(rate, 1) for rate in (0.9, 0.02, 0.03, 0.04, 0.01)]


def test_a_new_seed_may_diverge_and_a_loser_needs_no_weights(trained, tmp_path):
    run(({}, sizes := {"hidden_size": [2, 3, 4]}, (0,)), tmp_path)
    shutil.rmtree(tmp_path / "trial-001-seed-0/checkpoints")
    trials.train.first = raising(Diverged("too wide"), 4)
    result = run(({}, sizes, (0, 1)), tmp_path)
    assert result["trials"] == {"finished": 2, "diverged": 1} and result["best"]["trial"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "search"), [(Range(0.1, 1, True), "tpe"), (Range(0.1, 1, True), "random"), ([0.1, 1, 0.5], None)]
)
def test_a_wider_range(trained, tmp_path, axis, search):
    run(({}, {"learning_rate": axis}, (0,)), tmp_path, trials=3, search=search)
    before = read(tmp_path / "trials.json")
    run(({}, {"learning_rate": Range(1e-6, 1, True)}, (0,)), tmp_path, trials=7)
    assert read(tmp_path / "trials.json")[:3] == before and len(trained) == len({*trained}) == 7
    assert min(rate for _, rate, _ in trained) < 0.1
    with pytest.raises(UsageError, match="its --vary_learning_rate is"):
        run(({}, {"learning_rate": Range(1e-5, 2, True)}, (0,)), tmp_path, trials=9)


@pytest.mark.slow
def test_real_runs_whose_rate_was_derived(tmp_path):
    tiny = {"length": 2, "steps": 2, "batch_size": 2, "hidden_size": 2}
    run((tiny, {"cell": ["elman"]}, (0,)), grown := tmp_path / "grown")
    rate, before = read(grown / "trial-001-seed-0/run.json")["settings"]["learning_rate"], runs(grown)
    larger = tiny, {"cell": ["elman"], "learning_rate": [2 * rate, rate]}, (0, 1)
    assert unnumbered(run(larger, grown)) == unnumbered(run(larger, tmp_path / "fresh"))
    assert before.items() <= runs(grown).items() and scores(grown) == scores(tmp_path / "fresh")
