"""What a sweep says of its trials, before they run and as they end."""

import logging
import re

import jax
import pytest

from seqjax.studies import Range, SweepConfig, dry_run, list_trials, sweep, trials
from seqjax.tasks import load_run
from tests.studies.test_sweeps import read
from tests.texts import snapshot

TINY = {"length": 2, "steps": 2, "batch_size": 2}


@pytest.fixture
def outlined(monkeypatch):
    calls = []

    def outline(task):
        calls.append(task.config.hidden_size)
        return {"parameters": 1, "steps": 1, "settings": task.config.as_dict()}

    monkeypatch.setattr(dry_run, "outline", outline)
    return calls


@pytest.mark.slow
def test_sizes_are_those_of_the_runs_and_a_wrong_trial_has_its_cause(cli, tmp_path):
    flags = [f"--{name}={value}" for name, value in TINY.items()]
    flags += ["--cell_options=forget_bias=2", "--vary_cell=lstm,gru", "--vary_hidden_size=3", "--seeds=0,1"]
    arguments = "sweep", "train_memory", *flags, f"--workdir={tmp_path}/sweep"
    status, output, _ = cli(*arguments, "--dry_run")
    assert status == 0 and not [*tmp_path.iterdir()]
    assert len(cli(*arguments)[2].splitlines()) == 4  # The sweep, its two trials and the best.
    size = sum(x.size for x in jax.tree.leaves(load_run(tmp_path / "sweep/trial-001-seed-0").params))
    _, first, second, last = output.splitlines()
    assert first.split() == f"1 --cell=lstm --hidden_size=3 {size} 3 2 2 new".split()
    assert "gru has no option 'forget_bias'" in second and "Runs left: 4 of 4" in last


def test_a_sweep_that_would_grow_is_left_as_it_is(trained, outlined, tmp_path):
    sweep("train_memory", {}, {"learning_rate": [0.1, 10]}, None, tmp_path)
    before, larger = snapshot(tmp_path), {"learning_rate": [0.01, 0.1, 10]}
    listing = list_trials("train_memory", {}, larger, SweepConfig(seeds=(0, 1)), tmp_path)
    found = [(trial["outcome"], trial["runs_left"]) for trial in listing["trials"]]
    assert found == [("finished", 1), ("diverged", 0), ("new", 2)] and snapshot(tmp_path) == before
    sweep("train_memory", {}, larger, SweepConfig(seeds=(0, 1)), tmp_path)
    assert len(trained) - 2 == listing["runs_left"] and len(outlined) == 1


@pytest.mark.parametrize(("search", "known"), [("random", 7), ("tpe", 6)])
def test_a_search_lists_the_draws_that_depend_on_no_score(trained, outlined, tmp_path, search, known):
    arguments = "train_memory", {}, {"learning_rate": Range(0.01, 1)}, SweepConfig(search=search, trials=7)
    listing = list_trials(*arguments)
    sweep(*arguments, tmp_path)
    drawn = [entry["settings"] for entry in read(tmp_path / "trials.json")]
    assert [trial["settings"] for trial in listing["trials"]] == drawn[:known]
    assert (listing["not_drawn"], listing["runs_left"]) == (7 - known, 7)


def test_a_large_grid_is_listed_whole_and_outlined_in_part(outlined, monkeypatch):
    monkeypatch.setattr(dry_run, "_SECONDS", 0)
    text = dry_run.as_text(list_trials("train_memory", {}, {"hidden_size": range(1, 41)}))
    assert len(outlined) == 30 and "--hidden_size=40" in text and "sizes of 10 trials are left out" in text


def test_the_log_has_a_line_a_trial_and_each_warning_once(trained, cli, tmp_path):
    log = logging.getLogger("seqjax.training.loop")

    def first(config, count):
        log.info("step 1")
        log.warning("Take care.")
        if config.hidden_size < 4:
            raise KeyError("narrow")

    trials.train.first = first
    text = cli("sweep", "train_memory", "--vary_hidden_size=2,3,4", "--seeds=0,1", f"--workdir={tmp_path}")[2]
    assert "step 1" not in text and text.count("Take care.") == text.count("Traceback") == 1
    assert re.findall(r"^Trial (\d of 3 .*) in \d:\d\d:\d\d(.*)", text, re.M) == [
        ("1 of 3 (--hidden_size=2) failed", ": KeyError: 'narrow'"),
        ("2 of 3 (--hidden_size=3) failed", ": KeyError: 'narrow'"),
        ("3 of 3 (--hidden_size=4) finished", ": validation loss 1.75"),
    ]
    assert not any(handler.filters for handler in [*logging.root.handlers, logging.lastResort])
