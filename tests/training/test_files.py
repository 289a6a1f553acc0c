"""Odd paths, and files that are missing, damaged or just unreadable for now."""

import errno
import json
import os
import shutil

import numpy as np
import pytest

from seqjax.errors import UsageError
from seqjax.training import checkpoints
from seqjax.training.checkpoints import Checkpoints, Progress
from seqjax.training.step import TrainState
from tests import texts
from tests.training.small import Stop, stop_at, train

WEIGHTS = {"w": np.arange(3000, dtype=np.float32)}


def save_two(run):
    run.mkdir(parents=True)
    for step in (1, 2):
        Checkpoints(run).save(TrainState(WEIGHTS), Progress(step, best_step=step))
    return run


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def again(cli, run, text_file):
    return lambda: cli("train_lm", *texts.flags(train=text_file, workdir=run))


@pytest.mark.parametrize(
    "name",
    ["try[1]", "a\\b", "**", "a?", "{a,b}", "#1", "50%20", "a b ", "é日本", "a|b:c", "a\nb", "\udcff"],
    ids=ascii,
)
def test_any_path_holds_checkpoints(tmp_path, name):
    run = save_two(tmp_path / name / name)
    np.testing.assert_array_equal(Checkpoints(run).best(None)[1]["w"], WEIGHTS["w"])
    assert [*tmp_path.iterdir()] == [run.parent] and [*run.parent.iterdir()] == [run]


def test_a_run_opens_under_a_name_that_is_not_utf_8(run, cli):
    assert (
        cli("generate", f"--workdir={run.rename(run.with_name(os.fsdecode(b'caf' + bytes([0xE9]))))}")[0] == 0
    )


def test_a_changed_digit_does_not_choose_other_weights(tmp_path):
    path = save_two(tmp_path / "run") / "checkpoints/2/_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace('"best_step": 2', '"best_step": 1'))
    with pytest.raises(UsageError, match="_CHECKPOINT_METADATA does not match its checksum"):
        Checkpoints(tmp_path / "run").best(None)


@pytest.mark.slow
def test_a_run_resumes_in_an_odd_current_directory(tmp_path, monkeypatch):
    (odd := tmp_path / "a[1] \\é*?{}#%").mkdir()
    monkeypatch.chdir(odd)
    monkeypatch.setattr("tempfile.tempdir", str(odd))
    with pytest.raises(Stop):
        train("try[2]", stop_at(3))
    assert train("try[2]") == train(tmp_path / "plain")
    assert [path.name for path in odd.iterdir()] == ["try[2]"]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        PermissionError(errno.EACCES, "Permission denied"),
        OSError(errno.EMFILE, "Too many open files"),
        ValueError("RESOURCE_EXHAUSTED: out of memory"),
        RuntimeError("can't start new thread"),
        KeyError("a library's own"),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("has_list", [True, False])
def test_a_failure_to_read_is_not_damage(tmp_path, monkeypatch, error, has_list):
    run, load = save_two(tmp_path / "run"), checkpoints.orbax.load_checkpointables
    if not has_list:
        (run / "checkpoints/2/checksums.json").unlink()

    def fail_on_the_newest(path, parts):
        if path.name == "2":
            raise error
        return load(path, parts)

    monkeypatch.setattr(checkpoints.orbax, "load_checkpointables", fail_on_the_newest)
    with pytest.raises((OSError, MemoryError, KeyboardInterrupt)):
        Checkpoints(run).newest_is_damaged()


@pytest.mark.slow
@pytest.mark.parametrize("has_list", [True, False])
def test_harm_to_any_file_is_found_or_harmless(tmp_path, has_list):
    whole = save_two(tmp_path / "whole")
    if not has_list:
        (whole / "checkpoints/2/checksums.json").unlink()
    files = [path.relative_to(whole) for path in (whole / "checkpoints/2").rglob("*") if path.is_file()]
    found = 0
    for number, (file, keep) in enumerate((file, keep) for file in files for keep in (None, 20)):
        path = (run := shutil.copytree(whole, tmp_path / str(number))) / file
        path.write_bytes(path.read_bytes()[:keep]) if keep else path.unlink()
        if Checkpoints(run).newest_is_damaged():
            found += 1
        else:
            np.testing.assert_array_equal(Checkpoints(run).best(None)[1]["w"], WEIGHTS["w"])
    assert found >= (10 if has_list else 9)  # Format 1 has no list, and its arrays are read without an index.


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def empty(path):
    path.write_text("{}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("checkpoints/12", remove),
        ("tokenizer.json", remove),
        ("tokenizer.json", empty),
        ("result.json", empty),
        ("result.json", lambda path: path.write_text(path.read_text()[:20])),
        ("flags.cfg", remove),
        ("curves.png", empty),
    ],
)
def test_a_finished_run_is_mended(run, finished_run, again, name, harm):
    harm(run / name)
    status, output, log = again()
    assert status == 0 and "finished already" not in log and "again" in log, log
    assert json.loads(output) == json.loads((finished_run / "result.json").read_text())
    assert texts.outcome(run) == texts.outcome(finished_run)
    assert (run / name).is_dir() or (run / name).read_bytes() == (finished_run / name).read_bytes()
    assert "finished already" in again()[2]


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("checkpoints", 2, "checkpoints are missing"),
        ("run.json", 2, "run.json is missing"),
        ("metrics.jsonl", 0, "metrics.jsonl is missing"),
    ],
)
def test_what_cannot_be_mended_is_named(run, again, name, status, message):
    remove(run / name)
    before, (found, _, log) = texts.snapshot(run), again()
    assert found == status and message in log and "finished already" not in log
    assert texts.snapshot(run) == before


def test_a_missing_best_checkpoint_is_named(tmp_path):
    run = save_two(tmp_path / "run")
    Checkpoints(run).save(TrainState(WEIGHTS), Progress(3, best_step=2))
    remove(run / "checkpoints/2")
    with pytest.raises(UsageError, match=r"checkpoints/2: it is missing.*restore it from a copy"):
        Checkpoints(run).newest_is_damaged()


@pytest.mark.parametrize("use", ["generate --workdir={run}", "train_lm --train={text} --init_from={run}"])
def test_no_other_weights_stand_in_for_those_of_the_result(cli, run, text_file, tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    remove(run / "checkpoints/12")
    status, _, log = cli(*use.format(run=run, text=text_file).split())
    assert status == 2 and "checkpoints/12: it is missing. To mend that, repeat the training" in log, log


def test_an_altered_tokeniser_is_not_used(cli, run):
    path = run / "tokenizer.json"
    path.write_text(path.read_text().replace('"t"', '"T"'))
    status, _, log = cli("generate", f"--workdir={run}")
    assert status == 2 and "tokenizer.json is damaged" in log


def test_a_link_in_a_run_leads_no_write_astray(run, again, tmp_path):
    (run / ".seqjax.partial").symlink_to(mine := texts.write(tmp_path / "mine.txt", "mine"))
    remove(run / "flags.cfg")
    assert again()[0] == 0 and mine.read_text() == "mine"
