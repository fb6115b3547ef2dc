"""Crops, pads and flips, with the names, arguments and defaults of torchvision's v2 transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops import arguments
from warpfeed.ops.arguments import Fill, Interpolation, Size
from warpfeed.ops.axis import COLUMNS, ROWS, Pairs, pair
from warpfeed.ops.draws import Draws, draw
from warpfeed.ops.jit import jit, jit_helper
from warpfeed.ops.limits import check_size
from warpfeed.ops.op import Op, SetSize
from warpfeed.ops.plan import Plan
from warpfeed.ops.stage import BORDERS, Border

ATTEMPTS = 10  # to draw a rectangle that fits


class _Padding(Op):
    padding: Size | None
    fill: Fill
    padding_mode: str

    def _settle_padding(self) -> None:
        if self.padding_mode not in BORDERS:
            raise ValueError(f"padding_mode must be one of {', '.join(BORDERS)}, not {self.padding_mode!r}.")
        if self.padding is not None:
            sides = arguments.integers("padding", self.padding, (1, 2, 4), least=0)
            left, top, right, bottom = padding = sides * (4 // len(sides))
            check_size("padding", top + 1 + bottom, left + 1 + right)
            self._settle(padding=padding)
        self._settle(fill=arguments.fill(self.fill))

    def channels_after(self, channels: int) -> int:
        arguments.check_channels(channels, fill=self.fill or 0)
        return channels

    def _margins(self) -> tuple[Pairs, Pairs, Border]:
        left, top, right, bottom = np.ravel(self.padding or (0, 0, 0, 0))
        border = Border(self.padding_mode, tuple(np.ravel(self.fill or 0)))
        return pair((top, left)), pair((bottom, right)), border


@dataclass(frozen=True)
class Pad(_Padding):
    """Pad all sides alike, by (left and right, top and bottom), or by (left, top, right, bottom)."""

    padding: Size
    fill: Fill = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        self._settle_padding()

    def size_after(self, size: SetSize) -> SetSize:
        return size and (size, self.padding)

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.pad(*self._margins())


@dataclass(frozen=True)
class _SizedCrop(Op):
    size: Size

    def __post_init__(self) -> None:
        check_size("size", *(size := arguments.pair("size", self.size, least=1)))
        self._settle(size=size)

    def size_after(self, size: SetSize) -> SetSize:
        return tuple(np.ravel(self.size).tolist())


@dataclass(frozen=True)
class CenterCrop(_SizedCrop):
    """Cut out the centre. A smaller image is first padded with zeros."""

    def extend(self, plan: Plan, draws: Draws) -> None:
        size = pair(self.size)
        spare = plan.sizes - size
        if spare.min() < 0:
            lacking = np.maximum(-spare, 0)
            plan.pad(lacking // 2, (lacking + 1) // 2, Border("constant", (0,)))
            spare += lacking
        plan.crop(np.rint(spare / 2).astype(np.int64), size)


@dataclass(frozen=True)
class RandomCrop(_SizedCrop, _Padding):
    """Pad as `Pad` does, then cut out a rectangle, with every position equally likely."""

    padding: Size | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_padding()

    def extend(self, plan: Plan, draws: Draws) -> None:
        size, (before, after, border) = pair(self.size), self._margins()
        spare = plan.sizes + (before + after - size)
        if spare.min() < 0:
            if not self.pad_if_needed:
                advice = "Put a Resize before it, pass pad_if_needed=True, or use RandomResizedCrop."
                plan.check_fit(spare < 0, advice)
            lacking = np.maximum(-spare, 0)
            before, after, spare = before + lacking, after + lacking, abs(spare)
        plan.pad(before, after, border)
        plan.crop((draws.uniform(2) * (spare + 1)).astype(np.int64), size)


@dataclass(frozen=True)
class RandomResizedCrop(_SizedCrop):
    """Cut out a random share of the area (`scale`) and width over height (`ratio`), and resize it."""

    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(
            scale=arguments.interval("scale", self.scale),
            ratio=arguments.interval("ratio", self.ratio, above=0),
            interpolation=arguments.filter_name(self.interpolation, self.antialias),
        )

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.crop(*_random_boxes(plan.sizes, self.scale, self.ratio, draws.keys()))
        plan.resize(pair(self.size), str(self.interpolation))


@dataclass(frozen=True)
class _RandomFlip(Op):
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.check_probability(self.p)


class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right, with probability `p`."""

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.flip(COLUMNS, draws.chance(self.p))


class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom, with probability `p`."""

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.flip(ROWS, draws.chance(self.p))


@jit_helper
def draw_shape(
    key: np.uint64, counter: int, area: int, scale: Sequence[float], ratio: Sequence[float]
) -> tuple[int, int]:
    """Two sides that cover a share of `area`, with the second over the first in `ratio`, by two draws."""
    covered = area * (scale[0] + (scale[1] - scale[0]) * draw(key, counter))
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** draw(key, counter + 1)
    return round(math.sqrt(covered / aspect)), round(math.sqrt(covered * aspect))


@jit
def _random_boxes(
    sizes: Pairs, scale: Sequence[float], ratio: Sequence[float], keys: NDArray[np.uint64]
) -> tuple[Pairs, Pairs]:
    """Corners and sizes. If no attempt fits, the largest centred box within `ratio`."""
    corners, boxes = np.empty(sizes.shape, np.int64), np.empty(sizes.shape, np.int64)
    for i in range(sizes.shape[1]):
        height, width = sizes[ROWS, i], sizes[COLUMNS, i]
        for attempt in range(1, ATTEMPTS + 1):
            rows, columns = draw_shape(keys[i], 2 * attempt, height * width, scale, ratio)
            if 0 < rows <= height and 0 < columns <= width:
                top, left = (
                    int(draw(keys[i], 0) * (height - rows + 1)),
                    int(draw(keys[i], 1) * (width - columns + 1)),
                )
                break
        else:
            rows = max(round(min(height, width / ratio[0])), 1)
            columns = max(round(min(width, height * ratio[1])), 1)
            top, left = (height - rows) // 2, (width - columns) // 2
        corners[ROWS, i], corners[COLUMNS, i], boxes[ROWS, i], boxes[COLUMNS, i] = top, left, rows, columns
    return corners, boxes
