"""Whether a convolution suits our kernels, and in what tiles. tiles.cuh explains the words.

None stands for one that is wide: cuDNN was faster on an H100, or a tile would not fit a thread.
"""

from functools import lru_cache
from typing import NamedTuple

from warpfeed.ops.functional.padding import Axis, Geometry
from warpfeed.ops.functional.tensors import MAX_SIDE, VECTOR_BYTES

MAX_CHANNELS = 16  # that a tile reads
MAX_PAIRS = 192  # of an input and an output, in a group of planes
MAX_GRADIENT_PAIRS = 128
MAX_INTERLEAVED_PAIRS = 48  # across all groups, since a tile fetches whole pixels
LEAST_PIXELS = 100  # where there are many planes

WIDTH = 4
MAX_HEIGHT = 8
MAX_OUTPUTS = 8
SUMS = 48  # that a thread should keep in registers
MAX_REGISTERS = 96  # for sums, or for weights that several rows of a tile share
MAX_WINDOW = 512  # inputs under a row or a column of a tile
MAX_ROWS = 64  # that an unrolled filter spans
MAX_CODE = 4096  # unrolled products
MAX_WEIGHTS = 8192  # in a block's shared memory


class Tile(NamedTuple):
    groups: int
    outputs: int  # of all its groups
    height: int
    width: int
    tap_rows: int
    unrolled: bool = True
    rounds: int = 1


@lru_cache(maxsize=1024)
def convolution_tile(geometry: Geometry, interleaved: bool) -> Tile | None:
    _, outputs, groups, rows, columns, transposed = geometry
    if groups > MAX_CHANNELS and rows.size * columns.size < LEAST_PIXELS:
        return None
    if interleaved and outputs > MAX_OUTPUTS and outputs % MAX_OUTPUTS:  # stores would be short and scattered
        return None
    least_height, least_width = (rows.stride, columns.stride) if transposed else (1, 1)
    width, rounds = _round_up(WIDTH, least_width), min(least_height, 2)
    light = rounds > 1 or (interleaved and rows.taps <= 3)  # so more threads pay better than larger tiles
    sums = SUMS // 2 if light else SUMS
    for own_groups, outputs, row_weights in _parts(geometry, interleaved, MAX_PAIRS):
        height = _round_up(_height(rows, sums // (width * outputs)), least_height)
        weights, row_code = rows.taps * row_weights, height * width * row_weights // least_width
        if height * width * outputs <= MAX_REGISTERS and row_code <= MAX_CODE and weights <= MAX_WEIGHTS:
            short = rows.span <= MAX_ROWS and row_code * rows.taps // least_height <= MAX_CODE
            unrolled = short and (weights <= MAX_REGISTERS or height == least_height)
            return _checked(geometry, Tile(own_groups, outputs, height, width, rows.taps, unrolled, rounds))
    return None


def gradient_tile(geometry: Geometry, interleaved: bool, itemsize: int) -> Tile | None:
    """For the filter's gradient, whose sums are as many as a tile's weights."""
    rows = geometry.rows
    if interleaved and geometry.outputs > MAX_CHANNELS:
        return None
    for groups, outputs, row_weights in _parts(geometry, interleaved, MAX_GRADIENT_PAIRS):
        if row_weights <= MAX_REGISTERS:
            whole = rows.taps * row_weights <= MAX_REGISTERS and rows.span <= MAX_ROWS
            width = VECTOR_BYTES // itemsize if outputs <= MAX_OUTPUTS // 2 else WIDTH
            height = _height(rows, SUMS // 2 // (width * outputs))
            return _checked(geometry, Tile(groups, outputs, height, width, rows.taps if whole else 1))
    return None


def _parts(geometry: Geometry, interleaved: bool, most_pairs: int) -> list[tuple[int, int, int]]:
    """The groups and outputs that a tile could have, from the most down, and its weights in a row of taps."""
    inputs, outputs = geometry.inputs // geometry.groups, geometry.outputs // geometry.groups
    if inputs > MAX_CHANNELS or inputs * outputs > most_pairs:
        return []
    if interleaved and geometry.inputs * geometry.outputs > MAX_INTERLEAVED_PAIRS:
        return []
    parts = [(1, share) for share in range(MAX_OUTPUTS, 0, -1) if outputs % share == 0]
    if interleaved and geometry.outputs <= MAX_OUTPUTS:
        parts.insert(0, (geometry.groups, geometry.outputs))
    return [(groups, share, geometry.columns.taps * inputs * share) for groups, share in parts]


def _height(rows: Axis, most: int) -> int:
    return max(min(most, MAX_HEIGHT, 1 << (rows.size - 1).bit_length()), 1)


def _checked(geometry: Geometry, tile: Tile) -> Tile | None:
    inputs, outputs, groups, rows, columns, _ = geometry
    window = (tile.width * columns.stride + columns.span) * tile.groups * inputs // groups
    longest = max(_extent(rows), _extent(columns)) * max(inputs, outputs)
    fits = max(window, tile.height * rows.stride + rows.span) <= MAX_WINDOW and longest <= MAX_SIDE
    return tile if fits else None


def _extent(axis: Axis) -> int:
    return axis.padded_length + axis.span


def _round_up(number: int, unit: int) -> int:
    return number + -number % unit
