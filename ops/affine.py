"""Rotations and other affine maps, with the names, arguments and defaults of torchvision's v2 transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops import arguments
from warpfeed.ops.arguments import Fill, Interpolation
from warpfeed.ops.axis import COLUMNS, ROWS, Pairs
from warpfeed.ops.draws import Draws
from warpfeed.ops.effects.kinds import Warp
from warpfeed.ops.jit import jit, jit_helper
from warpfeed.ops.limits import check_size
from warpfeed.ops.op import Op, SetSize
from warpfeed.ops.plan import Plan
from warpfeed.ops.ragged import Doubles, Ints

Range = float | Sequence[float]  # a number x stands for (-x, x)
Matrices = NDArray[np.float32]

_NONE = 0.0, 0.0


class Warping(Op):
    """An op that may sample images along an affine map."""

    interpolation: Interpolation
    fill: Fill

    def __post_init__(self) -> None:
        self._settle(interpolation=arguments.filter_name(self.interpolation, antialias=True))
        if self.fill is not None:
            self._settle(fill=arguments.fill(self.fill))

    def channels_after(self, channels: int) -> int:
        arguments.check_channels(channels, fill=self.fill or 0)
        return channels

    def _warp(self, plan: Plan, chosen: NDArray[np.bool_], matrices: Matrices, sizes: Pairs) -> None:
        fill = None if self.fill is None else tuple(np.ravel(self.fill))
        plan.warp(Warp(chosen, matrices, sizes, str(self.interpolation), fill))


@dataclass(frozen=True)
class RandomAffine(Warping):
    """Turn clockwise by `degrees`, shift by shares of (width, height), scale, and shear by degrees.

    `shear` is a range along x, or that and one along y. `center` is (x, y) in pixels.
    """

    degrees: Range
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: Range | None = None
    interpolation: Interpolation = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(degrees=arguments.ranges("degrees", self.degrees), center=_point(self.center))
        if self.translate is not None:
            self._settle(translate=arguments.numbers("translate", self.translate, (2,), 0, 1))
        if self.scale is not None:
            self._settle(scale=arguments.interval("scale", self.scale, above=0))
        if self.shear is not None:
            self._settle(shear=arguments.ranges("shear", self.shear, (2, 4)))

    def extend(self, plan: Plan, draws: Draws) -> None:
        (across, down), shear = self.translate or _NONE, (*np.ravel(self.shear or _NONE), *_NONE)
        shifts = (-across, across), (-down, down)
        drawn = draws.between(self.degrees, *shifts, self.scale or (1, 1), shear[:2], shear[2:4])
        self._warp(plan, plan.chosen, *_maps(drawn, plan.sizes, np.array(self.center or ()), False))


@dataclass(frozen=True)
class RandomRotation(Warping):
    """Turn counter-clockwise about `center`, which is (x, y) in pixels. `expand` keeps the corners."""

    degrees: Range
    interpolation: Interpolation = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(degrees=arguments.ranges("degrees", self.degrees), center=_point(self.center))

    def size_after(self, size: SetSize) -> SetSize:
        return None if self.expand else size

    def extend(self, plan: Plan, draws: Draws) -> None:
        drawn = draws.between(np.negative(self.degrees), _NONE, _NONE, (1, 1), _NONE, _NONE)
        self._warp(
            plan, plan.chosen, *_maps(drawn, plan.sizes, np.array(self.center or ()), bool(self.expand))
        )


def _point(center: Sequence[float] | None) -> tuple[float, ...] | None:
    if center is None:
        return None
    point = arguments.numbers("center", center, (2,))
    check_size("center", 1, max(map(abs, point)))
    return point


@jit_helper
def set_matrix(
    matrix: Matrices,
    angle: float,
    shift: tuple[float, float],
    scale: float,
    shear: tuple[float, float],
    pivot: tuple[float, float],
) -> None:
    """The inverse of: shear along y, then x; turn; scale; shift. `pivot` counts from the centre."""
    turn, slope_x, slope_y = math.radians(angle), math.tan(shear[0]), math.tan(shear[1])
    cos, sin = math.cos(turn) / scale, math.sin(turn) / scale
    yx, yy = slope_y * cos - sin, slope_y * sin + cos
    xx, xy = cos + slope_x * yx, sin + slope_x * yy
    x, y = pivot[0] + shift[0], pivot[1] + shift[1]
    matrix[0, 0], matrix[0, 1], matrix[0, 2] = xx, xy, pivot[0] - xx * x - xy * y
    matrix[1, 0], matrix[1, 1], matrix[1, 2] = yx, yy, pivot[1] - yx * x - yy * y


@jit
def _maps(drawn: Doubles, sizes: Pairs, center: Doubles, expand: bool) -> tuple[Matrices, Ints]:
    """And the results' sizes. `drawn` has rows of angles, two shifts, scales and two shears."""
    matrices, results = np.empty((sizes.shape[1], 2, 3), np.float32), np.empty(sizes.shape, np.int64)
    for i, matrix in enumerate(matrices):
        height, width = sizes[ROWS, i], sizes[COLUMNS, i]
        angle, across, down, scale, shear_x, shear_y = drawn[:, i]
        shift = float(round(across * width)), float(round(down * height))
        pivot = (center[0] - width / 2, center[1] - height / 2) if len(center) else (0.0, 0.0)
        set_matrix(matrix, angle, shift, scale, (math.radians(shear_x), math.radians(shear_y)), pivot)
        results[ROWS, i], results[COLUMNS, i] = height, width
        if expand and angle % 180 == 90 and not len(center):
            results[ROWS, i], results[COLUMNS, i] = width, height
        elif expand:
            results[COLUMNS, i] = _extent(matrix[0], width, height, width / 2)
            results[ROWS, i] = _extent(matrix[1], width, height, height / 2)
    return matrices, results


@jit_helper
def _extent(row: Matrices, width: int, height: int, middle: float) -> int:
    """The whole pixels that an image's corners span along one axis, to 4 decimals as in torchvision."""
    reach, middle = (abs(row[0]) * width + abs(row[1]) * height) / 2, middle + row[2]
    return math.ceil(int((middle + reach) * 1e4) / 1e4) - math.floor(int((middle - reach) * 1e4) / 1e4)
