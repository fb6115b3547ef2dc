"""The loader."""

import copy
import math
import operator
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import cached_property, partial
from numbers import Real
from typing import Any, Literal, get_args

import torch
from torch.utils.data import BatchSampler

from warpfeed.batch import Request, Result, Skipped
from warpfeed.cache import Place
from warpfeed.datasets.adapters import as_source, check_dataset, float_pixel
from warpfeed.datasets.items import Dataset
from warpfeed.engine import Device, Engine
from warpfeed.ops.op import Op
from warpfeed.ops.pillow import Background
from warpfeed.order import Order
from warpfeed.passes import PassTracker
from warpfeed.ranks import Distributed
from warpfeed.recipe import OnError, Recipe
from warpfeed.sampling import Sampling
from warpfeed.schedule import Schedule
from warpfeed.timings import Timings

_USUAL_BATCH_SIZE = 64  # sets how far to work ahead of a batch sampler


class Loader:
    """Iterates over `(images, targets)`, and makes the next batches while the caller works.

    Images are one NCHW tensor, or a list of CHW tensors if their sizes differ. All tensors are the caller's
    to keep. Each pass is a new epoch, with its own order and random draws.

    Args:
        dataset: One of `warpfeed.datasets`, or a sequence of (path, file bytes, PIL image or array; target).
        ops: Transforms from `warpfeed.ops`, applied in order.
        sampler, batch_sampler: As for a DataLoader.
        seed: With the epoch, decides the order and every draw. None takes one from torch's generator.
        distributed: True divides the dataset among the process group's ranks, and `(rank, world_size)` among
            others, with 0 as the default seed. False confirms that this rank reads all of it.
        even_batches: True deals whole batches to the ranks in turn, and fills the last step from the first
            samples. False gives each sample once, even if the ranks' steps then differ.
        device: None takes the current GPU, if there is one, at the first iteration.
        dtype: Floats hold 0..1 before `Normalize` or an operator; `torch.uint8` holds 0..255.
        channels_last: Store images in `torch.channels_last` order. Their shape stays NCHW.
        mode: "RGB", or "L" for one grey channel.
        exif: Turn images upright by their EXIF orientation.
        background: The colour that transparent images are composited over. None drops alpha.
        on_error: "skip" lists bad samples in `skipped` and goes on. When shuffling, another sample takes the
            place of each; otherwise its row is dropped.
        return_index: Also yield the samples' indices in the dataset, as a tensor on the CPU.
        cache: Keep JPEG files in pinned "host" memory or on the "device", from which later epochs decode them
            sooner and with the same results. What does not fit is read again.
        cache_bytes: The most that it takes. None allows a quarter of the device's memory, or of this rank's
            share of the host's.
        decoder: "dali" decodes JPEG with a GPU's hardware engines. It is slower, and its pixels differ a
            little from Pillow's.
    """

    def __init__(
        self,
        dataset: Dataset,
        ops: Iterable[Op] = (),
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        seed: int | None = None,
        distributed: Distributed = None,
        even_batches: bool | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        mode: str = "RGB",
        exif: bool = True,
        background: Background = "white",
        on_error: OnError = "raise",
        return_index: bool = False,
        cache: Place | None = None,
        cache_bytes: int | None = None,
        decoder: Literal["warpfeed", "dali"] = "warpfeed",
    ) -> None:
        _check_decoding(cache, cache_bytes, decoder)
        check_dataset(dataset)
        batch_size, shuffle, drop_last = operator.index(batch_size), bool(shuffle), bool(drop_last)
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        if batch_sampler is not None and (batch_size != 1 or drop_last or sampler is not None):
            raise ValueError("batch_sampler takes the place of batch_size, drop_last and sampler.")
        self._dataset, self._batch_size = dataset, batch_size if batch_sampler is None else None
        self.shuffle, self.drop_last, self._return_index = shuffle, drop_last, return_index
        self._recipe = Recipe(
            ops,
            mode=mode,
            exif=exif,
            background=background,
            dtype=dtype,
            channels_last=channels_last,
            stack=True,
            on_error=on_error,
            floats=float_pixel(dataset),
        )
        self._open_source = partial(as_source, dataset, self._recipe.to_pixels)

        if sampler is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if batch_sampler is not None and (shuffle or distributed or even_batches is not None):
            raise ValueError(
                "A sampler decides the order and each rank's share. "
                "Leave out shuffle, distributed and even_batches."
            )
        even_batches = None if even_batches is None else bool(even_batches)
        is_seed_explicit, seed = seed is not None, _choose_seed(seed, distributed)
        self._schedule: Schedule = (
            Order(dataset, self._open_source, batch_size, shuffle, drop_last, even_batches, distributed, seed)
            if batch_sampler is None
            else Sampling(
                dataset, batch_sampler, self._batch_size, distributed is False, seed, is_seed_explicit
            )
        )
        budget = None if cache_bytes is None else int(cache_bytes)
        self._open_engine = partial(Engine, device, cache, budget, decoder == "dali")
        self._timings = Timings()
        self._skipped: dict[int, Skipped] = {}

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """None with a batch sampler."""
        return self._batch_size

    @property
    def sampler(self) -> Any:
        return self._schedule.sampler

    @property
    def batch_sampler(self) -> Any:
        return self._schedule.batch_sampler

    @property
    def seed(self) -> int:
        return self._schedule.seed

    @property
    def device(self) -> torch.device:
        """Where the batches are. Asking settles `device=None`."""
        return self._engine.device

    @property
    def skipped(self) -> list[Skipped]:
        """`(index, name, cause)` of each bad sample that this rank has met, once."""
        return list(self._skipped.values())

    def timings(self) -> Timings:
        """Where the time of all passes so far went. Print it."""
        return copy.deepcopy(self._timings)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. Without a call, passes count up from 0."""
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the consumed batches. It serves all ranks that took the same passes."""
        return self._schedule.save_state(self._open_source)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with its seed."""
        self._schedule.load_state(self._open_source(), state_dict)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        tracker = self._schedule.get_tracker()
        return self._run(self._engine, (tracker, tracker.pass_count))

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens its own engine, with an empty cache."""
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    @cached_property
    def _engine(self) -> Engine:
        return self._open_engine()

    def _run(self, engine: Engine, created_at: tuple[PassTracker, int]) -> Iterator[tuple[Any, ...]]:
        """A pass begins at its first batch, since frameworks make iterators early, and drop some unused."""
        asked, source, tracker = time.perf_counter(), self._open_source(), self._schedule.get_tracker()
        is_concurrent = tracker.pass_count > (created_at[1] if tracker is created_at[0] else 0)
        current, requests, finish_step = self._schedule.begin_pass(source, is_concurrent)
        errors: list[Exception] = []
        requests, depth = _defer_error(requests, errors), self.batch_size or _USUAL_BATCH_SIZE
        is_exhausted, pid = False, os.getpid()
        try:
            with closing(engine.run(source, self._recipe, requests, depth, self._timings)) as results:
                for result in results:
                    tracker.advance_pass(current)
                    self._record(result, time.perf_counter() - asked)
                    if len(result.indices) or current.is_distributed:  # the other ranks take this step
                        indices = (torch.from_numpy(result.indices.copy()),) if self._return_index else ()
                        yield result.images, result.targets, *indices
                    if os.getpid() != pid:
                        raise RuntimeError(
                            "This iterator was forked without its threads. Call iter(loader) again."
                        )
                    asked = time.perf_counter()
                    finish_step()
            if errors:
                raise errors.pop()
            is_exhausted = True
        finally:
            tracker.end_pass(current, is_exhausted)

    def _record(self, result: Result, waited: float) -> None:
        self._timings.images += len(result.indices)
        self._timings.stalled += waited
        self._timings.cached += result.cached
        if result.pillow_reasons:
            self._timings.pillow_files.update(result.pillow_reasons)
        for skipped in result.skipped:
            self._skipped[skipped.index] = skipped


def _defer_error(requests: Iterator[Request], errors: list[Exception]) -> Iterator[Request]:
    """End `requests` at an error, and append that to `errors`. The engine reads ahead of the consumer."""
    try:
        yield from requests
    except Exception as error:
        errors.append(error)


def _check_decoding(cache: Place | None, cache_bytes: int | None, decoder: str) -> None:
    if cache not in (None, *get_args(Place)):
        raise ValueError(f"cache must be 'host', 'device' or None, not {cache!r}.")
    if cache_bytes is not None and not cache:
        raise ValueError("cache_bytes is the budget of a cache. Pass cache='host' or cache='device' with it.")
    if cache_bytes is not None and not (isinstance(cache_bytes, Real) and 0 <= cache_bytes < math.inf):
        raise ValueError(f"cache_bytes must be a number of bytes, such as 20 * 10**9, not {cache_bytes!r}.")
    if decoder not in ("warpfeed", "dali"):
        raise ValueError(f"decoder must be 'warpfeed' or 'dali', not {decoder!r}.")
    if cache and decoder == "dali":
        raise ValueError("A cache holds files in a form that DALI cannot read. Leave out cache or decoder.")


def _choose_seed(seed: int | None, distributed: Distributed) -> int:
    if seed is not None:
        return operator.index(seed) % 2**64
    if isinstance(distributed, tuple | list):
        return 0  # these ranks cannot ask each other, and need the same order
    return int(torch.randint(2**63 - 1, (), device="cpu"))
