"""The work of check_accelerator.sh. Each part is a process of its own, so that it can be cut off in time."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PLATFORM = "import jax; print(jax.default_backend())"
BENCHMARK = """
import json, sys
from seqjax import benchmark, strict_json
print(strict_json.to_json(benchmark.run(benchmark.Config(**json.loads(sys.argv[1])))))
"""


def run_python(*arguments: str, seconds: float) -> tuple[str, str | None]:
    """Standard output, and what went wrong if anything did."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=max(seconds, 0)
        )
    except subprocess.TimeoutExpired:
        return "", "out of time"
    return done.stdout, (done.stdout + done.stderr)[-2000:] if done.returncode else None


def conformance(selection: str, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        arguments = "-q", "-k", selection, f"--junitxml={report}", "tests/test_conformance.py"
        _, error = run_python("-m", "pytest", *arguments, seconds=seconds)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [case.get("name") for case in cases if {part.tag for part in case} & {"failure", "error"}]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {
        "passed": len(cases) - len(failed) - skipped,
        "skipped": skipped,
        "failed": failed,
        "error": error,
    }


def benchmark(settings: dict[str, Any], seconds: float) -> dict[str, Any]:
    output, error = run_python("-c", BENCHMARK, json.dumps(settings), seconds=seconds)
    return {"error": error} if error else json.loads(output) | {"error": None}


def main() -> int:
    parser = argparse.ArgumentParser(prog="check_accelerator.sh")
    parser.add_argument("--output", type=Path, default=Path("accelerator.json"), help="the file to write")
    parser.add_argument("--seconds", type=float, default=460, help="the time limit")
    parser.add_argument("--allow_cpu", action="store_true", help="run even if JAX finds no accelerator")
    parser.add_argument("--tests", default="not scan", help="pytest's -k; auto is the scan on an accelerator")
    parser.add_argument("--cell", default="lstm,gru,elman", help="cells to time")
    parser.add_argument("--shapes", default="", help="shapes to time in place of the accelerator preset")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    platform = run_python("-c", PLATFORM, seconds=60)[0].strip()
    if platform not in ("gpu", "tpu") and not options.allow_cpu:
        parser.error("JAX finds no GPU or TPU here; --allow_cpu runs the check on the CPU")

    shapes = list(filter(None, options.shapes.split(",")))
    shared = {"preset": "accelerator", "shapes": shapes, "implementation": ["auto"], "repeats": 5}
    results = {"conformance": conformance(options.tests, options.seconds / 2)}
    for cell in options.cell.split(","):
        for dtype in ("float32", "bfloat16") if cell == "lstm" else ("float32",):
            settings = shared | {"cell": [cell], "dtype": dtype}
            results[f"benchmark {cell} {dtype}"] = benchmark(settings, deadline - time.monotonic())
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps({"platform": platform, **results}, indent=2), encoding="utf-8")
    for name, result in results.items():
        print(f"{name}: {result['error'].strip().splitlines()[-1] if result['error'] else 'done'}")
    print(f"Wrote {options.output}", file=sys.stderr)
    return int(any(result["error"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
