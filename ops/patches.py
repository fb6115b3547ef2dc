"""Rectangles that are painted over a stage's results."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.ragged import Ints


class Patches(NamedTuple):
    """A rectangle for each image, as a row of top, left, height, width, first and stride. It may be empty.

    Its element i, in HWC order, is `values[(first + stride * i) % len(values)]`. So the values may be one
    number, a colour, or a stock of noise from which each image takes its own run.
    """

    boxes: Ints
    values: NDArray[np.float32]

    def paint(self, number: int, image: NDArray[np.generic], values: NDArray[np.generic]) -> None:
        """On an HWC image, with `self.values` in its type."""
        top, left, height, width, first, stride = self.boxes[number].tolist()
        patch = image[top : top + height, left : left + width]
        patch[...] = values[(first + stride * np.arange(patch.size)) % len(values)].reshape(patch.shape)
