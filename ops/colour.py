"""Colour changes and blur, with the names, arguments and defaults of torchvision's v2 transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops import arguments
from warpfeed.ops.arguments import Size
from warpfeed.ops.axis import Pairs, pair
from warpfeed.ops.draws import Draws, draw
from warpfeed.ops.effects import kinds
from warpfeed.ops.effects.kinds import Recolour
from warpfeed.ops.jit import jit
from warpfeed.ops.limits import check_size
from warpfeed.ops.op import LevelOp, Op
from warpfeed.ops.plan import Plan
from warpfeed.ops.ragged import Bools, Doubles, Ints

Jitter = float | Sequence[float] | None

_JITTERS = {
    "brightness": kinds.BRIGHTNESS,
    "contrast": kinds.CONTRAST,
    "saturation": kinds.SATURATION,
    "hue": kinds.HUE,
}
_CHANNEL_ORDERS = 0x210, 0x120, 0x201, 0x021, 0x102, 0x012


@dataclass(frozen=True)
class ColorJitter(LevelOp):
    """Change these four in a random order, each by a random amount.

    Each is (least, most), or a number x for the factors 1 - x to 1 + x, and for the hue -x to x turns.
    """

    brightness: Jitter = None
    contrast: Jitter = None
    saturation: Jitter = None
    hue: Jitter = None

    def __post_init__(self) -> None:
        self._settle(**{name: _jitter_range(name, getattr(self, name)) for name in _JITTERS})

    def extend(self, plan: Plan, draws: Draws) -> None:
        if ranges := {kind: getattr(self, name) for name, kind in _JITTERS.items() if getattr(self, name)}:
            steps = _shuffle(np.array(list(ranges)), draws.between(*ranges.values()), draws.keys())
            plan.recolour(Recolour(*steps, measures=kinds.CONTRAST in ranges))


@dataclass(frozen=True)
class RandomPhotometricDistort(LevelOp):
    """SSD's jitter. Each of the four changes, and a shuffle of the channels, has the probability `p`."""

    brightness: Sequence[float] = (0.875, 1.125)
    contrast: Sequence[float] = (0.5, 1.5)
    saturation: Sequence[float] = (0.5, 1.5)
    hue: Sequence[float] = (-0.05, 0.05)
    p: float = 0.5

    def __post_init__(self) -> None:
        self._settle(**{name: _bounded(name, getattr(self, name)) for name in _JITTERS})
        arguments.check_probability(self.p)

    def extend(self, plan: Plan, draws: Draws) -> None:
        orders = np.take(_CHANNEL_ORDERS, draws.within(0).below(len(_CHANNEL_ORDERS)))
        amounts = np.vstack([draws.between(*(getattr(self, name) for name in _JITTERS)), orders])
        steps = np.array([[*_JITTERS.values(), kinds.PERMUTE]]).T * (draws.within(1).uniform(5) < self.p)
        # The contrast comes before the saturation or after the hue.
        order = np.array([[0, 2, 3, 1, 4], [0, 1, 2, 3, 4]])[draws.within(2).below(2)].T
        steps, amounts = (np.take_along_axis(values, order, axis=0) for values in (steps, amounts))
        plan.recolour(Recolour(steps, amounts, measures=True))


@dataclass(frozen=True)
class RandomGrayscale(LevelOp):
    """Make all channels grey, with probability `p`."""

    p: float = 0.1

    def __post_init__(self) -> None:
        arguments.check_probability(self.p)

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.recolour(Recolour(*_one_step(draws.chance(self.p), kinds.SATURATION, 0.0)))


@dataclass(frozen=True)
class RandomSolarize(LevelOp):
    """Invert the levels from `threshold` up, which is in 0..255, with probability `p`."""

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.check_probability(self.p)
        arguments.check_levels("threshold", arguments.numbers("threshold", self.threshold, (1,)))

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.recolour(Recolour(*_one_step(draws.chance(self.p), kinds.SOLARIZE, float(self.threshold))))


@dataclass(frozen=True)
class GaussianBlur(Op):
    """Blur with a kernel of odd (width, height), and a standard deviation in the range `sigma`."""

    kernel_size: Size
    sigma: float | Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        sides = arguments.pair("kernel_size", self.kernel_size, least=1)
        check_size("kernel_size", *sides)
        if not all(side % 2 for side in sides):
            raise ValueError(f"kernel_size must be odd, not {self.kernel_size!r}.")
        sigmas = arguments.numbers("sigma", self.sigma, (1, 2))
        self._settle(kernel_size=sides, sigma=arguments.interval("sigma", (sigmas[0], sigmas[-1]), above=0))

    def extend(self, plan: Plan, draws: Draws) -> None:
        radii = pair(self.kernel_size)[::-1] // 2
        plan.check_fit(_at_most(plan.sizes, radii), "Each side must be longer than half the kernel.")
        plan.blur(draws.between(self.sigma)[0], radii)


def _jitter_range(name: str, value: Jitter) -> tuple[float, float] | None:
    """None if it changes nothing."""
    if value is None:
        return None
    middle = 0 if name == "hue" else 1
    if not np.ndim(value):
        [spread] = arguments.numbers(name, value, (1,), least=0)
        value = -spread if name == "hue" else max(1 - spread, 0), middle + spread
    bounds = _bounded(name, value)
    return None if bounds == (middle, middle) else bounds


def _bounded(name: str, value: float | Sequence[float]) -> tuple[float, float]:
    return arguments.interval(name, value, *((-0.5, 0.5) if name == "hue" else (0, math.inf)))


@jit
def _at_most(sizes: Pairs, limits: Pairs) -> Bools:
    return np.asarray(sizes <= limits)


@jit
def _one_step(chosen: Bools, kind: int, amount: float) -> tuple[Ints, Doubles]:
    return (chosen * kind).reshape(1, -1), np.full((1, len(chosen)), amount)


@jit
def _shuffle(steps: Ints, amounts: Doubles, keys: NDArray[np.uint64]) -> tuple[Ints, Doubles]:
    """Each image's steps in an order of its own. The amounts have used the keys' first numbers."""
    shuffled = np.empty(amounts.shape, np.int64)
    for i, key in enumerate(keys):
        for step in range(len(steps)):  # Fisher-Yates, inside out
            other = int(draw(key, len(steps) + step) * (step + 1))
            shuffled[step, i] = shuffled[other, i]
            shuffled[other, i] = steps[step]
            amounts[step, i], amounts[other, i] = amounts[other, i], amounts[step, i]
    return shuffled, amounts
