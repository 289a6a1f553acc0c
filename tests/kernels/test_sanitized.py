"""The kernel's tests again under AddressSanitizer, and its threads under ThreadSanitizer."""

import concurrent.futures
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jaxlib
import pytest

from seqjax.kernels.fused import library

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"),
]

FILES = sorted(Path(library.__file__).parent.glob("csrc/*.[ch]*"))
# Every cell, shape and option. The tests of values reach no other memory.
SELECTION = (
    "any_sizes and (odd or lstm or every_option and gru) or lookup and not scan "
    "or everything_masked or nobody_wants and carry or checked or refused or softmax"
)
# A caller that lies to the kernel about a buffer's size, to show that the sanitizer is watching.
OVERRUN = """
import ctypes, sys
kernel, libc = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
sizes = (ctypes.c_int64 * 8)(0, 1, 1, 1, 1, 1, 0, 0)
kernel.seqjax_buffer_sizes(b"generic", sizes, ctypes.c_void_p(libc.malloc(8)))
"""


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def build(directory):
    compiler = [
        "g++",
        "-std=c++17",
        "-O1",
        "-fsanitize=address",
        "-fPIC",
        "-fvisibility=hidden",
        "-Wno-psabi",
    ]
    compiler += ["-isystem", jax.ffi.include_dir(), f"-DSEQJAX_SOURCES_SHA256={library.sources_sha256()}"]
    compiler += [f"-DSEQJAX_JAXLIB_VERSION={jaxlib.__version__}"]
    if "avx512" not in library.runnable_instruction_sets():
        compiler.append("-DSEQJAX_EMULATE_AVX512")
    commands = [[*compiler, "-c", file] for file in FILES if file.suffix == ".cc"]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda command: subprocess.run(command, cwd=directory, check=True), commands))
    subprocess.run([*compiler, "-shared", *directory.glob("*.o"), "-o", directory / "kernel.so"], check=True)
    return directory / "kernel.so"


@pytest.mark.timeout(600)
def test_the_kernel_stays_within_its_buffers(tmp_path):
    if not Path(runtime("libasan.so")).is_absolute():
        pytest.skip("g++ has no AddressSanitizer")
    kernel = build(tmp_path)
    environment = os.environ | {
        "SEQJAX_TEST_KERNEL": str(kernel),
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "JAX_PLATFORMS": "cpu",
    }

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    assert "heap-buffer-overflow" in python("-c", OVERRUN, kernel).stderr
    done = python(
        "-m", "pytest", "-q", "-x", "-s", "-k", SELECTION, *Path(__file__).parent.glob("test_fused*.py")
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """Runs thread_driver.cc, which explains the wrappers and what it prints."""
    if not Path(runtime("libtsan.so")).is_absolute():
        pytest.skip("g++ has no ThreadSanitizer")
    program, sources = tmp_path_factory.mktemp("threads") / "driver", FILES[0].parent
    wrapped = "atomic32_compare_exchange_strong", "atomic64_fetch_add", "write_range"
    options = ["-std=c++17", "-O1", "-fsanitize=thread", "-pthread", "-Wno-psabi", f"-I{sources}"]
    options += [f"-Wl,--wrap=__tsan_{name}" for name in wrapped]
    units = Path(__file__).with_name("thread_driver.cc"), sources / "generic.cc"
    subprocess.run(["g++", *options, *units, "-o", program], check=True)
    # The sanitizer of older compilers cannot start where addresses are widely randomised.
    fixed = ["setarch", "--addr-no-randomize"]
    prefix = fixed if shutil.which("setarch") and not subprocess.call([*fixed, "true"]) else []
    return lambda *arguments: subprocess.run([*prefix, program, *arguments], capture_output=True, text=True)


def test_the_kernels_threads_do_not_race(drive):
    assert "ThreadSanitizer: data race" in drive("race").stderr
    done = drive()
    assert done.returncode == 0 and not done.stderr, done.stderr[-6000:]
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert {row["mode"] for row in rows} == {"groups", "rows", "units", "serial steps", "softmax"}
    assert all(row["same"] for row in rows)
    # Threads really shared the work, and the caller really stole some back.
    prompt, late = ([row for row in rows if row["start"] == start] for start in ("prompt", "late"))
    assert all(row["tasks"] and not row["steals"] for row in prompt if row["mode"] != "serial steps")
    assert all(row["writers"] > 1 for row in prompt if row["steps"] and row["mode"] != "serial steps")
    assert any(row["steals"] and row["tasks"] for row in late)
