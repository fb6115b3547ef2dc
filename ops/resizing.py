"""Resizes of whole images, with the names, arguments and defaults of torchvision's v2 transforms."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from warpfeed.ops import arguments
from warpfeed.ops.arguments import Interpolation, Size
from warpfeed.ops.axis import COLUMNS, ROWS, Pairs, pair
from warpfeed.ops.draws import Draws
from warpfeed.ops.jit import jit
from warpfeed.ops.limits import check_size
from warpfeed.ops.op import Op, SetSize
from warpfeed.ops.pillow import MAX_PIXELS
from warpfeed.ops.plan import Plan
from warpfeed.ops.ragged import Doubles, Ints

_UNBOUNDED = 2**62  # a larger max_size has the same effect


@dataclass(frozen=True)
class Resize(Op):
    """Resize to (height, width), or so that the shorter side is `size` and the longer at most `max_size`.

    With `size=None`, the longer side becomes `max_size`.
    """

    size: Size | None
    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        self._settle(interpolation=arguments.filter_name(self.interpolation, self.antialias))
        sides = () if self.size is None else arguments.integers("size", self.size, (1, 2), least=1)
        if self.max_size is not None:
            if len(sides) == 2:
                raise ValueError("max_size goes with a size for the shorter side, not with (height, width).")
            [longer] = arguments.integers("max_size", self.max_size, (1,), least=sides[0] + 1 if sides else 1)
            check_size("size" if sides else "max_size", 1, sides[0] if sides else longer)
        elif sides:
            check_size("size", sides[0], sides[-1])
        else:
            raise ValueError("Resize needs a size or a max_size.")
        self._settle(size=sides[0] if len(sides) == 1 else sides or None)

    def size_after(self, size: SetSize) -> SetSize:
        return self.size if isinstance(self.size, tuple) else size and (size, self.size, self.max_size)

    def extend(self, plan: Plan, draws: Draws) -> None:
        if isinstance(self.size, Sequence):
            sizes = pair(self.size)
        else:
            max_size = min(self.max_size or 0, _UNBOUNDED)
            sizes = _with_shorter_side(plan.sizes, np.array([self.size or 0]), max_size)
        plan.resize(sizes, str(self.interpolation))


@dataclass(frozen=True)
class Shrink(Op):
    """As `Resize(size)`, but an image whose shorter side is at most `size` stays as it is."""

    size: int
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        [size] = arguments.integers("size", self.size, (1,), least=1)
        self._settle(size=size, interpolation=arguments.filter_name(self.interpolation, True))

    def size_after(self, size: SetSize) -> SetSize:
        return size and (size, self)

    def extend(self, plan: Plan, draws: Draws) -> None:
        sides = plan.sizes.min(axis=0).clip(max=min(self.size, MAX_PIXELS)).astype(np.int64)
        plan.resize(_with_shorter_side(plan.sizes, sides, 0), str(self.interpolation))


class _RandomSize(Op):
    interpolation: Interpolation
    antialias: bool

    def __post_init__(self) -> None:
        self._settle(interpolation=arguments.filter_name(self.interpolation, self.antialias))

    def size_after(self, size: SetSize) -> SetSize:
        return None


@dataclass(frozen=True)
class RandomResize(_RandomSize):
    """Resize so that the shorter side is a whole number from `min_size` up to, but without, `max_size`."""

    min_size: int
    max_size: int
    interpolation: Interpolation = "bilinear"
    antialias: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        [least] = arguments.integers("min_size", self.min_size, (1,), least=1)
        [stop] = arguments.integers("max_size", self.max_size, (1,), least=least + 1)
        check_size("max_size", stop - 1, stop - 1)

    def extend(self, plan: Plan, draws: Draws) -> None:
        sides = self.min_size + draws.below(self.max_size - self.min_size)
        plan.resize(_with_shorter_side(plan.sizes, sides, 0), str(self.interpolation))


@dataclass(frozen=True)
class RandomShortestSize(_RandomSize):
    """Resize so that the shorter side is one of `min_size`, or less if the longer would pass `max_size`."""

    min_size: Size
    max_size: int | None = None
    interpolation: Interpolation = "bilinear"
    antialias: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = (np.size(self.min_size) or 1,)
        sides = arguments.integers("min_size", self.min_size, counts, least=1)
        check_size("min_size", max(sides), 1 if self.max_size else max(sides))
        self._settle(min_size=sides)
        if self.max_size is not None:
            arguments.integers("max_size", self.max_size, (1,), least=1)

    def extend(self, plan: Plan, draws: Draws) -> None:
        factors = np.take(self.min_size, draws.below(np.size(self.min_size))) / plan.sizes.min(axis=0)
        if self.max_size:
            factors = np.minimum(factors, float(min(self.max_size, _UNBOUNDED)) / plan.sizes.max(axis=0))
        plan.resize(_times(plan.sizes, factors), str(self.interpolation))


@dataclass(frozen=True)
class ScaleJitter(_RandomSize):
    """Resize to fit within `target_size`, as (width, height) like torchvision's, times a random scale."""

    target_size: Size
    scale_range: Sequence[float] = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = arguments.pair("target_size", self.target_size, least=1)
        scale_range = arguments.interval("scale_range", self.scale_range)
        check_size("target_size", 1, max(sides))
        check_size("target_size times scale_range", *[min(sides) * scale_range[1]] * 2)
        self._settle(target_size=sides, scale_range=scale_range)

    def extend(self, plan: Plan, draws: Draws) -> None:
        [scales] = draws.between(self.scale_range)
        factors = (pair(self.target_size)[::-1] / plan.sizes).min(axis=0) * scales
        plan.resize(_times(plan.sizes, factors), str(self.interpolation))


def _times(sizes: Pairs, factors: Doubles) -> Pairs:
    return (sizes * factors).clip(1, _UNBOUNDED).astype(np.int64)


@jit
def _with_shorter_side(sizes: Pairs, sides: Ints, max_size: int) -> Pairs:
    """One side for all, or one each. Sizes are rounded down as in torchvision, and 0 stands for None."""
    scaled = np.empty(sizes.shape, np.int64)
    for i in range(sizes.shape[1]):
        longer = ROWS if sizes[ROWS, i] >= sizes[COLUMNS, i] else COLUMNS
        short, long, side = sizes[1 - longer, i], sizes[longer, i], sides[i % len(sides)]
        if side:
            short, long = side, side * long // short
        if max_size and (long > max_size or not side):
            short, long = max(short * max_size // long, 1), max_size
        scaled[1 - longer, i], scaled[longer, i] = short, long
    return scaled
