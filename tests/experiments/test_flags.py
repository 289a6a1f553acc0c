import re
from pathlib import Path

import pytest
from seqjax.experiments import flags

from seqjax.errors import UsageError
from seqjax.tasks import classifier, forecaster, lm, memory, tagger, translator
from tests.texts import write

RECIPES = Path(__file__).parents[2] / "launch" / "recipes"
TASKS = {
    task.__name__.split(".")[-1]: task for task in (classifier, forecaster, lm, memory, tagger, translator)
}


def parse(*arguments):
    return flags.parse(arguments, [lm.Config])[0]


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


def test_settings_survive_being_written_as_flags(tmp_path):
    config = lm.Config(
        train=["/a, b.txt", '/"c"', "/#é"],
        learning_rate=1 / 3,
        tie_output=True,
        cell_options=["forget_bias=2"],
    )
    assert parse(f"--flagfile={write(tmp_path / 'flags.cfg', chr(10).join(config.as_flags()))}") == config


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_settings_that_are_not_set_survive_too(task, tmp_path):
    path = write(tmp_path / "flags.cfg", "\n".join(task.Config().as_flags()))
    assert flags.parse([f"--flagfile={path}"], [task.Config]) == [task.Config()]


def test_a_file_with_a_comma_in_its_name(tmp_path):
    path = write(tmp_path / "war, and peace.txt", "text")
    assert parse(f"--train={path}").train == (str(path),)


def test_a_flagfile_cannot_include_itself(tmp_path):
    path = write(tmp_path / "loop.cfg", f"--flagfile={tmp_path / 'loop.cfg'}")
    with pytest.raises(UsageError, match="includes itself"):
        parse(f"--flagfile={path}")


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.cfg")), ids=lambda path: path.name)
def test_a_recipe_suits_the_command_that_it_opens_with(recipe):
    command = recipe.read_text(encoding="utf-8").splitlines()[0]
    task = TASKS["lm" if recipe.stem == "quickstart" else command.split()[2].removeprefix("train_")]
    assert flags.parse([f"--flagfile={recipe}"], [task.Config]) != [task.Config()]


def test_help_starts_with_the_commands_own_flags(cli):
    assert re.findall(r"^  --(\w+)", cli("train_tagger", "--help")[1], re.M)[:3] == ["train", "valid", "test"]
