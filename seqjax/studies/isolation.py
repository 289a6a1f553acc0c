"""Running a trial in a process of its own, so that the worker outlives one that is killed."""

import dataclasses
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
from seqjax.tasks import task_named
from seqjax.training.signals import PREEMPTION
from seqjax.training.task import Task

_log = logging.getLogger(__name__)

_ASK_TO_STOP = (signal.SIGINT, signal.SIGHUP, *PREEMPTION)
_STOPPED_BY_AN_ERROR = 3


def run_in_subprocess(trials: Trials, entry: Entry) -> str | None:
    """Says how the process was killed, if it was. The trial records any other outcome itself.

    It is left as it was if no other process can make its task, as with a notebook's.
    """
    plan = trials.plan
    try:
        # A class goes by its name, since pickle would look for a script's in the child's `__main__`.
        sent = pickle.dumps(dataclasses.replace(plan, task=Task) if isinstance(plan.task, type) else plan)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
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
            given = plan.command, plan.naming, sent, trials.store.folder, entry, trials.warnings
            pickle.dump(given, child.stdin)
            child.stdin.flush()
            for line in child.stdout:
                _log.warning("%s", text := line.decode(errors="replace").rstrip())
                trials.warnings.shown.add(text)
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
    command, naming, sent, folder, entry, warnings = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    logger = logging.getLogger("seqjax")
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    try:
        logger.setLevel(logging.ERROR)  # The worker has said what it imports.
        kind, plan = task_named(command, naming), pickle.loads(sent)
        logger.setLevel(logging.INFO)
        plan = dataclasses.replace(plan, task=kind) if plan.task is Task else plan
        Trials(plan, TrialStore(folder), warnings).run(entry)
    except KeyboardInterrupt:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    except Exception:
        return _STOPPED_BY_AN_ERROR  # The worker tries the trial itself, and meets any that lasts.
    return 0


def _end_with_the_worker() -> None:
    """The trial's lock is the worker's, so another may then take the trial over."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(_main())
