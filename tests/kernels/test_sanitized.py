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
import numpy as np
import pytest

import seqjax
from seqjax.cells.lookup import Lookup
from seqjax.kernels.fused import library
from seqjax.kernels.fused.adapted import compile_cell
from seqjax.kernels.interface import Request
from tests.kernels.random_steps import Drawn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"),
]

FILES = sorted(Path(library.__file__).parent.glob("csrc/*.[ch]*"))
# Every cell, shape and option. The tests of values reach no other memory.
SELECTION = (
    "any_sizes and (odd and not (tanh or relu) or lstm and not layer or every_option and gru-reset) "
    "or lookup and not scan or everything_masked or nobody_wants and carry or checked or softmax or packed "
    "or within_bounds or index_out_of_range or avx512 and (damaged or few_random_steps or every_operation "
    "or integers)"
)
# A caller that lies to the kernel about a buffer's size, to show that the sanitizer is watching.
OVERRUN = """
import ctypes, sys
kernel, libc = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)
libc.calloc.restype = ctypes.c_void_p
sizes, two = (ctypes.c_int64 * 6)(1, 1, 1, 0, 0, 0), ctypes.c_int64(2)
words = ctypes.c_void_p(libc.calloc(1, 8))
kernel.seqjax_workspace(b"generic", sizes, words, two, ctypes.create_string_buffer(2), two)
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


@pytest.mark.timeout(1200)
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


def case(mode, cell, outer, steps, inner, chunk=0):
    """Both passes. One with chunks is also reversed, and has a mask and resets."""
    x = np.zeros((1, 1, 1), np.int32) if isinstance(cell, Lookup) else np.zeros((1, 1, 17), np.float32)
    params = jax.eval_shape(lambda: cell.init(jax.random.key(0), x.shape[-1]))
    step = compile_cell(Request(cell, params, x, None, False)).step
    states = [True] * len(jax.tree.leaves(jax.eval_shape(cell.initial_carry, params)))
    outputs, flags = [True] * len(jax.tree.leaves(step.outputs)), ["mask", "resets"] * bool(chunk)
    sizes = library.Sizes(
        outer, steps, inner, int(chunk > 0), chunk, steps * (step.record_width + step.state_width) + 16
    )
    for program in (
        step.forward(flags, outputs, True, chunk > 0),
        step.backward(flags, states, outputs, True, [True], chunk > 0),
    ):
        yield " ".join(map(str, (mode, *sizes, len(program.words), *program.words)))


def cases():
    """Eleven rows of these wide cells are split by columns in every build. Odd sizes end within a vector."""
    drawn = Drawn(
        38, (), (("block-diagonal", 0, 0), ("split weights", 0, 1), ("centre", 0, 0), ("gain", 0, 0))
    )
    lines = [*case("groups", seqjax.LSTM(16), 2, 4, 1), *case("serial", seqjax.LSTM(67), 1, 24, 1)]
    for cell in (seqjax.GRU(19), seqjax.LayerNormLSTM(21), drawn):
        lines += case("rows", cell, 13, 24, 1)
    lines += case("rows", Lookup(seqjax.GRU(67), 5), 1, 24, 13, chunk=16)
    for cell in (seqjax.LSTM(101), seqjax.LayerNormLSTM(101), seqjax.MogrifierLSTM(101, rounds=2)):
        lines += case("columns", cell, 11, 6, 1)
    return "\n".join([*lines, *case("columns", Lookup(seqjax.GRU(141), 5), 1, 6, 11, chunk=4)])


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
    return lambda *arguments: subprocess.run(
        [*prefix, program, *arguments], input=cases(), capture_output=True, text=True
    )


def test_the_kernels_threads_do_not_race(drive):
    assert "ThreadSanitizer: data race" in drive("race").stderr
    done = drive()
    assert done.returncode == 0 and not done.stderr, done.stderr[-6000:]
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    shared = {"groups", "rows", "columns", "softmax"}
    assert {row["mode"] for row in rows} == {*shared, "serial", "softmax_inference"}
    assert all(row["same"] for row in rows)
    # Threads really shared the work, and the caller really stole some back.
    prompt, late = ([row for row in rows if row["start"] == start] for start in ("prompt", "late"))
    assert all(row["tasks"] and not row["steals"] for row in prompt if row["mode"] != "serial")
    assert {row["mode"] for row in prompt if row["writers"] > 1} >= shared - {"softmax"}
    assert any(row["steals"] and row["tasks"] for row in late)
