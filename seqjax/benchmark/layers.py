"""A case's runners: one for each implementation and peer that agrees with the scan."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from seqjax.benchmark import with_cudnn, with_flax, with_seqjax, with_torch
from seqjax.benchmark.cases import Case
from seqjax.benchmark.config import PEERS, Config
from seqjax.benchmark.runner import Entry, Runner, Unavailable, describe_failure
from seqjax.cells.precision import mixed_precision

# Of the norm of the difference, relative to the norm of the scan's result.
_FLOAT32_TOLERANCE = 2e-3
_ROUNDED_TOLERANCE = 0.1
_SHORT_STEPS = 16


def entries(case: Case, config: Config, device: Any, peak: float) -> list[Entry]:
    builders = _builders(case, config, device)
    exact = case.dtype == "float32" and (device.platform == "cpu" or config.matmul_precision == "highest")
    with mixed_precision(case.dtype):
        runners, notes = _checked(case, builders, _FLOAT32_TOLERANCE if exact else _ROUNDED_TOLERANCE)
    flops = case.flops()
    work = {"tokens_per_second": case.real_tokens(), "gflops": flops / 1e9, "share_of_peak": flops / peak}
    return [
        Entry(case.names | {"method": name, "note": notes[name]}, runners.get(name), work)
        for name in sorted(builders, key=[*config.implementation, *PEERS].index)
    ]


def _checked(
    case: Case, builders: dict[str, tuple[Case, Callable[[Case], Runner]]], tolerance: float
) -> tuple[dict[str, Runner], dict[str, str | None]]:
    runners, notes, definitions = {}, {}, {}
    for name, (variant, build) in builders.items():
        try:
            runner = build(variant)
            drift = None
            try:
                if variant not in definitions:
                    scan = runner if name == "scan" else with_seqjax.build(variant, "scan")
                    definitions[variant] = scan.results
                _check(runner, definitions[variant], tolerance)
            except Unavailable:
                # The standard cells get weights under which rounding errors fade. Others may be chaotic,
                # or have a matrix state that the scan has no room to store for every step.
                if case.is_standard or case.shape.steps <= _SHORT_STEPS:
                    raise
                short = dataclasses.replace(variant, shape=variant.shape._replace(steps=_SHORT_STEPS))
                _check(build(short), with_seqjax.build(short, "scan").results, tolerance)
                whole = "drifts from it over" if variant in definitions else "the scan cannot run"
                drift = f"agrees with the scan over {_SHORT_STEPS} steps, and {whole} the whole"
            runners[name] = runner
            form = "timed with reset_after=true, the only form that it has" if variant != case else None
            has_no_cell = name not in (*PEERS, "auto") and not runner.implementation
            same = "it has no recurrent cell, so every implementation is the same" if has_no_cell else None
            notes[name] = "; ".join(filter(None, [form, drift, same, runner.note])) or None
        except Exception as error:
            notes[name] = describe_failure(error, is_peer=name in PEERS)
    return runners, notes


def _builders(case: Case, config: Config, device: Any) -> dict[str, tuple[Case, Callable[[Case], Runner]]]:
    peers: dict[str, Callable[[Case], Runner]] = {
        "flax": with_flax.build,
        "torch": lambda case: with_torch.build(case, device.platform, config.matmul_precision),
    }
    if "nvidia" in device.device_kind.lower() or "cuda" in device.client.platform_version.lower():
        peers["cudnn"] = lambda case: with_cudnn.build(case, config.matmul_precision)
    # The scan goes first, since the others are checked against it.
    ours = sorted(config.implementation, key=lambda name: name != "scan")
    return {
        **{name: (case, functools.partial(with_seqjax.build, implementation=name)) for name in ours},
        **{name: (case.as_peers_have_it(), peers[name]) for name in config.peers if name in peers},
    }


def _check(runner: Runner, expected: dict[str, np.ndarray], tolerance: float) -> None:
    for name, values in expected.items():
        difference, size = np.linalg.norm(runner.results[name] - values), np.linalg.norm(values)
        # An update is a small difference of two losses, and carries the rounding of both.
        rounding = 1e-6 * np.linalg.norm(expected.get("losses", 0))
        if not difference <= tolerance * size + rounding:
            raise Unavailable(
                f"not timed: its {name} differ from the scan's by {difference / size:.1e} of their norm"
            )
