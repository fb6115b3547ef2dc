"""The loader's own order: a pure function of the seed, the position, the rank and the world size."""

from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Sampler

from warpfeed import ranks
from warpfeed.batch import Request
from warpfeed.datasets.source import Sharding, Source
from warpfeed.ops.draws import permutation
from warpfeed.ops.ragged import Ints
from warpfeed.partition import Partition
from warpfeed.passes import Pass, Position
from warpfeed.ranks import Bulletin, Distributed, Ranks
from warpfeed.schedule import EpochView, PassPlan, Schedule, compute_attempt_seed
from warpfeed.shard_windows import find_windows, get_oversized_sharding

PEER_TIMEOUT_SECONDS = 5  # for another rank to create its loader, after which their seeds are not compared


class _Share(NamedTuple):
    """A rank's part of an epoch."""

    indices: Ints
    places: Ints
    spares: Ints | None = None
    windows: tuple[slice, ...] = ()


class Order(Schedule):
    def __init__(
        self,
        dataset: Sized,
        open_source: Callable[[], Source],
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        even_batches: bool | None,
        distributed: Distributed,
        seed: int,
    ) -> None:
        topic = f"order/{batch_size}/{shuffle}/{drop_last}/{even_batches}"
        super().__init__(seed, f"{topic}/{bool(distributed)}")
        self._dataset, self._open_source, self._distributed = dataset, open_source, distributed
        self._batching: tuple[int, bool, bool, bool | None] = batch_size, shuffle, drop_last, even_batches
        self._is_synchronized = False
        self._synchronize_settings()
        self._initial_seed, self._bulletin = seed, None
        if isinstance(distributed, tuple | list) and self.ranks.world_size > 1:
            self._bulletin = Bulletin(f"{topic}/{self.ranks.world_size}")
            self._bulletin.post_value([seed, len(dataset)])

    @property
    def ranks(self) -> Ranks:
        return ranks.resolve(self._distributed)

    @property
    def partition(self) -> Partition:
        return Partition(len(self._dataset), self.ranks.rank, self.ranks.world_size, *self._batching)

    @property
    def sampler(self) -> "_Indices":
        return _Indices(self)

    @property
    def batch_sampler(self) -> "_Batches":
        return _Batches(self)

    def compute_next_indices(self) -> Ints:
        return self._compute_share(self._open_source(), self._tracker.get_next_position()).indices

    def _plan_pass(self, source: Source, start: Position) -> PassPlan:
        if self._distributed is True:
            ranks.check_group_exists()
        self._synchronize_settings()
        self._compare_with_peer()
        bounds, seed = self.partition.compute_step_bounds(), compute_attempt_seed(self.seed, start)
        share, steps = self._compute_share(source, start), pairwise(bounds[start.step :])
        requests = _generate_requests(source, share, steps, seed, start.epoch)
        return PassPlan(requests, len(bounds) - 1, {}, start.epoch if self.partition.shuffle else None)

    def _get_settings(self) -> dict[str, Any]:
        partition = self.partition
        changes_order = partition.world_size > 1 and (partition.even_batches or partition.shuffle)
        return {
            "samples": partition.total,
            "batch_size": partition.batch_size,
            "world_size": partition.world_size,
            "shuffle": partition.shuffle,
            "even_batches": partition.even_batches if changes_order else None,
            "cache_size": self._exceeded_cache_size,
        }

    def _get_state_rank(self) -> int:
        return (self.ranks if self._distributed else ranks.in_group()).rank

    def _has_same_dataset(self, saving_rank: int | None) -> bool:
        return bool(self._distributed) or saving_rank == self._get_state_rank()

    def _save_order_state(self, current: Pass | None) -> dict[str, Any]:
        return {}

    def _load_order_state(self, position: Position, saved: Mapping[str, Any]) -> None:
        """The seed and the position decide the whole order."""

    def _compute_share(self, source: Source, position: Position) -> _Share:
        partition = self.partition
        if sharding := get_oversized_sharding(source):
            return self._compute_windowed_share(sharding, position)
        epoch_positions = partition.compute_epoch_positions()
        if not partition.shuffle:
            return _Share(epoch_positions % max(partition.total, 1), epoch_positions)
        order = permutation(self.seed, position.epoch, partition.total)
        indices = order.take(epoch_positions, mode="wrap")
        if position.attempt:
            indices = indices[
                permutation(compute_attempt_seed(self.seed, position), position.epoch, len(indices))
            ]
        return _Share(indices, epoch_positions, order)

    def _compute_windowed_share(self, sharding: Sharding, position: Position) -> _Share:
        """Shuffle the shards, give each rank a run of their samples, and shuffle those within windows."""
        partition, epoch = self.partition, position.epoch
        epoch_positions = partition.compute_epoch_positions()
        if not partition.shuffle:
            own = epoch_positions if partition.deals_batches else partition.compute_contiguous_positions()
            indices = own % partition.total
            return _Share(
                indices, epoch_positions, None, find_windows(sharding, indices, partition.world_size)
            )

        def shuffle_shards(indices: Ints, seed: int) -> Ints:
            shard_order = permutation(seed, epoch, len(sharding.sizes))
            return indices[np.argsort(shard_order[sharding.shards[indices]], kind="stable")]

        order = shuffle_shards(np.arange(partition.total), self.seed)
        seed = compute_attempt_seed(self.seed, position)
        indices = shuffle_shards(order.take(partition.compute_contiguous_positions(), mode="wrap"), seed)
        windows = find_windows(sharding, indices, partition.world_size)
        for number, window in enumerate(windows):
            window_seed = (seed + 1 + partition.rank + partition.world_size * number) % 2**64
            indices[window] = indices[window][permutation(window_seed, epoch, window.stop - window.start)]
        return _Share(indices, epoch_positions, indices, windows)

    @cached_property
    def _exceeded_cache_size(self) -> int | None:
        sharding = get_oversized_sharding(self._open_source())
        return sharding.budget if sharding else None

    def _synchronize_settings(self) -> None:
        if self.ranks.world_size > 1 and self._distributed is True and not self._is_synchronized:
            data = f"{len(self._dataset):,} samples" + " that outgrow cache_size" * bool(
                self._exceeded_cache_size
            )
            data += ", with batch_size={}, shuffle={}, drop_last={} and even_batches={}".format(
                *self._batching
            )
            self.seed, self._is_synchronized = ranks.agree_on_seed(self.seed, data), True
        self.partition.check_equal_steps()

    def _compare_with_peer(self) -> None:
        """Raise ValueError if explicit ranks would divide different orders, and a process group can tell."""
        group_ranks, partition = ranks.in_group(), self.partition
        if self._bulletin is None or group_ranks.world_size == 1:
            return
        own = [self._initial_seed, partition.total]
        self._bulletin.post_value(own)
        peer_rank, is_whole_group = ranks.get_peer_rank(), group_ranks.world_size == partition.world_size
        seed, total = self._bulletin.read_value(peer_rank, PEER_TIMEOUT_SECONDS * is_whole_group) or own
        if (total != own[1] and is_whole_group) or (total == own[1] and seed != own[0] and partition.shuffle):
            raise ValueError(
                f"distributed={self._distributed} needs the same seed and dataset on all ranks, but this "
                f"one has seed={own[0]} and {own[1]:,} samples, and rank {peer_rank} has seed={seed} and "
                f"{total:,} samples."
            )
        self._bulletin = None


def _generate_requests(
    source: Source, share: _Share, steps: Iterator[tuple[int, int]], seed: int, epoch: int
) -> Iterator[Request]:
    starts = [window.start for window in share.windows]
    holds: dict[int, object] = {}
    for start, end in steps:
        spares = share.spares
        if share.windows:
            first, last = bisect(starts, start) - 1, bisect(starts, end - 1) - 1
            holds = {
                number: holds.get(number) or source.hold(share.indices[window])
                for number, window in enumerate(share.windows[first : last + 2], first)
            }
            spares = None if spares is None else spares[starts[first] : share.windows[last].stop]
        yield Request(share.indices[start:end], share.places[start:end], seed, epoch, spares, holds)


class _Indices(EpochView, Sampler[int]):
    """A view of the next pass."""

    _schedule: Order

    def __len__(self) -> int:
        return self._schedule.partition.count_samples()

    def __iter__(self) -> Iterator[int]:
        return map(int, self._schedule.compute_next_indices())


class _Batches(EpochView, Sampler[list[int]]):
    """A view of the next pass."""

    _schedule: Order

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self.sampler, partition = order.sampler, order.partition
        self.batch_size, self.drop_last = partition.batch_size, partition.drop_last

    def __len__(self) -> int:
        return self._schedule.partition.count_steps()

    def __iter__(self) -> Iterator[list[int]]:
        indices = self._schedule.compute_next_indices()
        bounds = self._schedule.partition.compute_step_bounds()
        return (indices[start:end].tolist() for start, end in pairwise(bounds))
