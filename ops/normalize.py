"""Normalization with fixed statistics, which folds into the kernel before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from numpy.typing import ArrayLike

from warpfeed.ops import arguments
from warpfeed.ops.arguments import Size, copy_argument, frozen
from warpfeed.ops.axis import pair
from warpfeed.ops.draws import Draws
from warpfeed.ops.functional.crop import Window
from warpfeed.ops.geometry import RandomHorizontalFlip
from warpfeed.ops.image_statistics import check_float_statistics
from warpfeed.ops.limits import check_size
from warpfeed.ops.op import FloatOp, SetSize
from warpfeed.ops.plan import Plan
from warpfeed.ops.pointwise import Pointwise

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Normalize(FloatOp):
    """Subtract `mean` from each channel's 0..1 values and divide by `std`.

    `inplace` is torchvision's option to save a copy. This op makes none with either value.
    """

    mean: Sequence[float]
    std: Sequence[float]
    inplace: bool = False

    def __post_init__(self) -> None:
        self._settle(mean=arguments.per_channel("mean", self.mean), std=arguments.divisors("std", self.std))

    def channels_after(self, channels: int) -> int:
        arguments.check_channels(channels, mean=self.mean, std=self.std)
        return channels

    def check_image_statistics(self) -> None:
        check_float_statistics(self.mean, self.std)

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.then(Pointwise(mean=tuple(self.mean), std=tuple(self.std)))


@dataclass(frozen=True, eq=False, kw_only=True)
class CropMirrorNormalize(FloatOp):
    """`functional.crop_mirror_normalize` as an op. `mean` and `std` are in 0..255 units.

    `mirror` is the probability that an image is mirrored, so True mirrors all.
    """

    crop: Size | None = None
    crop_pos: float | Sequence[float] = (0.5, 0.5)
    mean: ArrayLike = 0
    std: ArrayLike = 1
    mirror: float | None = None
    layout: str = "NCHW"
    dtype: torch.dtype | None = None
    _window: Window = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._settle(_window=Window.of(self.crop, self.crop_pos, self.mean, self.std))
        if self._window.size:
            check_size("crop", *self._window.size)
        for name in "crop", "crop_pos", "mean", "std", "mirror":
            self._settle(**{name: copy_argument(getattr(self, name))})
        arguments.check_loader_layout(self.layout)
        probability = frozen(self.mirror)
        if not (probability is None or (isinstance(probability, int | float) and 0 <= probability <= 1)):
            raise ValueError(f"In a recipe, mirror is a probability from 0 to 1, not {self.mirror!r}.")

    def size_after(self, size: SetSize) -> SetSize:
        return self._window.size or size

    def channels_after(self, channels: int) -> int:
        self._window.check_channels(channels)
        return channels

    def check_dtype(self, dtype: torch.dtype) -> None:
        super().check_dtype(dtype)
        arguments.check_loader_dtype(self.dtype, dtype)

    def check_image_statistics(self) -> None:
        self._window.check_image_statistics()

    def extend(self, plan: Plan, draws: Draws) -> None:
        window = self._window
        if window.size:
            size = pair(window.size)
            spare = plan.sizes - size
            plan.check_fit(spare < 0, "Put a Resize before it.")
            plan.crop(window.corners(spare), size)
        if self.mirror:
            RandomHorizontalFlip(float(self.mirror)).extend(plan, draws)
        plan.then(Pointwise(mean=window.mean, scale=window.inverse_std, unit=255))
