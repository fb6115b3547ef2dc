"""Batches of images of unequal size."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.cuda.work import Pointer
from warpfeed.ops.jit import jit

Ints = NDArray[np.int64]  # one for each image
Bools = NDArray[np.bool_]
Doubles = NDArray[np.float64]


class Region(NamedTuple):
    """A rectangle of each image; bottom and right are excluded."""

    top: Ints
    bottom: Ints
    left: Ints
    right: Ints

    @classmethod
    def around(cls, regions: Iterable["Region"], images: int) -> Self:
        """For each image, the rectangle around all of its own. A region may go through the images again."""
        outer = np.empty((len(cls._fields), images), np.int64)
        for number, region in enumerate(regions):
            _widen(outer, tuple(region), not number)
        return cls(*outer)


class Ragged(NamedTuple):
    """Images on the device: pixel (y, x) is `pixels[origin + y * row_stride + x * column_stride]`.

    A pixel is RGBX bytes, or a float of the first plane. Signed strides express any orientation.
    Only the region that was asked for is in memory.
    """

    pixels: Pointer
    origin: Ints
    row_stride: Ints
    column_stride: Ints
    plane_stride: Ints | None = None  # of floats

    @classmethod
    def dense(cls, pixels: Pointer, origins: Ints, sizes: Any) -> Self:
        """Whole images of these heights and widths, row after row."""
        return cls(pixels, origins, *_dense_strides(sizes))

    def pictures(self, sizes: Any) -> Ints:
        """The records of cuda/picture.cuh, for RGBX images of these heights and widths."""
        return np.column_stack([self.origin, self.row_stride, self.column_stride, *sizes])


def pack(sizes: Ints) -> tuple[Ints, int]:
    """Where each item starts when they lie end to end, and their total size."""
    ends = sizes.cumsum()
    return ends - sizes, int(ends[-1])


@jit
def _widen(outer: Ints, sides: tuple[Ints, ...], is_empty: bool) -> None:
    for side, values in enumerate(sides):
        for number, value in enumerate(values):
            image = number % outer.shape[1]
            known = value if is_empty and number == image else outer[side, image]
            outer[side, image] = max(known, value) if side % 2 else min(known, value)


@jit
def _dense_strides(sizes: Any) -> tuple[Ints, Ints, Ints]:
    widths = sizes[1].astype(np.int64)
    return widths, np.ones_like(widths), sizes[0] * widths
