"""Divides a node's GPUs among the tasks that Slurm or MPI has started on it."""

import ctypes
import logging
import os
import re

log = logging.getLogger(__name__)

# The local rank and the local task count. These take precedence over Slurm's variables, which
# describe MPI's daemons when mpirun runs inside a Slurm job.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI.
)


def select_local_device_ids() -> list[int] | None:
    """Returns `local_device_ids` for `jax.distributed.initialize`, without starting a backend.

    An empty list selects every visible GPU. None leaves the choice to JAX, which under Slurm or
    MPI would select one GPU however many the task has.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or not (local_task := _get_local_task()):
        return None
    local_rank, task_count = local_task
    if task_count == 1:
        return []
    gpu_count = _count_visible_gpus()
    if gpu_count is None:
        return [local_rank]
    if gpu_count < task_count or _has_slurm_gpu_binding(gpu_count):
        return []  # The launcher has already restricted this task to its own GPUs.
    gpus_per_task, unused_count = divmod(gpu_count, task_count)
    if unused_count and local_rank == 0:
        message = "This node's %d GPUs are not divisible by its %d tasks, which leaves %d unused."
        log.warning(message, gpu_count, task_count, unused_count)
    return list(range(local_rank * gpus_per_task, (local_rank + 1) * gpus_per_task))


def _get_local_task() -> tuple[int, int] | None:
    """Returns this task's rank on its node and the node's task count, if a launcher set them."""
    environ = os.environ
    for rank_variable, count_variable in _MPI_VARIABLES:
        if rank_variable in environ and count_variable in environ:
            return int(environ[rank_variable]), int(environ[count_variable])
    # Only srun sets SLURM_STEP_TASKS_PER_NODE. "2(x3),1" means 2, 2, 2, 1.
    if {"SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID", "SLURM_LOCALID"} <= environ.keys():
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_STEP_TASKS_PER_NODE"])
        task_counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
        return int(environ["SLURM_LOCALID"]), task_counts[int(environ["SLURM_NODEID"])]
    return None


def _has_slurm_gpu_binding(gpu_count: int) -> bool:
    """Whether the `gpu_count` visible GPUs are this task's subset of the node's."""
    per_task, on_node = (
        # A value may have a GPU type as a prefix, as in "h100:2".
        sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", os.environ.get(name, ""))))
        for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPUS_ON_NODE")
    )
    return gpu_count == per_task or gpu_count < on_node


def _count_visible_gpus() -> int | None:
    """Returns None if neither the CUDA driver nor the environment gives a count."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        pass
    else:  # The driver's count reflects both CUDA_VISIBLE_DEVICES and cgroups.
        gpu_count = ctypes.c_int()
        if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.pointer(gpu_count)) == 0:
            return gpu_count.value
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if device_list := os.environ.get(name):
            return len(device_list.split(","))
    return None
