"""The rectangle of MCUs that a region of an upright image needs, and where its pixels lie once decoded."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.jit import jit, jit_helper
from warpfeed.ops.ragged import Ints, Region

# By EXIF orientation, 1 to 8: whether the upright image runs against the stored one downwards, and across.
_ROWS_REVERSED = (0, 0, 0, 1, 1, 0, 0, 1, 1)
_COLUMNS_REVERSED = (0, 0, 1, 1, 0, 0, 1, 1, 0)
_FIRST_TRANSPOSED = 5


@jit
def upright_sizes(jpegs: NDArray[Any]) -> Ints:
    """A row of heights and one of widths, after orientation."""
    sizes = np.empty((2, len(jpegs)), np.int64)
    for i, jpeg in enumerate(jpegs):
        transposed = int(jpeg.orientation >= _FIRST_TRANSPOSED)
        sizes[transposed, i], sizes[1 - transposed, i] = jpeg.height, jpeg.width
    return sizes


def with_windows(jpegs: NDArray[Any], region: Region) -> NDArray[Any]:
    """A copy of the records, with their windows filled in."""
    return _with_windows(jpegs, *region)


@jit_helper
def strides(jpeg: Any, pitch: int) -> tuple[int, int, int]:
    """In a window whose rows are `pitch` apart: upright pixel (0, 0), and the steps down and across."""
    transposed = jpeg.orientation >= _FIRST_TRANSPOSED
    down, across = _ROWS_REVERSED[jpeg.orientation], _COLUMNS_REVERSED[jpeg.orientation]
    up, back = (across, down) if transposed else (down, across)
    y = up * (jpeg.height - 1) - 8 * jpeg.luma_rows * jpeg.window_top
    x = back * (jpeg.width - 1) - 8 * jpeg.luma_columns * jpeg.window_left
    y_step, x_step = (1 - 2 * up) * pitch, 1 - 2 * back
    return (y * pitch + x, x_step, y_step) if transposed else (y * pitch + x, y_step, x_step)


@jit
def _with_windows(jpegs: NDArray[Any], top: Ints, bottom: Ints, left: Ints, right: Ints) -> NDArray[Any]:
    jpegs = jpegs.copy()
    for i, jpeg in enumerate(jpegs):
        rows = top[i], bottom[i], _ROWS_REVERSED[jpeg.orientation]
        columns = left[i], right[i], _COLUMNS_REVERSED[jpeg.orientation]
        if jpeg.orientation >= _FIRST_TRANSPOSED:
            rows, columns = columns, rows
        jpeg.window_top, jpeg.window_rows = _window(rows, jpeg.height, jpeg.luma_rows)
        jpeg.window_left, jpeg.window_columns = _window(columns, jpeg.width, jpeg.luma_columns)
    return jpegs


@jit_helper
def _window(wanted: tuple[int, int, int], length: int, blocks: int) -> tuple[int, int]:
    """Along a stored axis: the first MCU, and their count."""
    begin, end, reverse = wanted
    if reverse:
        begin, end = length - end, length - begin
    margin = blocks - 1  # upsampling reads the next chroma sample
    first = max(begin - margin, 0) // (8 * blocks)
    last = (min(end + margin, length) - 1) // (8 * blocks)
    return first, last + 1 - first
