"""Running a trial in a process of its own, so that the worker outlives one that is killed."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading

import jax

from seqjax.errors import Interrupted
from seqjax.studies.trial_store import Entry, TrialStore
from seqjax.studies.trials import Trials
from seqjax.training.signals import PREEMPTION

_log = logging.getLogger(__name__)

_ASK_TO_STOP = (signal.SIGINT, signal.SIGHUP, *PREEMPTION)
_STOPPED_BY_AN_ERROR = 3


def run_in_subprocess(trials: Trials, entry: Entry) -> str | None:
    """Says how the process was killed, if it was. The trial records any other outcome itself."""
    inherited = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if platforms := jax.config.values["jax_platforms"]:
        inherited["JAX_PLATFORMS"] = platforms
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | inherited,
    ) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump((trials.plan, trials.store.folder, entry), child.stdin)
            child.stdin.flush()
            for line in child.stdout:
                _log.info("%s", line.decode(errors="replace").rstrip())
        except BaseException:
            child.terminate()  # It saves its state first.
            child.stdout.read()
            raise
        status = child.wait()
    if -status in _ASK_TO_STOP:
        raise Interrupted("Interrupted.", -status)
    if status in (0, _STOPPED_BY_AN_ERROR):
        return None
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"


def _main() -> int:
    plan, folder, entry = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    logger = logging.getLogger("seqjax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        Trials(plan, TrialStore(folder)).run(entry)
    except KeyboardInterrupt:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    except Exception:
        return _STOPPED_BY_AN_ERROR  # It ends the whole sweep, and the worker will meet it too.
    return 0


def _end_with_the_worker() -> None:
    """The trial's lock is the worker's, so another may then take the trial over."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(_main())
