"""Sweeps and reports of a user's tasks, which are really trained."""

import csv
import dataclasses
import importlib
import io
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.studies import Range, ReportConfig, SweepConfig, report, sweep, trials
from seqjax.studies.plan import Plan
from seqjax.tasks import lm, memory
from tests.studies import own_tasks
from tests.studies.own_tasks import Close, Line
from tests.studies.test_sweeps import read

RATES = {"learning_rate": [0.1, 0.2]}
MEMORY = {"length": 2, "steps": 1, "hidden_size": 2, "batch_size": 256}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copy(own_tasks.__file__, "mine.py")
    yield
    sys.modules.pop("mine", None)


def rows_of(*runs, metrics=()):
    return [
        *csv.DictReader(io.StringIO(report(ReportConfig(runs=runs, metrics=metrics, output_format="csv"))))
    ]


def scores(pattern, metric):
    return [read(run / "result.json")["valid"][metric] for run in sorted(Path().glob(pattern))]


def edit(old, new):
    Path("mine.py").write_text(Path("mine.py").read_text().replace(old, new))
    sys.modules.pop("mine", None)
    importlib.invalidate_caches()


@slow
def test_a_sweep_its_report_and_its_best_flags(cli, tmp_path, monkeypatch):
    command = ["sweep", "train", "--task=mine:Line", "--vary_width=1,3", "--seeds=0,1", "--workdir=sweep"]
    status, output, log = cli(*command, "--metric=closeness")
    assert status == 0 and "Checking" not in log, log
    means = {width: np.mean(scores(f"sweep/trial-00{n}-*", "mae")) for n, width in ((1, 1), (2, 3))}
    best = json.loads(output)["best"]
    assert best["settings"] == {"width": min(means, key=means.get)} and "far" in best
    assert cli(*command, "--metric=closeness")[1] == output

    del sys.modules["mine"]
    rows = rows_of("sweep")
    assert "mine" not in sys.modules
    assert {int(row["width"]): float(row["valid_mae"]) for row in rows} == pytest.approx(means)
    assert [bool(row["far_mae"]) for row in rows] == [True, False]
    assert all(row["runs"] == "2" and float(row["examples_per_second"]) > 0 for row in rows)

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    status, output, log = cli("train", "--flagfile=../sweep/best.cfg", "--workdir=again")
    assert status == 0 and json.loads(output) == read(tmp_path / "sweep" / best["runs"][0] / "result.json"), (
        log
    )


def test_help_lists_the_tasks_fields(cli):
    status, output, _ = cli("sweep", "train", "--task=mine:Line", "--help")
    assert status == 0 and all(flag in output for flag in ("--width=2", "--steps=4", "--seeds="))
    assert all(cli("sweep", *words, "--help")[0] == 0 for words in ([], ["train"], ["train_memory"]))


@pytest.mark.parametrize(
    ("task", "vary", "metric"),
    [
        (Line, RATES, "loss"),
        (Close, RATES, "closeness"),
        (type("Late", (Line,), {"select_by": property(lambda self: "mae")}), RATES, "mae"),
        (type("Words", (lm.Task,), {}), {"vocab_size": [5, 6]}, "bits_per_character"),
        (type("Right", (memory.Task,), {"select_by": "accuracy"}), RATES, "accuracy"),
    ],
)
def test_the_default_metric_is_the_tasks(task, vary, metric):
    assert Plan.of(task, {}, vary, SweepConfig()).metric == metric


def test_an_instances_values_hold_unless_flags_displace_them():
    task = Line(width=5, config=seqjax.TrainingConfig(steps=9, batch_size=4, learning_rate=0.1, seed=3))
    plan = Plan.of(task, {"epochs": 2}, {"weight": [0, 1]}, SweepConfig())
    assert (plan.settings, plan.config.seeds) == ({"width": 5, "epochs": 2}, (3,))


@pytest.mark.parametrize(
    ("task", "vary", "metric", "message"),
    [
        (Line, {"squash": [abs]}, None, "no flag can give squash"),
        (Line, {"widht": [1]}, None, "Line has no setting 'widht'"),
        (seqjax.GRU, RATES, None, "no training command or task"),
        ("train", RATES, None, "--task is required"),
        (own_tasks.Scaled, RATES, "mae", "expected one of loss, mse"),
        (
            dataclasses.make_dataclass("Cut", [("prune", float, 0.5)], bases=(Line,), frozen=True),
            RATES,
            None,
            "Rename",
        ),
    ],
)
def test_mistakes_are_named_before_anything_is_written(task, vary, metric, message):
    with pytest.raises(UsageError, match=message):
        sweep(task, {}, vary, SweepConfig(metric=metric), "sweep")
    assert not Path("sweep").exists()


@slow
def test_a_metric_that_the_task_lacks_stops_the_first_run_and_can_be_corrected():
    with pytest.raises(UsageError, match=r"--metric=mea: expected one of loss, .*mae"):
        sweep(Line, {}, RATES, SweepConfig(metric="mea"), "sweep")
    assert [run.name for run in Path("sweep").glob("trial-*")] == ["trial-001-seed-0"]
    assert not Path("sweep/trial-001-seed-0/result.json").exists()
    assert sweep(Line, {}, RATES, SweepConfig(metric="mae"), "sweep")["trials"] == {"finished": 2}


@slow
def test_the_weight_of_a_penalty_is_not_chosen_by_the_loss_that_holds_it(cli):
    command = ["sweep", "train", "--vary_weight=0,0.001", "--vary_width=1,2"]
    _, output, log = cli(*command, "--task=mine:Line", "--workdir=sweep")
    result = json.loads(output)
    assert result["groups_differ_in"] == ["weight"] and "seqjax report sweep --metrics=" in log
    assert [group["trials"] for group in result["groups"]] == [[1, 2], [3, 4]]
    assert [row["group"] for row in rows_of("sweep")] == [*"1122"]
    assert "group" not in rows_of("sweep", metrics=["mae"])[0]
    assert "best" in json.loads(cli(*command[:-1], "--task=mine:Plain", "--workdir=plain")[1])


@slow
def test_classes_are_never_seeds_and_share_a_loss_only_by_inheritance():
    tasks = {"a": Line(), "b": own_tasks.Wider(), "c": own_tasks.Doubled(), "d": Line(squash=jnp.sin)}
    for seed, (name, task) in enumerate(tasks.items()):
        seqjax.train(task, f"runs/{name}", seed=seed)
    rows = {row["run"]: row for row in rows_of("runs")}
    assert [rows[name]["group"] for name in "abcd"] == [*"1121"]
    assert [rows[name]["task"].partition(":")[2] for name in "abc"] == ["Line", "Wider", "Doubled"]
    assert rows["a"]["squash"] == "default" and "sin" in rows["d"]["squash"]
    ranked = rows_of("runs", metrics=["closeness"])
    assert "group" not in ranked[0]
    assert [row["run"] for row in ranked] == ["abcd"[i] for i in np.argsort(scores("runs/*", "mae"))]


@slow
def test_a_tasks_own_basis_and_metrics_reach_a_report():
    assert "best" in sweep(Close, {}, {"width": [1, 2]}, None, "sweep")
    assert [name for name in rows_of("sweep")[0] if "valid" in name] == ["valid_closeness", "valid_mae"]
    assert [row["group"] for row in rows_of("sweep", metrics=["mae"])] == ["1", "2"]


@slow
def test_a_subclass_compares_with_its_built_in_task_unless_it_scores_otherwise(cli):
    flags = [f"--{name}={value}" for name, value in MEMORY.items()]
    status, output, log = cli(
        "sweep", "train", "--task=mine:Scaled", *flags, "--vary_scale=1,3", "--workdir=a"
    )
    assert status == 0 and "best" in json.loads(output), log
    assert (
        cli(
            "train",
            "--flagfile=a/best.cfg",
            "--workdir=a/trial-00" + str(json.loads(output)["best"]["trial"]) + "-seed-0",
        )[0]
        == 0
    )
    seqjax.train(memory.Task(), "b", **MEMORY, seed=1)
    seqjax.train(own_tasks.Rescored(), "c", **MEMORY)
    groups = sorted(
        (row["group"], row["task"].rpartition(":")[2], row["scale"]) for row in rows_of("a", "b", "c")
    )
    assert groups == [
        ("1", "Scaled", "1.0"),
        ("1", "Scaled", "3.0"),
        ("1", "train_memory", ""),
        ("2", "Rescored", ""),
    ]


@slow
def test_data_that_depends_on_the_seed_has_a_mean_in_a_sweep():
    result = sweep(own_tasks.Drawn, {}, RATES, SweepConfig(seeds=(0, 1)), "sweep")
    means = sorted(np.mean(scores(f"sweep/trial-00{n}-*", "loss")) for n in (1, 2))
    assert result["best"]["valid"]["loss"] == pytest.approx(means[0])
    assert [float(row["valid_loss"]) for row in rows_of("sweep")] == pytest.approx(means)
    assert "depends on config.seed" in report(ReportConfig(runs=[*Path("sweep").glob("trial-001-*")]))


@slow
def test_a_notebooks_instance_is_searched_pruned_and_resumed():
    class Local(Line):
        pass

    arguments = {"eval_every": 1}, {"learning_rate": [0.3, 0.2, 0.25, 1e-5]}, SweepConfig(prune=True), "sweep"
    result = sweep(Local(width=4, squash=jnp.sin), *arguments)
    assert result["trials"] == {"finished": 3, "pruned": 1} and not Path("sweep/best.cfg").exists()
    assert read(Path("sweep/trial-001-seed-0/run.json"))["settings"]["width"] == 4
    # As if its worker had died. No child process can make this class.
    entries = read(Path("sweep/trials.json"))
    entries[0] |= {"outcome": "unfinished", "deaths": 1}
    Path("sweep/trials.json").write_text(json.dumps(entries))
    assert sweep(Local(width=4, squash=jnp.sin), *arguments) == result
    with pytest.raises(UsageError, match="its --squash is"):
        sweep(Local(width=4), *arguments)


@slow
def test_a_killed_trial_goes_on_in_a_child_that_imports_the_task(cli, tmp_path):
    (tmp_path / "code").mkdir()
    Path("mine.py").rename("code/mine.py")
    arguments = [
        "sweep",
        "train",
        "--task=mine:Greedy",
        "--task_folder=code",
        "--vary_width=3,2",
        "--workdir=sweep",
    ]
    assert subprocess.run([sys.executable, "-m", "seqjax", *arguments]).returncode == -signal.SIGKILL
    # In a process of its own, which the task would kill if the child could not import it.
    done = subprocess.run([sys.executable, "-m", "seqjax", *arguments], stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout)["trials"] == {"failed": 1, "finished": 1}
    assert "killed by signal 9" in read(Path("sweep/trials.json"))[0]["message"]


@slow
def test_the_folder_of_a_sweep_imports_nothing(cli):
    arguments = ["--vary_learning_rate=log:0.01..0.1", "--trials=1", "--workdir=sweep"]
    assert cli("sweep", "train", "--task=mine:Line", *arguments)[0] == 0
    Path("other.py").write_text("open('imported', 'w')")
    for path in [Path("sweep/best.cfg"), *Path("sweep").glob("trial-*/run.json")]:
        path.write_text(path.read_text().replace("mine:Line", "other:Line"))
    assert "--trust_code" in cli("sweep", "train", "--flagfile=sweep/best.cfg", *arguments)[2]
    assert cli("report", "sweep")[0] == cli("sweep", "train", "--task=mine:Line", *arguments)[0] == 0
    assert not Path("imported").exists()


@slow
def test_edited_code_stops_a_sweep_even_in_a_term_that_its_first_trial_left_out():
    def run(count):
        config = SweepConfig(search="grid", trials=count, metric="mae")
        return sweep("train", {"task": "mine:Line"}, {"weight": [0, 1, 2]}, config, "sweep")

    run(2)
    edit('params["in"] ** 2', 'params["out"] ** 2')
    with pytest.raises(UsageError, match="trial 2 does not repeat: the code of mine:Line has changed"):
        run(3)


@slow
def test_a_worker_notices_another_that_runs_other_code(monkeypatch):
    arguments = (
        "train",
        {"task": "mine:Line"},
        {"learning_rate": Range(0.01, 1)},
        SweepConfig(trials=2),
        "sweep",
    )

    def train(*given, **options):
        monkeypatch.setattr(trials, "train", seqjax.train)
        edit("error**2", "error**4")
        sweep(*arguments)
        return seqjax.train(*given, **options)

    monkeypatch.setattr(trials, "train", train)
    with pytest.raises(UsageError, match=r"trial 2 does not repeat: the code of .*Line has changed"):
        sweep(*arguments)


@slow
def test_training_data_that_changes_under_a_worker(monkeypatch):
    def train(task, workdir, **options):
        if not workdir.exists():
            Path("source").write_text(workdir.name[8])
        return seqjax.train(task, workdir, **options)

    monkeypatch.setattr(trials, "train", train)
    with pytest.raises(UsageError, match=r"trial 1 does not repeat.*train data differs"):
        sweep(own_tasks.FromFile, {}, RATES, None, "sweep")


@slow
@pytest.mark.parametrize(
    ("old", "new", "groups"), [("(x @", "(2 * x @", None), ("error**2", "error**4", "1")]
)
def test_seeds_of_edited_code_are_not_averaged(cli, old, new, groups):
    for seed in range(3):
        if seed == 2:
            edit(old, new)
        assert cli("train", "--task=mine:Line", f"--seed={seed}", f"--workdir=runs/{seed}")[0] == 0
    rows = {row["run"]: row for row in rows_of("runs")}
    assert rows.keys() == {"0 and 1 more", "2"} and rows["0 and 1 more"].get("group") == groups
