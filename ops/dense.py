"""Batches in tensors, and the two orders that their channels take in memory."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Images = Tensor | list[Tensor]  # NCHW, or CHW each


class Dense(NamedTuple):
    """A tensor without gaps. Views cost microseconds each, so it keeps the axes that it came with."""

    tensor: Tensor
    interleaved: bool  # whether its channels are last in memory
    last: bool = False  # whether they are its last axis, and not its second

    @classmethod
    def of(cls, x: Tensor, layout: str) -> Self:
        """`x` itself if its channels are in either order, else a copy."""
        last = channels_are_last(layout)
        if x.is_contiguous():
            return cls(x, last, last)
        if _is_contiguous_in_other_order(x, last):
            return cls(x, not last, last)
        return cls(x.contiguous(), last, last)

    @property
    def shape(self) -> Sequence[int]:
        """With the channels second."""
        shape = self.tensor.shape
        return (shape[0], shape[-1], *shape[1:-1]) if self.last else shape

    @property
    def nchw(self) -> Tensor:
        """A view with the channels second."""
        return self.tensor.movedim(-1, 1) if self.last else self.tensor

    def like(self, tensor: Tensor) -> "Dense":
        """A tensor with the same axes, in the same order in memory."""
        if self.interleaved == self.last:
            return Dense(tensor.contiguous(), self.interleaved, self.last)
        if _is_contiguous_in_other_order(tensor, self.last):
            return Dense(tensor, self.interleaved, self.last)
        ordered = move_channels(move_channels(tensor, self.last).contiguous(), not self.last)
        return Dense(ordered, self.interleaved, self.last)

    def from_nchw(self, tensor: Tensor) -> "Dense":
        return self.like(tensor.movedim(1, -1) if self.last else tensor)

    def empty(self, images: int, channels: int, height: int, width: int, dtype: torch.dtype) -> Tensor:
        """Allocate a tensor with the same axes and memory order.

        It is never a view, since autograd forbids in-place changes to a view that a custom Function returns.
        """
        shape = (images, height, width, channels) if self.last else (images, channels, height, width)
        if self.interleaved == self.last:
            return self.tensor.new_empty(*shape, dtype=dtype)  # torch parses separate sizes faster
        if self.last:
            strides = channels * height * width, width, 1, height * width
            return self.tensor.new_empty_strided(shape, strides, dtype=dtype)
        return empty_images(shape, self.interleaved, dtype, self.tensor.device)


def empty_images(shape: Sequence[int], interleaved: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """CHW or NCHW."""
    channels, height, width = shape[-3:]
    strides = (1, width * channels, channels) if interleaved else (height * width, width, 1)
    return torch.empty_strided(
        shape, (channels * height * width, *strides)[-len(shape) :], dtype=dtype, device=device
    )


def _is_contiguous_in_other_order(tensor: Tensor, last: bool) -> bool:
    """Return whether `move_channels(tensor, last)` is contiguous, without a view where torch can tell."""
    if not last and tensor.ndim == 4:
        return tensor.is_contiguous(memory_format=torch.channels_last)
    return move_channels(tensor, last).is_contiguous()


def move_channels(tensor: Tensor, last: bool) -> Tensor:
    """From the last axis to the second, or back."""
    return tensor.movedim(-1, 1) if last else tensor.movedim(1, -1)


def channels_are_last(layout: str) -> bool:
    if layout not in ("NCHW", "NHWC"):
        raise ValueError(f"layout must be 'NCHW' or 'NHWC', not {layout!r}.")
    return layout == "NHWC"


def tensors_of(images: Images) -> list[Tensor]:
    return images if isinstance(images, list) else [images]


def sizes_of(images: Images) -> NDArray[np.int64]:
    """A row of heights and a row of widths."""
    if isinstance(images, list):
        return np.array([image.shape[1:] for image in images]).T
    return np.array(images.shape[2:])[:, None].repeat(len(images), axis=1)


def addresses_of(images: Images) -> NDArray[np.int64]:
    if isinstance(images, list):
        return np.array([image.data_ptr() for image in images])
    return images.data_ptr() + np.arange(0, images.nbytes, images.nbytes // images.shape[0])
