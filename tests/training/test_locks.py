"""Run directories and sweeps where `flock` reaches only its own machine, or none."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from seqjax.errors import UsageError
from seqjax.training import locks
from seqjax.training.locks import Lock, LockLost
from seqjax.training.run_directory import RunDirectory
from tests.texts import snapshot
from tests.training.small import train

LEASE = 1.0
ELSEWHERE = f"""
import fcntl, socket, sys
fcntl.flock = lambda *_: None
socket.gethostname = lambda: "node" + sys.argv[1]
from pathlib import Path
from seqjax.training import locks
locks.LEASE_SECONDS, locks.HEARTBEAT_SECONDS = {LEASE}, {LEASE / 20}
path = Path(sys.argv[2])
"""


@pytest.fixture
def elsewhere(monkeypatch):
    """Starts Python on a machine of another name, which `flock` does not reach."""
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", LEASE / 20)
    processes = []

    def start(path, code):
        command = [sys.executable, "-c", ELSEWHERE + code, str(len(processes)), path]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def holding(elsewhere, path):
    code = "with locks.Lock(path) as lock:\n print(flush=True); input()\n"
    code += " try: lock.check()\n except locks.LockLost: print('lost')"
    process = elsewhere(path, code)
    process.stdout.readline()
    return process


def test_a_run_on_another_machine_keeps_its_directory_until_it_dies(elsewhere, tmp_path):
    run, holder = RunDirectory(tmp_path), holding(elsewhere, tmp_path / ".seqjax.lock")
    with pytest.raises(UsageError, match="in use by another run"), run.claim():
        pass
    holder.kill()
    started = time.monotonic()
    with run.claim():
        assert time.monotonic() - started > LEASE * 0.9
    assert [path.name for path in tmp_path.iterdir()] == [".seqjax.lock"]


@pytest.mark.slow
def test_a_holder_that_was_frozen_learns_that_it_has_lost(elsewhere, tmp_path):
    holder = holding(elsewhere, tmp_path / "a.lock")
    holder.send_signal(signal.SIGSTOP)
    with Lock(tmp_path / "a.lock") as lock:
        holder.send_signal(signal.SIGCONT)
        assert holder.communicate("\n")[0] == "lost\n"
        lock.check()


@pytest.mark.slow
def test_machines_take_turns(elsewhere, tmp_path):
    (count := tmp_path / "count").write_text("0")
    code = "lock = locks.Lock(path.with_suffix('.lock'))\nfor _ in range(40):\n with lock, lock:\n"
    code += "  n = int(path.read_text()); locks.time.sleep(0.002); path.write_text(str(n + 1))"
    assert [process.wait() for process in [elsewhere(count, code) for _ in range(3)]] == [0] * 3
    assert count.read_text() == "120"


def test_a_copy_of_a_busy_directory_is_free(tmp_path):
    with RunDirectory(tmp_path / "run").claim():
        lock = Lock(shutil.copytree(tmp_path / "run", tmp_path / "copy") / ".seqjax.lock")
        assert lock.take()
        lock.release()


def test_a_file_system_without_flock_has_the_lease(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with Lock(tmp_path / "a.lock"):
        assert not Lock(tmp_path / "a.lock").take()
    with Lock(tmp_path / "a.lock") as lock:
        lock.check()


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2], ids=["before a row", "before a checkpoint"])
def test_a_run_that_has_lost_its_directory_writes_nothing_more(tmp_path, step):
    def usurp(row):
        if row["step"] == step:
            (tmp_path / ".seqjax.lease.lock").unlink()
            before.update(snapshot(tmp_path))

    before = {}
    with pytest.raises(LockLost, match="the same command resumes"):
        train(tmp_path, usurp, log_every=1)
    assert {path: data for path, data in snapshot(tmp_path).items() if "tfevents" not in path.name} == {
        path: data for path, data in before.items() if "tfevents" not in path.name
    }
    assert train(tmp_path, log_every=1)["valid"]
