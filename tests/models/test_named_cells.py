import json
import shutil
import sys

import pytest

from seqjax.errors import UsageError
from seqjax.models.config import RecurrentConfig
from tests import labelled, own_cells, texts


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current directory, which holds my_cell.py and is not on Python's path."""
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    shutil.copy(own_cells.__file__, "my_cell.py")
    yield tmp_path / "code"
    sys.modules.pop("my_cell", None)


@pytest.mark.slow
def test_a_run_finds_its_cell_again_and_says_so(cli, folder, text_file, table_file, tmp_path, monkeypatch):
    options = {
        "cell": "my_cell:Leaky",
        "cell_options": "leak=1",
        "steps": 1,
        "num_layers": 2,
        "residual": True,
    }
    status, result, _ = cli(
        "train_lm", *texts.flags(train=text_file, valid=text_file, workdir="../lm", **options)
    )
    assert status == 0
    monkeypatch.chdir(tmp_path)
    del sys.modules["my_cell"]
    _, scores, log = cli("evaluate", "--workdir=lm", f"--test={text_file}")
    assert json.loads(scores)["loss"] == json.loads(result)["valid"]["loss"]
    assert f"Importing my_cell, from {folder / 'my_cell.py'}" in log

    transfer = "train_classifier", f"--train={table_file}", "--init_from=lm", "--steps=1", "--adversarial=0"
    assert "Give --nobidirectional" in cli(*transfer, "--bidirectional")[2]
    assert cli(*transfer)[0] == 0

    del sys.modules["my_cell"]
    shutil.rmtree(folder)
    status, _, log = cli("generate", "--workdir=lm")
    assert status == 2 and f"no module my_cell in {folder}" in log and "Install" in log


@pytest.mark.slow
def test_a_classifier_gives_a_cell_one_hot_vectors(cli, table_file):
    flags = labelled.flags(train=table_file, cell="my_cell:Leaky", one_hot=True, ngrams=0, learning_rate=0.05)
    status, result, _ = cli("train_classifier", *flags)
    assert status == 0 and json.loads(result)["valid"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cell": "my_cell.py:Leaky"}, "such as my_cell:Leaky"),
        ({"cell": "my_cell:Leeky"}, "no subclass of seqjax.Cell or seqjax.Layer by that name; it has Leaky"),
        ({"cell": "my_cell:jnp.zeros"}, "no subclass"),
        ({"cell": "needy:Cell"}, "needs the module absent_library. Install it"),
        ({"cell": "faulty:Cell"}, r"ZeroDivisionError.*faulty.py, line 2"),
        ({"cell": "my_cell:Leaky", "cell_options": ["lake=1"]}, "no option 'lake'; expected one of leak"),
        ({"cell": "my_cell:Leaky", "cell_options": ["leak=much"]}, "expected a number"),
    ],
    ids=str,
)
def test_mistakes_are_named(folder, settings, message):
    texts.write(folder / "needy.py", "import absent_library")
    texts.write(folder / "faulty.py", "\n1 / 0")
    with pytest.raises(UsageError, match=message):
        RecurrentConfig(**settings)


def test_another_folders_module_of_the_same_name_is_not_mistaken_for_it(folder, tmp_path):
    RecurrentConfig(cell="my_cell:Leaky")
    shutil.copy(folder / "my_cell.py", tmp_path)
    assert RecurrentConfig(cell="my_cell:Leaky", cell_folder=tmp_path).make_cell().leak == 0.5
    texts.write(tmp_path / "my_cell.py", (folder / "my_cell.py").read_text().replace("0.5", "0.25"))
    with pytest.raises(UsageError, match="this process has another my_cell"):
        RecurrentConfig(cell="my_cell:Leaky", cell_folder=tmp_path)
