"""Running the benchmark: time each case's runners in turns, and work out their figures."""

import functools
import itertools
import logging
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from seqjax.benchmark import compiling, layers, timing
from seqjax.benchmark.cases import Case
from seqjax.benchmark.config import PEERS, Config
from seqjax.benchmark.runner import Entry
from seqjax.benchmark.setups import describe_setup
from seqjax.benchmark.with_run import RunModel, StoredRun
from seqjax.memory import check_fits
from seqjax.models.cell_checks import check_takes_and_gives_arrays
from seqjax.training.devices import on_device
from seqjax.training.task import Task

_log = logging.getLogger(__name__)

_Row = dict[str, Any]


def run(config: Config, *, task: Task | type[Task] | None = None, trust_code: bool = False) -> dict[str, Any]:
    """Times every case, and returns what the JSON file holds.

    `task` and `trust_code` open the run of `config.workdir`, as they do in `seqjax.load`.
    """
    if config.compile_for:
        return compiling.run(config)
    models: Sequence[RunModel] = []
    if config.workdir:
        with on_device(config):
            stored = StoredRun(config.workdir, task, trust_code)
            config = stored.with_defaults(config)
            models, cases = stored.subjects(config)
    else:
        config, cases = config.with_preset(), config.cases()
    with on_device(config) as device:
        for case in cases:
            check_takes_and_gives_arrays(case.bare_cell)
            check_fits(case.min_bytes(), f"--shapes={case.shape}", "that or --num_layers", device)
        peak = functools.cache(functools.partial(timing.matmul_flops_per_second, device.platform))

        def entries(subject: Case | RunModel) -> list[Entry]:
            if isinstance(subject, RunModel):
                return subject.entries(config.implementation)
            return layers.entries(subject, config, device, peak(subject.dtype))

        rows = _measure([*models, *cases], entries, config)
        return {
            **describe_setup(
                [device], [*(each.task for each in models), *(each.bare_cell for each in cases)]
            ),
            "settings": config.as_dict(),
            "matmul_peak_gflops": {case.dtype: peak(case.dtype) / 1e9 for case in cases},
            "rows": rows,
            "summary": _summarise(rows),
        }


def _measure(subjects: Sequence[Any], entries: Callable[[Any], list[Entry]], config: Config) -> list[_Row]:
    """The dtypes of a case are compared, so they take turns too."""
    by_case = itertools.groupby(subjects, lambda each: [each.names[n] for n in ("cell", "pass", "shape")])
    groups, rows = [(names, list(group)) for names, group in by_case], []
    for number, (names, group) in enumerate(groups, 1):
        _log.info("%d/%d  %s", number, len(groups), ", ".join(names))
        rows += _timed([entry for subject in group for entry in entries(subject)], "-".join(names), config)
    return rows


def _timed(entries: list[Entry], name: str, config: Config) -> list[_Row]:
    keys = [(entry.row["method"], entry.row["dtype"]) for entry in entries]
    calls = {
        " ".join(key): entry.runner.call for key, entry in zip(keys, entries, strict=True) if entry.runner
    }
    samples = timing.time_interleaved(calls, config.repeats)
    if config.profile:
        # Apart from the timed calls, which tracing would slow.
        with jax.profiler.trace(f"{config.profile}/{name.replace(' ', '-')}"):
            for label in (label for label in calls if not label.startswith(PEERS)):
                with jax.profiler.TraceAnnotation(f"seqjax {label}"):
                    calls[label]()
    rows, first = [], config.dtype[0]
    for (method, dtype), entry in zip(keys, entries, strict=True):
        baselines = {peer: f"{peer} {dtype}" for peer in PEERS if method not in PEERS}
        baselines |= {first: f"{method} {first}"} if dtype != first else {}
        theirs = {baseline: samples[label] for baseline, label in baselines.items() if label in samples}
        rows.append(entry.row | _figures(entry, samples.get(f"{method} {dtype}", []), theirs))
    return rows


def _figures(entry: Entry, samples: list[float], baselines: dict[str, list[float]]) -> _Row:
    if entry.runner is None:
        return {}
    low, median, high = map(float, np.percentile(samples, [25, 50, 75]))
    speedups = {name: statistics.median(theirs) / median for name, theirs in baselines.items()}
    stds = {
        name: timing.product_std(*map(timing.relative_std, (samples, theirs)))
        for name, theirs in baselines.items()
    }
    return {
        "implementation": entry.runner.implementation,
        "seconds": median,
        "spread": (high - low) / median,
        "samples": samples,
        **{name: amount / median for name, amount in entry.work.items()},
        "compile_seconds": entry.runner.compile_seconds,
        "memory_bytes": entry.runner.memory_bytes,
        "speedup": speedups,
        "speedup_std": {name: std and std * speedups[name] for name, std in stds.items()},
    }


def _summarise(rows: list[_Row]) -> list[_Row]:
    groups: dict[Any, list[tuple[float, float | None]]] = {}
    for row in (row for row in rows if row["method"] not in PEERS):
        for peer, speedup in row.get("speedup", {}).items():
            key = (row["cell"], row["pass"], row["dtype"], row["method"], peer)
            groups.setdefault(key, []).append((speedup, row["speedup_std"][peer]))
    summary = []
    for key, found in groups.items():
        mean, lowest = statistics.geometric_mean(x for x, _ in found), min(found, key=lambda each: each[0])
        relative = timing.product_std(*(std and std / x for x, std in found))
        summary.append(
            dict(zip(("cell", "pass", "dtype", "method", "peer"), key, strict=True))
            | {"geometric_mean": mean, "geometric_mean_std": relative and mean * relative / len(found)}
            | {"lowest": lowest[0], "lowest_std": lowest[1], "shapes": len(found)}
        )
    return summary
