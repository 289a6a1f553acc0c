"""Running the benchmark: build the runners, check that they agree, and time them."""

import dataclasses
import functools
import logging
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from seqjax.benchmark import compiling, timing, with_cudnn, with_flax, with_seqjax, with_torch
from seqjax.benchmark.cases import Case
from seqjax.benchmark.config import PEERS, Config
from seqjax.benchmark.runner import Runner, Unavailable, describe_failure
from seqjax.cells.precision import mixed_precision
from seqjax.errors import is_out_of_memory
from seqjax.memory import check_fits
from seqjax.models.cell_checks import check_takes_and_gives_arrays
from seqjax.training.devices import describe_machine, on_device

_log = logging.getLogger(__name__)

# Of the norm of the difference, relative to the norm of the scan's result.
_FLOAT32_TOLERANCE = 2e-3
_ROUNDED_TOLERANCE = 0.1
_SHORT_STEPS = 16


def run(config: Config) -> dict[str, Any]:
    """Times every case, and returns what the JSON file holds."""
    if config.compile_for:
        return compiling.run(config)
    cases, rows = config.cases(), []
    with on_device(config) as device:
        for case in cases:
            check_takes_and_gives_arrays(case.cell)
            check_fits(case.min_bytes(), f"--shapes={case.shape}", "that or --num_layers", device)
        peak = timing.matmul_flops_per_second(device.platform, config.dtype)
        for number, case in enumerate(cases, 1):
            _log.info("%d/%d  %s, %s, %s", number, len(cases), case.label, case.kind, case.shape)
            with mixed_precision(case.dtype):
                rows += _measure(case, config, device, peak)
        machine = describe_machine([device])
    if torch := sys.modules.get("torch"):
        machine["versions"]["torch"] = torch.__version__
    return {
        **machine,
        "settings": config.with_preset().as_dict(),
        "matmul_peak_gflops": peak / 1e9,
        "rows": rows,
        "summary": _summarise(rows),
    }


def _measure(case: Case, config: Config, device: Any, peak: float) -> list[dict[str, Any]]:
    builders = _builders(case, config, device)
    exact = case.dtype == "float32" and (device.platform == "cpu" or config.matmul_precision == "highest")
    runners, notes, definitions = {}, {}, {}
    for name, (variant, build) in builders.items():
        try:
            runner = build(variant)
            if variant not in definitions:
                definitions[variant] = (
                    runner if name == "scan" else with_seqjax.build(variant, "scan")
                ).results
            tolerance, drift = _FLOAT32_TOLERANCE if exact else _ROUNDED_TOLERANCE, None
            try:
                _check(runner, definitions[variant], tolerance)
            except Unavailable:
                # The standard cells get weights under which rounding errors fade. Others may be chaotic.
                if case.is_standard or case.shape.steps <= _SHORT_STEPS:
                    raise
                short = dataclasses.replace(variant, shape=variant.shape._replace(steps=_SHORT_STEPS))
                _check(build(short), with_seqjax.build(short, "scan").results, tolerance)
                drift = f"agrees with the scan over {_SHORT_STEPS} steps, and drifts from it over the whole"
            runners[name] = runner
            form = "timed with reset_after=true, the only form that it has" if variant != case else None
            notes[name] = "; ".join(filter(None, [form, drift, runner.note])) or None
        except Unavailable as error:
            notes[name] = str(error)
        except Exception as error:
            if not (is_out_of_memory(error) or name in PEERS):
                raise
            notes[name] = describe_failure(error)

    samples = timing.time_interleaved({name: entry.call for name, entry in runners.items()}, config.repeats)
    if config.profile:
        _trace(case, config.profile, {name: entry for name, entry in runners.items() if name not in PEERS})
    medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
    rows = []
    for name in sorted(builders, key=[*config.implementation, *PEERS].index):
        row: dict[str, Any] = {
            "cell": case.label,
            "pass": case.kind,
            "shape": str(case.shape),
            "method": name,
            "note": notes.get(name),
        }
        if name in runners:
            row |= _figures(case, runners[name], samples[name], peak)
            peers = [] if name in PEERS else [peer for peer in PEERS if peer in medians]
            row["speedup"] = {peer: medians[peer] / medians[name] for peer in peers}
        rows.append(row)
    return rows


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


def _figures(case: Case, runner: Runner, samples: list[float], peak: float) -> dict[str, Any]:
    low, median, high = map(float, np.percentile(samples, [25, 50, 75]))
    return {
        "implementation": runner.implementation,
        "seconds": median,
        "spread": (high - low) / median,
        "samples": samples,
        "tokens_per_second": case.real_tokens() / median,
        "gflops": case.flops() / median / 1e9,
        "share_of_peak": case.flops() / median / peak,
        "compile_seconds": runner.compile_seconds,
        "memory_bytes": runner.memory_bytes,
    }


def _trace(case: Case, directory: str, runners: dict[str, Runner]) -> None:
    """Apart from the timed calls, which tracing would slow."""
    with jax.profiler.trace(f"{directory}/{case.label.replace(' ', '-')}-{case.kind}-{case.shape}"):
        for name, runner in runners.items():
            with jax.profiler.TraceAnnotation(f"seqjax {name}"):
                runner.call()


def _summarise(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, ...], list[float]] = {}
    for row in rows:
        for peer, speedup in row.get("speedup", {}).items():
            groups.setdefault((row["cell"], row["pass"], row["method"], peer), []).append(speedup)
    return [
        dict(zip(("cell", "pass", "method", "peer"), key, strict=True))
        | {
            "geometric_mean": statistics.geometric_mean(speedups),
            "lowest": min(speedups),
            "shapes": len(speedups),
        }
        for key, speedups in groups.items()
    ]
