"""Which GPUs a process takes, and how far --deterministic reaches."""

import os
import subprocess
import sys

import jax
import pytest

from seqjax.errors import UsageError
from seqjax.training.devices import float64_device
from seqjax.training.schedulers import own_gpus
from tests.training.small import flags

FOUR = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}


def task(tasks, local_id, node=0, **variables):
    place = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(local_id), "SLURM_NODEID": str(node)}
    return place | FOUR | variables


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (task("1(x2)", 0), []),
        (task("4(x2)", 3), [3]),
        (task("2", 1), [2, 3]),
        (task("4(x2),2,1", 1, node=2), [2, 3]),
        (task("4", 3, CUDA_VISIBLE_DEVICES="0"), []),
        (task("2", 1, CUDA_VISIBLE_DEVICES="2,3"), []),
        (task("2", 1, CUDA_VISIBLE_DEVICES="0,1", SLURM_GPUS_ON_NODE="2", SLURM_GPUS_PER_TASK="2"), []),
        (task("2", 1, SLURM_GPUS_PER_TASK="2", SLURM_GPU_BIND="none"), [2, 3]),
        (task("2", 1, JAX_LOCAL_DEVICE_IDS="1"), None),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, []),
        (FOUR, None),
    ],
)
def test_the_tasks_of_a_node_share_all_its_gpus(environment, gpus):
    assert own_gpus(environment) == gpus


def test_a_tpu_without_its_host_is_refused_for_float64(monkeypatch):
    def local_devices(backend=None):
        if backend:
            raise RuntimeError("Unknown backend cpu")
        return [type("Device", (), {"platform": "tpu"})]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    with pytest.raises(UsageError, match="Add cpu to JAX_PLATFORMS"):
        float64_device()


def deterministic_programs(folder, *arguments):
    """By name, whether XLA itself says that it compiled each with the option."""
    environment = {"XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_dump_to={folder}"}
    environment |= {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, check=True, capture_output=True
    )
    paths = folder.glob("*.debug_options")
    return [
        (path.name.split(".")[1], "xla_gpu_deterministic_ops: true" in path.read_text()) for path in paths
    ]


@pytest.mark.slow
def test_deterministic_reaches_every_program_of_a_command(tmp_path, finished_run):
    generate = "generate", f"--workdir={finished_run}", "--length=3"
    for index, command in enumerate([("train_memory", *flags(workdir=tmp_path / "run")), generate]):
        found = deterministic_programs(tmp_path / str(index), "-m", "seqjax", *command, "--deterministic")
        assert found and all(each for _, each in found), found
    found = deterministic_programs(tmp_path / "plain", "-m", "seqjax", *generate)
    assert found and not any(each for _, each in found)


@pytest.mark.slow
def test_once_jax_has_started_deterministic_reaches_the_step_and_the_scores(tmp_path):
    code = (
        f"import jax, tests.training.small as s; jax.devices(); s.train('{tmp_path}/run', deterministic=True)"
    )
    found = deterministic_programs(tmp_path / "hlo", "-c", code)
    assert {"jit_train_step", "jit_evaluate"} <= {name for name, each in found if each}
    assert "jit__apply" not in dict(found)
