"""The work of check_accelerator.sh. Each part is a process of its own, so that it can be cut off in time."""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from seqjax import outputs
from seqjax.errors import UsageError

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = "check_accelerator.sh"
PLATFORM = "import jax; print(jax.default_backend())"
FUSED_SHAPES = ["128x64x64", "128x64x128", "128x64x256"]
MODERN_SHAPES = ["1024x8x256"]
BENCHMARK = """
import json, sys
from seqjax import benchmark, strict_json
print(strict_json.to_json(benchmark.run(benchmark.Config(**json.loads(sys.argv[1])))))
"""
TRAINING = """
import json, sys, tempfile
from seqjax.tasks import lm

def train(steps, workdir):
    config = lm.Config(steps=steps, schedule="constant", dropout=0.1, checkpoint_every=steps,
                       eval_every=int(sys.argv[1]), deterministic=True)
    return lm.train(config, workdir)

with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as resumed:
    half = int(sys.argv[1])
    early, late, expected = train(half, resumed), train(2 * half, resumed), train(2 * half, whole)
assert late == expected, f"the resumed run gave {late}, and the whole one {expected}"
assert late["valid"]["loss"] < early["valid"]["loss"], "the loss did not fall"
print(json.dumps(late))
"""

Result = dict[str, Any]


def run_python(*arguments: str, seconds: float) -> tuple[str, str | None]:
    """Standard output, and what went wrong if anything did."""
    # JAX would take most of the card at once, and leave none for PyTorch or another test process.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    environment.setdefault("XLA_FLAGS", "")  # The tests would otherwise turn XLA's optimisations off.
    command = [sys.executable, *arguments]
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=max(seconds, 0)
        )
    except subprocess.TimeoutExpired:
        return "", "out of time"
    return done.stdout, (done.stderr + done.stdout)[-4000:] if done.returncode else None


@functools.cache
def platform() -> str:
    return run_python("-c", PLATFORM, seconds=60)[0].strip()


def tests(*arguments: str, seconds: float) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        workers = "0" if platform() == "tpu" else "auto"  # Only one process can open a TPU.
        options = "-q", f"--numprocesses={workers}", "--maxprocesses=12", f"--junitxml={report}"
        _, error = run_python("-m", "pytest", *options, *arguments, seconds=seconds)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    faults = [(case, part) for case in cases for part in case if part.tag in ("failure", "error")]
    failed = {case.get("name"): part.get("message") for case, part in faults}
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - len(failed) - skipped
    return {"passed": passed, "skipped": skipped, "failed": failed, "error": error}


def program(code: str, argument: Any, seconds: float) -> Result:
    output, error = run_python("-c", code, json.dumps(argument), seconds=seconds)
    return {"error": error} if error else json.loads(output) | {"error": None}


def all_parts(shapes: list[str], steps: int) -> dict[str, Callable[..., Result]]:
    """The most valuable come first."""

    def benchmark(**settings: Any) -> Callable[..., Result]:
        shared = {"preset": "accelerator", "shapes": shapes, "implementation": ["auto"], "repeats": 5}
        return functools.partial(program, BENCHMARK, shared | {"passes": ["training"]} | settings)

    fused = {"cell": ["lstm"], "implementation": ["fused", "scan"], "shapes": shapes or FUSED_SHAPES}
    modern = {"shapes": shapes or MODERN_SHAPES, "peers": []}
    return {
        "agreement": functools.partial(tests, "tests/test_accelerator.py"),
        "lstm": benchmark(cell=["lstm"]),
        "fused": benchmark(**fused),
        "fused bfloat16": benchmark(**fused, dtype="bfloat16"),
        "training": functools.partial(program, TRAINING, steps),
        # On an accelerator, "auto" would repeat "scan".
        "conformance": functools.partial(tests, "tests/test_conformance.py", "-k", "not auto"),
        "chunkwise": benchmark(
            cell=["mamba", "mlstm", "gated_deltanet"], implementation=["chunkwise", "scan"], **modern
        ),
        "modern": benchmark(cell=["lru", "rglru", "slstm", "attention"], **modern),
        "lstm bfloat16": benchmark(cell=["lstm"], dtype="bfloat16"),
        "gru": benchmark(cell=["gru"], cell_options=["reset_after=true"]),
        "elman": benchmark(cell=["elman"]),
        "lstm forward": benchmark(cell=["lstm"], passes=["forward"]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog=PROGRAM)
    parser.add_argument("--output", type=Path, default=Path("accelerator.json"), help="the file to write")
    parser.add_argument("--seconds", type=float, default=540, help="the time limit")
    parser.add_argument("--allow_cpu", action="store_true", help="run even if JAX finds no accelerator")
    parser.add_argument("--parts", default=".*", help="a regular expression for the whole names of parts")
    parser.add_argument("--shapes", default="", help="shapes to time in place of the accelerator preset")
    parser.add_argument("--steps", type=int, default=100, help="training steps before the resume, and after")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    parts = all_parts(list(filter(None, options.shapes.split(","))), options.steps)
    if not (names := [name for name in parts if re.fullmatch(options.parts, name)]):
        parser.error(f"--parts matches none of: {', '.join(parts)}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        outputs.check_output(options.output, PROGRAM)
    except UsageError as error:
        parser.error(str(error))
    if platform() not in ("gpu", "tpu") and not options.allow_cpu:
        parser.error("JAX finds no GPU or TPU here; --allow_cpu runs the check on the CPU")

    results: dict[str, Result] = {}
    for name in names:
        started = time.monotonic()
        result = parts[name](seconds=deadline - started)
        results[name] = result | {"seconds": time.monotonic() - started}
        outputs.save_json(options.output, {"platform": platform(), **results}, PROGRAM)
        outcome = result["error"].strip().splitlines()[-1] if result["error"] else "done"
        print(f"{name}: {outcome} ({results[name]['seconds']:.0f} s)", flush=True)
    print(f"Wrote {options.output}", file=sys.stderr)
    return int(any(result["error"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
