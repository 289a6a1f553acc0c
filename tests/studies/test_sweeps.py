import csv
import io
import itertools
import json
import os
import subprocess
import sys

import pytest

from seqjax.errors import UsageError
from seqjax.experiments import flags
from seqjax.studies import Range, SweepConfig, sweep, trials
from seqjax.tasks import memory
from tests.texts import logged, sentences, write


def read(path):
    return json.loads(path.read_text())


class Killed(BaseException):
    pass


def dying_at(last):
    def first(config, count):
        if count == last:
            raise Killed

    return first


def test_a_grid_tries_each_point_with_each_seed_and_selects_on_validation(trained, tmp_path):
    vary = {"learning_rate": [0.1, 10, 0.01], "hidden_size": [2, 4]}
    result = sweep("train_memory", {"length": 5}, vary, SweepConfig(seeds=(0, 1)), tmp_path)
    sound = itertools.product([2, 4], [0.1, 0.01], [0, 1])
    assert sorted(trained) == sorted([*sound, (2, 10, 0), (4, 10, 0)])
    assert result["trials"] == {"finished": 4, "diverged": 2}
    assert result["best"]["settings"] == {"hidden_size": 4, "learning_rate": 0.01}
    assert (result["best"]["valid"]["loss"], result["best"]["test"]) == (0.75, {"loss": -0.75})
    flags = (tmp_path / "best.cfg").read_text().splitlines()[1:]
    assert flags == ["--length=5", "--hidden_size=4", "--learning_rate=0.01", "--seed=0"]
    assert "test" not in (tmp_path / "trials.json").read_text()


def test_a_higher_accuracy_is_better(trained, tmp_path):
    result = sweep("train_memory", {}, {"hidden_size": [4, 2, 8]}, SweepConfig(metric="accuracy"), tmp_path)
    assert result["best"]["settings"] == {"hidden_size": 2}


@pytest.mark.parametrize("search", ["random", "tpe"])
@pytest.mark.slow
def test_a_search_that_is_killed_draws_what_a_whole_one_does(trained, tmp_path, search):
    vary = {"learning_rate": Range(1e-4, 1, log=True), "hidden_size": Range(1, 9)}
    arguments = "train_memory", {}, vary, SweepConfig(search=search, trials=12)
    whole = sweep(*arguments, tmp_path / "whole")
    trials.train.first = dying_at(12 + 9)
    with pytest.raises(Killed):
        sweep(*arguments, tmp_path / "killed")
    with (tmp_path / "killed/journal.log").open("a") as journal:
        journal.write('{"op_code":')
    assert sweep(*arguments, tmp_path / "killed") == whole
    assert trained[12:] == [*trained[:9], *trained[8:12]] and len(set(trained)) == 12
    assert all(1 <= size <= 9 and 1e-4 <= rate <= 1 for size, rate, _ in trained)


def test_a_small_space_is_not_repeated_and_trials_can_be_raised(trained, tmp_path):
    for limit, count in ((2, 2), (50, 5)):
        config = SweepConfig(search="tpe", trials=limit)
        assert sweep("train_memory", {}, {"hidden_size": Range(1, 5)}, config, tmp_path)["trials"] == {
            "finished": count
        }
    assert sorted(size for size, *_ in trained) == [1, 2, 3, 4, 5]


def test_unpromising_trials_are_pruned(trained, tmp_path):
    vary = {"learning_rate": [0.02, 0.03, 0.04, 1.0, 0.01]}
    result = sweep("train_memory", {}, vary, SweepConfig(prune=True), tmp_path)
    assert [entry["outcome"] for entry in read(tmp_path / "trials.json")][3:] == ["pruned", "finished"]
    assert logged(tmp_path / "trial-004-seed-0")[-1]["step"] == 3 and result["best"]["trial"] == 5


def test_a_harder_problem_is_not_pruned_by_an_easier_and_has_its_own_best(trained, tmp_path, cli):
    vary = {"learning_rate": [0.04, 0.03, 0.02, 0.01], "length": [5, 500]}
    result = sweep("train_memory", {}, vary, SweepConfig(prune=True), tmp_path)
    assert result["trials"] == {"finished": 8} and result["groups_differ_in"] == ["length"]
    assert [(each["trials"], each["best"]["trial"]) for each in result["groups"]] == [
        ([1, 3, 5, 7], 7),
        ([2, 4, 6, 8], 8),
    ]
    assert "best" not in result and not (tmp_path / "best.cfg").exists()
    rows = csv.DictReader(io.StringIO(cli("report", tmp_path, "--output_format=csv")[1]))
    assert [(row["group"], row["run"]) for row in rows if row["test_loss"]] == [
        ("1", "trial-007"),
        ("2", "trial-008"),
    ]


@pytest.mark.slow
def test_tpe_learns_from_the_scores(trained, tmp_path):
    sweep("train_memory", {}, {"learning_rate": Range(1e-8, 1, log=True)}, SweepConfig(trials=30), tmp_path)
    # A quarter of random draws would be this near to the best rate.
    assert sum(1e-3 <= rate <= 1e-1 for _, rate, _ in trained[10:]) > 10


@pytest.mark.slow
def test_vocabularies_are_ranked_by_bits_per_character_and_not_by_loss(tmp_path, text_file):
    arguments = "train_lm", {"train": text_file, "model": "ngram", "tokenizer": "word", "order": 2}
    vary = {"vocab_size": [3, 500, 600]}  # The last two both hold every word.
    by_loss = sweep(*arguments, vary, SweepConfig(metric="loss"), tmp_path / "loss")
    assert "best" not in by_loss and [group["trials"] for group in by_loss["groups"]] == [[1], [2, 3]]
    assert sweep(*arguments, vary, None, tmp_path / "bits")["best"]["settings"] == {"vocab_size": 500}


def test_best_cfg_holds_awkward_values(trained, tmp_path):
    folder = str(tmp_path / "two\nlines ")
    sweep("train_memory", {"init_from": folder}, {"hidden_size": [2, 3]}, None, tmp_path)
    assert (
        flags.given([f"--flagfile={tmp_path}/best.cfg"], memory.Config.declarations())["init_from"] == folder
    )


def test_settings_that_do_not_go_together_fail_alone(trained, tmp_path):
    result = sweep(
        "train_memory", {"cell_options": ["forget_bias=2"]}, {"cell": ["gru", "lstm"]}, None, tmp_path
    )
    assert result["trials"] == {"failed": 1, "finished": 1}
    assert "no option 'forget_bias'" in read(tmp_path / "trials.json")[0]["message"]
    with pytest.raises(UsageError, match=r'its --vary_cell is \["gru", "lstm"\]'):
        sweep("train_memory", {"cell_options": ["forget_bias=2"]}, {"cell": ["lstm"]}, None, tmp_path)


def test_a_sweep_in_which_nothing_ran_can_be_corrected(trained, tmp_path):
    with pytest.raises(UsageError, match=r"no trial finished.*limit of"):
        sweep(
            "train_memory", {"length": 100_000, "batch_size": 1000}, {"hidden_size": [2, 3]}, None, tmp_path
        )
    assert sweep("train_memory", {}, {"hidden_size": [2, 3]}, None, tmp_path)["trials"] == {"finished": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary_cell=gru", "name the training command"),
        ("train_lm", "nothing varies"),
        ("train_lm --vary_celll=gru", "Did you mean: vary_cell"),
        ("train_lm --vary_optimizer=sgd,adam", "expected one of adamw"),
        ("train_lm --vary_hidden_size=1.5..3", "expected a whole number"),
        ("train_lm --vary_dropout=log:0..0.5", "above 0 with log"),
        ("train_lm --vary_dropout=0..0.5 --search=grid", "no range"),
        ("train_lm --vary_tie_output=yes,no", "neither true nor false"),
        ("train_lm --vary_cell=gru,lstmm", "--cell=lstmm"),
        ("train_lm --vary_seed=1,2", "give --seeds"),
        ("train_lm --seeds=1,2 --metric=accuracy", "expected one of loss, perplexity"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(cli, tmp_path, arguments, message):
    status, _, log = cli("sweep", *arguments.split(), f"--workdir={tmp_path}/sweep")
    assert status == 2 and message in log and not (tmp_path / "sweep").exists()


def test_data_that_is_missing_or_changes_stops_the_sweep(cli, tmp_path):
    write(tmp_path / "a.cfg", "--vary_vocab_size=5,6\n--vary_order=1,2,3,4,5")
    flags = [f"--flagfile={tmp_path}/a.cfg", "--vocab_size=99", "--model=ngram", f"--train={tmp_path}/a.txt"]
    arguments = ["sweep", "train_lm", *flags, f"--workdir={tmp_path}/sweep"]
    assert "3 trials in a row failed alike" in cli(*arguments, "--trials=4")[2]
    write(tmp_path / "a.txt", sentences(20))
    result = json.loads(cli(*arguments, "--trials=4")[1])
    assert result["trials"] == {"finished": 4} and [*result["best"]["settings"]] == ["order"]
    write(tmp_path / "a.txt", "ab" * 99)
    for limit in (4, 5):
        status, _, log = cli(*arguments, f"--trials={limit}")
        assert status == 2 and "a.txt, differs from what the run was given" in log
    assert read(tmp_path / "sweep/result.json") == result


STOPS_AT_STEP_10 = """
import signal
from seqjax.__main__ import main
from seqjax.training.checkpoints import Checkpoints

def save(self, state, progress, save=Checkpoints.save):
    save(self, state, progress)
    if progress.step == 10:
        signal.raise_signal(signal.SIGSTOP)

Checkpoints.save = save
main()
"""


@pytest.mark.slow
def test_two_workers_one_of_them_killed_then_a_report(cli, tmp_path):
    flags = ["--length=4", "--hidden_size=4", "--steps=40", "--eval_every=20", "--checkpoint_every=10"]
    arguments = ["sweep", "train_memory", *flags, "--vary_cell=elman,gru,lstm", f"--workdir={tmp_path}"]
    with subprocess.Popen([sys.executable, "-c", STOPS_AT_STEP_10, *arguments]) as first:
        try:
            assert os.WIFSTOPPED(os.waitpid(first.pid, os.WUNTRACED)[1])
            status, output, _ = cli(*arguments)
        finally:
            first.kill()
    assert (status, json.loads(output)) == (0, {"metric": "loss", "trials": {"unfinished": 1, "finished": 2}})
    table = cli("report", tmp_path)[1]
    assert "unfinished at step" in table and "test" not in table

    status, output, log = cli(*arguments)
    best = json.loads(output)["best"]
    assert log.count(" of 3 (") == 1 and "Trial 1 of 3" in log and "step" not in log
    assert [[row["step"] for row in logged(run)] for run in tmp_path.glob("trial-*")] == [[*range(41)]] * 3
    rows = list(csv.DictReader(io.StringIO(cli("report", tmp_path, "--output_format=csv")[1])))
    assert [row["test_loss"] for row in rows] == [str(best["test"]["loss"]), "", ""]
    again = cli("train_memory", f"--flagfile={tmp_path}/best.cfg", f"--workdir={tmp_path / best['runs'][0]}")
    assert "has finished already" in again[2]
