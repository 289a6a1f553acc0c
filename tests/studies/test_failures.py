"""Trials that raise or are killed, and a sweep's files that are damaged."""

import errno
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from seqjax.errors import Interrupted, UsageError
from seqjax.studies import Range, SweepConfig, sweep, trials, worker
from tests.studies.test_sweeps import Killed, read

SIZES = "train_memory", {}, {"hidden_size": [2, 3, 4, 5, 9, 6]}, None


def raising(error, *sizes):
    def first(config, count):
        if config.hidden_size in sizes:
            raise error

    return first


@pytest.mark.parametrize(
    "error", [KeyError("a"), SystemExit(1), OSError("a"), UsageError("a"), MemoryError()]
)
@pytest.mark.slow
def test_trials_that_raise_are_recorded_at_every_start(trained, tmp_path, error):
    trials.train.first = raising(error, 2, 3, 4, 9)
    for _ in range(2):
        result = sweep(*SIZES, tmp_path)
        assert result["trials"] == {"failed": 4, "finished": 2} and result["best"]["trial"] == 6
    assert all(entry["message"] for entry in read(tmp_path / "trials.json")[:3])
    trials.train.first = raising(error)
    assert sweep(*SIZES, tmp_path)["best"]["settings"] == {"hidden_size": 9}


def test_a_full_disk_or_a_signal_fails_no_trial(trained, tmp_path):
    trials.train.first = raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 9)
    with pytest.raises(OSError, match="No space"):
        sweep(*SIZES, tmp_path)
    trials.train.first = lambda config, count: signal.raise_signal(signal.SIGTERM)
    for _ in range(5):
        with pytest.raises(Interrupted, match="Stopped in trial 5"):
            sweep(*SIZES, tmp_path)
    trials.train.first = raising(None)
    assert sweep(*SIZES, tmp_path)["best"]["settings"] == {"hidden_size": 9}


@pytest.mark.parametrize("is_the_last_moment", [False, True])
def test_a_signal_during_garbage_collection_is_heeded(trained, tmp_path, is_the_last_moment):
    def signal_once(phase, info):
        gc.callbacks.remove(signal_once)
        signal.raise_signal(signal.SIGTERM)

    def first(config, count):
        gc.callbacks.append(signal_once)
        gc.collect(0)
        if is_the_last_moment:
            raise ValueError
        for _ in range(3000):
            time.sleep(0.01)
        pytest.fail("the signal was lost")

    trials.train.first = first
    with pytest.raises(Interrupted, match="Stopped in trial 1"):
        sweep(*SIZES, tmp_path)


def test_a_signal_that_becomes_another_exception_is_heeded(trained, tmp_path):
    def first(config, count):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:  # As Python 3.11 does around `__set_name__`.
            raise RuntimeError from error

    trials.train.first = first
    with pytest.raises(Interrupted, match="Stopped in trial 1"):
        sweep(*SIZES, tmp_path)
    trials.train.first = raising(None)
    assert sweep(*SIZES, tmp_path)["trials"] == {"finished": 6}


@pytest.mark.slow
def test_a_trial_that_is_killed_is_recorded_and_the_rest_go_on(tmp_path, cli, monkeypatch):
    (tmp_path / "greedy.py").write_text(
        "import os, signal, seqjax\n"
        "class Cell(seqjax.Elman):\n"
        "    def init(self, key, input_size):\n"
        "        if self.hidden_size == 3:\n"
        "            os.kill(os.getpid(), signal.SIGKILL)\n"
        "        return super().init(key, input_size)\n"
    )
    monkeypatch.chdir(tmp_path)
    flags = ["--cell=greedy:Cell", "--length=2", "--steps=1", "--vary_hidden_size=3,2", "--workdir=sweep"]
    arguments = ["sweep", "train_memory", *flags]
    assert subprocess.run([sys.executable, "-m", "seqjax", *arguments]).returncode == -signal.SIGKILL
    for _ in range(2):
        status, output, log = cli(*arguments)
        assert status == 0 and json.loads(output)["trials"] == {"failed": 1, "finished": 1}, log
    assert "killed by signal 9" in read(tmp_path / "sweep/trials.json")[0]["message"]
    assert f"--cell_folder={tmp_path}\n" in (tmp_path / "sweep/best.cfg").read_text()


@pytest.mark.parametrize("gets_further", [False, True])
def test_kills_of_the_whole_job_fail_only_a_trial_that_gets_no_further(
    trained, tmp_path, monkeypatch, gets_further
):
    folder, left = tmp_path / "sweep", tmp_path / "left"

    def die(config, count):
        if config.hidden_size == 9:
            (run := folder / "trial-005-seed-0").mkdir(exist_ok=True)
            (run / "metrics.jsonl").write_text(json.dumps({"step": count if gets_further else 0}))
            shutil.copytree(folder, left)  # What a kill leaves, since it gives no time to tidy up.
            raise Killed

    monkeypatch.setattr(worker, "run_in_subprocess", lambda trials, entry: trials.run(entry) and None)
    trials.train.first = die
    for _ in range(6 if gets_further else 3):
        with pytest.raises(Killed):
            sweep(*SIZES, folder)
        shutil.rmtree(folder)
        left.rename(folder)
    if not gets_further:
        assert sweep(*SIZES, folder)["trials"] == {"finished": 5, "failed": 1}
    trials.train.first = raising(None)
    assert sweep(*SIZES, folder)["trials"] == {"finished": 6}


DAMAGE = {
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
    "garbage": lambda path: path.write_bytes(b'\xff\0{"a"\n3\n' + path.read_bytes()),
    "foreign": lambda path: path.write_text('[{"number": 1}]\n'),
}
SEARCH = "train_memory", {}, {"learning_rate": Range(1e-4, 1, log=True)}, SweepConfig(trials=9)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.slow
def test_either_file_of_trials_replaces_the_other(trained, tmp_path, damage):
    # Two workers, whose draws no single one would repeat.
    trials.train.first = lambda config, count: count == 2 and sweep(*SEARCH, tmp_path)
    result, entries = sweep(*SEARCH, tmp_path), read(tmp_path / "trials.json")
    for name in ("journal.log", "trials.json"):
        damage(tmp_path / name)
        assert sweep(*SEARCH, tmp_path) == result
        assert read(tmp_path / "trials.json") == entries and len(trained) == 9
    for name in ("journal.log", "trials.json"):
        damage(tmp_path / name)
    with pytest.raises(UsageError, match=r"trials\.json and .*journal\.log are both"):
        sweep(*SEARCH, tmp_path)
    assert read(tmp_path / "result.json") == result


def test_a_journal_that_is_damaged_under_a_worker_changes_nothing(trained, tmp_path):
    whole = sweep(*SEARCH, tmp_path / "whole")
    trials.train.first = lambda config, count: DAMAGE["halved"](tmp_path / "cut/journal.log")
    assert sweep(*SEARCH, tmp_path / "cut") == whole


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_losers_files_may_go_and_the_winners_are_named(trained, tmp_path, damage):
    result = sweep(*SIZES, tmp_path)
    shutil.rmtree(tmp_path / "trial-001-seed-0")
    damage(tmp_path / "trial-002-seed-0/result.json")
    assert sweep(*SIZES, tmp_path) == result
    damage(tmp_path / "trial-005-seed-0/result.json")
    with pytest.raises(UsageError, match=r"trial 5 may be the best.*trial-005-seed-0/result\.json"):
        sweep(*SIZES, tmp_path)


@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/6"])
def test_a_winner_needs_its_weights(trained, tmp_path, lost):
    result = sweep(*SIZES, tmp_path)
    shutil.rmtree(tmp_path / "trial-001-seed-0" / lost)
    assert sweep(*SIZES, tmp_path) == result
    (tmp_path / "trial-005-seed-0/checkpoints/0").mkdir()
    shutil.rmtree(tmp_path / "trial-005-seed-0" / lost)
    with pytest.raises(UsageError, match=f"trial 5 may be the best.*trial-005-seed-0/{lost}.* missing"):
        sweep(*SIZES, tmp_path)


def test_a_lost_definition_is_named(trained, tmp_path):
    sweep(*SIZES, tmp_path)
    (tmp_path / "sweep.json").unlink()
    with pytest.raises(UsageError, match=r"sweep\.json is missing"):
        sweep(*SIZES, tmp_path)


def test_a_stored_trial_cannot_bring_settings_of_its_own(trained, tmp_path):
    sweep(*SIZES, tmp_path)
    entries = read(tmp_path / "trials.json")
    entries[1] = {"number": 2, "settings": {"hidden_size": 3, "cell": "a:B"}, "outcome": "unfinished"}
    (tmp_path / "trials.json").write_text(json.dumps(entries))
    with pytest.raises(UsageError, match=r"trials\.json is damaged: trial 2"):
        sweep(*SIZES, tmp_path)
