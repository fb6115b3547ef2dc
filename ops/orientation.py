"""Applying an image's EXIF orientation, 1 to 8, to its mask or boxes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.axis import COLUMNS, ROWS, Pairs
from warpfeed.ops.boxes import Boxes
from warpfeed.ops.ragged import Ints, Ragged

# By orientation: whether the axes are swapped, and then whether the rows and the columns are reversed.
SWAPS_AXES = np.isin(range(9), (5, 6, 7, 8))
_REVERSES_ROWS = np.isin(range(9), (3, 4, 7, 8))
_REVERSES_COLUMNS = np.isin(range(9), (2, 3, 6, 7))


def orient_array(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    values = values.T if SWAPS_AXES[orientation] else values
    return values[:: -1 if _REVERSES_ROWS[orientation] else 1, :: -1 if _REVERSES_COLUMNS[orientation] else 1]


def orient_ragged(images: Ragged, orientations: Ints, sizes: Pairs) -> Ragged:
    """Change only the origins and strides. `sizes` are those of the results."""
    strides = np.array([images.row_stride, images.column_stride])
    strides = np.where(SWAPS_AXES[orientations], strides[::-1], strides)
    is_reversed = np.array([_REVERSES_ROWS[orientations], _REVERSES_COLUMNS[orientations]])
    origins = images.origin + (is_reversed * (sizes - 1) * strides).sum(axis=0)
    row_strides, column_strides = np.where(is_reversed, -strides, strides)
    return images._replace(origin=origins, row_stride=row_strides, column_stride=column_strides)


def orient_boxes(boxes: Boxes, orientations: Ints, sizes: Pairs) -> Boxes:
    """`sizes` are those of the oriented images."""
    is_swapped = SWAPS_AXES[orientations[boxes.images], None, None]
    boxes = boxes._replace(corners=np.where(is_swapped, boxes.corners[..., ::-1], boxes.corners))
    boxes = boxes.flip(ROWS, _REVERSES_ROWS[orientations], sizes)
    return boxes.flip(COLUMNS, _REVERSES_COLUMNS[orientations], sizes)
