"""The geometry of a stage: how each image's output rows, and its output columns, map to its source.

The functions take a whole batch and never change it. They are compiled because NumPy would take many
calls, and gives up the GIL in each once an array passes 500 elements.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from warpfeed.ops.jit import jit, jit_helper
from warpfeed.ops.ragged import Bools, Doubles, Ints

ROWS, COLUMNS = 0, 1

_SIGMAS = 6  # beyond so many, a Gaussian adds nothing to a float32

AXIS = np.dtype(
    [
        # The window: source positions `source_first + source_step * i`, for i below `length`.
        ("source_first", np.int32),
        ("source_step", np.int32),
        ("length", np.int32),
        # The window's length after resizing.
        ("resized", np.int32),
        # In place of a resize, a Gaussian that reaches `radius` pixels to each side.
        ("sigma", np.float32),
        ("radius", np.int32),
        # The positions of the resized window that a border surrounds, `high` excluded.
        ("low", np.int32),
        ("high", np.int32),
        # The view: output i shows position `first + step * i` of the resized window, or of its border.
        ("first", np.int32),
        ("step", np.int32),
        ("size", np.int32),
    ]
)

Axes = Any  # AXIS[2, images], whose fields compiled code reads as attributes. Steps are 1 or -1.
Pairs = Any  # integers[2, images], or [2, 1] where all images get the same


def pair(values: ArrayLike) -> Pairs:
    """A value for the rows and one for the columns, the same for all images."""
    return np.array(values).reshape(2, 1)


def uniform(sizes: Pairs) -> bool:
    return bool((sizes == sizes[:, :1]).all())


@jit
def start(sizes: Pairs) -> Axes:
    axes = np.empty(sizes.shape, AXIS)
    for direction in ROWS, COLUMNS:
        for image, size in enumerate(sizes[direction]):
            _show(axes[direction, image], 0, 1, size, size)
    return axes


@jit
def crop(axes: Axes, offsets: Pairs, sizes: Pairs) -> Axes:
    axes = axes.copy()
    for direction in ROWS, COLUMNS:
        for image, axis in enumerate(axes[direction]):
            axis.first += axis.step * _pick(offsets, direction, image)
            axis.size = _pick(sizes, direction, image)
    return axes


@jit
def flip(axes: Axes, direction: int, chosen: Bools) -> Axes:
    axes = axes.copy()
    for image, axis in enumerate(axes[direction]):
        if chosen[image]:
            axis.first += axis.step * (axis.size - 1)
            axis.step = -axis.step
    return axes


@jit
def resize(axes: Axes, sizes: Pairs) -> Axes:
    """Make the view the window, except in images that are already resized. There must be no border yet."""
    axes = axes.copy()
    for image in range(axes.shape[1]):
        if not _is_resized(axes, image):
            for direction in ROWS, COLUMNS:
                axis = axes[direction, image]
                first, step = axis.source_first + axis.source_step * axis.first, axis.source_step * axis.step
                _show(axis, first, step, axis.size, _pick(sizes, direction, image))
    return axes


@jit
def resizes_twice(axes: Axes, sizes: Pairs) -> bool:
    """Whether `sizes` changes the size of an image that is already resized."""
    for direction, image in np.ndindex(axes.shape):
        if _is_resized(axes, image) and axes[direction, image].size != _pick(sizes, direction, image):
            return True
    return False


@jit
def blur(axes: Axes, chosen: Bools, sigmas: Doubles, radii: Pairs) -> Axes:
    """Make the view the window, as `resize` does."""
    axes = axes.copy()
    for direction in ROWS, COLUMNS:
        for image, axis in enumerate(axes[direction]):
            _show(axis, axis.first, axis.step, axis.size, axis.size)
            axis.sigma = sigmas[image]
            axis.radius = chosen[image] * min(_pick(radii, direction, image), _SIGMAS * sigmas[image])
    return axes


@jit
def enclose(axes: Axes) -> Axes:
    """Put a border around the view, for a crop to reach into."""
    axes = axes.copy()
    for axis in axes.ravel():
        axis.low, axis.high = bounds(axis.first, axis.step, 0, axis.size)
    return axes


@jit
def find_oversized(sizes: Pairs, max_pixels: int) -> list[int]:
    """Return the indices of the images with more than `max_pixels`."""
    return [i for i in range(sizes.shape[1]) if float(sizes[ROWS, i]) * sizes[COLUMNS, i] > max_pixels]


@jit
def needed(axes: Axes, support: float, mirrors: bool) -> Ints:
    """Rows of top, bottom, left and right: the source pixels that the views can depend on.

    `support` is the filter's reach, and `mirrors` says that the border shows pixels from further in.
    """
    region = np.empty((4, axes.shape[1]), np.int64)
    for direction, image in np.ndindex(axes.shape):
        axis = axes[direction, image]
        low, high = bounds(axis.first, axis.step, 0, axis.size)
        if mirrors and (low < axis.low or high > axis.high):
            low, high = axis.low, axis.high
        low, high = min(max(low, axis.low), axis.high - 1), min(max(high, axis.low + 1), axis.high)
        if support or axis.radius:
            scale = axis.length / axis.resized
            reach = support * max(scale, 1.0) + axis.radius
            low, high = max(int(low * scale - reach), 0), min(int(high * scale + reach) + 1, axis.length)
        low, high = bounds(axis.source_first, axis.source_step, low, high)
        region[2 * direction, image], region[2 * direction + 1, image] = low, high
    return region


@jit_helper
def bounds(first: int, step: int, begin: int, end: int) -> tuple[int, int]:
    """The lowest of `first + step * i` for i from `begin` up to `end`, and one more than the highest."""
    return (first + begin, first + end) if step > 0 else (first - end + 1, first - begin + 1)


@jit_helper
def _is_resized(axes: Axes, image: int) -> bool:
    rows, columns = axes[ROWS, image], axes[COLUMNS, image]
    return bool(rows.length != rows.resized or columns.length != columns.resized)


@jit_helper
def _pick(pairs: Pairs, direction: int, image: int) -> int:
    return int(pairs[direction, image if pairs.shape[1] > 1 else 0])


@jit_helper
def _show(axis: Any, first: int, step: int, length: int, resized: int) -> None:
    """View all of a window."""
    axis.source_first, axis.source_step, axis.length = first, step, length
    axis.resized = axis.high = axis.size = resized
    axis.low = axis.first = axis.sigma = axis.radius = 0
    axis.step = 1
