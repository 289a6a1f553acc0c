"""Locks that hold across the machines that share a file system."""

import errno
import functools
import logging
import tempfile
import time
from pathlib import Path
from typing import Any, Self

LEASE_SECONDS, HEARTBEAT_SECONDS = 60.0, 2.0

_POLL_SECONDS = 0.05
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_log = logging.getLogger(__name__)


class LockLost(OSError):
    """This process was silent for so long that another may have taken its place."""


class Lock:
    """`flock`, and a lease. Its holder may take it again.

    `flock` ends with its process, but on GPFS, or Lustre with localflock, it reaches only its own machine.
    The lease is a file that is created exclusively, and touched while it is held. It ends when its process is
    seen to be gone, or has not touched it for `LEASE_SECONDS`.
    """

    def __init__(self, path: Path) -> None:
        import filelock

        self._folder, self._marker = path.parent, path.with_suffix(".lease.lock")
        self._flock: Any = filelock.FileLock(path, fallback_to_soft=False)
        self._lease = filelock.SoftFileLease(
            self._marker, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS
        )

    def __enter__(self) -> Self:
        while not self.take(patient=True):
            time.sleep(_POLL_SECONDS)
        return self

    def __exit__(self, *details: object) -> None:
        self.release()

    def take(self, patient: bool = False) -> bool:
        """Whether it was free. If `patient`, this waits for a holder elsewhere to show that it is alive."""
        try:
            if self._flock and not _try(self._flock):
                return False
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            self._flock = None
        taken = False
        try:
            return (taken := self._take_lease(patient))
        finally:
            if self._flock and not taken:
                self._flock.release()

    def release(self) -> None:
        try:
            self._lease.release()
        finally:
            if self._flock:
                self._flock.release()

    def check(self) -> None:
        """Before each write. A process that was suspended, or cut off, may have lost its lease."""
        if not self._lease.is_locked:
            return
        owner = self._lease.owner
        if self._lease.compromise or (owner.token != self._lease.token if owner else not self._heartbeat()):
            raise LockLost(
                f"this process has lost its lock on {self._folder}, and another may be writing there. "
                "If none is, the same command resumes"
            )

    def _take_lease(self, patient: bool) -> bool:
        first, announce_at = self._heartbeat(), time.monotonic() + 3 * HEARTBEAT_SECONDS
        # An attempt that finds an ended lease may only remove it.
        while not (_try(self._lease) or _try(self._lease)):
            # Its holder would have `flock` too. So it has ended, or this folder is a copy of its own.
            if self._flock and (owner := self._lease.owner) and owner.hostname == _this_machine():
                self._marker.unlink(missing_ok=True)
                continue
            if not patient or self._heartbeat() not in (first, None):
                return False
            if time.monotonic() > announce_at:
                _log.info("Waiting up to %d seconds for the last holder of %s.", LEASE_SECONDS, self._marker)
                announce_at = float("inf")
            time.sleep(_POLL_SECONDS)
        return True

    def _heartbeat(self) -> int | None:
        try:
            with self._marker.open("rb"):  # Opening has NFS ask its server.
                return self._marker.stat().st_mtime_ns
        except FileNotFoundError:
            return None


@functools.cache
def _this_machine() -> str:
    """As a lease names it, which tells containers apart."""
    import filelock

    with tempfile.TemporaryDirectory() as folder, filelock.SoftFileLease(Path(folder, "own")) as lease:
        assert lease.owner
        return lease.owner.hostname


def _try(lock: Any) -> bool:
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        return False
    return True
