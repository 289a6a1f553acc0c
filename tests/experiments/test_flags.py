import json
import os
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqjax.commands import TRAINING_COMMANDS
from seqjax.errors import UsageError
from seqjax.experiments import flags
from seqjax.settings import as_flag
from seqjax.tasks import classifier, forecaster, lm, memory, tagger, task_of, translator
from seqjax.training.flagfile import flagfile
from seqjax.training.run_directory import RunDirectory
from tests.texts import write

RECIPES = Path(__file__).parents[2] / "launch" / "recipes"
FORMATS = Path(__file__).parents[1] / "formats"
TASKS = {
    task.__name__.split(".")[-1]: task for task in (classifier, forecaster, lm, memory, tagger, translator)
}


def parse(*arguments, task=lm):
    return task.Config.from_flags(flags.given(arguments, task.Config.declarations()))


def test_the_command_line_overrides_a_flagfile_wherever_it_stands(tmp_path):
    inner = write(tmp_path / "inner.cfg", "--seed=1\n--num_layers=3\n--tie_output\n")
    lines = [
        "\ufeff# A recipe",
        "--seed=2",
        f"--flagfile={inner}",
        "",
        "--hidden_size=3",
        "--train=/a,/b",
        "--steps=9",
    ]
    recipe = f"--flagfile={write(tmp_path / 'recipe.cfg', chr(13).join(lines))}"
    config = parse("--hidden_size", "4", "--train=/c", "--epochs=2", "--notie_output", recipe)
    assert config == lm.Config(seed=2, num_layers=3, hidden_size=4, train="/c", epochs=2)
    assert parse(recipe, "--dataset=ptb").train == ()


def test_a_whole_number_may_have_an_exponent():
    assert (parse("--parameters=3e5").parameters, parse("--steps=1.5e3").steps) == (300_000, 1500)
    with pytest.raises(UsageError, match="expected a whole number"):
        parse("--steps=1.55e1")


def test_settings_survive_being_written_as_flags(tmp_path):
    config = lm.Config(
        train=["/a, b.txt", '/"c"', "/#é"],
        learning_rate=1 / 3,
        tie_output=True,
        cell_options=["forget_bias=2"],
    )
    assert (
        parse(f"--flagfile={write(tmp_path / 'flags.cfg', flagfile({'settings': config.as_dict()}))}")
        == config
    )


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_settings_that_are_not_set_survive_too(task, tmp_path):
    path = write(tmp_path / "flags.cfg", flagfile({"settings": task.Config().as_dict()}))
    assert parse(f"--flagfile={path}", task=task) == task.Config()


AWKWARD = [*" \t\n\r\x0c\x85\u2028\ufeff#,\"'\\=:~é[a\udcff", "//", "--", "default"]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.characters(exclude_categories=["Cs"]), max_size=4).map("".join)


def values_of(item):
    spec = item.spec
    low, high = (spec.above if spec.at_least is None else spec.at_least), spec.at_most or spec.below
    if spec.choices:
        one = st.sampled_from(spec.choices)
    elif item.kind is str:
        one = TEXTS.map(lambda text: "/a" + text.replace("\0", "")) if spec.is_path else TEXTS
    elif item.kind is float:
        ends = {"exclude_min": spec.above is not None, "exclude_max": spec.below is not None}
        one = st.floats(low, high, allow_nan=False, allow_infinity=False, **ends)
    else:
        one = st.booleans() if item.kind is bool else st.integers(low, high)
    return st.lists(one, max_size=3) if item.is_list else st.none() | one if item.is_optional else one


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
@settings(max_examples=40)
@given(data=st.data())
def test_any_value_of_any_setting_survives_a_flagfile(task, data, tmp_path):
    declared = task.Config.declarations()
    values = {item.name: item.checked(data.draw(values_of(item))) for item in declared}
    RunDirectory(tmp_path).write("flags.cfg", "\n".join(as_flag(*item) for item in values.items()))
    assert flags.given([f"--flagfile={tmp_path}/flags.cfg"], declared) == values


@pytest.mark.slow
def test_a_run_with_awkward_names_repeats_from_its_flags(cli, tmp_path):
    sys.stderr.reconfigure(errors="backslashreplace")  # As Python sets it, and pytest does not.
    rows = "".join(f"tea {i},{'ab'[i % 2]} {i % 3},{i}\n" for i in range(20))
    table = write(tmp_path / os.fsdecode(b"caf\xe9, #1.csv "), f'"the\ntext",label,"a, ""b"""\n{rows}')
    first = ["--text_column=the\ntext", "--label_delimiter= ", '--numeric_columns="a, ""b"""']
    first += [f"--train={table}", "--format=table", "--model=linear", "--steps=1"]
    status, output, log = cli("train_classifier", *first, f"--workdir={tmp_path}/run")
    assert status == 0, log
    assert '--label_delimiter:=" "\n' in (tmp_path / "run/flags.cfg").read_text()
    again = cli("train_classifier", f"--flagfile={tmp_path}/run/flags.cfg", f"--workdir={tmp_path}/run")
    assert again[:2] == (0, output) and "has finished already" in again[2]


def test_plain_values_keep_their_quotes_and_lose_the_lines_spaces(tmp_path):
    lines = '  --label_delimiter="\\n"  \r\n--text_column=#a\n--numeric_columns="a,b", c\n--label_column= '
    config = parse(f"--flagfile={write(tmp_path / 'a.cfg', lines)}", task=classifier)
    assert (config.label_delimiter, config.text_column, config.label_column) == ('"\\n"', "#a", None)
    assert config.numeric_columns == ("a,b", "c")


@pytest.mark.parametrize("path", sorted(FORMATS.glob("1/**/flags.cfg")), ids=lambda path: path.parent.name)
def test_a_stored_flagfile_gives_its_runs_settings(path):
    record = json.loads((path.parent / "run.json").read_text())
    task = TASKS[record["command"].removeprefix("train_")]
    found = flags.given([f"--flagfile={path}"], task.Config.declarations())
    assert json.loads(json.dumps(found)) == record["settings"]


@pytest.mark.parametrize(
    "argument", ["--train:=[a", "--train:=3", "--steps:=[]", "--notie_output=1", '--flagfile:="a"']
)
def test_a_slip_in_a_flag_is_named(argument):
    with pytest.raises(UsageError, match=re.match(r"--\w+", argument)[0]):
        parse(argument)


def test_a_file_with_a_comma_in_its_name(tmp_path):
    path = write(tmp_path / "war, and peace.txt", "text")
    assert parse(f"--train={path}").train == (str(path),)


def test_flagfiles_can_be_ignored_at_any_depth(tmp_path):
    inner = write(tmp_path / "inner.cfg", "--seed=1")
    arguments = [f"--flagfile={write(tmp_path / 'outer.cfg', f'--steps=2{chr(10)}--flagfile={inner}')}"]
    assert flags.given(arguments, lm.Config.declarations(), ignoring=inner.samefile) == {"steps": 2}


def test_a_flagfile_cannot_include_itself(tmp_path):
    path = write(tmp_path / "loop.cfg", f"--flagfile={tmp_path / 'loop.cfg'}")
    with pytest.raises(UsageError, match="includes itself"):
        parse(f"--flagfile={path}")


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.cfg")), ids=lambda path: path.name)
def test_a_recipe_suits_the_command_that_it_opens_with(recipe):
    command = recipe.read_text(encoding="utf-8").splitlines()[0]
    usual = task_of("train_lm" if recipe.stem == "quickstart" else command.split()[2])().config
    assert usual.from_flags(flags.given([f"--flagfile={recipe}"], usual.declarations())) != usual


def test_help_starts_with_the_commands_own_flags(cli):
    assert _sections(cli("train_tagger", "--help")[1])["Data"][:3] == ["train", "valid", "test"]


@pytest.mark.parametrize("command", [name for name in TRAINING_COMMANDS if name != "train"])
def test_help_groups_every_flag_by_subject(cli, command):
    sections = _sections(cli(command, "--help")[1])
    shown = [flag for flags in sections.values() for flag in flags]
    assert len(shown) == len(set(shown)) and set(shown) > task_of(command)().config.as_dict().keys()
    assert max(map(len, sections.values())) <= 20 and len(sections["General"]) == 6
    assert {"cell", "hidden_size"} <= {*sections["Model"]} and "learning_rate" in sections["Optimiser"]


def _sections(text):
    found = re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.M)
    return {title: re.findall(r"^  --(?:\[no\])?(\w+)", body, re.M) for title, body in found}
