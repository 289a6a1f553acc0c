"""What the training commands share."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from seqjax.settings import setting
from seqjax.strict_json import to_json
from seqjax.training.collectives import rank
from seqjax.training.distributed import ProcessConfig, init_distributed

_TENSORBOARD_EXTRAS = ("torch", "google.cloud.storage", "boto3", "comet_ml")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch(ProcessConfig):
    """Where a run happens, which is no part of what it is."""

    workdir: str | None = setting(None, "The run directory. Default: runs/<command>-<timestamp>.")


def launch_run(launch: Launch, train: Callable[..., dict[str, Any]], config: Any) -> None:
    with _output_to_the_log() if launch.coordinator else contextlib.nullcontext(), init_distributed(launch):
        if not (is_first := rank() == 0):
            logging.getLogger("seqjax").setLevel(logging.ERROR)
        _import_tensorboard_alone()
        result = train(config, launch.workdir)
    if is_first:
        sys.stdout.write(to_json(result))


def _import_tensorboard_alone() -> None:
    """tensorboardX imports these wherever they are installed, which takes seconds. A run needs none."""
    unwanted = [name for name in _TENSORBOARD_EXTRAS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unwanted))  # type: ignore[arg-type]
    try:
        import tensorboardX  # noqa: F401
    finally:
        for name in unwanted:
            del sys.modules[name]


@contextlib.contextmanager
def _output_to_the_log() -> Iterator[None]:
    """The library behind a CPU's collectives reports its connections on standard output."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)
