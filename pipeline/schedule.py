"""What decides the samples of each step."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from warpfeed import state
from warpfeed.batch import Request
from warpfeed.datasets.source import Source
from warpfeed.ops.draws import SAMPLER, Draws
from warpfeed.passes import Pass, PassTracker, Position
from warpfeed.ranks import Bulletin, EpochMonitor, Ranks


class PassPlan(NamedTuple):
    requests: Iterator[Request]  # another thread may consume them
    step_total: int | None
    order_state: dict[str, Any]
    partition_epoch: int | None  # the epoch that all ranks must share, if it decides each one's samples
    prefetch: Callable[[], None] = lambda: None  # for the consumer's thread to call after each batch


class Schedule(ABC):
    def __init__(self, seed: int, topic: str) -> None:
        """`topic` describes the settings, by which the loaders of different ranks are matched."""
        self.seed, self._epoch_bulletin = seed, Bulletin(f"epoch/{topic}")
        self._tracker = PassTracker(Position(0), is_explicit=False)

    @property
    def epoch(self) -> int:
        """That of the next pass."""
        return self.get_tracker().get_next_position().epoch

    def set_epoch(self, epoch: int) -> None:
        self._select_epoch(operator.index(epoch))

    def get_tracker(self) -> PassTracker:
        return self._tracker

    def begin_pass(
        self, source: Source, is_concurrent: bool
    ) -> tuple[Pass, Iterator[Request], Callable[[], None]]:
        """Return the pass, its requests, and a function for the consumer to call after each batch."""
        tracker = self.get_tracker()
        start = tracker.get_next_position(is_concurrent)
        plan = self._plan_pass(source, start)
        current = Pass(start, self.ranks.world_size > 1, plan.step_total, plan.order_state)
        tracker.begin_pass(current)
        if not current.is_distributed or plan.partition_epoch is None:
            return current, plan.requests, plan.prefetch
        monitor = EpochMonitor(self._epoch_bulletin, plan.partition_epoch, plan.step_total)

        def finish_step() -> None:
            monitor.check_step(current.step_count)
            plan.prefetch()

        return current, plan.requests, finish_step

    def save_state(self, open_source: Callable[[], Source]) -> dict[str, Any]:
        tracker = self.get_tracker()
        current = tracker.get_current_pass()
        position = current.position if current else tracker.get_next_position()
        if (identity := current.dataset_identity if current else None) is None:
            identity = open_source().compute_identity().hex()  # in time linear in the number of samples
        if current:
            current.dataset_identity = identity
        origin = {"rank": self._get_state_rank(), "dataset": identity}
        settings = self._get_settings() | origin | self._save_order_state(current)
        return state.encode_state(self.seed, position, settings)

    def load_state(self, source: Source, state_dict: Mapping[str, Any]) -> None:
        position, saved = state.decode_state(state_dict, self._get_settings())
        if saved.get("dataset") and self._has_same_dataset(saved.get("rank")):
            identity = source.compute_identity().hex()
            if identity and identity != saved["dataset"]:
                raise state.make_mismatch_error(
                    saved, "another dataset: its samples' names, order or labels differ from this one's"
                )
        self._load_order_state(position, saved)
        self.seed, self._tracker = saved["seed"], PassTracker(position, is_explicit=True)

    def _select_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass's. A loaded position in that epoch is kept."""
        position = self._tracker.get_next_position()
        is_kept = position.epoch == epoch and position.step > 0
        self._tracker = PassTracker(position if is_kept else Position(epoch), is_explicit=True)

    @property
    @abstractmethod
    def ranks(self) -> Ranks: ...

    @property
    @abstractmethod
    def sampler(self) -> Any: ...

    @property
    @abstractmethod
    def batch_sampler(self) -> Any: ...

    @abstractmethod
    def _plan_pass(self, source: Source, start: Position) -> PassPlan: ...

    @abstractmethod
    def _get_settings(self) -> dict[str, Any]:
        """Return what the order depends on, besides the seed and the position."""

    @abstractmethod
    def _get_state_rank(self) -> int:
        """Return the number that tells this process's state from those of the other ranks."""

    @abstractmethod
    def _has_same_dataset(self, saving_rank: int | None) -> bool:
        """Return whether this rank must have the dataset of the rank that saved a state."""

    @abstractmethod
    def _save_order_state(self, current: Pass | None) -> dict[str, Any]: ...

    @abstractmethod
    def _load_order_state(self, position: Position, saved: Mapping[str, Any]) -> None:
        """Adopt the keys that `_save_order_state` wrote, or raise ValueError and change nothing."""


class EpochView:
    """The part of a sampler's interface through which frameworks choose a loader's epoch."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    @property
    def epoch(self) -> int:
        return self._schedule.epoch

    def set_epoch(self, epoch: int) -> None:
        self._schedule.set_epoch(epoch)


def mix_seed(seed: int, epoch: int, stream: int = 0) -> int:
    return int(Draws(seed % 2**64, epoch, SAMPLER, np.array([stream])).keys()[0])


def compute_attempt_seed(seed: int, position: Position) -> int:
    """Return the seed of a pass's draws, and of its order within the rank's samples."""
    return mix_seed(seed, position.epoch, -position.attempt) if position.attempt else seed
