"""`seqjax train --task`, the flags that a task's fields become, and the commands that use its run."""

import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

import seqjax
from seqjax.analysis import gradient_norms
from seqjax.errors import UsageError
from tests.own_tasks import Ridge, rows

FIELDS = """
from __future__ import annotations
import dataclasses, enum, math, pathlib, typing
from typing import Literal, Optional
import seqjax
from tests.own_tasks import Ridge
if typing.TYPE_CHECKING:
    import absent

class Mode(enum.Enum):
    slow = 1
    fast = 2

@dataclasses.dataclass(frozen=True, kw_only=True)
class Fields(Ridge):
    name: str
    size: "int" = seqjax.setting(2, "How large it is.", at_least=1)
    depth: None | int = 3
    limit: float = math.inf
    tied: Optional[bool] = None
    widths: tuple[int, ...] = (1, 2)
    rates: list[float] = dataclasses.field(default_factory=list)
    kind: Literal["a", "b"] = "a"
    mode: Mode = Mode.slow
    folder: pathlib.Path | None = None
    other: absent.Thing = None
    config: seqjax.TrainingConfig = seqjax.TrainingConfig(epochs=9, batch_size=4)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_fields.py").write_text(FIELDS)
    yield tmp_path
    sys.modules.pop("my_fields", None)


@pytest.mark.slow
def test_every_kind_of_field_is_a_flag_and_comes_back_from_the_run(folder, cli):
    flags = "--name=a b", "--size", "5", "--depth=", "--notied", "--widths=3", "--rates=0.5,1", "--kind=b"
    status, output, log = cli(
        "train", "--task=my_fields:Fields", *flags, "--mode=fast", "--folder=x", "--steps=2", "--workdir=run"
    )
    assert status == 0, log
    task, module = seqjax.load("run")[0].trained.task, sys.modules["my_fields"]
    values = {"size": 5, "depth": None, "tied": False, "widths": (3,), "rates": [0.5, 1.0], "kind": "b"}
    assert task == module.Fields(
        name="a b", mode=module.Mode.fast, folder=folder / "x", config=task.config, **values
    )
    assert (task.config.batch_size, task.config.steps) == (4, 2)
    assert cli("train", "--flagfile=run/flags.cfg", "--workdir=again")[1] == output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--task is required"),
        (["--task=my_fields"], "expected module:Class, such as my_task:Decay"),
        (["--task=my_fields:Field"], "has no subclass of seqjax.Task by that name; it has Ridge, Fields"),
        (["--task=my_fields:Fields"], "--name is required"),
        (["--task=my_fields:Fields", "--name=a", "--size=0"], "--size=0: expected at least 1"),
        (["--task=my_fields:Fields", "--name=a", "--kind=c"], "--kind=c: expected one of a, b"),
        (["--task=my_fields:Fields", "--name=a", "--sise=2"], "Did you mean: size"),
    ],
)
def test_wrong_flags(folder, cli, flags, message):
    status, _, log = cli("train", *flags)
    assert status == 2 and message in log


def test_help_lists_a_tasks_fields_and_its_own_defaults(folder, cli):
    output = cli("train", "--task=my_fields:Fields", "--help")[1]
    assert all(
        each in output for each in ("--size=2\n      How large", "--widths=1,2", "--batch_size=4", "--name=")
    )
    assert "--task=" in cli("train", "--help")[1] and "--other" not in output


@pytest.mark.parametrize("name", ["steps", "loss", "workdir"])
def test_a_field_cannot_take_a_name_that_is_in_use(name):
    cls = dataclasses.make_dataclass("Clash", [(name, int, 1)], bases=(Ridge,), frozen=True)
    with pytest.raises(UsageError, match=f"Clash has a field {name}.*Rename it"):
        seqjax.train(cls())


def test_mistakes_in_python():
    class Undeclared(Ridge):
        size: int = 3

    for task, flags, message in [
        (Undeclared(), {}, "declare it with @dataclasses.dataclass"),
        (Ridge, {}, "the task is the class Ridge; expected an instance"),
        (Ridge(), {"learnig_rate": 1}, "Did you mean learning_rate"),
        (Ridge(penalty="a"), {}, "expected a value of type float"),
    ]:
        with pytest.raises(UsageError, match=message):
            seqjax.train(task, **flags)


def test_evaluate_and_predict_read_arrays_by_name(folder, cli):
    result = seqjax.train(Ridge(), "run", steps=2, batch_size=2)
    np.savez("test.npz", **(test := rows(5, 2)))
    np.save("x.npy", test["x"])
    np.save("narrow.npy", test["x"][:, :2])
    np.savez("column.npz", x=test["x"], y=test["y"][:, None])
    np.savez("other.npz", a=test["x"], b=test["y"])
    assert json.loads(cli("evaluate", "--workdir=run", "--test=test.npz")[1]) == result["test"] | {
        "examples": 5
    }
    assert json.loads(cli("evaluate", "--workdir=run", "--test=test.npz,test.npz")[1])["examples"] == 10
    params = seqjax.load("run")[1]
    expected = pytest.approx((test["x"] @ params["w"] + params["b"]).tolist(), rel=1e-6)
    lines = cli("predict", "--workdir=run", "--input=test.npz")[1].splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == expected
    table = cli("predict", "--workdir=run", "--input=x.npy", "--output_format=csv")[1]
    assert pd.read_csv(io.StringIO(table))["prediction"].tolist() == expected
    for arguments, message in [
        (["predict", "--input=other.npz"], "predict takes 'x', and the data holds a dict of 'a', 'b'"),
        (["evaluate", "--test=other.npz"], "other.npz holds a [N, 3], b [N], and the run's batches held x"),
        (["evaluate", "--test=column.npz"], "column.npz holds x [N, 3], y [N, 1], and"),
        (["predict", "--input=narrow.npy"], "narrow.npy holds [N, 2], and"),
        (["evaluate", "--test=my_fields.py"], "not a whole .npz file"),
        (["evaluate", "--test=test.npz", "--beam_size=2"], "these flags do not apply: --beam_size=2"),
    ]:
        status, _, log = cli(*arguments, "--workdir=run")
        assert status == 2 and message in log


@pytest.mark.slow
def test_a_run_imports_only_a_task_that_its_user_named(folder, cli, monkeypatch):
    assert cli("train", "--task=my_fields:Fields", "--name=a", "--steps=1", "--workdir=run")[0] == 0
    np.savez("test.npz", **rows(5, 2))
    del sys.modules["my_fields"]
    with monkeypatch.context() as patch:
        patch.setenv("SEQJAX_CACHE", str(folder / "another user"))
        for arguments in (
            ["evaluate", "--test=test.npz", "--workdir=run"],
            ["train", "--flagfile=run/flags.cfg"],
        ):
            status, _, log = cli(*arguments)
            assert status == 2 and "--trust_code" in log and "my_fields" not in sys.modules
        assert cli("evaluate", "--test=test.npz", "--workdir=run", "--trust_code")[0] == 0
    del sys.modules["my_fields"]
    monkeypatch.chdir(folder / "run")
    assert cli("evaluate", "--test=../test.npz", "--workdir=.")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("guard", ['if __name__ == "__main__":', "if True:"])
def test_a_scripts_task_is_imported_only_if_that_does_not_train_again(folder, cli, monkeypatch, guard):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    lines = ["import seqjax", "from tests.own_tasks import Ridge", "class Mine(Ridge): pass", guard]
    (folder / "script.py").write_text(
        "\n".join([*lines, " seqjax.train(Mine(), 'run', steps=1); seqjax.load('run')"])
    )
    subprocess.run([sys.executable, "script.py"], check=True)
    np.savez("test.npz", **rows(5, 2))
    status, _, log = cli("evaluate", "--test=test.npz", "--workdir=run")
    sys.modules.pop("script", None)
    assert status == 0 if "main" in guard else status == 2 and "task=..." in log


@pytest.mark.slow
def test_the_chorales_score_is_per_step_and_analyze_finds_their_layer(folder, cli):
    rng = np.random.default_rng(0)
    splits = {name: [rng.integers(60, 70, (n, 3)).tolist() for n in (9, 4, 6)] for name in ("train", "valid")}
    (folder / "chorales.json").write_text(json.dumps(splits))
    flags = (
        "--task=seqjax.experiments.jsb_chorales:Chorales",
        "--path=chorales.json",
        "--hidden_size=4",
        "--batch_size=2",
    )
    result = json.loads(cli("train", *flags, "--steps=9", "--workdir=run")[1])
    (function, params), nats = seqjax.load("run"), 0
    for chorale in splits["valid"]:
        roll = np.array([[note in chord for note in range(21, 109)] for chord in chorale], "f")
        sounds = special.expit(function(params, roll[None], np.array([len(roll)]))[0])
        nats -= np.log(np.where(roll, sounds, 1 - sounds)).sum()
    assert result["step"] and result["valid"]["loss"] == pytest.approx(nats / 19, rel=1e-5)
    status, output, log = cli("analyze", "--workdir=run", "--gates=gates.png", "--gradient_flow=flow.png")
    assert status == 0, log
    notes = function.trained.task.splits["valid"]["notes"][[0, 2], :6]
    xs = np.pad(notes[:, :-1], [(0, 0), (1, 0), (0, 0)])
    norms = gradient_norms(seqjax.Stack([seqjax.GRU(4)]), params["stack"], xs)
    assert json.loads(output)["gradient_flow"]["norms"] == pytest.approx(norms, rel=1e-5)
    assert json.loads(output)["gates"]["activity"].keys() == {"reset", "update"}
