"""Which of a node's GPUs a process takes, when a scheduler has started it."""

import re
from collections.abc import Mapping


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """JAX's `local_device_ids`: empty for all that are visible, and `None` to leave the choice to JAX.

    Under Slurm or Open MPI, JAX would take one: that with the process's number on its node. That wastes the
    rest, and names no device where each task sees only its own.
    """
    if environment.get("JAX_LOCAL_DEVICE_IDS") or (place := _place_on_node(environment)) is None:
        return None
    index, processes = place
    if processes == 1:
        return []
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if not listed:
        return None
    visible = len(listed.split(","))
    if visible < max(processes, int(environment.get("SLURM_GPUS_ON_NODE", 0))) or _is_bound(environment):
        return []
    share = visible // processes
    return list(range(index * share, (index + 1) * share))


def _place_on_node(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """This process's number among those on its node, and their count."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    # "2(x3),1" is three nodes of two tasks, and one of one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return int(environment["SLURM_LOCALID"]), counts[int(environment["SLURM_NODEID"])]


def _is_bound(environment: Mapping[str, str]) -> bool:
    """Whether Slurm shows each task only its own GPUs, as --gpus-per-task does unless binding is off."""
    binding = environment.get("SLURM_GPU_BIND") or environment.get("SLURM_TRES_BIND", "")
    per_task = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")
    return "none" not in binding and (
        per_task or bool(re.search("per_task|single|map_gpu|mask_gpu", binding))
    )
