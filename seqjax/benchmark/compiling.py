"""The benchmark with `compile_for`: what each program costs on a GPU, as far as its compiler can tell."""

import dataclasses
import logging
import time
from typing import Any

import jax

from seqjax import plan
from seqjax.benchmark import launches, offline, with_flax, with_seqjax
from seqjax.benchmark.cases import Case
from seqjax.benchmark.config import Config
from seqjax.benchmark.runner import Program, describe_failure
from seqjax.benchmark.setups import describe_setup
from seqjax.cells.precision import mixed_precision
from seqjax.memory import check_fits
from seqjax.models.cell_checks import check_takes_and_gives_arrays
from seqjax.training.devices import on_device

_log = logging.getLogger(__name__)


def run(config: Config) -> dict[str, Any]:
    """Compiles every case, and returns what the JSON file holds. The only peer is Flax."""
    target = str(config.compile_for)
    devices, cases, rows = offline.devices(target), config.cases(), []
    methods = [*config.implementation, *(peer for peer in config.peers if peer == "flax")]
    with on_device(dataclasses.replace(config, platform=None)):
        for case in cases:
            check_takes_and_gives_arrays(case.bare_cell)
            check_fits(case.weight_bytes(), f"--shapes={case.shape}", "that or --num_layers")
        offline.compile_for(jax.numpy.sin, 0.0, target=target)  # The compiler's start is no row's cost.
        for number, case in enumerate(cases, 1):
            _log.info("%d/%d  %s", number, len(cases), ", ".join(case.names.values()))
            with mixed_precision(case.dtype):
                rows += [case.names | {"method": method} | _row(case, method, target) for method in methods]
    return {
        **describe_setup(devices, [case.bare_cell for case in cases]),
        "settings": config.with_preset().as_dict(),
        "rows": rows,
        "summary": [],
    }


def _row(case: Case, method: str, target: str) -> dict[str, Any]:
    try:
        if method != "flax":
            return _figures(case, with_seqjax.program(case, method), target)
        variant = case.as_peers_have_it()
        form = {"note": "with reset_after=true, the only form that it has"} if variant != case else {}
        return _figures(case, with_flax.program(variant), target) | form
    except Exception as error:
        return {"note": describe_failure(error, is_peer=method == "flax")}


def _figures(case: Case, program: Program, target: str) -> dict[str, Any]:
    jax.clear_caches()  # So that no compile time depends on what was compiled before.
    start = time.perf_counter()
    compiled: Any = offline.compile_for(program.function, *program.arguments, target=target)
    seconds, found = time.perf_counter() - start, launches.count(compiled.as_text())
    return {
        "note": None if found.is_exact else "a loop whose length depends on the data counts as one turn",
        "implementation": plan.describe(program.plans, on_an_accelerator=True) or None,
        "launches": found.total,
        "launches_per_step": found.total / case.shape.steps,
        "loop_launches_per_step": found.in_loops / case.shape.steps,
        "compile_seconds": seconds,
        "memory_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }
