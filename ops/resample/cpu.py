"""Running a stage on the CPU, with Pillow's resize.

Many threads run this, and handing the GIL between them costs more than a small copy. So an image goes
through as few calls that release it as possible: a crop, the two passes, and one write.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from warpfeed.ops.axis import bounds
from warpfeed.ops.effects.cpu import apply_effects, functional
from warpfeed.ops.jit import jit_without_gil
from warpfeed.ops.plain import to_array
from warpfeed.ops.pointwise import Steps, take_steps
from warpfeed.ops.resample.format import Format, as_bits, fill_values, level_table, patch_values
from warpfeed.ops.resample.partial import resize_region
from warpfeed.ops.stage import GAUSSIAN, Stage

Planes = Sequence[Image.Image]  # one 8-bit image of all channels, or a float image of each

# Pillow resizes whole windows. It is used unless that computes this many times the pixels read and written.
MAX_RESIZE_OVERHEAD = 16


class _Axis(NamedTuple):
    """An AXIS record, as plain numbers."""

    source_first: int
    source_step: int
    length: int
    resized: int
    sigma: float
    radius: int
    low: int
    high: int
    first: int
    step: int
    size: int

    @property
    def window(self) -> tuple[int, int]:
        return bounds(self.source_first, self.source_step, 0, self.length)


class _View(NamedTuple):
    """What one axis of the output is made from."""

    start: int  # of the part of the resized window that is needed
    stop: int
    indices: NDArray[np.int64] | None  # into that part, with -1 for the fill colour; None for all in order


def resample(stage: Stage, images: Iterable[Planes], outputs: Iterable[NDArray[Any]], format: Format) -> None:
    """Take `images` through `stage` and those before it, into the bits of a CHW tensor each."""
    stages = stage.list_stages()
    all_axes = zip(*(part.axes.T.tolist() for part in stages), strict=True)
    for number, (planes, output, axes) in enumerate(zip(images, outputs, all_axes, strict=True)):
        array = _move(stages[0], planes, axes[0], format.channels)
        for (earlier, later), later_axes in zip(pairwise(stages), axes[1:], strict=True):
            array = _move(later, _pass_on(earlier, later, number, array), later_axes, format.channels)
        _write(stage, number, array, output, format.dtype)


def to_planes(image: NDArray[Any]) -> Planes:
    """From CHW."""
    if image.dtype == np.uint8 and len(image) > 1:
        return [Image.fromarray(image.transpose(1, 2, 0))]
    return list(map(Image.fromarray, image))


def _write(stage: Stage, number: int, array: NDArray[Any], output: NDArray[Any], dtype: torch.dtype) -> None:
    """Finish the stage for the batch's image of that number."""
    if stage.reads_floats:
        values = torch.from_numpy(array.transpose(2, 0, 1).copy())
        output[...] = as_bits(take_steps(stage.pointwise, values).to(dtype))
    else:
        _look_up(_level_bits(stage.pointwise, dtype), array, output)
    for patches in stage.patches:
        if patches.boxes[number].any():
            bits = as_bits(torch.from_numpy(patch_values(stage, patches, dtype)).to(dtype))
            patches.paint(number, output.transpose(1, 2, 0), bits)


def _pass_on(stage: Stage, later: Stage, number: int, array: NDArray[Any]) -> Planes:
    height, width, channels = array.shape
    dtype = torch.float32 if stage.writes_floats else torch.uint8
    image = torch.empty(channels, height, width, dtype=dtype, device="cpu")
    _write(stage, number, array, as_bits(image), dtype)
    return to_planes(apply_effects(later.effects, number, image).numpy())


def _move(stage: Stage, planes: Planes, axes: Sequence[Any], channels: int) -> NDArray[Any]:
    """Return one image as an HWC array, before the stage's pointwise ops."""
    rows, columns = map(_Axis._make, axes)
    views = [_get_view(axis, stage.border and stage.border.mode) for axis in (rows, columns)]
    resized = [_resize(plane, rows, columns, views[0][:2], views[1][:2], stage.filter) for plane in planes]
    array = resized[0] if len(resized) == 1 else np.concatenate(resized, axis=2)
    for direction, (_, _, indices) in enumerate(views):
        if indices is not None:
            array = array.take(indices, direction)
            array.swapaxes(0, direction)[indices < 0] = fill_values(stage, channels)
    return array[:: rows.step, :: columns.step]


def _resize(
    image: Image.Image,
    rows: _Axis,
    columns: _Axis,
    row_range: tuple[int, int],
    column_range: tuple[int, int],
    filter: str | None,
) -> NDArray[Any]:
    """Return `row_range` and `column_range` of the resized window."""
    if filter is None:
        return _to_array(_crop(image, row_range, column_range))
    image = _crop(image, rows.window, columns.window)
    if rows.source_step < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if columns.source_step < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    full_pixels = (rows.length + rows.resized) * columns.resized
    if full_pixels > MAX_RESIZE_OVERHEAD * (rows.length * columns.length + rows.size * columns.size):
        size = rows.resized, columns.resized
        return resize_region(_to_array(image), size, row_range, column_range, filter)
    return _filter(image, rows, columns, filter)[slice(*row_range), slice(*column_range)]


def _filter(image: Image.Image, rows: _Axis, columns: _Axis, filter: str) -> NDArray[Any]:
    if filter != GAUSSIAN:
        # Two calls, because Pillow would choose the order of the passes by the image's shape.
        for size in (columns.resized, image.height), (columns.resized, rows.resized):
            if size != image.size:
                image = image.resize(size, Image.Resampling[filter.upper()])
        return _to_array(image)
    values = torch.from_numpy(_to_array(image).transpose(2, 0, 1).copy())
    if rows.radius or columns.radius:
        kernel = [2 * columns.radius + 1, 2 * rows.radius + 1]
        values = functional().gaussian_blur(values, kernel, rows.sigma)
    return values.numpy().transpose(1, 2, 0)


def _crop(image: Image.Image, rows: tuple[int, int], columns: tuple[int, int]) -> Image.Image:
    box = columns[0], rows[0], columns[1], rows[1]
    return image if box == (0, 0, *image.size) else image.crop(box)


def _to_array(image: Image.Image) -> NDArray[Any]:
    if image.mode == "RGB":
        return to_array(image)[..., :3]
    return np.asarray(image)[..., None]


def _get_view(axis: _Axis, border_mode: str | None) -> _View:
    start, stop = bounds(axis.first, axis.step, 0, axis.size)
    if axis.low <= start and stop <= axis.high:
        return _View(start, stop, None)
    return _compute_border_view(axis.low, axis.high, start, stop, border_mode)


@lru_cache(maxsize=256)
def _compute_border_view(low: int, high: int, start: int, stop: int, mode: Any) -> _View:
    """Resolve the positions from `start` to `stop`, where a border surrounds those from `low` to `high`."""
    before, after = max(low - start, 0), max(stop - high, 0)
    options: dict[str, Any] = {"constant_values": -1} if mode == "constant" else {}
    padded = np.pad(np.arange(low, high), (before, after), mode, **options)
    positions = padded[start - low + before : stop - low + before]
    last = int(positions.max(initial=low))
    first = int(positions[positions >= 0].min(initial=last))
    return _View(first, last + 1, np.maximum(positions - first, -1))


@lru_cache(maxsize=64)
def _level_bits(pointwise: Steps, dtype: torch.dtype) -> NDArray[Any]:
    return as_bits(torch.from_numpy(level_table(pointwise, dtype)).to(dtype))


@jit_without_gil
def _look_up(table: NDArray[Any], image: NDArray[np.uint8], out: NDArray[Any]) -> None:
    """`out[c] = table[c].take(image[..., c])` in one call."""
    for y in range(out.shape[1]):
        for channel in range(out.shape[0]):
            levels, source, row = table[channel], image[y, :, channel], out[channel, y]
            for x in range(len(row)):
                row[x] = levels[source[x]]
