"""Launching a stage on the GPU."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warpfeed.ops.axis import COLUMNS, ROWS, Axes
from warpfeed.ops.cuda.source import Source
from warpfeed.ops.cuda.work import NULL, Pointer, Work
from warpfeed.ops.effects.gpu import Shelf
from warpfeed.ops.effects.kinds import Effect
from warpfeed.ops.jit import jit
from warpfeed.ops.pointwise import step_table
from warpfeed.ops.ragged import Ints, Ragged
from warpfeed.ops.resample.format import DTYPES, Format, fill_values, level_table, patch_values
from warpfeed.ops.stage import BORDERS, GAUSSIAN, SUPPORT, Stage

SOURCE = Source(Path(__file__).with_name("resample.cu"))

_AXIS = SOURCE.dtype("Axis")
_TILE = SOURCE.constant("TILE")
_FILTERS = {name: SOURCE.constant(name.upper()) for name in (*SUPPORT, GAUSSIAN)}
_BORDERS = {name: SOURCE.constant(name.upper()) for name in BORDERS}
_FORMATS = {dtype: SOURCE.constant(str(dtype).removeprefix("torch.").upper()) for dtype in DTYPES}
_RGBX, _RGBX_BYTES = SOURCE.constant("RGBX"), 4
_BYTE_KERNELS = {None: "move_bytes", GAUSSIAN: "blur_bytes"}
_LIGHT_TILES = 4  # that a block takes if it only moves or paints pixels

MAX_IMAGES = 65535  # the height of a grid


def resample(work: Work, stage: Stage, images: Ragged, addresses: Ints, format: Format) -> None:
    """Add the launches that take `images` through `stage` and those before it, to one address each.

    A stage with more results than `images` goes through those again.
    """
    mark = work.scratch(0)
    images = _store_earlier(work, stage, images, format.channels)
    _launch(work, stage, images, NULL, addresses, format, (format.pixel_stride, _FORMATS[format.dtype]))
    work.recycle(mark)


def store(work: Work, stage: Stage, images: Ragged, channels: int) -> Ragged:
    """The same into scratch, as RGBX pixels or float32 planes."""
    if stage.is_idle:
        return images
    return _store(work, stage, _store_earlier(work, stage, images, channels), channels, ())


def _store_earlier(work: Work, last: Stage, images: Ragged, channels: int) -> Ragged:
    """Run the stages before `last`, and its effects."""
    for stage, later in pairwise(last.list_stages()):
        images = _store(work, stage, images, channels, later.effects)
    return images


def _store(work: Work, stage: Stage, images: Ragged, channels: int, effects: Sequence[Effect]) -> Ragged:
    floats = stage.writes_floats
    shelf = Shelf(work, stage.sizes, effects, planes=channels * floats)
    format = Format(torch.float32 if floats else torch.uint8, channels, not floats)
    layout = (1, _FORMATS[torch.float32]) if floats else (_RGBX_BYTES, _RGBX)
    _launch(work, stage, images, shelf.pixels, shelf.offsets, format, layout)
    return shelf.apply_effects(channels)


def _launch(
    work: Work,
    stage: Stage,
    images: Ragged,
    out: Pointer,
    offsets: Ints,
    format: Format,
    layout: tuple[int, int],
) -> None:
    """`layout` is the kernels' pixel stride and format."""
    count, filter, kernels = len(offsets), stage.filter, SOURCE.kernels
    records = np.empty((2, count), _AXIS)
    support = 0.0 if filter == "nearest" else SUPPORT.get(filter or "", 0.0)
    table_size, tiles = _describe(stage.axes, *images[1:4], support, _TILE, records)
    axes, taps = work.share(records), work.scratch(4 * table_size) if filter else NULL
    border = _BORDERS[stage.border.mode if stage.border else "constant"]
    light_grid = tiles // _LIGHT_TILES + 1, count
    if filter:
        work.launch(kernels["build_taps"], (count, 2), axes, taps, _FILTERS[filter], border)

    results = axes, out, work.share(offsets), format.channels, *layout
    shared = (tiles, count) if filter else light_grid, *results, images.pixels, taps, border
    if stage.reads_floats:
        assert images.plane_stride is not None
        steps = step_table(stage.pointwise, format.channels)
        arrays = work.share_each(fill_values(stage, format.channels), images.plane_stride, steps)
        work.launch(kernels["resample_floats"], *shared, *arrays, len(stage.pointwise))
    else:
        arrays = work.share_each(fill_values(stage, 3), level_table(stage.pointwise, format.dtype))
        work.launch(kernels[_BYTE_KERNELS.get(filter, "resample_bytes")], *shared, *arrays)
    for patches in stage.patches:
        arrays = work.share_each(patches.boxes, patch_values(stage, patches, format.dtype))
        work.launch(kernels["paint"], light_grid, *results, *arrays, len(patches.values))


@jit
def _describe(
    planned: Axes, origin: Ints, row_stride: Ints, column_stride: Ints, support: float, tile: int, axes: Any
) -> tuple[int, int]:
    """Fill in the kernels' `axes`. Returns the size of all tap tables, and the blocks for each image."""
    count = axes.shape[1]
    table_size = most_tiles = all_tiles = 0
    for image in range(count):
        source, tiles = image % len(origin), 1
        for direction in (ROWS, COLUMNS):
            plan, axis = planned[direction, image], axes[direction, image]
            base, stride = (
                (origin[source], row_stride[source]) if direction == ROWS else (0, column_stride[source])
            )
            axis.origin, axis.stride = base + plan.source_first * stride, plan.source_step * stride
            axis.length, axis.resized, axis.low, axis.high = plan.length, plan.resized, plan.low, plan.high
            axis.first, axis.step, axis.size, axis.table = plan.first, plan.step, plan.size, table_size
            axis.sigma, axis.radius = plan.sigma, plan.radius
            most_taps = int(2 * support * max(plan.length / plan.resized, 1.0)) + 2 * plan.radius + 2
            table_size += (2 + most_taps) * plan.size
            tiles *= (plan.size - 1) // tile + 1
        most_tiles, all_tiles = max(most_tiles, tiles), all_tiles + tiles
    # Blocks loop over tiles, so one large image among small ones need not launch idle blocks for all.
    return table_size, min(most_tiles, 4 * all_tiles // count)
