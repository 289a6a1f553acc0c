import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]


def check_accelerator(*arguments):
    command = [sys.executable, ROOT / "launch/check_accelerator.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_accelerator_check_leaves_one_file(tmp_path):
    narrow = "--tests=test_steps_match and lstm", "--cell=elman", "--shapes=3x2x4"
    done = check_accelerator("--allow_cpu", f"--output={tmp_path}/a.json", *narrow)
    results = json.loads((tmp_path / "a.json").read_text())
    assert done.returncode == 0, results
    assert results["conformance"] == {"passed": 1, "skipped": 0, "failed": [], "error": None}
    assert results["benchmark elman float32"]["rows"][0]["speedup"]["flax"] > 0


def test_the_accelerator_check_keeps_its_time_limit(tmp_path):
    done = check_accelerator("--allow_cpu", f"--output={tmp_path}/a.json", "--seconds=0.1")
    assert done.returncode == 1 and "conformance: out of time" in done.stdout
    assert json.loads((tmp_path / "a.json").read_text())["benchmark gru float32"] == {"error": "out of time"}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
def test_the_accelerator_check_does_not_pass_on_a_cpu_unasked(tmp_path):
    done = check_accelerator(f"--output={tmp_path}/a.json")
    assert done.returncode == 2 and "no GPU or TPU" in done.stderr
