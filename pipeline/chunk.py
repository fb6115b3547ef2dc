"""Some rows of a bundle, read into one buffer."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warpfeed.datasets import native
from warpfeed.datasets.source import Bytes, as_pixels
from warpfeed.ops import plain
from warpfeed.ops.alpha import RgbaArray, composite_arrays
from warpfeed.ops.jit import jit
from warpfeed.ops.jpeg.decoder import Decoder, decode_jpegs
from warpfeed.ops.jpeg.header import read_headers
from warpfeed.ops.jpeg.kernels import FILE_ALIGNMENT
from warpfeed.ops.ragged import Ints

Selection = slice | NDArray[np.bool_] | list[int]


class Piece(NamedTuple):
    """Images that the kernels take together: `Jpeg` records for a decoder, or else `Plain` ones."""

    rows: Ints
    data: Any  # one buffer, unless the decoder takes something else
    records: NDArray[Any]
    decoder: Decoder | None = None

    def select(self, which: Selection) -> "Piece":
        return Piece(self.rows[which], self.data, self.records[which], self.decoder)

    def groups(self, pixels: int, least: int) -> list["Piece"]:
        """Runs of its images with up to so many pixels, of which each image counts for at least `least`."""
        return [self.select(run) for run in split(_areas(self.records), pixels, least)]


class Chunk(NamedTuple):
    """A span's length is 0 if it was not read."""

    rows: Ints
    buffer: Bytes
    offsets: Ints
    spans: NDArray[Any]

    def select(self, which: Selection) -> "Chunk":
        return Chunk(self.rows[which], self.buffer, self.offsets[which], self.spans[which])

    def jpegs(self, exif: bool) -> Piece:
        """All rows. The width is 0 for each that is not a JPEG file which the kernels take."""
        records = read_headers(self.buffer, self.offsets, _file_lengths(self.spans), exif)
        return Piece(self.rows, self.buffer, records, decode_jpegs)

    def holds_pixels(self) -> NDArray[np.bool_]:
        return (self.spans["channels"] > 0) & (self.spans["length"] > 0)

    def composite_pixels(self, background: tuple[int, ...] | None) -> NDArray[np.bool_]:
        """Composite uint8 arrays over `background` in place, and return which rows are now final pixels."""
        is_final = self.holds_pixels()
        if background and (self.spans["channels"] == 4).any():
            is_final &= ~composite_arrays(self.buffer, self.offsets, self.spans, np.array(background))
        return is_final

    def pixels(self) -> Piece:
        """Of a chunk that has nothing else."""
        shapes = [self.spans[name] for name in ("height", "width", "channels")]
        return Piece(self.rows, self.buffer, plain.describe(self.offsets, shapes, self.spans["planar"]))

    def data(self, number: int, dtype: DTypeLike = np.uint8) -> memoryview | NDArray[Any] | None:
        """One row's file or HWC pixels, if it was read."""
        span, start = self.spans[number], self.offsets[number]
        data = self.buffer[start : start + span["length"]]
        if not len(data):
            return None
        if not span["channels"]:
            return data.data
        pixels = as_pixels(data.view(dtype), span)
        return pixels.view(RgbaArray) if span["has_alpha"] else pixels


def read_chunk(rows: Ints, spans: NDArray[Any], allocate: Callable[[int], Bytes], threads: int) -> Chunk:
    offsets, size = _lay_out(spans, FILE_ALIGNMENT)
    buffer = allocate(size + FILE_ALIGNMENT)
    native.read(spans, buffer, offsets, threads)
    return Chunk(rows, buffer, offsets, spans)


def split(sizes: Ints, budget: int, least: int = 0) -> list[slice]:
    """Runs of items whose sizes, each counted as at least `least`, add up to at most `budget`.

    A larger item makes a run of its own.
    """
    return [slice(start, stop) for start, stop in pairwise(_run_bounds(sizes, budget, least))]


@jit
def _run_bounds(sizes: Ints, budget: int, least: int) -> list[int]:
    bounds, total = [], 0
    for item, size in enumerate(sizes):
        total += max(size, least)
        if total > budget or item == 0:
            bounds.append(item)
            total = max(size, least)
    bounds.append(len(sizes))
    return bounds


@jit
def _areas(records: Any) -> Ints:
    areas = np.empty(len(records), np.int64)
    for i, record in enumerate(records):
        areas[i] = record.width * record.height
    return areas


@jit
def _lay_out(spans: Any, alignment: int) -> tuple[Ints, int]:
    """Each gets at least one spare byte."""
    offsets, size = np.empty(len(spans), np.int64), 0
    for i, span in enumerate(spans):
        offsets[i] = size
        size += (span.length + alignment) & -alignment
    return offsets, size


@jit
def _file_lengths(spans: Any) -> Ints:
    lengths = np.empty(len(spans), np.int64)
    for i, span in enumerate(spans):
        lengths[i] = 0 if span.channels else span.length
    return lengths
