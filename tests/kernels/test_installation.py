"""A kernel that is missing or does not match leaves seqjax working."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from seqjax.kernels.fused import library

ROOT = Path(__file__).parents[2]
PROGRAM = """
import jax, numpy as np, seqjax
for cell in (seqjax.LSTM(4), seqjax.GRU(4)):
    arguments = cell, cell.init(jax.random.key(0), 3), np.ones((2, 5, 3))
    print(seqjax.which_implementation(*arguments), seqjax.unroll(*arguments)[1].shape)
seqjax.unroll(*arguments, implementation="fused")
"""


@pytest.fixture
def checkout(tmp_path):
    for name in ("seqjax", "experiments"):
        shutil.copytree(
            ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("_native*", "__pycache__")
        )
    for name in ("setup.py", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def assert_scan_is_used(directory, reason):
    # An editable install would find its own kernel for the copy.
    program = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in str(f)]" + PROGRAM
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert done.stdout == "scan (2, 5, 4)\n" * 2, done.stderr
    assert done.stderr.count('slower without its "fused" implementation') == 1
    assert f'"fused" cannot run this call: {reason}' in done.stderr


@pytest.mark.slow
def test_without_a_compiler(checkout):
    absent = dict.fromkeys(("CC", "CXX"), str(checkout / "no-compiler"))
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    done = subprocess.run(command, cwd=checkout, env=os.environ | absent, capture_output=True, text=True)
    assert done.returncode == 0 and "no-compiler" in done.stdout + done.stderr
    assert_scan_is_used(checkout, "the kernel was not built")


@pytest.mark.slow
@pytest.mark.skipif(not library.locate(), reason="the kernel was not built")
def test_a_stale_kernel_is_not_used(checkout):
    package = checkout / "seqjax/kernels/fused"
    shutil.copy(library.locate(), package)
    with (package / "csrc/cells.h").open("a") as file:
        file.write("\n")
    assert_scan_is_used(checkout, "the kernel is older than its sources")
