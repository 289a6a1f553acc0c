"""What a command does before its work: its imports, the compilation cache and the allocator."""

import os
import stat
import subprocess
import sys

import jax
import pytest

import seqjax
from seqjax.commands import TRAINING_COMMANDS
from seqjax.errors import UsageError
from seqjax.experiments import allocator, compilation_cache
from seqjax.kernels.fused import library
from seqjax.models.config import RecurrentConfig
from tests.training.small import flags


@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["--version"], 0), (["trian_lm"], 2)], ids=str)
def test_an_answer_that_needs_no_jax_does_not_import_it(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "seqjax", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and "seqjax" in imported and not {"jax", "numpy"} & imported


MISTAKES = {
    "--platform=tpu": "JAX finds no such device",
    "--implementation=associative": "has no method linear_form",
    "--implementation=fused --cell=tests.own_cells:Sorting": "which the kernel lacks",
    "--residual --num_layers=2 --hidden_size=4 --last_hidden_size=3": "--residual",
    "--workdir=unreadable/run": "cannot write there",
    "--workdir=.": "is not a run directory",
    "--init_from=absent": "absent holds no run",
    "--valid=absent": "absent: No such file",
    "--test=absent": "absent: No such file",
    "--encoding=klingon": "no such text encoding",
    "--learning_rate=0": "expected above 0",
    "": "unreadable",
}


@pytest.mark.parametrize(
    "command", [name for name in TRAINING_COMMANDS if name not in ("train", "train_memory")]
)
def test_a_mistake_in_a_flag_is_reported_before_the_data_is_read(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unreadable").write_bytes(b"\xff\0")
    for mistake, message in MISTAKES.items():
        status, _, log = cli(command, "--train=unreadable", *mistake.split())
        assert status == 2 and message in log and ("unreadable, line 1" in log) == (not mistake), mistake
    assert [path.name for path in tmp_path.iterdir()] == ["unreadable"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokenizer=bpe --vocab_size=5", "at least 256"),
        ("--cell=min_gru --weight_dropout=0.5", "--weight_dropout needs recurrent weights"),
        ("--workdir={other}", "made by train_classifier"),
    ],
)
def test_a_language_models_mistakes_come_first_too(cli, classifier_run, tmp_path, flags, message):
    (tmp_path / "unreadable").write_bytes(b"\xff\0")
    flags = flags.format(other=classifier_run).split()
    assert (
        message in cli("train_lm", f"--train={tmp_path}/unreadable", f"--workdir={tmp_path}/run", *flags)[2]
    )


def test_naming_an_implementation_checks_the_cell_unless_it_refuses_the_size(monkeypatch):
    """Only the data tells its input size, and a cell may refuse others."""
    config = RecurrentConfig(cell="gru", implementation="associative")
    with pytest.raises(UsageError, match="GRU has no method linear_form"):
        config.check_layers()
    monkeypatch.setattr(seqjax.GRU, "init", None)
    config.check_layers()


def test_a_mistyped_command_gets_a_suggestion(cli):
    assert "Did you mean train_lm?" in cli("trian_lm")[2]


@pytest.fixture
def updates(monkeypatch, tmp_path):
    """The changes that would be made to JAX's settings, for a user who has set up no cache."""
    monkeypatch.setenv("SEQJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", None)
    monkeypatch.setattr(jax.config, "update", (updates := {}).__setitem__)
    return updates


def test_each_processor_and_kernel_has_a_private_folder_of_limited_size(cli, updates, monkeypatch, tmp_path):
    def folder():
        cli("generate", "--workdir=absent")
        return updates["jax_compilation_cache_dir"]

    folders = [folder(), folder()]
    monkeypatch.setattr(library, "sources_sha256", lambda: "another kernel")
    folders.append(folder())
    monkeypatch.setattr(compilation_cache, "processor_fingerprint", lambda: "another processor")
    folders.append(folder())
    assert len(set(folders)) == 3 and updates["jax_compilation_cache_max_size"] > 0
    assert {*map(str, (tmp_path / "cache/compiled").iterdir())} == set(folders)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "cache").rglob("*")} == {0o700}


def test_a_cache_that_cannot_be_made_stops_no_command(cli, updates, tmp_path, finished_run):
    (tmp_path / "cache").write_text("a file")
    status, _, log = cli("report", finished_run)
    assert status == 0 and "No program is cached" in log and not updates


def test_the_benchmark_leaves_the_process_as_an_importer_has_it(cli, updates, monkeypatch):
    monkeypatch.setattr(allocator, "keep_freed_memory", lambda: updates.update(allocator=True))
    assert "expected TxBxH" in cli("benchmark", "--shapes=1")[2] and not updates
    cli("generate", "--workdir=absent")
    assert {"allocator", "jax_compilation_cache_dir"} <= updates.keys()


@pytest.mark.slow
def test_a_second_run_loads_its_step_and_a_damaged_cache_changes_no_result(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    environment |= {"SEQJAX_CACHE": str(tmp_path / "cache"), "JAX_LOG_COMPILES": "1"}

    def train(name):
        command = [sys.executable, "-m", "seqjax", "train_memory", *flags(workdir=tmp_path / name)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return done.stdout, "cache hit for 'jit_train_step'" in done.stderr, done.stderr

    result, loaded, _ = train("first")
    assert not loaded and train("second")[:2] == (result, True)
    for entry in tmp_path.glob("cache/compiled/*/*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    again, loaded, log = train("third")
    assert (again, loaded) == (result, False) and log.count("It is safe to delete") == 1
    assert "UserWarning" not in log
