import gc
import importlib.metadata
import importlib.util
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Tests run tiny programs once, so compiling is most of their time. These go through the environment, so that
# workers and child processes share them. Set XLA_FLAGS, even to nothing, to test optimised programs.
QUICK_COMPILES = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if importlib.metadata.version("jaxlib").startswith("0.10."):  # An unknown flag ends the process.
    QUICK_COMPILES.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILES))
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    COMPILED = tempfile.TemporaryDirectory(prefix="seqjax-compiled-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = COMPILED.name
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.01")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault(
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1"
)  # tests/gpu has the plugin without its libraries.
gc.set_threshold(50_000)  # As the seqjax command does.

import jax  # noqa: E402

jax.config.update("jax_numpy_rank_promotion", "raise")
# Accelerators round float32 products unless told not to, and the oracles do not.
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory):
    os.environ["SEQJAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def quick_runs():
    """Curves are laid out but not rendered, and commands leave the allocator of this process alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqjax.training.curves.to_png", lambda figure: b"\x89PNG, left out")
        if importlib.util.find_spec("seqjax.experiments"):  # check_accelerator.sh may install nothing.
            patch.setattr("seqjax.experiments.allocator.keep_freed_memory", lambda: None)
        yield


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def nnx():
    """Flax's NNX fails to import on some releases of JAX."""
    return pytest.importorskip("seqjax.interop.nnx", exc_type=ImportError).nnx


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    from tests import texts

    return texts.write(tmp_path_factory.mktemp("text") / "train.txt", texts.sentences(400))


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, text_file):
    """A run that tests read and copy, and never change."""
    from seqjax.tasks import lm
    from tests import texts

    workdir = tmp_path_factory.mktemp("finished")
    lm.train(texts.config(train=text_file), workdir)
    return workdir


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, output and log."""
    from seqjax.__main__ import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def table_file(tmp_path_factory):
    from tests import labelled, texts

    return texts.write(tmp_path_factory.mktemp("table") / "train.csv", labelled.as_csv(labelled.rows(120)))


@pytest.fixture(scope="session")
def classifier_run(tmp_path_factory, table_file):
    """A run that tests read and copy, and never change."""
    from seqjax.tasks import classifier
    from tests import labelled

    workdir = tmp_path_factory.mktemp("classifier")
    classifier.train(labelled.config(train=table_file), workdir)
    return workdir
