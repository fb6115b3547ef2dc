"""Finding out what a user's sampler consists of, and noticing the user's calls of its `set_epoch`."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from warpfeed.ranks import Ranks

GENERATOR_TYPES = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
RANDOM_SAMPLER_TYPES = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler

_TORCH_SAMPLER_TYPES = (
    data.BatchSampler,
    data.SequentialSampler,
    data.DistributedSampler,
    *RANDOM_SAMPLER_TYPES,
)
_RANK_ATTRIBUTES = ("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes")


class _UnsetEpoch(int):
    """A sampler's initial epoch of 0. `set_epoch(0)` replaces it with a plain 0, which shows the call."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (0,)


class SamplerTree:
    """A batch sampler and all samplers that it wraps."""

    def __init__(self, batch_sampler: Any, dataset: object) -> None:
        self.samplers = list(_walk_samplers(batch_sampler, dataset, set()))
        # Whether each pass must undo an in-place shuffle. None until the first pass shows it.
        self.needs_restoring: bool | None = False if self.is_from_torch else None
        self.epoch_listeners = [s for s in self.samplers if hasattr(s, "set_epoch")]
        # Only these show whether the user has set their epoch. The others are left to the user.
        self.epoch_holders = [s for s in self.epoch_listeners if hasattr(s, "epoch")]
        self.generator_attributes = [
            (sampler, name)
            for sampler in self.samplers
            if hasattr(sampler, "epoch") or not hasattr(sampler, "set_epoch")
            for name, value in _get_attributes(sampler).items()
            if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
        ]
        self._seen_epochs: list[int | None] = [None] * len(self.epoch_holders)
        self._mark_unset_epochs()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._mark_unset_epochs()

    @property
    def is_from_torch(self) -> bool:
        """Whether all samplers are torch's own or plain sequences, whose use of generators is known."""
        known_types = *_TORCH_SAMPLER_TYPES, list, tuple, range, np.ndarray, torch.Tensor
        return all(type(sampler) in known_types for sampler in self.samplers)

    @property
    def has_hidden_epoch(self) -> bool:
        """Whether a sampler has `set_epoch` but no `epoch`, so that the user's calls cannot be detected."""
        return len(self.epoch_listeners) > len(self.epoch_holders)

    @property
    def shuffles(self) -> bool:
        return any(
            isinstance(s, RANDOM_SAMPLER_TYPES) or getattr(s, "shuffle", None) is True for s in self.samplers
        )

    def find_ranks(self) -> Ranks | None:
        """Return the rank and the world size of a sampler that shards the samples itself."""
        for sampler in self.samplers:
            for names in _RANK_ATTRIBUTES:
                rank, world_size = (getattr(sampler, name, None) for name in names)
                if isinstance(rank, int | np.integer) and isinstance(world_size, int | np.integer):
                    return Ranks(int(rank), int(world_size))
        return None

    def poll_user_epoch(self) -> int | None:
        """Return the epoch that has been set on a sampler since the last call, if any."""
        previous, self._seen_epochs = self._seen_epochs, self._read_epochs()
        changed = (
            new for old, new in zip(previous, self._seen_epochs, strict=True) if new not in (old, None)
        )
        return next(changed, None)

    def write_epoch(self, epoch: int, samplers: list[Any]) -> None:
        for sampler in samplers:
            sampler.set_epoch(epoch)
        self._seen_epochs = self._read_epochs()

    def _mark_unset_epochs(self) -> None:
        for number, (holder, epoch) in enumerate(zip(self.epoch_holders, self._read_epochs(), strict=True)):
            if epoch == 0 and self._seen_epochs[number] is None:
                if type(_get_attributes(holder).get("epoch")) is int:
                    holder.epoch = _UnsetEpoch()
                self._seen_epochs[number] = self._read_epochs()[number]

    def _read_epochs(self) -> list[int | None]:
        epochs = (holder.epoch for holder in self.epoch_holders)
        return [None if epoch is None or isinstance(epoch, _UnsetEpoch) else int(epoch) for epoch in epochs]


def _get_attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _walk_samplers(sampler: Any, dataset: object, seen_ids: set[int]) -> Iterator[Any]:
    if id(sampler) in seen_ids:
        return
    seen_ids.add(id(sampler))
    yield sampler
    attributes = _get_attributes(sampler) | {"sampler": getattr(sampler, "sampler", None)}
    for name, value in attributes.items():
        for child in value if name.endswith("samplers") and isinstance(value, list | tuple) else [value]:
            if isinstance(child, data.Sampler) or (
                child is not None and name.endswith(("sampler", "samplers"))
            ):
                yield from _walk_samplers(child, dataset, seen_ids)
    # A DistributedSampler can shard another sampler through a dataset of its indices, as Lightning's does.
    if isinstance(sampler, data.DistributedSampler) and attributes.get("dataset") is not dataset:
        for child in _get_attributes(attributes.get("dataset")).values():
            if isinstance(child, data.Sampler):
                yield from _walk_samplers(child, dataset, seen_ids)
