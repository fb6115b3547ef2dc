"""SSD's zoom and crop, with the arguments and defaults of torchvision's v2 transforms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops import arguments
from warpfeed.ops.arguments import Fill
from warpfeed.ops.axis import COLUMNS, ROWS, Pairs
from warpfeed.ops.draws import Draws, draw
from warpfeed.ops.jit import jit, jit_helper
from warpfeed.ops.limits import check_count, check_size
from warpfeed.ops.op import Op, SetSize
from warpfeed.ops.plan import Misfit, Plan
from warpfeed.ops.ragged import Bools, Doubles, Ints
from warpfeed.ops.stage import Border

_ROUNDS = 100  # of trials, after which an image stays whole. torchvision would go on for ever.
_MAX_TRIALS = 10_000


@dataclass(frozen=True)
class RandomZoomOut(Op):
    """With probability `p`, put the image anywhere on a canvas whose sides are `side_range` times its own."""

    fill: Fill = 0
    side_range: Sequence[float] = (1.0, 4.0)
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.check_probability(self.p)
        side_range = arguments.interval("side_range", self.side_range, least=1)
        check_size("side_range", side_range[1], side_range[1])
        self._settle(fill=arguments.fill(self.fill), side_range=side_range)

    def size_after(self, size: SetSize) -> SetSize:
        return None

    def channels_after(self, channels: int) -> int:
        arguments.check_channels(channels, fill=self.fill or 0)
        return channels

    def extend(self, plan: Plan, draws: Draws) -> None:
        chance, zoom, *place = draws.between((0, 1), self.side_range, (0, 1), (0, 1))
        spare = ((plan.sizes * zoom).astype(np.int64) - plan.sizes) * (chance < self.p)
        before = (spare * place).astype(np.int64)
        plan.pad(before, spare - before, Border("constant", tuple(np.ravel(self.fill or 0))))


@dataclass(frozen=True)
class RandomIoUCrop(Op):
    """Cut out a rectangle that overlaps some box by one of `sampler_options`, where 1 leaves the image whole.

    Boxes whose centres lie outside it are removed.
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    def __post_init__(self) -> None:
        arguments.interval("(min_scale, max_scale)", (self.min_scale, self.max_scale), most=1)
        arguments.interval(
            "(min_aspect_ratio, max_aspect_ratio)", (self.min_aspect_ratio, self.max_aspect_ratio)
        )
        [trials] = arguments.integers("trials", self.trials, (1,), least=1)
        check_count("trials", trials, _MAX_TRIALS)
        options = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1) if self.sampler_options is None else self.sampler_options
        self._settle(sampler_options=arguments.numbers("sampler_options", options, (len(options) or 1,)))

    def size_after(self, size: SetSize) -> SetSize:
        return None

    def extend(self, plan: Plan, draws: Draws) -> None:
        if not (boxes := plan.boxes):
            raise Misfit(
                0, "It needs the boxes of a datasets.Coco, and must come before any operator or Lambda."
            )
        limits = np.array(
            [self.min_scale, self.max_scale, self.min_aspect_ratio, self.max_aspect_ratio], float
        )
        firsts = boxes.images.searchsorted(np.arange(len(draws.places) + 1))
        options = np.array(self.sampler_options)
        corners, sizes, lost = _crops(
            plan.sizes, boxes.corners, firsts, limits, options, self.trials, draws.keys()
        )
        plan.boxes = boxes.without(lost & plan.chosen[boxes.images])
        plan.crop(corners, sizes)


@jit
def _crops(
    sizes: Pairs,
    boxes: Doubles,
    firsts: Ints,
    limits: Doubles,
    options: Doubles,
    trials: int,
    keys: NDArray[np.uint64],
) -> tuple[Pairs, Pairs, Bools]:
    corners, crops, lost = (
        np.zeros(sizes.shape, np.int64),
        sizes.astype(np.int64),
        np.zeros(len(boxes), np.bool_),
    )
    for i, key in enumerate(keys):
        height, width, own = sizes[ROWS, i], sizes[COLUMNS, i], boxes[firsts[i] : firsts[i + 1]]
        for trial in range(_ROUNDS * trials):
            least_overlap = options[int(draw(key, 5 * (trial - trial % trials)) * len(options))]
            if least_overlap >= 1:
                break
            rows = int(height * (limits[0] + (limits[1] - limits[0]) * draw(key, 5 * trial + 1)))
            columns = int(width * (limits[0] + (limits[1] - limits[0]) * draw(key, 5 * trial + 2)))
            top, left = (
                int((height - rows) * draw(key, 5 * trial + 3)),
                int((width - columns) * draw(key, 5 * trial + 4)),
            )
            crop, best = (left, top, left + columns, top + rows), -1.0
            for box in own:
                best = max(best, _overlap(box, crop))
            if best >= max(least_overlap, 0) and limits[2] <= columns / rows <= limits[3]:
                corners[ROWS, i], corners[COLUMNS, i], crops[ROWS, i], crops[COLUMNS, i] = (
                    top,
                    left,
                    rows,
                    columns,
                )
                for number, box in enumerate(own):
                    lost[firsts[i] + number] = _overlap(box, crop) < 0
                break
    return corners, crops, lost


@jit_helper
def _overlap(box: Doubles, crop: tuple[int, int, int, int]) -> float:
    """Their intersection over their union, or -1 if the box's centre is not inside."""
    left, top, right, bottom = crop
    x1, y1, x2, y2 = box[0, 0], box[0, 1], box[1, 0], box[1, 1]
    if not (left < (x1 + x2) / 2 < right and top < (y1 + y2) / 2 < bottom):
        return -1.0
    common = (min(x2, right) - max(x1, left)) * (min(y2, bottom) - max(y1, top))
    return float(common / ((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - common))
