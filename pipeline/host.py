"""This process's share of the host's CPUs and memory, given its cgroups and the other local ranks."""

import math
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import torch
import torch.distributed as distributed

FILESYSTEM_ROOT = Path("/")

# Where launchers state the number of ranks on this host.
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",  # torchrun, accelerate, Ray Train
    "LOCAL_SIZE",  # DeepSpeed
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",  # MPICH, Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",  # Cray
)
_WORLD_SIZE_VARIABLES = "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"


def get_cpu_share() -> int:
    """Return the number of CPUs that this process may keep busy, which is at least 1.

    The local ranks divide the job's CPUs, not this process's affinity mask, which may be its share already.
    """
    affinity, rank_count = os.sched_getaffinity(0), count_local_ranks()
    job_cpu_count = min(_count_job_cpus(affinity, rank_count), _read_cpu_quota())
    return max(int(min(len(affinity), job_cpu_count / rank_count)), 1)


def get_memory_share() -> int:
    """Return this process's share, in bytes, of the host memory that the job may use.

    Each visible GPU counts as a rank even without a launcher, since it may have a process of its own.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for directory in _find_cgroups("memory"):
        for name in "memory.max", "memory.high", "memory.limit_in_bytes":
            limits += _read_integers(directory / name, r"^\d+")
        # In cgroup v1, this includes the ancestors that a container does not mount.
        limits += _read_integers(directory / "memory.stat", r"hierarchical_memory_limit (\d+)")
    return min(limits) // max(count_local_ranks(), torch.cuda.device_count())


def count_local_ranks() -> int:
    """Return the number of this job's ranks on this host, or an upper bound if no launcher states it.

    It does not communicate, since the other ranks may not call it. Frameworks create the process group late,
    so the result can grow.
    """
    if rank_count := max(_count_slurm_tasks(), *map(_read_integer_variable, _LOCAL_SIZE_VARIABLES)):
        return rank_count
    world_size = max(1, *map(_read_integer_variable, _WORLD_SIZE_VARIABLES))
    if distributed.is_available() and distributed.is_initialized():
        world_size = max(world_size, distributed.get_world_size())
        if distributed.get_backend() == "gloo":  # unlike NCCL, it lets ranks share a GPU
            return world_size
    return min(world_size, _count_host_gpus() or world_size) if world_size > 1 else 1


def _count_slurm_tasks() -> int:
    """Return the number of tasks on this node, or 0 outside a task. A batch script itself is one process."""
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if not counts and "SLURM_LOCALID" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH":
        counts = os.environ.get("SLURM_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE", "")
    node_index = _read_integer_variable("SLURM_NODEID")
    for task_count, node_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):  # such as 8(x3),4
        node_index -= int(node_count or 1)
        if node_index < 0:
            return int(task_count)
    return int(counts) if counts.isdecimal() else 0


def _count_host_gpus() -> int:
    """Count the GPUs that CUDA_VISIBLE_DEVICES hides, too."""
    device_file_count = len(list(FILESYSTEM_ROOT.glob("dev/nvidia[0-9]*")))
    return max(device_file_count, torch.cuda.device_count()) if device_file_count else 0


def _count_job_cpus(affinity: set[int], rank_count: int) -> int:
    """Return the number of CPUs on which the local ranks may run, all taken together."""
    cpu_count = max(os.cpu_count() or 1, len(affinity))
    if affinity <= (cpuset := _read_cpuset()):
        cpu_count = len(cpuset)
    if rank_count > 1 and len(affinity) < cpu_count and _count_siblings(affinity) >= rank_count:
        return len(affinity)  # all ranks inherited one mask, as from `taskset ... torchrun`
    return cpu_count


def _count_siblings(affinity: set[int]) -> int:
    """Count the parent process's children that have the mask `affinity`."""
    sibling_count = 0
    for path in FILESYSTEM_ROOT.glob(f"proc/{os.getppid()}/task/*/children"):
        for process_id in _read_integers(path, r"\d+"):
            with suppress(OSError):  # it has exited
                sibling_count += os.sched_getaffinity(process_id) == affinity
    return sibling_count


@cache
def _read_cpuset() -> frozenset[int]:
    """Return the CPUs of the innermost cpuset, or none if there is no cpuset."""
    for directory in _find_cgroups("cpuset"):
        text = _read_text(directory / "cpuset.cpus.effective") or _read_text(
            directory / "cpuset.effective_cpus"
        )
        if ranges := re.findall(r"(\d+)(?:-(\d+))?", text):
            return frozenset(
                cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)
            )
    return frozenset()


@cache
def _read_cpu_quota() -> float:
    """Return the lowest quota of the process's cgroup and its ancestors, in CPUs."""
    quota = math.inf
    for directory in _find_cgroups("cpu"):
        version_1_fields = [_read_text(directory / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        fields = _read_text(directory / "cpu.max").split() or version_1_fields
        if all(field.isdecimal() for field in fields):  # "max" and -1 mean unlimited
            quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


def _find_cgroups(controller: str) -> list[Path]:
    """Return the directories of this process's cgroups for `controller`, each before its ancestors."""
    cgroup_paths = {}
    for line in _read_text(FILESYSTEM_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    directories = []
    for line in _read_text(FILESYSTEM_ROOT / "proc/self/mountinfo").splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem, *_, options = filesystem_fields.split(" ")
        if filesystem in cgroup_paths and (filesystem == "cgroup2" or controller in options.split(",")):
            root, mount_point = map(_unescape_mount_path, mount_fields.split(" ")[3:5])
            cgroup_path = cgroup_paths[filesystem]
            relative_path = (
                cgroup_path.relative_to(root) if cgroup_path.is_relative_to(root) else PurePosixPath()
            )
            mount_directory = FILESYSTEM_ROOT / mount_point.lstrip("/")
            directories += [mount_directory / path for path in (relative_path, *relative_path.parents)]
    return directories


def _unescape_mount_path(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_text(path: Path) -> str:
    """Return an empty string for a file that this kernel or container does not provide."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _read_integers(path: Path, pattern: str) -> list[int]:
    return list(map(int, re.findall(pattern, _read_text(path))))


def _read_integer_variable(name: str) -> int:
    """Return 0 for an environment variable that is unset or no integer."""
    value = os.environ.get(name, "").strip()
    return int(value) if value.isdecimal() else 0
