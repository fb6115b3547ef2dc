"""How finished images are stored, and what each 8-bit level becomes there."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.ops.axis import Pairs
from warpfeed.ops.dense import Images, empty_images
from warpfeed.ops.patches import Patches
from warpfeed.ops.pointwise import Steps, take_steps
from warpfeed.ops.stage import Floats, Stage

DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32)


class Format(NamedTuple):
    dtype: torch.dtype
    channels: int
    channels_last: bool

    @property
    def pixel_stride(self) -> int:
        return self.channels if self.channels_last else 1

    def empty(self, device: torch.device, height: int, width: int, *count: int) -> torch.Tensor:
        """One image, or with a count a batch."""
        return empty_images((*count, self.channels, height, width), self.channels_last, self.dtype, device)

    def nbytes(self, sizes: Pairs) -> int:
        return int(self.channels * self.dtype.itemsize * sizes.prod(axis=0).sum())

    def gather(self, images: list[torch.Tensor]) -> Images:
        """As one batch, if they have one shape."""
        if any(image.shape != images[0].shape for image in images):
            return images
        shape = len(images), *images[0].shape
        return torch.stack(images, out=empty_images(shape, self.channels_last, self.dtype, images[0].device))


def as_bits(tensor: torch.Tensor) -> NDArray[Any]:
    """A view of a CPU tensor as integers of its elements' size, since NumPy has no bfloat16."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]).numpy()


@lru_cache(maxsize=64)
def level_table(pointwise: Steps, dtype: torch.dtype) -> Floats:
    """A row of 256 results for each of three channels. Any chain of pointwise ops costs one look-up."""
    levels = torch.arange(256, dtype=torch.float32, device="cpu").repeat(3, 1, 1)
    return (levels if dtype == torch.uint8 else take_steps(pointwise, levels, white=255))[:, 0].numpy()


def fill_values(stage: Stage, channels: int) -> Floats:
    """The constant border's channels, in the units of the stage's source."""
    return _fill_values(stage.border.fill if stage.border else (0,), channels, stage.reads_floats)


@lru_cache(maxsize=64)
def _fill_values(fill: tuple[float, ...], channels: int, floats: bool) -> Floats:
    values = np.full(channels, fill, np.float32)
    return values if floats else np.trunc(values.clip(0, 255))


def patch_values(stage: Stage, patches: Patches, dtype: torch.dtype) -> Floats:
    """In the units of the stage's results."""
    return patches.values if stage.writes_floats else level_table((), dtype)[0, patches.values.astype(int)]
