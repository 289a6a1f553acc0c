import functools
import json
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from seqjax.tasks import memory

ROOT = Path(__file__).parents[1]


def check_accelerator(*arguments):
    command = [sys.executable, ROOT / "launch/check_accelerator.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_the_accelerator_check_leaves_one_file(tmp_path):
    narrow = "--parts=elman|training", "--steps=2", "--shapes=3x2x4"
    done = check_accelerator("--allow_cpu", f"--output={tmp_path}/a.json", *narrow)
    results = json.loads((tmp_path / "a.json").read_text())
    assert done.returncode == 0, results
    assert results["training"]["step"] == 4 and results["elman"]["rows"][0]["speedup"]["flax"] > 0


@pytest.mark.slow
def test_the_accelerator_check_names_the_tests_that_fail(tmp_path):
    (tmp_path / "test_two.py").write_text("def test_good(): pass\ndef test_bad(): raise ValueError('why')\n")
    tests = runpy.run_path(ROOT / "launch/check_accelerator.py")["tests"]
    result = tests(tmp_path / "test_two.py", "--numprocesses=0", seconds=120)
    assert result.pop("error")
    assert result == {"passed": 1, "skipped": 0, "failed": {"test_bad": "ValueError: why"}}


@pytest.mark.parametrize(("platform", "workers"), [("tpu", "0"), ("gpu", "auto")])
def test_the_accelerator_check_opens_a_tpu_from_one_process(platform, workers):
    def run_python(*arguments, seconds):
        calls.append(arguments)
        return platform, None

    calls, tests = [], runpy.run_path(ROOT / "launch/check_accelerator.py")["tests"]
    tests.__globals__["run_python"] = run_python
    tests("tests", seconds=1)
    assert f"--numprocesses={workers}" in calls[-1]


@pytest.mark.slow
def test_the_accelerator_check_keeps_its_time_limit(tmp_path):
    done = check_accelerator("--allow_cpu", f"--output={tmp_path}/a.json", "--seconds=0.1")
    assert done.returncode == 1 and "conformance: out of time" in done.stdout
    assert json.loads((tmp_path / "a.json").read_text())["gru"]["error"] == "out of time"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
@pytest.mark.slow
def test_the_accelerator_check_does_not_pass_on_a_cpu_unasked(tmp_path):
    done = check_accelerator(f"--output={tmp_path}/a.json")
    assert done.returncode == 2 and "no GPU or TPU" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
def test_the_tolerances_of_a_tpu_admit_its_rounding():
    files = "tests/test_accelerator.py", "tests/test_conformance.py"
    chosen = "(agrees and mogrifier) or (finite_differences and False-lstm-scan)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.like_a_tpu", *files, "-k", chosen]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout


@pytest.mark.slow
def test_the_script_of_the_gates_page_draws_its_pictures(tmp_path, monkeypatch):
    script = runpy.run_path(ROOT / "launch/why_gates_matter.py")
    monkeypatch.setitem(script["trained"].__globals__, "PICTURES", tmp_path)
    monkeypatch.setattr(memory, "Config", functools.partial(memory.Config, steps=2, hidden_size=4))
    for part in ("clipping", "gradient_flow"):
        script[part](tmp_path / "runs")
    assert {path.stem for path in tmp_path.glob("*.png")} == {"clipping", "gates", "gradient-flow"}
