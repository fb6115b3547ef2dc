"""Exact sums over 8-bit images, for each of three channels: of its levels to the powers 0, 1 and 2."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warpfeed.ops.axis import Pairs
from warpfeed.ops.cuda.source import Source
from warpfeed.ops.cuda.work import Pointer, Work
from warpfeed.ops.ragged import Ints, Ragged

SOURCE = Source(Path(__file__).with_name("sums.cu"))

SUM_COLUMNS = SOURCE.constant("SUM_COLUMNS")

_BLOCK_PIXELS = 64 * SOURCE.constant("SUM_THREADS")
_POWERS = np.arange(256) ** np.arange(3)[:, None]


def sum_levels(work: Work, images: Ragged, sizes: Pairs) -> Pointer:
    """Add the launch that gives a row of int64 sums for each image."""
    count = sizes.shape[1]
    sums, grid = (
        work.zeros(8 * SUM_COLUMNS * count),
        (int(sizes.prod(axis=0).mean()) // _BLOCK_PIXELS + 1, count),
    )
    work.launch(SOURCE.kernels["sum_levels"], grid, images.pixels, work.share(images.pictures(sizes)), sums)
    return sums


def sums_on_cpu(image: NDArray[np.uint8]) -> Ints:
    """Sum a CHW image. Pillow reads each plane without a copy, and a single one counts for all three."""
    histograms = [Image.fromarray(plane).histogram() for plane in image]
    sums: Ints = _POWERS @ np.resize(histograms, (3, 256)).T
    return sums.ravel()
