"""Each rank takes its share of the CPUs and the memory that its job may use."""

import os

import pytest
import torch

from warpfeed import host, prefetch

GIB = 1 << 30
CGROUP_V2 = {
    "proc/self/cgroup": "0::/job/step/task",
    "proc/self/mountinfo": "1 0 0:1 / / rw - ext4 a rw\n2 1 0:2 / /c\\040g rw shared:4 - cgroup2 none rw",
    "c g/job/cpu.max": "1650000 100000",
    "c g/job/step/cpu.max": "3200000 100000",
    "c g/job/step/task/cpu.max": "max 100000",
    "c g/job/memory.max": 64 * GIB,
    "c g/job/step/task/memory.max": "max",
    "c g/other/memory.max": GIB,
}
CGROUP_V1 = {
    "proc/self/cgroup": "3:cpu,cpuacct:/pod/a:b/task\n2:memory:/pod/a:b/task\n0::/",
    "proc/self/mountinfo": "1 0 0:1 /pod /cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /pod/a:b /memory rw - cgroup cgroup rw,memory\n3 0 0:3 / /unified rw - cgroup2 cgroup2 rw",
    "cpu/a:b/cpu.cfs_quota_us": 800_000,
    "cpu/a:b/cpu.cfs_period_us": 50_000,
    "cpu/a:b/task/cpu.cfs_quota_us": -1,
    "cpu/a:b/task/cpu.cfs_period_us": 100_000,
    "memory/memory.limit_in_bytes": 128 * GIB,
    "memory/task/memory.limit_in_bytes": 9223372036854771712,
    "memory/task/memory.stat": f"cache 5\nhierarchical_memory_limit {64 * GIB}",
}
GPU_FILES = {f"dev/nvidia{suffix}": "" for suffix in [*range(8), "ctl", "-uvm"]}


@pytest.fixture
def configure_host(tmp_path, monkeypatch):
    """Simulate a host with 64 CPUs and 512 GiB, of whose GPUs one is visible."""

    def clear_caches():
        host._read_cpuset.cache_clear()
        host._read_cpu_quota.cache_clear()

    def simulate_host(files=None, affinity=range(64), sibling_affinity=(), **environment):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in environment.items()})
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(sibling_affinity if pid else affinity))
        clear_caches()

    monkeypatch.setattr(host, "FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 512 * GIB // 4096, "SC_PAGE_SIZE": 4096}.get)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    yield simulate_host
    clear_caches()


def get_shares():
    return host.get_cpu_share(), host.get_memory_share() // GIB


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2], ids=["v1", "v2"])
@pytest.mark.parametrize(("rank_count", "expected"), [(1, (16, 64)), (8, (2, 8)), (32, (1, 2))])
def test_ranks_divide_the_limits_of_nested_cgroups(configure_host, files, rank_count, expected):
    configure_host(files, LOCAL_WORLD_SIZE=rank_count)
    assert get_shares() == expected
    assert prefetch.thread_count() == expected[0]


@pytest.mark.parametrize(
    ("environment", "rank_count"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "", "WORLD_SIZE": "many"}, 1),
        ({"LOCAL_WORLD_SIZE": 4, "WORLD_SIZE": 64}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4, "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 4),
        ({"MPI_LOCALNRANKS": 2, "PMI_SIZE": 16}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": 1, "ENVIRONMENT": "BATCH"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": 2}, 4),
        ({"SLURM_NTASKS_PER_NODE": 8, "SLURM_LOCALID": 3, "SLURM_NODEID": 5}, 8),
        ({"SLURM_TASKS_PER_NODE": 16, "SLURM_LOCALID": 0, "ENVIRONMENT": "BATCH"}, 1),
        ({"WORLD_SIZE": 4, "LOCAL_RANK": 0, "NODE_RANK": 0}, 4),  # Lightning
        ({"WORLD_SIZE": 32, "LOCAL_RANK": 0, "NODE_RANK": 1}, 8),
    ],
)
def test_local_ranks_are_counted_under_each_launcher(configure_host, environment, rank_count):
    configure_host(GPU_FILES, **environment)
    assert get_shares() == (64 // rank_count, 512 // rank_count)


@pytest.mark.parametrize(("backend", "rank_count"), [("gloo", 16), ("nccl", 8)])
def test_process_group_bounds_local_ranks_without_a_launcher(
    configure_host, monkeypatch, backend, rank_count
):
    configure_host(GPU_FILES)
    for name, value in {"is_initialized": True, "get_world_size": 16, "get_backend": backend}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert get_shares() == (64 // rank_count, 512 // rank_count)


@pytest.mark.parametrize(
    ("affinity", "sibling_affinity", "expected"),
    [(range(8), range(8, 16), 8), (range(32), range(32, 64), 8), (range(16), range(16), 2)],
    ids=["bound to cores", "bound to sockets", "one mask for all"],
)
def test_affinity_mask_is_divided_only_if_ranks_share_it(
    configure_host, affinity, sibling_affinity, expected
):
    children = {f"proc/{os.getppid()}/task/1/children": "11 12 13 14 15 16 17 18"}
    configure_host(children, affinity, sibling_affinity, LOCAL_WORLD_SIZE=8)
    assert host.get_cpu_share() == expected


def test_ranks_divide_their_cpuset(configure_host):
    files = {name: text for name, text in CGROUP_V2.items() if name.startswith("proc")}
    configure_host(files | {"c g/job/cpuset.cpus.effective": "0-6,7,32-39"}, range(8), LOCAL_WORLD_SIZE=4)
    assert host.get_cpu_share() == 4


def test_each_visible_gpu_gets_a_memory_share(configure_host, monkeypatch):
    configure_host()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert get_shares() == (64, 128)
