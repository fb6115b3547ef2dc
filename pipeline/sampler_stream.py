"""Drawing one pass's batches from a user's sampler."""

import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch

from warpfeed.datasets.adapters import as_indices
from warpfeed.ops.draws import permutation
from warpfeed.ops.ragged import Ints
from warpfeed.sampler_rng import PrivateGenerators, sampler_lock
from warpfeed.sampler_snapshot import SamplerSnapshot
from warpfeed.sampler_tree import SamplerTree

EAGER_SAMPLES = 1 << 24  # a longer epoch, or one without a length, is drawn as it goes
# Above the engines' read-ahead, so that the sampler runs on the consumer's thread, which owns the generators.
LOOKAHEAD_SAMPLES, LOOKAHEAD_BATCHES = 1 << 15, 64


class SamplerStream:
    """Batches that are drawn ahead. The sampler's error is raised after the batches before it."""

    def __init__(
        self, tree: SamplerTree, seeds: Sequence[int], epoch: int, dataset: Sized, is_epoch_set: bool
    ) -> None:
        """`is_epoch_set` says that the user has already called a sampler's `set_epoch` with `epoch`."""
        self._generators, self._lock = PrivateGenerators(tree, seeds), threading.RLock()
        self._queue: deque[Ints] = deque()
        self._queued_samples, self._is_exhausted = 0, False
        self._error: Exception | None = None
        self._batches = _iterate_checked(tree.samplers[0], len(dataset))
        with self._generators.install_generators(), ExitStack() as stack:
            # A repeated `set_epoch` may seed the private generators, but must not shuffle a second time.
            is_repeated = is_epoch_set and all(holder.epoch == epoch for holder in tree.epoch_holders)
            snapshot = SamplerSnapshot(
                tree.samplers if is_repeated and not tree.is_from_torch else (), dataset
            )
            for holder in tree.epoch_holders:
                stack.callback(_restore_epoch, holder, holder.epoch)
                holder.set_epoch(epoch)
            if snapshot.is_only_reordered():
                snapshot.restore_containers()
            self._draw_batches(min_batches=1)
            length = _get_length(tree.samplers[0])
            if length * self._queued_samples <= EAGER_SAMPLES:
                self._draw_batches(min_batches=length + 1)
            self._draw_batches(LOOKAHEAD_BATCHES, LOOKAHEAD_SAMPLES)
            self.advances_own_epoch = any(holder.epoch != epoch for holder in tree.epoch_holders)
        self.uses_generators = self._generators.are_used
        self.step_total = len(self._queue) if self._is_exhausted and not self._error else None
        self.checksum = zlib.crc32(np.array(list(map(len, self._queue))).tobytes())
        for batch in self._queue:
            self.checksum = zlib.crc32(batch.tobytes(), self.checksum)

    def __iter__(self) -> Iterator[Ints]:
        while True:
            with self._lock:
                if not self._queue:
                    self.prefetch_batches()
                if not self._queue:
                    break
                batch = self._queue.popleft()
                self._queued_samples -= len(batch)
            yield batch
        if self._error:
            raise self._error

    def prefetch_batches(self) -> None:
        if not self._is_exhausted and (
            len(self._queue) < LOOKAHEAD_BATCHES or self._queued_samples < LOOKAHEAD_SAMPLES
        ):
            with self._lock, self._generators.install_generators():
                self._draw_batches(LOOKAHEAD_BATCHES * 5 // 4, LOOKAHEAD_SAMPLES * 5 // 4)

    def shuffle_batches(self, seed: int) -> None:
        """Reorder the batches that have been drawn."""
        batches = list(self._queue)
        self._queue = deque(batches[index] for index in permutation(seed, 0, len(batches)))

    def _draw_batches(self, min_batches: int, min_samples: int = 0) -> None:
        try:
            while len(self._queue) < min_batches or self._queued_samples < min_samples:
                self._queue.append(next(self._batches))
                self._queued_samples += len(self._queue[-1])
        except StopIteration:
            self._is_exhausted = True
        except Exception as error:
            self._is_exhausted, self._error = True, error


def draw_stream(
    tree: SamplerTree, seeds: Sequence[int], epoch: int, dataset: Sized, is_epoch_set: bool
) -> SamplerStream:
    """Draw a pass, and undo the sampler's in-place shuffle if `seeds` decide it.

    A sampler that seeds that shuffle itself keeps its result, from which it may get the next epoch's order.
    """
    with sampler_lock:
        snapshot = SamplerSnapshot(() if tree.needs_restoring is False else tree.samplers, dataset)
        stream = SamplerStream(tree, seeds, epoch, dataset, is_epoch_set)
        if stream.step_total is None or not snapshot.is_only_reordered():
            tree.needs_restoring = bool(tree.needs_restoring)
            return stream
        if tree.needs_restoring is None:
            snapshot.restore_containers()
            probe = SamplerStream(tree, [seed ^ 1 for seed in seeds], epoch, dataset, is_epoch_set)
            tree.needs_restoring = probe.checksum != stream.checksum
        if tree.needs_restoring:
            snapshot.restore_containers()
        return stream


def _iterate_checked(batch_sampler: Iterable[Iterable[int]], dataset_length: int) -> Iterator[Ints]:
    for batch in batch_sampler:
        values = batch if isinstance(batch, list | np.ndarray | torch.Tensor) else list(batch)
        if not len(indices := as_indices(values, dataset_length)):
            raise ValueError("The batch sampler gave an empty batch.")
        yield indices


def _get_length(batch_sampler: Any) -> int:
    """Return 0 if the sampler has no length."""
    with suppress(TypeError, NotImplementedError, OverflowError):
        return len(batch_sampler)
    return 0


def _restore_epoch(sampler: Any, epoch: Any) -> None:
    """Prefer assignment, since `set_epoch` may also reseed a generator."""
    if "epoch" in getattr(sampler, "__dict__", ()):
        sampler.epoch = epoch
    else:
        sampler.set_epoch(epoch)
