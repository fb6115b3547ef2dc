"""The output formats: what each asks of the engine, and the bytes that it makes of a batch."""

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.batch import Result
from warpfeed.datasets.source import Bytes, Ints
from warpfeed.offline import tars
from warpfeed.offline.original_files import load_unread_spans
from warpfeed.offline.sweep import Inputs, Sweep, ValidationSweep, formats_of, to_host, with_pillow
from warpfeed.ops.dense import tensors_of
from warpfeed.ops.digests import Digested, Jpegs
from warpfeed.ops.draws import Draws
from warpfeed.ops.jpeg.encoder import MAX_SIDE
from warpfeed.ops.op import Op
from warpfeed.ops.plan import Plan
from warpfeed.ops.resample.cpu import to_planes

PNG_LEVEL = 4  # as small as the default, 6, and faster


class Part(NamedTuple):
    """What a batch adds to its shard."""

    size: int
    starts: Ints  # of its images, from its own start
    lengths: Ints
    buffers: Callable[[], Iterable[Bytes]]  # for another thread to call


# A result, and a function from its samples' origins to its part. It is not called for an empty result.
Prepared = Generator[tuple[Result, Callable[[list[str]], Part]], None, None]


class Format(ABC):
    @abstractmethod
    def sweep(self, inputs: Inputs) -> Sweep: ...

    @abstractmethod
    def prepare(self, results: Iterator[Result], sweep: Sweep) -> Prepared: ...

    @property
    def sample_bytes(self) -> int:
        """Where they are known beforehand."""
        return 0

    def header(self, samples: int) -> bytes:
        """Its length is the same for any number."""
        return b""

    def footer(self) -> bytes:
        return tars.END


class Copies(Format):
    """Files are still decoded, so that bad ones are found."""

    def sweep(self, inputs: Inputs) -> Sweep:
        return ValidationSweep(inputs)

    def prepare(self, results: Iterator[Result], sweep: Sweep) -> Prepared:
        for result in results:
            assert result.originals
            formats, spans = formats_of(result), result.originals.spans
            if "pixels" in formats:
                name = sweep.source.name(int(result.indices[formats.index("pixels")]))
                raise ValueError(f"{name} is pixels, with no file to copy. Choose the format png or npy.")
            kept = load_unread_spans(sweep.source, result.indices, spans)
            extensions = ["jpg" if name == "JPEG" else name.lower() for name in formats]
            yield result, _in_tar(result, spans, extensions, (kept, result.originals.owners))


@dataclass(frozen=True)
class Encoded(Format):
    """JPEG at some quality, or PNG without one."""

    quality: int | None
    loader_dtype: torch.dtype = torch.uint8  # which a user's function gets

    def sweep(self, inputs: Inputs) -> Sweep:
        inputs = inputs._replace(ops=(*inputs.ops, _ImageFile(MAX_SIDE if self.quality else 2**31 - 1)))
        return Sweep(inputs, self.loader_dtype, Jpegs(self.quality) if self.quality else None)

    def prepare(self, results: Iterator[Result], sweep: Sweep) -> Prepared:
        if self.loader_dtype != torch.uint8:
            results = (_convert_to_uint8(result, sweep) for result in results)
        for result, files in with_pillow(results, self._encode):
            if isinstance(files, Digested):
                spans, owners = tars.spans_at(*files.rows.T), files.owners
            else:
                spans, owners = tars.spans_of(files)
            yield result, _in_tar(result, spans, ["jpg" if self.quality else "png"] * len(spans), owners)

    def _encode(self, array: Bytes) -> bytes:
        """JPEG goes through a descriptor, since Pillow holds the GIL while it writes it to anything else."""
        [image] = to_planes(array)
        if not self.quality:
            image.save(buffer := io.BytesIO(), "PNG", compress_level=PNG_LEVEL)
            return buffer.getvalue()
        with open(os.memfd_create("warpfeed"), "w+b") as file:
            image.save(file, "JPEG", quality=self.quality)
            file.seek(0)
            return file.read()


@dataclass(frozen=True)
class Npy(Format):
    loader_dtype: torch.dtype
    dtype: np.dtype[Any]  # of the results, which a user's function may have changed
    shape: tuple[int, ...]

    def sweep(self, inputs: Inputs) -> Sweep:
        return Sweep(inputs, self.loader_dtype)

    def prepare(self, results: Iterator[Result], sweep: Sweep) -> Prepared:
        for result in results:
            if self.dtype == np.float16:
                _check_float16_range(result, sweep)
            arrays = to_host(result.images)
            for number, array in enumerate(arrays if isinstance(arrays, list) else arrays[:1]):
                if (array.shape, array.dtype) != (self.shape, self.dtype):
                    raise ValueError(
                        f"{sweep.source.name(int(result.indices[number]))} becomes {array.dtype} "
                        f"{array.shape}, but the first {self.dtype} {self.shape}. "
                        "An array has one size: add a crop."
                    )
            yield result, _in_array(np.ascontiguousarray(arrays))

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def header(self, samples: int) -> bytes:
        file = io.BytesIO()
        fields = {"descr": self.dtype.str, "fortran_order": False, "shape": (samples, *self.shape)}
        np.lib.format.write_array_header_1_0(file, fields)
        return file.getvalue()

    def footer(self) -> bytes:
        return b""


@dataclass(frozen=True)
class _ImageFile(Op):
    """Ends a recipe, so that the planner checks its results and names the file that fails."""

    max_side: int

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.check_fit(
            plan.sizes > self.max_side, f"Its sides are at most {self.max_side:,}. Resize, or use png."
        )

    def __repr__(self) -> str:
        return "An image file"


def _convert_to_uint8(result: Result, sweep: Sweep) -> Result:
    """Round a float recipe's results to the nearest 8-bit values."""
    images = []
    for index, image in zip(result.indices.tolist(), result.images, strict=True):
        values = image.float().mul(255).round()
        if len(image) not in (1, 3) or not values.equal(values.clamp(0, 255)):
            raise ValueError(
                f"An image file holds 1 or 3 channels from 0 to 1, but {sweep.source.name(index)} becomes "
                f"{len(image)} channels from {image.min().item():g} to {image.max().item():g}. "
                "Clamp the Lambda's result, or choose the format npy."
            )
        images.append(values.byte())
    return result._replace(images=images)


def _check_float16_range(result: Result, sweep: Sweep) -> None:
    """Refuse values that are not finite in float16, unless they are not finite in float32 either."""
    if all(tensor.isfinite().all() for tensor in tensors_of(result.images)):
        return
    indices = result.indices.tolist()
    reference = Sweep(sweep.inputs._replace(on_error="raise"), torch.float32)
    with reference.results(range(index, index + 1) for index in indices) as references:
        for index, image, expected in zip(indices, result.images, references, strict=True):
            is_lost = ~image.isfinite() & expected.images[0].isfinite()
            if is_lost.any():
                raise ValueError(
                    f"{sweep.source.name(index)} has the value {expected.images[0][is_lost][0].item():g}, "
                    "which overflows in float16, whose limit is 65,504. Choose the dtype float32."
                )


def _in_tar(
    result: Result, spans: NDArray[Any], extensions: list[str], owners: object
) -> Callable[[list[str]], Part]:
    def part(origins: list[str]) -> Part:
        assert result.originals
        members = tars.Members(result.indices, spans, extensions, result.originals.targets, origins, owners)
        return Part(members.size, members.starts, members.lengths, members.buffers)

    return part


def _in_array(arrays: NDArray[Any]) -> Callable[[list[str]], Part]:
    def part(origins: list[str]) -> Part:
        lengths = np.full(len(arrays), arrays[:1].nbytes)
        return Part(
            arrays.nbytes, lengths.cumsum() - lengths, lengths, lambda: [arrays.ravel().view(np.uint8)]
        )

    return part
