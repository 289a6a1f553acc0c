"""A run never decides what is imported, and notices when its cell computes something else."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import seqjax
from seqjax.__main__ import main
from seqjax.errors import UsageError
from seqjax.models.cell_outputs import agree, cell_outputs
from tests import own_cells, texts

CODE = Path(own_cells.__file__).read_text()
TELLTALE = "\nopen(__file__ + '.ran', 'w').close()\n"
SETTINGS = {"steps": 1, "hidden_size": 3, "schedule": "constant"}
USES = {
    "generate": "generate --workdir=run --length=2",
    "evaluate": "evaluate --workdir=run --test=text.txt",
    "predict": "predict --workdir=run --input=text.txt",
    "analyze": "analyze --workdir=run --neighbours=e",
    "init_from": "train_lm --train=text.txt --init_from=run --workdir=new --steps=1 --batch_size=2",
    "transfer": "train_classifier --train=rows.csv --init_from=run --workdir=new",
    "flagfile": "train_lm --flagfile=run/flags.cfg --workdir=run",
    "workdir": "train_lm --workdir=run",
    "nested flagfile": "train_lm --flagfile=mine.cfg --workdir=new",
    "sweep": "sweep train_lm --flagfile=run/flags.cfg --vary_dropout=0,0.1 --workdir=new",
}


def forget():
    for name in ("own", "own_helper"):
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run, its cell, and the cache of the user who trained it."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "code").mkdir()
    texts.write(folder / "code/own_helper.py", "")
    texts.write(folder / "code/own.py", CODE + "\nimport own_helper" + TELLTALE)
    text = texts.write(folder / "text.txt", texts.sentences(40))
    flags = texts.flags(train=text, cell="own:Leaky", cell_folder=folder / "code", **SETTINGS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEQJAX_CACHE", str(folder / "cache"))
        assert main(["train_lm", *flags, f"--workdir={folder / 'run'}"]) == 0
    return folder


@pytest.fixture(autouse=True)
def here(trained, tmp_path, monkeypatch, table_file):
    """A folder with a copy of the run, for the same user in a new process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEQJAX_CACHE", str(trained / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    shutil.copytree(trained / "run", "run")
    shutil.copy(trained / "text.txt", ".")
    shutil.copy(table_file, "rows.csv")
    texts.write(tmp_path / "mine.cfg", "--flagfile=run/flags.cfg")
    code = (trained / "code/own.py").read_text()
    (trained / "code/own.py.ran").unlink(missing_ok=True)
    forget()
    yield tmp_path
    texts.write(trained / "code/own.py", code)
    forget()


def point_the_run_at(folder, trained):
    for name in ("run/run.json", "run/flags.cfg"):
        texts.write(Path(name), Path(name).read_text().replace(str(trained / "code"), str(folder)))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("case", ["another user", "another file of that name"])
def test_a_strangers_code_is_not_run(cli, trained, here, monkeypatch, use, case):
    if case == "another user":
        monkeypatch.setenv("SEQJAX_CACHE", str(here / "cache"))
    else:
        texts.write(here / "run/own.py", CODE + TELLTALE)
        point_the_run_at(here / "run", trained)
    status, _, log = cli(*USES[use].split())
    assert status == 2 and "--trust_code" in log, log
    assert not [*trained.rglob("*.ran"), *here.rglob("*.ran")]


@pytest.mark.slow
def test_only_the_user_can_give_trust(cli, trained, here, monkeypatch):
    monkeypatch.setenv("SEQJAX_CACHE", str(here / "cache"))
    assert cli("report", "run")[0] == 0
    assert cli("train_lm", "--train=text.txt", "--workdir=run")[0] == 2
    texts.write(here / "run/trusting.cfg", "--flagfile=run/flags.cfg\n--trust_code")
    assert cli("train_lm", "--flagfile=run/trusting.cfg")[0] == 2
    assert cli(*USES["generate"].split(), "--trust_code=false")[0] == 2
    with pytest.raises(UsageError, match="trust_code=True"):
        seqjax.load("run")
    assert not [*trained.rglob("*.ran")]

    assert cli(*USES["generate"].split(), "--trust_code")[0] == 0
    assert cli(*USES["generate"].split())[0] == 2
    named = "--cell=own:Leaky", f"--cell_folder={trained / 'code'}"
    assert "finished already" in cli(*USES["flagfile"].split(), *named)[2]
    assert seqjax.load("run", trust_code=True)[0].trained.config.cell == "own:Leaky"
    forget()
    assert cli(*USES["generate"].split())[0] == 0


def test_a_class_of_the_running_script_needs_no_trust(here, monkeypatch):
    record = here / "run/run.json"
    texts.write(record, record.read_text().replace("own:Leaky", "__main__:Leaky"))
    monkeypatch.setattr(sys.modules["__main__"], "Leaky", own_cells.Leaky, raising=False)
    assert type(seqjax.load("run")[0].trained.config.make_cell()) is own_cells.Leaky


@pytest.mark.parametrize("use", ["generate", "flagfile"])
def test_trusted_code_gets_no_module_from_the_run(cli, trained, here, use):
    (here / "run/own.py").symlink_to(trained / "code/own.py")
    for folder in (here, here / "run"):
        texts.write(folder / "own_helper.py", TELLTALE)
    point_the_run_at(here / "run", trained)
    assert cli(*USES[use].split())[0] == 0
    assert [*trained.rglob("*.ran")] and not [*here.rglob("*.ran")]


@pytest.mark.parametrize("use", ["generate", "evaluate", "init_from", "transfer", "flagfile"])
def test_edited_code_is_refused(cli, trained, here, use):
    texts.write(trained / "code/own.py", CODE.replace("jnp.tanh", "jnp.sin"))
    before, (status, _, log) = texts.snapshot(here / "run"), cli(*USES[use].split(), "--trust_code")
    assert status == 2 and "has changed since" in log, log
    assert texts.snapshot(here / "run") == before


@pytest.mark.slow
def test_a_comment_and_other_rounding_pass(cli, trained, here):
    code = CODE.replace("jnp.tanh(", "(lambda x: 2 * jax.nn.sigmoid(2 * x) - 1)(")
    texts.write(trained / "code/own.py", f"# A comment.\n{code}")
    status, output, _ = cli(*USES["flagfile"].split(), "--steps=2")
    assert status == 0 and json.loads(output)["valid"]


@dataclasses.dataclass(frozen=True)
class Gated(seqjax.Cell):
    """Its `init` gives zeros, at which no edit shows."""

    hidden_size: int
    edit: str = ""

    def init(self, key, input_size):
        size = self.hidden_size
        return jnp.zeros((input_size, size)), jnp.zeros((size, size)), jnp.zeros(size), jnp.ones(size)

    def initial_carry(self, params, batch_shape=()):
        start = jnp.tanh(params[2]) if self.edit == "start" else params[2]
        return jnp.broadcast_to(start, (*batch_shape, self.hidden_size))

    def project(self, params, x):
        return (jnp.clip(x, -5, 5) if self.edit == "clip" else x) @ params[0]

    def step(self, params, carry, projected):
        matrix, leak = (
            params[1].T if self.edit == "transpose" else params[1],
            0.5 + 0.005 * (self.edit == "leak"),
        )
        h = leak * carry + jnp.sqrt(params[3]) * jnp.tanh(projected + carry @ matrix)
        return h, h[..., ::-1] if self.edit == "order" else h


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["start", "clip", "transpose", "leak", "order"])
def test_small_edits_show(edit):
    assert not agree(cell_outputs(Gated(64), False), cell_outputs(Gated(64, edit), False))


@dataclasses.dataclass(frozen=True)
class Delayed(Gated):
    """Has a skip connection from 200 steps back."""

    def initial_carry(self, params, batch_shape=()):
        return jnp.zeros((*batch_shape, 200, self.hidden_size))

    def step(self, params, carry, projected):
        h = jnp.tanh(projected + (1.1 if self.edit else 1) * carry[..., 0, :] @ params[1])
        return jnp.concatenate([carry[..., 1:, :], h[..., None, :]], -2), h


@pytest.mark.slow
def test_an_edit_that_acts_after_a_long_delay_shows():
    assert not agree(cell_outputs(Delayed(8), False), cell_outputs(Delayed(8, "skip"), False))


@pytest.mark.parametrize("cell", [Gated(64), own_cells.Leaky(5), own_cells.Rotating(5)], ids=repr)
@pytest.mark.slow
def test_the_outputs_do_not_depend_on_how_jax_is_set_up(cell):
    stored = json.loads(json.dumps(cell_outputs(cell, False), allow_nan=False))
    assert len(stored) == 6 and any(row[0] for rows in stored.values() for row in rows)
    with jax.enable_x64(), jax.default_prng_impl("rbg"), jax.default_matmul_precision("bfloat16"):
        assert agree(stored, cell_outputs(cell, False))
