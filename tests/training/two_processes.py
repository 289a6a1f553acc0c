"""`python -m tests.training.two_processes FOLDER ADDRESS ID`: runs in which one process fails, and not."""

import json
import random
import sys
from pathlib import Path
from unittest import mock

from seqjax.tasks.memory import Task
from seqjax.training import reporting
from seqjax.training.collectives import all_gather, rank
from seqjax.training.distributed import ProcessConfig, init_distributed
from tests.training.small import train


class Unpicklable(Exception):
    def __init__(self, message, needed):
        super().__init__(message)


def outcome(workdir, process, owner, name, error):
    def fail(self=None, params=None, inputs=None, *rest):
        raise error

    planted = fail if rank() == process else getattr(owner, name)
    try:
        with mock.patch.object(owner, name, planted):
            train(workdir, on_log=Hooks.on_log)
    except (Exception, SystemExit) as raised:
        return f"{type(raised).__name__}: {raised}"


class Hooks:
    on_log = None


def long_message(sender):
    return random.Random(sender).randbytes([70_000, 5_000_000][sender])


def main(folder, address, process_id):
    faults = {
        "validation in 0": (0, Task, "validate", KeyError("planted")),
        "validation in 1": (1, Task, "validate", Unpicklable("planted", 1)),
        "a batch of 1": (1, Task, "predict", KeyError("planted")),
        "on_log": (0, Hooks, "on_log", SystemExit("planted")),
        "opening the log": (0, reporting, "MetricsLog", KeyError("planted")),
        "the curves": (0, reporting, "draw_curves", KeyError("planted")),
        "scoring": (0, Task, "score", KeyError("planted")),
    }
    with init_distributed(ProcessConfig(coordinator=address, num_processes=2, process_id=int(process_id))):
        found = {name: outcome(Path(folder, name), *fault) for name, fault in faults.items()}
        found["no fault"] = outcome(Path(folder, "whole"), None, Hooks, "on_log", None)
        assert all_gather(long_message(rank())) == [long_message(0), long_message(1)]
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
