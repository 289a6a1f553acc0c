"""What every command shares: help, logging to standard error, and errors as messages."""

import contextlib
import functools
import inspect
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from seqjax.errors import Diverged, Interrupted, UsageError, is_out_of_memory
from seqjax.experiments import allocator, compilation_cache, flags, log_filters, trusting
from seqjax.models import imports, trust
from seqjax.training.devices import request_determinism


def command(name: str, tuned: bool = True) -> Callable[[Callable[..., None]], Callable[[Sequence[str]], int]]:
    """Makes `main(arguments) -> exit status` of a function whose parameters are annotated `Settings`.

    If `tuned`, the process keeps freed memory and caches compiled programs.
    """

    def decorate(function: Callable[..., None]) -> Callable[[Sequence[str]], int]:
        groups = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

        def call(arguments: Sequence[str]) -> None:
            values = trusting.given(arguments, [item for group in groups for item in group.declarations()])
            configure_jax(values)
            function(*(group.from_flags(values) for group in groups))

        @functools.wraps(function)
        def main(arguments: Sequence[str]) -> int:
            if asks_for_help(arguments):
                usage = f"usage: seqjax {name} [--flag=value ...]"
                print(usage, inspect.getdoc(function), flags.describe([*groups, trusting.Trust]), sep="\n\n")
                return 0
            return run(arguments, call, tuned)

        return main

    return decorate


def asks_for_help(arguments: Sequence[str]) -> bool:
    return not {"--help", "-h", "--helpfull", "--helpshort"}.isdisjoint(arguments)


def configure_jax(values: Mapping[str, Any]) -> None:
    """What must be set before JAX starts."""
    # JAX would otherwise open every accelerator that it finds, and take most of its memory.
    if values.get("platform") == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if values.get("deterministic"):
        request_determinism()
    # Where JAX sees no GPU, its CUDA plugin would print a traceback about a missing library.
    if not any(Path(device).exists() for device in ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")):
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def run(arguments: Sequence[str], action: Callable[[Sequence[str]], None], tuned: bool = True) -> int:
    """Runs a command's work, and returns its exit status. `action` gets all arguments but --trust_code."""

    def work() -> None:
        trust_code, rest = trusting.take_flag(arguments)
        if tuned:
            allocator.keep_freed_memory()
        cache = compilation_cache.enabled() if tuned else contextlib.nullcontext()
        with cache, imports.one_command(), trust.trusting(trust_code):
            action(rest)

    log_filters.install()
    try:
        with _logging_to_stderr():
            status = _exit_status(work)
    except (Exception, SystemExit):
        if not jax.distributed.is_initialized():
            raise
        traceback.print_exc()
        status = 1
    if status and jax.distributed.is_initialized():
        os._exit(status)  # At an orderly exit, JAX would wait for processes that wait for this one.
    return status


def _exit_status(action: Callable[[], None]) -> int:
    try:
        action()
        sys.stdout.flush()
        return 0
    except UsageError as error:
        message, status = f"error: {error}", 2
    except Interrupted as error:
        message, status = str(error), 128 + error.signal_number
    except KeyboardInterrupt:
        message, status = "Interrupted.", 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Diverged, OSError) as error:
        message, status = f"error: {error}", 1
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        message, status = f"error: out of memory; use a smaller batch, length or model ({error})", 1
    print(message, file=sys.stderr, flush=True)
    return status


class _StandardError(logging.Handler):
    """Looks the stream up for each line, since a progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A closed log is no reason to stop training.
            print(self.format(record), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("seqjax"), _StandardError()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
