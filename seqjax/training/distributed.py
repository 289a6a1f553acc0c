"""Starting and ending a run of several processes. Process 0 owns the run directory."""

import contextlib
import dataclasses
import ipaddress
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

import jax

from seqjax.errors import Diverged, Interrupted, UsageError, is_out_of_memory
from seqjax.settings import Section, Settings, setting
from seqjax.training.collectives import all_gather, is_known_to_all
from seqjax.training.schedulers import own_gpus

_log = logging.getLogger(__name__)

_ADDRESS = re.compile(r"(?P<host>\S+):(?P<port>\d{1,5})")
_SECONDS_TO_JOIN = 300


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessConfig(Settings):
    coordinator: str | None = setting(
        None,
        "Distributed training: the host:port of process 0. auto lets JAX detect this, --num_processes and "
        "--process_id, as on a TPU pod or under srun.",
        section=Section.PROCESSES,
    )
    num_processes: int = setting(
        1, "World size: processes in the run, usually one for each machine.", at_least=1
    )
    process_id: int | None = setting(None, "This process's rank, from 0.", at_least=0)
    process_timeout: int = setting(
        60,
        "Heartbeat timeout: a process that is silent for this many seconds counts as dead, and the others "
        "stop.",
        at_least=5,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coordinator is None:
            if self.num_processes > 1 or self.process_id:
                raise UsageError("several processes need --coordinator=HOST:PORT, the address of process 0")
        elif self.coordinator != "auto":
            if not (address := _ADDRESS.fullmatch(self.coordinator)) or not 0 < int(address["port"]) < 2**16:
                raise UsageError(f"--coordinator={self.coordinator}: expected HOST:PORT or auto")
            if self.process_id is None or self.process_id >= self.num_processes:
                raise UsageError(
                    f"--coordinator with --num_processes={self.num_processes} "
                    f"needs a --process_id from 0 to {self.num_processes - 1}"
                )


@contextlib.contextmanager
def init_distributed(config: ProcessConfig) -> Iterator[None]:
    """Connects to the other processes, if any. After an error of this one alone, it stays connected."""
    if config.coordinator is None:
        yield
        return
    _connect(config)
    try:
        # The first collective gives the others 30 seconds to arrive, and reading data may take longer.
        all_gather(None)
        yield
    except (Exception, Interrupted, SystemExit) as error:
        if isinstance(error, Interrupted | Diverged) or is_known_to_all(error):
            jax.distributed.shutdown()
        elif re.search("gloo|nccl|coordination|unavailable", str(error), re.I) and not is_out_of_memory(
            error
        ):
            cause = str(error).partition("\n")[0][:200]
            raise ConnectionError(
                f"another process of the run is lost ({cause}). Start them all again to resume"
            ) from error
        raise
    jax.distributed.shutdown()


def _connect(config: ProcessConfig) -> None:
    # The training loop answers SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    options: dict[str, Any] = (
        {"local_device_ids": own_gpus(os.environ)} if config.coordinator == "auto" else {}
    )
    if address := _ADDRESS.fullmatch(str(config.coordinator)):
        _log.info("Waiting up to %d seconds for all %d processes.", _SECONDS_TO_JOIN, config.num_processes)
        options = {
            "coordinator_address": config.coordinator,
            "num_processes": config.num_processes,
            "process_id": config.process_id,
            "cluster_detection_method": "deactivate",
            # JAX would listen on every interface.
            "coordinator_bind_address": config.coordinator if _is_loopback(address["host"]) else None,
        }
    try:
        jax.distributed.initialize(
            initialization_timeout=_SECONDS_TO_JOIN,
            heartbeat_timeout_seconds=config.process_timeout,
            shutdown_timeout_seconds=config.process_timeout,
            **options,
        )
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"--coordinator={config.coordinator}: {error}") from error


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"
