"""Taking runs of a dataset's samples through the engine, in order."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from warpfeed.batch import Request, Result, Skipped
from warpfeed.chunk import split
from warpfeed.datasets.adapters import as_source, check_dataset, float_pixel, parts_of
from warpfeed.datasets.annotations import Annotated
from warpfeed.datasets.items import Dataset
from warpfeed.datasets.source import Bytes, Ints
from warpfeed.datasets.threads import thread_pool
from warpfeed.engine import Device, Engine
from warpfeed.offline.original_files import count_pixels
from warpfeed.offline.outages import OutageGuard
from warpfeed.ops import CenterCrop
from warpfeed.ops.containers import Ops, as_ops
from warpfeed.ops.dense import Images, tensors_of
from warpfeed.ops.digests import Digest, Digested
from warpfeed.ops.op import FloatOp, Op
from warpfeed.ops.pillow import Background, parse_background
from warpfeed.prefetch import thread_count
from warpfeed.recipe import OnError, Recipe
from warpfeed.timings import Timings

Value = TypeVar("Value")
Numbers = TypeVar("Numbers", range, list[int])

# A batch has about so many bytes of files, and at most so many images.
DIGESTED_BATCH = 56 << 20, 512
UNSIZED_BATCH = 256 << 10, 64  # of stored images without a set size, which may be far above their files
VALIDATED_BATCH = 4 << 20, 256  # on the CPU
SIZED_IMAGES = 16

# A file's size does not bound its pixels, so these limits count decoded bytes. One image may exceed them.
MAX_BATCH_BYTES = 32 << 20  # of a batch of stored images without a set size
MAX_PENDING_BYTES = 256 << 20  # of the images that wait for Pillow's threads

DEFAULT_BACKGROUND = parse_background("white")

_PROBED_FILES = 64
_MEASURED_BATCHES = 16  # whose headers are read in one call
_MASK_PIXEL_BYTES = 12  # a float32 value, and then an int64 one


class Inputs(NamedTuple):
    """What to do to each sample, with a loader's meanings."""

    dataset: Dataset
    ops: Ops
    mode: str
    exif: bool
    on_error: OnError
    seed: int
    device: Device
    background: tuple[int, ...] | None
    initial_sizes: Ints | None = None  # for each sample, in bytes, once the job has measured them

    @classmethod
    def checked(
        cls,
        dataset: Dataset,
        ops: Iterable[Op],
        *,
        exif: bool,
        on_error: OnError,
        device: Device,
        mode: str = "RGB",
        seed: int = 0,
        background: Background = DEFAULT_BACKGROUND,
    ) -> Self:
        check_dataset(dataset)
        if not len(dataset):
            raise ValueError("The dataset has no samples.")
        ops = as_ops(ops)
        if mixing := [op for op in ops if op.mixes]:
            raise ValueError(f"{mixing[0]} mixes a batch's samples. Leave it to the loader that trains.")
        seed = operator.index(seed) % 2**64
        return cls(dataset, ops, mode, bool(exif), on_error, seed, device, parse_background(background))

    @property
    def changes_pixels(self) -> bool:
        return bool(self.ops) or self.mode != "RGB" or not self.exif or self.background != DEFAULT_BACKGROUND

    @property
    def has_function(self) -> bool:
        return any(op.takes_batches for op in self.ops)

    @property
    def is_annotated(self) -> bool:
        return any(isinstance(part, Annotated) for part in parts_of(self.dataset))

    @property
    def gives_floats(self) -> bool:
        return bool(float_pixel(self.dataset)) or any(isinstance(op, FloatOp) for op in self.ops)

    @property
    def usual_dtype(self) -> torch.dtype:
        """A user's function gets floats, as it does from a loader."""
        return torch.float32 if self.gives_floats or self.has_function else torch.uint8


class Sweep:
    """A result's images are `Digested` where a GPU can do `digest` as it decodes, and tensors elsewhere."""

    def __init__(self, inputs: Inputs, dtype: torch.dtype, digest: Digest | None = None) -> None:
        self.inputs = inputs
        self.recipe = Recipe(
            inputs.ops,
            mode=inputs.mode,
            exif=inputs.exif,
            dtype=dtype,
            channels_last=False,
            stack=True,
            background=inputs.background,
            on_error=inputs.on_error,
            floats=float_pixel(inputs.dataset),
            offline=True,
            digest=None if inputs.is_annotated else digest,
        )
        if self.recipe.has_views:
            raise ValueError("Views makes several images of each sample. Run a job for each view.")
        source = as_source(inputs.dataset, self.recipe.to_pixels)
        self.source = OutageGuard(source, inputs.dataset, inputs.initial_sizes)
        channel_count = source.floats.channels if source.floats else 3
        self._pixel_bytes = channel_count * dtype.itemsize + _MASK_PIXEL_BYTES * inputs.is_annotated

    @cached_property
    def usual_bytes(self) -> int:
        """Of a file, by some from all over the dataset, or by the first if others would be downloaded."""
        step = 1 if self.source.sharding() else len(self.source) // _PROBED_FILES + 1
        spans = self.source.fetch(
            np.array(range(0, len(self.source), step)[:_PROBED_FILES]), thread_count()
        ).spans
        return int(spans["length"].sum() // max(np.count_nonzero(spans["length"]), 1)) + 1

    def results(self, runs: Iterable[range] | None = None) -> closing[Any]:
        """One for each batch of these runs, or of all samples. A sample's draws depend on its index alone."""
        runs = [range(len(self.source))] if runs is None else runs
        batches = chain.from_iterable(map(self._iterate_batches, runs))
        requests = (self._request(np.arange(batch.start, batch.stop)) for batch in batches)
        return closing(self.engine.run(self.source, self.recipe, requests, self._batch_size, Timings()))

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.inputs.device)

    @cached_property
    def _batch_size(self) -> int:
        if self.engine.gpu and self.recipe.digest:
            return self._limit_batch(*DIGESTED_BATCH)
        return SIZED_IMAGES if self.recipe.sets_size else self._limit_batch(*UNSIZED_BATCH)

    def _limit_batch(self, max_file_bytes: int, max_image_count: int) -> int:
        return min(max_file_bytes // self.usual_bytes + 1, max_image_count)

    def _iterate_batches(self, run: range) -> Iterator[range]:
        if self.recipe.sets_size or (self.engine.gpu and self.recipe.digest) or self._batch_size == 1:
            yield from runs_of(run, self._batch_size)
            return
        for window in runs_of(run, _MEASURED_BATCHES * self._batch_size):
            byte_counts = count_pixels(self.source, np.array(window)) * self._pixel_bytes
            min_bytes = MAX_BATCH_BYTES // self._batch_size
            yield from (window[rows] for rows in split(byte_counts, MAX_BATCH_BYTES, min_bytes))

    def _request(self, indices: Any) -> Request:
        return Request(indices, indices, self.inputs.seed, holds=self.source.hold(indices))


class ValidationSweep(Sweep):
    """Decodes every image and keeps none. Only a result's `indices`, `skipped` and `originals` are useful."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs, inputs.usual_dtype, Digest())

    def results(self, runs: Iterable[range] | None = None) -> closing[Any]:
        if self.engine.gpu:
            return super().results(runs)
        # Pillow decodes a whole image for any crop, and this one keeps the least of it.
        cropped = Sweep(self.inputs._replace(ops=(CenterCrop(1),)), self.inputs.usual_dtype)
        cropped._batch_size = self._limit_batch(*VALIDATED_BATCH)
        return cropped.results(runs)


def read_first_results(inputs: Inputs, dtype: torch.dtype) -> Any:
    """Return the arrays of the first batch that has a good sample."""
    with Sweep(inputs, dtype).results() as results:
        for result in results:
            if len(result.indices):
                return to_host(result.images)
    raise all_bad(result.skipped[0])


def runs_of(whole: Numbers, length: int) -> list[Numbers]:
    return [whole[start : start + length] for start in range(0, len(whole), length)]


def to_host(images: Images) -> Any:
    """The arrays of a batch, or of its images."""
    if len(images) and images[0].dtype == torch.bfloat16:
        raise TypeError("A Lambda returned bfloat16, which NumPy cannot store. End it with .float().")
    arrays = [tensor.to("cpu", non_blocking=True).numpy() for tensor in tensors_of(images)]
    if len(images) and images[0].is_cuda:
        torch.cuda.current_stream(images[0].device).synchronize()
    return arrays if isinstance(images, list) else arrays[0]


def with_pillow(
    results: Iterator[Result], function: Callable[[Bytes], Value]
) -> Iterator[tuple[Result, Digested | list[Value]]]:
    """Each result with its digest, or else with what `function` makes of its CHW arrays, on threads."""
    pending: deque[tuple[Result, Iterator[Value], int]] = deque()
    with thread_pool("offline", threads := thread_count()) as pool:
        for result in results:
            if isinstance(result.images, Digested):
                yield result, result.images
                continue
            arrays = to_host(result.images)
            values = pool.map(function, arrays)
            pending.append(
                (result._replace(images=None, tensors=[]), values, sum(array.nbytes for array in arrays))
            )
            while len(pending) > threads or sum(byte_count for *_, byte_count in pending) > MAX_PENDING_BYTES:
                result, values, _ = pending.popleft()
                yield result, list(values)
        yield from ((result, list(values)) for result, values, _ in pending)


@contextmanager
def progress_bar(title: str, total: int, shown: bool, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Gives a function that counts samples. The bar shows only on a terminal."""
    disable = None if shown else True
    with tqdm(desc=title, total=total, initial=done, unit=" images", unit_scale=True, disable=disable) as bar:
        yield bar.update


def samples_in(result: Result) -> int:
    return len(result.indices) + len(result.skipped)


def all_bad(example: Skipped) -> ValueError:
    return ValueError(f"All samples are bad. Of {example.name}: {example.cause}")


def formats_of(result: Result) -> list[str]:
    """Of each sample, Pillow's name for its file's format, or "pixels" if it has no file."""
    assert result.originals
    spans, reasons = result.originals.spans, result.originals.pillow_reasons
    names = np.where((spans["channels"] > 0) | (spans["length"] == 0), "pixels", "JPEG").tolist()
    if not any(reasons):
        return list(names)
    return [reason.rpartition(" ")[2] or name for reason, name in zip(reasons, names, strict=True)]
