"""The interface between ops and the planner."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from warpfeed.ops.dense import Images
from warpfeed.ops.draws import Draws
from warpfeed.ops.plan import Plan

# Stands for the one size that all images have by some op. It is None if they may differ.
SetSize = Hashable | None


class Batch(NamedTuple):
    images: Images
    targets: Any
    labels: Any  # the targets on the host, as the dataset gave them
    annotated: bool  # whether they are masks or boxes, which follow their images


class Op(ABC):
    """An immutable step of a recipe. Most say what happens to each image, and never touch a pixel."""

    @abstractmethod
    def extend(self, plan: Plan, draws: Draws) -> None:
        """Add this op to `plan`."""

    def apply(self, batch: Batch, draws: Draws) -> Batch:
        """In place of `extend`, for an op that `takes_batches`."""
        raise NotImplementedError

    @property
    def needs_tensors(self) -> bool:
        """Whether this op, and so all after it, must wait for the images to be stored."""
        return self.takes_batches

    @property
    def takes_batches(self) -> bool:
        """Whether it works on a finished batch, in the loader's dtype."""
        return False

    @property
    def mixes(self) -> bool:
        """Whether it mixes a batch's samples, and so draws once for all of them."""
        return False

    def size_after(self, size: SetSize) -> SetSize:
        return size

    def channels_after(self, channels: int) -> int:
        """Raises ValueError if the op cannot work on images with so many channels."""
        return channels

    def check_dtype(self, dtype: torch.dtype) -> None:  # noqa: B027 (most ops take any)
        """Raise ValueError if a loader of this dtype cannot give the op's results."""

    def check_values(self, floats: bool) -> None:  # noqa: B027
        """Raise ValueError if the op cannot work on floats, or else on 8-bit levels."""

    def check_image_statistics(self) -> None:  # noqa: B027
        """Raise ValueError if the op's statistics are in the wrong units for an input that is an image."""

    def _settle(self, **fields: object) -> None:
        """Replace a frozen dataclass's arguments with their checked, canonical forms."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)


class FloatOp(Op):
    """An op that ends the 8-bit part of a recipe."""

    def check_dtype(self, dtype: torch.dtype) -> None:
        check_floats(dtype)


class LevelOp(Op):
    """An op that needs to know black and white."""

    def check_values(self, floats: bool) -> None:
        if floats:
            raise ValueError("It works on 8-bit images, and an op before it gives floats. Put it earlier.")


class BatchOp(Op):
    @property
    def takes_batches(self) -> bool:
        return True

    def extend(self, plan: Plan, draws: Draws) -> None:
        """It moves no mask and no box."""


def check_floats(dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise ValueError(f"It gives floats, which dtype={dtype} cannot hold. Choose a float dtype.")
