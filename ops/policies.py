"""RandAugment and TrivialAugmentWide, with the arguments, defaults and operations of torchvision's."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.ops import arguments
from warpfeed.ops.affine import Warping, set_matrix
from warpfeed.ops.arguments import Fill, Interpolation
from warpfeed.ops.axis import COLUMNS, ROWS, Pairs
from warpfeed.ops.draws import Draws, draw
from warpfeed.ops.effects import kinds
from warpfeed.ops.effects.kinds import Recolour, Sharpen
from warpfeed.ops.jit import jit
from warpfeed.ops.limits import check_count
from warpfeed.ops.op import LevelOp
from warpfeed.ops.plan import Plan
from warpfeed.ops.ragged import Doubles, Ints

# The operations, by number. Those up to _SHARPNESS take either sign, and all after it only recolour.
_SHEAR_X, _SHEAR_Y, _SHIFT_X, _SHIFT_Y, _ROTATE, _BRIGHTNESS, _SATURATION, _CONTRAST, _SHARPNESS = range(9)
_COLOUR_STEPS = np.array(
    [
        *[kinds.KEEP] * _BRIGHTNESS,
        *(kinds.BRIGHTNESS, kinds.SATURATION, kinds.CONTRAST, kinds.KEEP),
        *(kinds.POSTERIZE, kinds.SOLARIZE, kinds.AUTOCONTRAST, kinds.EQUALIZE, kinds.KEEP),
    ]
)
_MAX_BINS = 1 << 16
_MAX_OPS = 1000


class _Strongest(NamedTuple):
    shear: float
    shift: float
    shift_is_share: bool  # of the image's side, and not in pixels
    degrees: float
    blend: float
    lost_bits: int


class _Policy(Warping, LevelOp):
    num_magnitude_bins: int
    _strongest: ClassVar[_Strongest]

    def __post_init__(self) -> None:
        super().__post_init__()
        [bins] = arguments.integers("num_magnitude_bins", self.num_magnitude_bins, (1,), least=2)
        check_count("num_magnitude_bins", bins, _MAX_BINS)

    @cached_property
    def _magnitudes(self) -> Doubles:
        """[operations, bins], spaced in float32 as torchvision's are."""
        most, bins = self._strongest, self.num_magnitude_bins

        def spaced(start: float, end: float) -> Doubles:
            return torch.linspace(start, end, bins, dtype=torch.float32, device="cpu").double().numpy()

        signed = [most.shear] * 2 + [most.shift] * 2 + [most.degrees] + [most.blend] * 4
        bits = np.rint(8 - np.arange(bins) * most.lost_bits / (bins - 1))
        return np.vstack([*(spaced(0, end) for end in signed), bits, 255 * spaced(1, 0), np.zeros((3, bins))])

    def _apply_one(self, plan: Plan, draws: Draws, magnitudes: Doubles) -> None:
        """Each image draws an operation and one of its magnitudes, and is left out of the other effects."""
        warped, matrices, sizes, steps, amounts, sharpened = _draw_operations(
            draws.keys(), plan.sizes, magnitudes, self._strongest.shift_is_share, _COLOUR_STEPS
        )
        plan.recolour(Recolour(steps, amounts, measures=True))
        plan.sharpen(Sharpen(sharpened, amounts[0]))
        self._warp(plan, warped, matrices, sizes)


@dataclass(frozen=True)
class RandAugment(_Policy):
    """Apply `num_ops` operations out of 14, each at the strength `magnitude` (arXiv 1909.13719)."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None
    _strongest = _Strongest(0.3, 150 / 331, True, 30, 0.9, 4)

    def __post_init__(self) -> None:
        super().__post_init__()
        [op_count] = arguments.integers("num_ops", self.num_ops, (1,), least=0)
        check_count("num_ops", op_count, _MAX_OPS)
        [magnitude] = arguments.integers("magnitude", self.magnitude, (1,), least=0)
        if magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude must be below {self.num_magnitude_bins} bins, not {magnitude}.")

    def extend(self, plan: Plan, draws: Draws) -> None:
        magnitudes = self._magnitudes[:, self.magnitude, None]
        for number in range(self.num_ops):
            self._apply_one(plan, draws.within(number), magnitudes)


@dataclass(frozen=True)
class TrivialAugmentWide(_Policy):
    """Apply one operation out of 14, at a random strength (arXiv 2103.10158)."""

    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None
    _strongest = _Strongest(0.99, 32, False, 135, 0.99, 6)

    def extend(self, plan: Plan, draws: Draws) -> None:
        self._apply_one(plan, draws, self._magnitudes)


@jit
def _draw_operations(
    keys: NDArray[np.uint64], sizes: Pairs, magnitudes: Doubles, shift_is_share: bool, colour_steps: Ints
) -> tuple[Any, ...]:
    count = len(keys)
    warped, matrices = np.empty(count, np.bool_), np.empty((count, 2, 3), np.float32)
    steps, amounts, sharpened = np.empty((1, count), np.int64), np.empty((1, count)), np.empty_like(warped)
    for i, key in enumerate(keys):
        operation = int(draw(key, 0) * len(magnitudes))
        amount = magnitudes[operation, int(draw(key, 1) * magnitudes.shape[1])]
        if operation <= _SHARPNESS and draw(key, 2) < 0.5:
            amount = -amount
        warped[i], sharpened[i] = operation <= _ROTATE, operation == _SHARPNESS
        steps[0, i], amounts[0, i] = colour_steps[operation], amount + (operation <= _SHARPNESS)

        height, width = sizes[ROWS, i], sizes[COLUMNS, i]
        across = int(amount * (width if shift_is_share else 1)) if operation == _SHIFT_X else 0
        down = int(amount * (height if shift_is_share else 1)) if operation == _SHIFT_Y else 0
        shear = math.atan(amount) * (operation == _SHEAR_X), math.atan(amount) * (operation == _SHEAR_Y)
        pivot = (-width / 2, -height / 2) if operation <= _SHEAR_Y else (0.0, 0.0)
        angle = -amount * (operation == _ROTATE)
        set_matrix(matrices[i], angle, (float(across), float(down)), 1.0, shear, pivot)
    return warped, matrices, sizes.astype(np.int64), steps, amounts, sharpened
