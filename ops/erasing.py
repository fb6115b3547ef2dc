"""RandomErasing, with the arguments and defaults of torchvision's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.ops import arguments
from warpfeed.ops.axis import COLUMNS, ROWS, Pairs
from warpfeed.ops.draws import NOISE, Draws, draw
from warpfeed.ops.geometry import ATTEMPTS, draw_shape
from warpfeed.ops.jit import jit
from warpfeed.ops.op import Op
from warpfeed.ops.patches import Patches
from warpfeed.ops.plan import Plan
from warpfeed.ops.ragged import Ints
from warpfeed.ops.stage import Floats

_NOISE_VALUES = 65537  # a prime, so that every stride goes through all of them


@dataclass(frozen=True)
class RandomErasing(Op):
    """With probability `p`, paint over a random share of the area (`scale`) and height over width (`ratio`).

    `value` is a number, a colour or "random": any level on 8-bit images, and normal noise on floats.
    `inplace` has no effect.
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0.0
    inplace: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        arguments.check_probability(self.p)
        self._settle(
            scale=arguments.interval("scale", self.scale, most=1),
            ratio=arguments.interval("ratio", self.ratio, above=0),
        )
        if not isinstance(self.value, str):
            self._settle(value=arguments.per_channel("value", self.value))
        elif self.value != "random":
            raise ValueError(f"value takes numbers or 'random', not {self.value!r}.")

    def channels_after(self, channels: int) -> int:
        arguments.check_channels(channels, value=self.value)
        return channels

    def check_values(self, floats: bool) -> None:
        if not (floats or isinstance(self.value, str)):
            arguments.check_levels("Before Normalize, value", np.ravel(self.value).tolist())

    def extend(self, plan: Plan, draws: Draws) -> None:
        is_noise, floats = isinstance(self.value, str), plan.stage.writes_floats
        values = _noise(floats) if is_noise else np.array(self.value, np.float32)
        keys, stock = draws.keys(), _NOISE_VALUES if is_noise else 1
        boxes = _random_patches(plan.sizes, float(self.p), self.scale, self.ratio, stock, keys)
        plan.paint(Patches(boxes, values if floats else np.trunc(values)))


@cache
def _noise(normal: bool) -> Floats:
    [shares] = Draws(0, 0, NOISE, np.arange(_NOISE_VALUES)).uniform(1)
    values: Floats = torch.special.ndtri(torch.from_numpy(shares)).numpy() if normal else shares * 256
    return values.astype(np.float32).clip(None, math.inf if normal else 255)


@jit
def _random_patches(
    sizes: Pairs,
    p: float,
    scale: Sequence[float],
    ratio: Sequence[float],
    stock: int,
    keys: NDArray[np.uint64],
) -> Ints:
    """If no attempt fits, nothing is erased."""
    boxes = np.zeros((len(keys), 6), np.int64)
    for i, key in enumerate(keys):
        height, width = sizes[ROWS, i], sizes[COLUMNS, i]
        for attempt in range(ATTEMPTS if draw(key, 0) < p else 0):
            columns, rows = draw_shape(key, 5 + 2 * attempt, height * width, scale, ratio)
            if rows < height and columns < width:
                top, left = draw(key, 1) * (height - rows + 1), draw(key, 2) * (width - columns + 1)
                first, stride = draw(key, 3) * stock, 1 + draw(key, 4) * (stock - 1)
                for at, value in enumerate((int(top), int(left), rows, columns, int(first), int(stride))):
                    boxes[i, at] = value
                break
    return boxes
