"""Checks and times each implementation on an accelerator, and writes the table that "auto" follows.

Usage: python launch/tune_accelerator.py. Commit the file that it names.
"""

import argparse
import collections
import concurrent.futures
import functools
import itertools
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import seqjax
from seqjax.benchmark.cases import Case, Shape
from seqjax.benchmark.timing import time_interleaved
from seqjax.errors import UsageError
from seqjax.kernels import tuning
from seqjax.layers import BY_NAME

SCAN_SHAPES = "128x64x256,1024x16x768,128x256x1024"
LINEAR_SHAPES = "8x32x256,128x64x256,1024x16x768,128x256x1024,32x512x2048,8192x1x64"
# The reference stores every step's matrices, so these stay within a few GiB.
MATRIX_SHAPES = "4x32x256,32x32x256,256x32x256,2048x4x256"
FUSED_SHAPES = "128x64x64,128x64x128,128x64x256,1024x16x256,128x1024x128,4x32x256"
# Of the difference's norm, relative to that of the reference's result. Products are rounded to TF32.
TOLERANCE = 0.02
# Unrolling costs compile time and the associative scan memory, so a smaller gain does not count.
MARGIN = 1.05


class Candidate(NamedTuple):
    implementation: str = "scan"
    unroll: int = 1

    def settings(self) -> dict[str, Any]:
        return {"unroll": self.unroll}


def make_case(name: str, shape: str) -> Case:
    steps, batch, hidden = map(int, shape.split("x"))
    cell: Any = BY_NAME[name]
    return Case(name, cell(hidden), Shape(steps, batch, hidden, hidden), "training")


def lower(case: Case, candidate: Candidate, arguments: Any) -> Any:
    def training_pass(params: Any, xs: jax.Array, d_ys: jax.Array) -> Any:
        run = functools.partial(seqjax.unroll, case.stack, implementation=candidate.implementation)
        ys, pull = jax.vjp(lambda params, xs: run(params, xs)[1], params, xs)
        return ys, pull(d_ys)

    jax.clear_caches()
    with mock.patch.object(tuning, "most_unrolled_steps", return_value=candidate.unroll):
        return jax.jit(training_pass).lower(*arguments)


@jax.jit
def relative_errors(found: Any, expected: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.numpy.linalg.norm(a - b) / jax.numpy.linalg.norm(b), found, expected)


def measure(cases: list[Case], candidates: list[Candidate]) -> list[dict[Candidate, float]]:
    """For each case, the seconds of the reference and of each candidate, which must agree with it."""
    candidates = [Candidate("reference"), *candidates]
    inputs = [jax.device_put((case.params(), *case.sequences()[:2])) for case in cases]
    lowered = [
        lower(case, each, arguments)
        for case, arguments in zip(cases, inputs, strict=True)
        for each in candidates
    ]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = iter(list(pool.map(lambda program: program.compile(), lowered)))
    times = []
    for case, arguments in zip(cases, inputs, strict=True):
        calls = {str(each): functools.partial(finish, next(programs), arguments) for each in candidates}
        expected = calls[str(candidates[0])]()
        for name, call in calls.items():
            if not (error := np.max(jax.tree.leaves(relative_errors(call(), expected)))) < TOLERANCE:
                raise SystemExit(
                    f"error: {case.label} {case.shape}: {name} is off by {error:.1e} of the norm"
                )
        samples = time_interleaved(calls, repeats=5)
        times.append({each: statistics.median(samples[str(each)]) for each in candidates})
        print(f"{case.label:16}{case.shape!s:14}", *(f"{1000 * each:8.2f}" for each in times[-1].values()))
    return times


def finish(program: Any, arguments: Any) -> Any:
    return jax.block_until_ready(program(*arguments))


def parallel_winners(name: str, shapes: str, scan: Candidate, implementation: str) -> dict[str, str]:
    print(f'By the reference, the tuned scan and "{implementation}"')
    other = Candidate(implementation)
    times = measure([make_case(name, shape) for shape in shapes.split(",")], [scan, other])
    return {
        shape: implementation if each[scan] > MARGIN * each[other] else "scan"
        for shape, each in zip(shapes.split(","), times, strict=True)
    }


def fused_winners(names: list[str], shapes: list[str], scan: Candidate) -> dict[str, str]:
    """The kernel wins a shape if it does for every cell, in float32 and in bfloat16."""
    fused, wins = Candidate("fused"), collections.defaultdict(list)
    for dtype in ("float32", "bfloat16"):
        print(f"By the reference, the tuned scan and the fused kernel, in {dtype}")
        with seqjax.mixed_precision(dtype):
            cases = [(shape, make_case(name, shape)) for name, shape in itertools.product(names, shapes)]
            cases = [(shape, case) for shape, case in cases if can_fuse(case)]
            times = measure([case for _, case in cases], [scan, fused])
        for (shape, _), each in zip(cases, times, strict=True):
            wins[shape].append(each[scan] > MARGIN * each[fused])
    return {shape: "fused" if all(each) else "scan" for shape, each in wins.items()}


def can_fuse(case: Case) -> bool:
    try:
        seqjax.which_implementation(case.stack, case.params(), case.sequences()[0], implementation="fused")
    except UsageError as error:
        print(f"{case.label:16}{case.shape!s:14}{error}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, default=tuning.TABLE, help="the file to update")
    parser.add_argument("--cell", default="lstm,gru", help="cells on which to time the scan and the kernel")
    parser.add_argument("--unroll", default="1,8,16,32", help="the most copies of a step to try, from 1")
    parser.add_argument("--shapes", default=SCAN_SHAPES, help="TxBxH, on which to tune the scan")
    parser.add_argument("--linear_shapes", default=LINEAR_SHAPES, help="TxBxH, for the associative scan")
    parser.add_argument("--matrix_shapes", default=MATRIX_SHAPES, help="TxBxH, for the chunkwise form")
    parser.add_argument("--fused_shapes", default=FUSED_SHAPES, help="TxBxH, for the fused kernel")
    options = parser.parse_args()
    table = json.loads(options.table.read_bytes())

    variants = [Candidate("scan", int(each)) for each in options.unroll.split(",")]
    print("Milliseconds for a training pass, by the reference and", *(each.settings() for each in variants))
    names_and_shapes = itertools.product(options.cell.split(","), options.shapes.split(","))
    times = measure([make_case(*each) for each in names_and_shapes], variants)
    means = {variant: statistics.geometric_mean(each[variant] for each in times) for variant in variants}
    good = [variant for variant in variants if means[variant] <= MARGIN * min(means.values())]
    scan = min(good, key=lambda variant: variant.unroll)

    entry = table[jax.devices()[0].device_kind] = {
        "jax": jax.__version__,
        "scan": scan.settings(),
        "linear": parallel_winners("min_gru", options.linear_shapes, scan, "associative"),
    }
    try:
        # The delta rule has a triangular solve, so chunks gain least there.
        entry["matrix"] = parallel_winners("gated_deltanet", options.matrix_shapes, scan, "chunkwise")
        entry["fused"] = fused_winners(options.cell.split(","), options.fused_shapes.split(","), scan)
    finally:  # A kernel that fails leaves the rest of the table.
        options.table.write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")
    speedup = means[variants[0]] / means[scan]
    print(f"{scan.settings()} is {speedup:.2f}x as fast as {variants[0].settings()}. Wrote {options.table}")


if __name__ == "__main__":
    main()
