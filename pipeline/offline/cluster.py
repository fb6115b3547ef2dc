"""Spreading a job's shards over a Ray cluster.

A task makes a few shards with the code that one machine runs. Ray repeats it if its worker dies, and it
passes over what is there by then.
"""

import logging
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from warpfeed.datasets.source import StoreError
from warpfeed.offline.identity import Survey, survey
from warpfeed.offline.sweep import runs_of
from warpfeed.offline.writing import Job, write_shards

RETRIES = 5  # of a task whose worker died
TASK_SHARDS = 8  # at most. In a task, the disk takes one shard while the GPU makes the next.

_TASKS_FOR_A_WORKER = 4  # where there are so many shards, so that all workers end at about the same time


def write_on_cluster(
    address: str | None,
    job: Job,
    surveys: Sequence[Survey],
    numbers: list[int],
    advance: Callable[[int], object],
) -> None:
    with _connected(address) as ray:
        workers, needs = _workers(ray, job.inputs.device)
        # Without max_calls=0, Ray would start a new process for each task that takes a GPU.
        task = ray.remote(max_retries=RETRIES, max_calls=0, **needs)(_write_some)
        pickled = ray.put(ray.cloudpickle.dumps(job))
        groups = runs_of(numbers, min(max(len(numbers) // (workers * _TASKS_FOR_A_WORKER), 1), TASK_SHARDS))
        waiting = [
            task.remote(pickled, {number: surveys[number] for number in group}, needs) for group in groups
        ]
        try:
            while waiting:
                [done], waiting = ray.wait(waiting)
                advance(ray.get(done))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        finally:
            for other in waiting:
                ray.cancel(other, force=True)


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address:  # Ray would try a mistyped one twenty times
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    try:
        import ray
    except ImportError as error:
        raise ImportError("A cluster needs Ray. Run `pip install ray`, on all nodes.") from error
    if ray.is_initialized():
        if address:
            raise ValueError(f"This process is already connected to Ray. Pass ray=True, and not {address!r}.")
        yield ray
        return
    ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    try:
        yield ray
    finally:
        ray.shutdown()


def _workers(ray: Any, device: Any) -> tuple[int, dict[str, float]]:
    """How many run at once, and what each takes: a GPU, or else a node, since the engine uses all cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, wanted = int(sum(node.get("GPU", 0) for node in nodes)), torch.device(device or "cuda")
    if wanted.index is not None:
        raise ValueError(f"Ray chooses the GPUs. Leave out the number in '{wanted}'.")
    if gpus and wanted.type != "cpu":
        return gpus, {"num_gpus": 1}
    if device and wanted.type == "cuda":
        raise RuntimeError("The Ray cluster has no GPU.")
    cores = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    return len(cores), {"num_cpus": min(cores)}


def _write_some(pickled: bytes, surveys: dict[int, Survey], needs: dict[str, float]) -> int:
    """Returns how many samples these shards are made from."""
    os.environ["LOCAL_WORLD_SIZE"] = str(_count_node_workers(needs))  # each takes its share of the cores
    job = _unpickle(pickled)
    job.destination.check_claim()
    sweep = job.format.sweep(job.inputs)
    source = sweep.source
    missing = [number for number in surveys if not job.destination.has(number)]
    for number in missing:  # or a node without the files would skip them all as bad
        if survey(source, job.runs[number]) != surveys[number]:
            raise StoreError(
                f"On {os.uname().nodename}, the samples from {source.name(job.runs[number].start)} on are "
                "not what the job began with. All nodes must see the same files, unchanged."
            )
    write_shards(job, sweep, missing, lambda samples: None)
    return sum(len(job.runs[number]) for number in surveys)


def _count_node_workers(needs: dict[str, float]) -> int:
    """Return how many tasks with `needs` this worker's node runs at once."""
    import ray

    node_id = ray.get_runtime_context().get_node_id()
    [resources] = [node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id]  # type: ignore[no-untyped-call]
    return int(resources["GPU"] if "num_gpus" in needs else resources["CPU"] // needs["num_cpus"])


@lru_cache(maxsize=1)
def _unpickle(pickled: bytes) -> Job:
    job: Job = pickle.loads(pickled)
    return job
