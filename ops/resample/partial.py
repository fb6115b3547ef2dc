"""Computing one region of a resized image on the CPU, with the pixels of Pillow's full resize.

Pillow's own `box` argument is float32 and shifts the filter weights, so its results differ.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.jit import jit, jit_helper, jit_without_gil
from warpfeed.ops.ragged import Doubles, Ints
from warpfeed.ops.stage import SUPPORT

_WEIGHT_SCALE = 1 << 22  # of Pillow's fixed-point weights for 8-bit images


class Taps(NamedTuple):
    """For each output index along one axis: its first source index, its tap count and its weights."""

    starts: Ints
    counts: Ints
    weights: Doubles


def resize_region(
    image: NDArray[Any], size: tuple[int, int], rows: tuple[int, int], columns: tuple[int, int], filter: str
) -> NDArray[Any]:
    """Resize the HWC `image` to `size`, and return its half-open ranges `rows` and `columns`."""
    is_8bit = image.dtype == np.uint8
    row_taps, column_taps = (
        _compute_taps(length, resized, *region, SUPPORT[filter], is_8bit)
        for length, resized, region in zip(image.shape[:2], size, (rows, columns), strict=True)
    )
    return _apply_taps(image, row_taps, column_taps, is_8bit)


@jit
def _compute_taps(length: int, resized: int, start: int, stop: int, support: float, is_8bit: bool) -> Taps:
    """`support` identifies the filter. The order of operations is Pillow's, so that roundings agree."""
    scale, count = length / resized, stop - start
    starts, counts = np.empty(count, np.int64), np.ones(count, np.int64)
    if length == resized or support < 1:
        center = scale / 2
        for position in range(stop):  # Pillow accumulates, and its rounding errors decide the ties
            if position >= start:
                starts[position - start] = min(int(center), length - 1)
            center += scale
        return Taps(starts, counts, np.ones((count, 1)))
    filter_scale = max(scale, 1.0)
    radius = support * filter_scale
    weights = np.zeros((count, int(2 * radius) + 2))
    for index in range(count):
        center, total = (start + index + 0.5) * scale, 0.0
        starts[index] = max(int(center - radius + 0.5), 0)
        counts[index] = min(int(center + radius + 0.5), length) - starts[index]
        for tap in range(counts[index]):
            distance = abs((starts[index] + tap - center + 0.5) * (1 / filter_scale))
            weights[index, tap] = _evaluate_filter(distance, support)
            total += weights[index, tap]
        for tap in range(counts[index]):
            weight = weights[index, tap] / total
            rounded = int(weight * _WEIGHT_SCALE + math.copysign(0.5, weight)) / _WEIGHT_SCALE
            weights[index, tap] = rounded if is_8bit else weight
    return Taps(starts, counts, weights)


@jit_helper
def _evaluate_filter(x: float, support: float) -> float:
    if x >= support:
        return 0.0
    if support == 1:
        return 1 - x
    return (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5


@jit_without_gil
def _apply_taps(image: NDArray[Any], rows: Taps, columns: Taps, is_8bit: bool) -> NDArray[Any]:
    """Run the horizontal pass, then the vertical one, for one output column at a time."""
    result = np.empty((len(rows.starts), len(columns.starts), image.shape[2]), image.dtype)
    column = np.empty(len(image), image.dtype)
    for x in range(result.shape[1]):
        for channel in range(result.shape[2]):
            for y in range(rows.starts[0], rows.starts[-1] + rows.counts[-1]):
                column[y] = _sum_taps(image[y, :, channel], columns, x, is_8bit)
            for y in range(len(result)):
                result[y, x, channel] = _sum_taps(column, rows, y, is_8bit)
    return result


@jit_helper
def _sum_taps(values: NDArray[Any], taps: Taps, index: int, is_8bit: bool) -> float:
    total = 0.0
    for tap in range(taps.counts[index]):
        total += values[taps.starts[index] + tap] * taps.weights[index, tap]
    return min(max(math.floor(total + 0.5), 0), 255) if is_8bit else total
