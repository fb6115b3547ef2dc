"""The three kinds of effect. Each has parameters for every image, so one launch serves a mixed batch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.axis import Pairs
from warpfeed.ops.cuda.source import Source
from warpfeed.ops.ragged import Bools, Doubles, Ints

SOURCE = Source(Path(__file__).with_name("effects.cu"))

# The steps of a Recolour, and what the amount of each is.
KEEP = SOURCE.constant("KEEP")  # 0, so that multiplying by False leaves an image out
BRIGHTNESS = SOURCE.constant("BRIGHTNESS")  # a factor, as for the next two
CONTRAST = SOURCE.constant("CONTRAST")
SATURATION = SOURCE.constant("SATURATION")
HUE = SOURCE.constant("HUE")  # turns of the colour wheel
POSTERIZE = SOURCE.constant("POSTERIZE")  # bits to keep
SOLARIZE = SOURCE.constant("SOLARIZE")  # the first level to invert
PERMUTE = SOURCE.constant("PERMUTE")  # hexadecimal digits, from the lowest, that name each channel's source
AUTOCONTRAST = SOURCE.constant("AUTOCONTRAST")
EQUALIZE = SOURCE.constant("EQUALIZE")


class Recolour(NamedTuple):
    """Steps that map each 8-bit pixel by itself, in arrays of [steps, images].

    With `measures`, one step of each image may depend on its statistics: CONTRAST, AUTOCONTRAST or EQUALIZE.
    """

    kinds: Ints
    amounts: Doubles
    measures: bool = False


class Warp(NamedTuple):
    """Affine maps [images, 2, 3] from a result's (x, y, 1) to its source's (x, y), both about the centre."""

    chosen: Bools
    matrices: NDArray[np.float32]
    sizes: Pairs  # of the results
    filter: str
    fill: tuple[float, ...] | None  # None is 0 too, but torchvision fades the edges less with it

    def samples_outside(self, source_sizes: Pairs) -> Bools:
        """Whether each result has a pixel whose centre maps outside its source."""
        corners = (self.sizes.T[:, None, ::-1] - 1) / 2  # (x, y) of a corner pixel's centre
        extents = (abs(self.matrices[..., :2]) * corners).sum(axis=2) + abs(self.matrices[..., 2])
        return np.asarray(self.chosen & ~(extents < source_sizes.T[:, ::-1] / 2).all(axis=1))


class Sharpen(NamedTuple):
    """Blend 8-bit images with their smoothed copies. A factor of 0 gives the copy, and 1 the image."""

    chosen: Bools
    factors: Doubles


Effect = Recolour | Warp | Sharpen
