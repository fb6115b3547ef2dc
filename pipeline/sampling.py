"""The order of a user's sampler."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch.utils import data

from warpfeed import ranks, state
from warpfeed.batch import Request
from warpfeed.datasets.source import Source
from warpfeed.ops.ragged import Ints
from warpfeed.passes import Pass, PassTracker, Position
from warpfeed.ranks import Bulletin, Ranks
from warpfeed.sampler_rng import GLOBAL_GENERATOR_COUNT, compute_attribute_seeds, compute_global_seeds
from warpfeed.sampler_stream import SamplerStream, draw_stream
from warpfeed.sampler_tree import SamplerTree
from warpfeed.schedule import EpochView, PassPlan, Schedule, compute_attempt_seed, mix_seed
from warpfeed.shard_windows import get_oversized_sharding

BLOCK_SAMPLES = 1024  # substitutes come from the batches nearby, since the sampler may leave others out


class Sampling(Schedule):
    """Makes a sampler's order a function of some seeds and the epoch, so that it can be resumed.

    A pass's order state has `sampler_epoch`, which is set if the user chose it on the sampler;
    `order_checksum`; and `seeded_by_rank`, which is set while a state of version 1 is resumed.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_sampler: Iterable[Iterable[int]],
        batch_size: int | None,
        alone: bool,
        seed: int,
        is_seed_explicit: bool,
    ) -> None:
        """`batch_size` is None unless the loader made `batch_sampler` from the user's sampler."""
        self._tree = SamplerTree(batch_sampler, dataset)
        topic = f"sampler/{batch_size}/{[type(sampler).__name__ for sampler in self._tree.samplers]}"
        super().__init__(seed, topic)
        self._dataset, self._batch_sampler, self._batch_size = dataset, batch_sampler, batch_size
        self._alone, self._initial_seed, self._is_seed_explicit = alone, seed, is_seed_explicit
        self._attribute_seeds = compute_attribute_seeds(self._tree)
        self._seeds_by_rank: dict[str, list[int]] = {}  # this rank's from its first pass on
        self._bulletin = Bulletin(topic)
        self._user_epoch: int | None = None  # of a sampler whose epoch the user sets
        self._loaded: tuple[Position, dict[str, Any]] | None = None  # with its order state
        self._verified_stream: SamplerStream | None = None  # drawn for the loaded position

    def __getstate__(self) -> dict[str, Any]:
        self.get_tracker()
        return vars(self) | {"_verified_stream": None}

    @property
    def ranks(self) -> Ranks:
        return self._tree.find_ranks() or (Ranks() if self._alone else ranks.in_group())

    @property
    def sampler(self) -> Any:
        inner = getattr(self._batch_sampler, "sampler", None)
        if self._batch_size or hasattr(inner, "set_epoch"):
            return inner
        return _SamplerProxy(self, data.SequentialSampler(self._dataset) if inner is None else inner)

    @property
    def batch_sampler(self) -> Any:
        if not self._batch_size or hasattr(self.sampler, "set_epoch"):
            return self._batch_sampler
        view: Any = copy.copy(self._batch_sampler)
        view.sampler = _SamplerProxy(self, view.sampler)
        return view

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._tree.write_epoch(self._tracker.get_next_position().epoch, self._tree.epoch_listeners)
        self._user_epoch = None

    def get_tracker(self) -> PassTracker:
        if (epoch := self._tree.poll_user_epoch()) is not None:
            self._select_epoch(epoch)
            self._user_epoch = epoch
        return self._tracker

    def _plan_pass(self, source: Source, start: Position) -> PassPlan:
        if self._tree.shuffles and get_oversized_sharding(source):
            warnings.warn(
                "The shards do not fit in cache_size, and a sampler's order fetches each many times. "
                "Raise cache_size, or use shuffle=True and distributed=True in place of the sampler.",
                stacklevel=4,
            )
        key = self._get_rank_key()
        seeds = self._seeds_by_rank[key] = self._seeds_by_rank.get(key) or self._choose_seeds(self.seed, {})
        if self.ranks.world_size > 1:
            self._bulletin.post_value(seeds)
        order_state, stream = self._get_loaded_order_state(start), self._verified_stream
        self._verified_stream = None
        if not (order_state and stream):
            order_state = order_state or {"sampler_epoch": self._user_epoch}
            stream = self._draw_stream(self.seed, seeds, start, order_state, self._user_epoch is not None)
        if stream.advances_own_epoch:
            self._user_epoch = None
        seed = compute_attempt_seed(self.seed, start)
        requests = _generate_requests(iter(stream), self.ranks, seed, start.epoch, self._tree.shuffles)
        next(islice(requests, start.step, start.step), None)  # skip on this thread, which may run the sampler
        order_state = order_state | {"order_checksum": stream.checksum}
        partition_epoch = (
            _get_sampler_epoch(start, order_state) if self._partitions_by_epoch(stream) else None
        )
        return PassPlan(requests, stream.step_total, order_state, partition_epoch, stream.prefetch_batches)

    def _partitions_by_epoch(self, stream: SamplerStream) -> bool:
        """Return whether the sampler visibly shards an order that depends on the epoch."""
        tree = self._tree
        depends_on_epoch = stream.uses_generators or (tree.shuffles and bool(tree.epoch_holders))
        return depends_on_epoch and not tree.has_hidden_epoch and tree.find_ranks() is not None

    def _draw_stream(
        self, seed: int, seeds: list[int], start: Position, order_state: Mapping[str, Any], is_epoch_set: bool
    ) -> SamplerStream:
        """Raise ValueError if the order is not that of `order_state`'s checksum."""
        # As under a DataLoader, generators move on with each pass, also while the sampler's epoch does not.
        mixed_seeds = [mix_seed(own_seed, start.epoch) for own_seed in seeds]
        if order_state.get("seeded_by_rank"):
            rank_seed = mix_seed(seed, start.epoch, self.ranks.rank)
            mixed_seeds[:GLOBAL_GENERATOR_COUNT] = [rank_seed] * GLOBAL_GENERATOR_COUNT
        stream = draw_stream(
            self._tree, mixed_seeds, _get_sampler_epoch(start, order_state), self._dataset, is_epoch_set
        )
        if order_state.get("order_checksum", stream.checksum) != stream.checksum:
            raise state.make_mismatch_error(
                {"epoch": start.epoch},
                "a sampler that gave other batches for that epoch. Its settings or its data have changed, "
                "or its order depends on earlier epochs",
            )
        is_random = self._tree.shuffles or stream.uses_generators
        if start.attempt and is_random and order_state.get("sampler_epoch") is None:
            stream.shuffle_batches(compute_attempt_seed(seed, start))
        return stream

    def _choose_seeds(self, seed: int, saved: Mapping[str, Any]) -> list[int]:
        """Choose this rank's seeds, for a loader with `seed` that has loaded `saved`.

        Ranks get equal seeds for a global generator exactly if they seeded it alike, as under a DataLoader.
        A sampler that shards an order needs equal ones, so there an explicit seed is enough.
        """
        seeds_by_rank, is_sharded = saved.get("sampler_seeds", {}), self._tree.find_ranks() is not None
        own_seeds = seeds_by_rank.get(self._get_rank_key(), ())
        if len(own_seeds) == GLOBAL_GENERATOR_COUNT + len(self._attribute_seeds):
            return list(own_seeds)
        if is_sharded and saved and (saver_seeds := seeds_by_rank.get(self._get_rank_key(saved["rank"]))):
            global_seeds = saver_seeds[:GLOBAL_GENERATOR_COUNT]
        elif self._alone or ranks.in_group().world_size == 1 or (is_sharded and self._is_seed_explicit):
            global_seeds = [seed] * GLOBAL_GENERATOR_COUNT
        else:
            global_seeds = compute_global_seeds(self._initial_seed, self._is_seed_explicit)
        return [*global_seeds, *self._attribute_seeds]

    def _get_settings(self) -> dict[str, Any]:
        return {
            "samples": len(self._dataset),
            "batch_size": self._batch_size,
            "world_size": self.ranks.world_size,
            "shuffle": "by a sampler",
        }

    def _get_state_rank(self) -> int:
        group_ranks = ranks.in_group()
        return (group_ranks if group_ranks.world_size > 1 else self.ranks).rank

    def _get_rank_key(self, rank: int | None = None) -> str:
        """Return the key of a rank's seeds. It differs before and after the process group is created."""
        return f"{self._get_state_rank() if rank is None else rank}/{self.ranks.world_size}"

    def _has_same_dataset(self, saving_rank: int | None) -> bool:
        return saving_rank == self._get_state_rank() or self._tree.find_ranks() is not None

    def _get_loaded_order_state(self, position: Position) -> dict[str, Any]:
        return self._loaded[1] if self._loaded and self._loaded[0] == position else {}

    def _save_order_state(self, current: Pass | None) -> dict[str, Any]:
        if self._seeds_by_rank and self.ranks.world_size > 1:
            for rank in range(ranks.in_group().world_size):
                key = self._get_rank_key(rank)
                if key not in self._seeds_by_rank and (seeds := self._bulletin.read_value(rank)):
                    self._seeds_by_rank[key] = seeds
        next_position = self._tracker.get_next_position()
        order_state = current.order_state if current else self._get_loaded_order_state(next_position)
        saved = {"sampler_seeds": copy.deepcopy(self._seeds_by_rank), **order_state}
        if current and current.position.step == current.step_total:  # no batch is left that could differ
            del saved["order_checksum"]
        return saved

    def _load_order_state(self, position: Position, saved: Mapping[str, Any]) -> None:
        order_state: dict[str, Any] = {}
        seeds, stream = self._choose_seeds(saved["seed"], saved), None
        if position.step:
            order_state["sampler_epoch"] = saved.get("sampler_epoch")
            if (saved["version"] == 1 and self.ranks.world_size > 1) or saved.get("seeded_by_rank"):
                order_state["seeded_by_rank"] = True
            if saved.get("rank") == self._get_state_rank() and "order_checksum" in saved:
                order_state["order_checksum"] = saved["order_checksum"]
                if not self._tree.has_hidden_epoch:  # else the user sets it later, and the pass verifies
                    stream = self._draw_stream(
                        saved["seed"], seeds, position, order_state, is_epoch_set=False
                    )
        self._seeds_by_rank = copy.deepcopy(dict(saved.get("sampler_seeds", {}))) | {
            self._get_rank_key(): seeds
        }
        self._loaded, self._verified_stream = (position, order_state) if position.step else None, stream
        self._user_epoch = order_state.get("sampler_epoch")
        self._tree.write_epoch(_get_sampler_epoch(position, order_state), self._tree.epoch_holders)


class _SamplerProxy(EpochView):
    """Adds the loader's `set_epoch` to a sampler. Lightning announces each epoch only through that."""

    def __init__(self, schedule: Schedule, sampler: Any) -> None:
        super().__init__(schedule)
        self._sampler = sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __iter__(self) -> Iterator[int]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)


def _get_sampler_epoch(position: Position, order_state: Mapping[str, Any]) -> int:
    user_epoch: int | None = order_state.get("sampler_epoch")
    return position.epoch if user_epoch is None else user_epoch


def _generate_requests(
    batches: Iterator[Ints], own: Ranks, seed: int, epoch: int, shuffles: bool
) -> Iterator[Request]:
    done = 0
    earlier: list[Ints] = []
    for block in _group_into_blocks(batches):
        spares = np.concatenate(earlier + block) if shuffles else None
        for indices in block:
            places = own.rank + own.world_size * np.arange(done, done + len(indices))
            yield Request(indices, places, seed, epoch, spares)
            done += len(indices)
        earlier = block


def _group_into_blocks(batches: Iterator[Ints]) -> Iterator[list[Ints]]:
    """Yield runs of at least BLOCK_SAMPLES. Raise a sampler's error after the batches before it."""
    block, sample_count = [], 0
    try:
        for batch in batches:
            block.append(batch)
            if (sample_count := sample_count + len(batch)) >= BLOCK_SAMPLES:
                yield block
                block, sample_count = [], 0
    except Exception:
        if block:
            yield block
        raise
    if block:
        yield block
