"""This process's place among those that train together."""

import json
import math
import operator
import os
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as group

from warpfeed.datasets.threads import POLL_SECONDS

Distributed = bool | tuple[int, int] | None

_topic_counts: Counter[str] = Counter()


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1


def in_group() -> Ranks:
    if group.is_available() and group.is_initialized():
        return Ranks(group.get_rank(), group.get_world_size())
    return Ranks()


def resolve(distributed: Distributed) -> Ranks:
    """As of now: frameworks often make the process group after the loader."""
    if distributed is True:
        return in_group()
    if distributed is None and in_group().world_size > 1:
        raise ValueError(
            "Inside a process group, say what this rank should read: distributed=True divides the dataset "
            "among the ranks, and distributed=False reads all of it. A sampler also decides."
        )
    if not distributed:
        return Ranks()
    if not (isinstance(distributed, tuple | list) and len(distributed) == 2):
        raise TypeError(f"distributed must be True, False or (rank, world_size), not {distributed!r}.")
    ranks = Ranks(*map(operator.index, distributed))
    if not 0 <= ranks.rank < ranks.world_size:
        raise ValueError(f"The rank must be from 0 to below the world size, but distributed={distributed}.")
    return ranks


def check_group_exists() -> None:
    """Without one, each of torchrun's processes would take itself for the only one."""
    if int(os.environ.get("WORLD_SIZE") or 1) > 1 and in_group().world_size == 1:
        raise RuntimeError(
            "distributed=True needs a process group. Call torch.distributed.init_process_group first, "
            "or pass distributed=(rank, world_size)."
        )


def agree_on_seed(seed: int, data: str) -> int:
    """Rank 0's. Every rank of the group must call this, with the same description of its data."""
    facts = [(seed, data)] * group.get_world_size()
    group.all_gather_object(facts, (seed, data))
    for rank, (_, other) in enumerate(facts):
        if other != facts[0][1]:
            raise ValueError(
                f"distributed=True needs the same dataset and settings on all ranks, but rank 0 has "
                f"{facts[0][1]}, and rank {rank} has {other}. If each has its own part, pass "
                "distributed=False."
            )
    return facts[0][0]


class Bulletin:
    """A value that each rank posts in the process group's store, for one loader.

    Unlike a collective, it cannot hang when only some ranks have that loader. Loaders with one `topic` are
    matched across ranks by their order of creation. Without a group, nothing is posted or found.
    """

    def __init__(self, topic: str) -> None:
        self._prefix = f"warpfeed/{topic}/{_topic_counts[topic]}"
        _topic_counts[topic] += 1

    def post_value(self, value: Any) -> None:
        if store := _get_store():
            store.set(f"{self._prefix}/{group.get_rank()}", json.dumps(value))

    def read_value(self, rank: int, timeout_seconds: float = 0) -> Any:
        """Return the value of `rank`, or None if it posts none within `timeout_seconds`."""
        key, deadline = f"{self._prefix}/{rank}", time.monotonic() + timeout_seconds
        while (store := _get_store()) and not store.check([key]):
            if time.monotonic() >= deadline:
                return None
            time.sleep(POLL_SECONDS)
        return store and json.loads(store.get(key))


class EpochMonitor:
    """Detects that another rank runs the same training steps with the order of another epoch.

    A rank that is merely ahead is in another epoch too. So two passes are compared only if they reached the
    same step after the same number of the process group's collectives, of which some came during the pass.
    """

    def __init__(self, bulletin: Bulletin, epoch: int, step_total: int | None) -> None:
        self._bulletin, self._epoch, self._step_total = bulletin, epoch, step_total
        self._initial_collective_count = _count_collectives()
        self._signature: list[int | None] | None = None
        self._next_step: float = 1

    def check_step(self, step_count: int) -> None:
        """Raise RuntimeError if the epochs differ. It works at steps 1, 2, 4 and so on, and never waits."""
        if step_count < self._next_step:
            return
        self._next_step *= 2
        if self._signature is None:
            if (collective_count := _count_collectives()) != self._initial_collective_count:
                self._signature = [step_count, collective_count, self._step_total]
                self._bulletin.post_value([self._signature, self._epoch])
            return
        signature, epoch = self._bulletin.read_value(get_peer_rank()) or (None, None)
        if signature != self._signature:
            return
        if epoch != self._epoch:
            raise RuntimeError(
                f"This rank is in epoch {self._epoch}, but rank {get_peer_rank()} is in epoch {epoch}, so "
                "their samples overlap. A whole pass on only some ranks has this effect. "
                "Call loader.set_epoch(epoch) on all ranks before each epoch."
            )
        self._next_step = math.inf


def get_peer_rank() -> int:
    """Return the rank of the process group with which this one compares its settings."""
    return int(in_group().rank == 0)


def _count_collectives() -> int | None:
    """Return None without a process group, or if its backend does not count them."""
    world: Any = group.group.WORLD if in_group().world_size > 1 else None
    with suppress(RuntimeError):
        return None if world is None else int(world._get_sequence_number_for_group())
    return None


def _get_store() -> Any:
    has_group = group.is_available() and group.is_initialized()
    return group.distributed_c10d._get_default_store() if has_group else None
