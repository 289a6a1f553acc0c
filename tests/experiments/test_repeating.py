"""Flags laid over a run's flags.cfg, and --workdir alone."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.experiments import flags
from seqjax.experiments.training import task_flags
from seqjax.tasks import lm
from seqjax.training import task_settings
from seqjax.training.flagfile import flagfile
from seqjax.training.preparing import prepared
from seqjax.training.run_directory import RunDirectory
from tests import own_tasks, texts

STORED = Path(__file__).parents[1] / "formats" / "1"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, text_file):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text_file, "a.txt")
    texts.write(tmp_path / "b.txt", texts.sentences(2000))


def settings_of(arguments, saved_as=None):
    """Those that the run would have."""
    cls, declared = task_flags("train_lm", arguments.split())
    task = task_settings.from_flags(cls, flags.given(arguments.split(), declared))
    task, identity = prepared(task, RunDirectory("unused"))
    if saved_as:
        Path(saved_as).write_text(flagfile({"settings": task.config.as_dict(), "derived": identity.derived}))
    return task.config.as_dict()


def replace(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("first", "further"),
    [
        ("", "--cell=elman --hidden_size=1024"),
        ("--learning_rate=0.01", "--cell=elman --hidden_size=1024"),
        ("", "--optimizer=sgd"),
        ("", "--train=b.txt"),
        ("", "--tokenizer=bpe"),
        ("", "--steps=7000"),
        ("--epochs=30", "--batch_size=4"),
        ("--schedule=step", "--schedule=cosine"),
    ],
)
def test_flags_over_a_flagfile_give_what_they_give_after_its_command(first, further):
    settings_of(f"--train=a.txt {first}", "flags.cfg")
    expected = settings_of(f"--train=a.txt {first} {further}")
    assert settings_of(f"{further} --flagfile=flags.cfg") == expected
    # A repeated run still knows what was derived.
    settings_of("--flagfile=flags.cfg --seed=0", "again.cfg")
    assert settings_of(f"--flagfile=again.cfg {further}") == expected


@pytest.mark.parametrize("flags", ["--flagfile=flags.cfg", "--vary_flagfile=flags.cfg"])
def test_a_sweep_over_a_flagfile_derives_each_trials_own(cli, monkeypatch, flags):
    settings_of("--train=a.txt", "flags.cfg")
    tasks = []
    monkeypatch.setattr("seqjax.studies.dry_run.outline", tasks.append)
    cli("sweep", "train_lm", flags, "--vary_cell=elman,gru", "--dry_run")
    assert [(task.config.cell, task.config.learning_rate) for task in tasks] == [
        ("elman", None),
        ("gru", None),
    ]


def test_an_unchanged_run_keeps_its_defaults_when_the_rules_change(monkeypatch):
    first = settings_of("--train=a.txt", "flags.cfg")
    monkeypatch.setattr(lm.Config, "_default_learning_rate", lambda self: 0.5)
    same = settings_of("--flagfile=flags.cfg --cell=lstm --seed=3 --log_every=77")
    assert same == first | {"seed": 3, "log_every": 77}
    assert settings_of("--flagfile=flags.cfg --num_layers=2")["learning_rate"] == 0.5


def test_an_edited_line_counts_as_given_and_the_rest_are_derived_again():
    settings_of("--train=a.txt", "flags.cfg")
    replace("flags.cfg", "--cell=lstm", "--cell=elman")
    replace("flags.cfg", "--weight_decay=0.1", "--weight_decay=0.2")
    assert settings_of("--flagfile=flags.cfg") == settings_of("--train=a.txt --cell=elman --weight_decay=0.2")
    replace("flags.cfg", '"checksum"', "")
    with pytest.raises(UsageError, match="cfg: its line '# derived:' is damaged"):
        settings_of("--flagfile=flags.cfg")


def test_a_value_that_is_given_again_stays():
    settings_of("--train=a.txt", "flags.cfg")
    settings_of("--flagfile=flags.cfg --learning_rate=0.01", "again.cfg")
    assert settings_of("--flagfile=again.cfg --cell=elman")["learning_rate"] == 0.01


def test_every_value_of_a_format_1_file_is_given():
    shutil.copy(STORED / "lm/flags.cfg", ".")
    assert settings_of("--flagfile=flags.cfg --train=a.txt --cell=elman")["learning_rate"] == 0.01


def test_a_nested_flagfile_is_found_beside_the_one_that_names_it():
    Path("recipes").mkdir()
    Path("recipes/big.cfg").write_text("--flagfile=base.cfg\n--flagfile=only_here.cfg")
    for name, text in {
        "recipes/base.cfg": "--seed=1",
        "base.cfg": "--seed=2",
        "only_here.cfg": "--steps=3",
    }.items():
        Path(name).write_text(text)
    assert flags.given(["--flagfile=recipes/big.cfg"], lm.Config.declarations()) == {"seed": 1, "steps": 3}


@pytest.mark.slow
def test_a_workdir_alone_resumes_and_with_more_steps_extends(cli):
    command = ["train_lm", "--train=a.txt", "--cell=gru", "--hidden_size=4", "--schedule=constant"]
    output = cli(*command, "--steps=2", "--workdir=run")[1]
    Path("run/flags.cfg").unlink()
    assert cli("train_lm", "--workdir=run")[:2] == cli("train", "--workdir", "run")[:2] == (0, output)
    assert (
        cli("train_lm", "--workdir=run", "--steps=4")[:2] == cli(*command, "--steps=4", "--workdir=long")[:2]
    )
    assert Path("run/flags.cfg").read_text() == Path("long/flags.cfg").read_text()
    # A command that describes a run is taken at its word.
    assert "it has --cell=gru" in cli("train_lm", "--train=a.txt", "--workdir=run")[2]
    assert "made by train_lm" in cli("train_memory", "--workdir=run")[2]


@pytest.mark.slow
def test_a_workdir_alone_finds_a_users_task_but_not_data_in_memory(cli):
    result = seqjax.train(own_tasks.Ridge(), "own", steps=2)
    assert json.loads(cli("train", "--workdir=own")[1]) == result
    lm.train(lm.Config(hidden_size=2, steps=1, batch_size=2), "memory", data={"train": texts.sentences(50)})
    status, _, log = cli("train_lm", "--workdir=memory")
    assert status == 2 and "repeat that call" in log


@pytest.mark.slow
def test_an_edited_default_is_not_overridden_by_the_stored_value(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    code = (
        "import dataclasses, tests.own_tasks as t\n@dataclasses.dataclass(frozen=True)\nclass A(t.Ridge):\n"
    )
    Path("edited.py").write_text(code + "    penalty: float = 0.5")
    command = "train", "--task=edited:A", "--workdir=run"
    output = cli(*command, "--steps=2", "--batch_size=4")[1]
    assert cli(*command)[:2] == (0, output)
    Path("edited.py").write_text(code + "    penalty: float = 0.25")
    del sys.modules["edited"]
    assert "it has --penalty=0.5, not --penalty=0.25" in cli(*command)[2]
    del sys.modules["edited"]
