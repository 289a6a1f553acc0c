"""--vary_flagfile."""

import json
import sys
from pathlib import Path

import pytest

from seqjax.errors import UsageError
from seqjax.studies import sweep
from tests.studies import own_tasks
from tests.studies.test_sweeps import read
from tests.texts import write

COMMAND = "sweep", "train_memory", "--workdir=sweep"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("small.cfg"), "\ufeff--hidden_size=2\r\n--learning_rate=0.1\r\n--seed=7\r\n--length=9")
    write(Path("large.cfg"), "--hidden_size=8\n--epochs=2\n")
    yield
    sys.modules.pop("mine", None)


def test_a_file_overrides_a_fixed_one_and_the_command_line_overrides_both(trained, cli):
    write(Path("base.cfg"), "--hidden_size=3\n--learning_rate=0.01\n--steps=5\n--vary_cell=gru,elman")
    status, output, log = cli(
        *COMMAND, "--vary_flagfile=small.cfg,large.cfg", "--flagfile=base.cfg", "--length=4"
    )
    assert status == 0 and trained == [(2, 0.1, 0), (8, 0.01, 0)] * 2, log
    assert json.loads(output)["best"]["settings"] == {"cell": "gru", "flagfile": "large.cfg"}
    best = {*Path("sweep/best.cfg").read_text().splitlines()[1:]}
    expected = "--length=4 --learning_rate=0.01 --hidden_size=8 --epochs=2.0 --cell=gru --seed=0"
    assert best == {*expected.split()}


def test_an_axis_holds_for_every_file(trained, cli):
    write(Path("study.cfg"), "--vary_flagfile=small.cfg,large.cfg\n--vary_learning_rate=1,2")
    assert cli(*COMMAND, "--flagfile=study.cfg", "--seeds=1")[0] == 0
    assert trained == [(2, 1, 1), (2, 2, 1), (8, 1, 1), (8, 2, 1)]


def test_an_edited_file_is_refused_and_a_namesake_may_join(trained, cli):
    assert cli(*COMMAND, "--vary_flagfile=small.cfg,large.cfg")[0] == 0
    Path("new").mkdir()
    write(Path("new/small.cfg"), "--hidden_size=3")
    status, _, log = cli(*COMMAND, "--vary_flagfile=new/small.cfg,large.cfg")
    assert status == 2 and "its --hidden_size is 2 with small.cfg" in log
    assert cli(*COMMAND, "--vary_flagfile=new/small.cfg,large.cfg,small.cfg")[0] == 0
    labels = [entry["settings"]["flagfile"] for entry in read(Path("sweep/trials.json"))]
    assert labels == [f"{Path.cwd().name}/small.cfg", "large.cfg", "new/small.cfg"]
    assert [size for size, *_ in trained] == [2, 8, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("--vary_cell=gru,lstm", "bad.cfg: --vary_cell is a flag of the whole sweep"),
        ("--seeds=1,2", "bad.cfg: --seeds is a flag of the whole sweep"),
        ("--hidden_size=0", "bad.cfg: --hidden_size=0: expected"),
        ("--hiden_size=4", "bad.cfg: Unknown command line flag"),
        ("--cell=lstmm", "--cell=lstmm"),
        ("--flagfile=none.cfg", "cannot read the flagfile"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(cli, content, message):
    write(Path("bad.cfg"), content)
    status, _, log = cli(*COMMAND, "--vary_flagfile=small.cfg,bad.cfg")
    assert status == 2 and message in log and not Path("sweep").exists()


def test_a_runs_flagfile_names_no_code(cli):
    Path("run/inner").mkdir(parents=True)
    write(Path("run/run.json"), "{}")
    write(Path("other.py"), "open('imported', 'w')")
    write(Path("run/inner/a.cfg"), "--cell=other:Cell")
    write(Path("run/flags.cfg"), "--cell=other:Cell")
    assert "--trust_code" in cli(*COMMAND, "--vary_flagfile=small.cfg,run/flags.cfg")[2]
    write(Path("run/flags.cfg"), f"--vary_flagfile={Path.cwd()}/run/inner/a.cfg")
    assert "Give it on the command line" in cli(*COMMAND, "--flagfile=run/flags.cfg")[2]
    assert not Path("imported").exists()


def test_named_settings_from_python(trained):
    named = {"a": {"hidden_size": 2}, "b": {"epochs": 1, "learning_rate": 0.01}}
    result = sweep("train_memory", {"hidden_size": 4, "steps": 3}, {"flagfile": named}, None, "sweep")
    assert trained == [(2, 0.1, 0), (4, 0.01, 0)] and result["best"]["settings"] == {"flagfile": "b"}
    with pytest.raises(UsageError, match="expected dicts of settings by name"):
        sweep("train_memory", {}, {"flagfile": ["small.cfg"]})


@pytest.mark.slow
def test_the_flags_of_runs_name_their_task_and_best_cfg_trains_the_winner(cli):
    write(Path("mine.py"), Path(own_tasks.__file__).read_text())
    for name, width in (("a", 1), ("b", 3)):
        assert cli("train", "--task=mine:Line", f"--width={width}", "--seed=5", f"--workdir={name}")[0] == 0
    status, output, log = cli("sweep", "train", "--vary_flagfile=a/flags.cfg,b/flags.cfg", "--workdir=sweep")
    assert status == 0, log
    best = json.loads(output)["best"]
    assert best["settings"]["flagfile"] in ("a/flags.cfg", "b/flags.cfg") and best["runs"][0].endswith(
        "seed-0"
    )
    assert (
        json.loads(cli("train", "--flagfile=sweep/best.cfg", "--workdir=again")[1])["valid"] == best["valid"]
    )
