"""A user's own function as an op."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from warpfeed.ops.draws import Draws
from warpfeed.ops.op import Batch, BatchOp


@dataclass(frozen=True)
class Lambda(BatchOp):
    """Call `lambd` on the batch's NCHW tensor, as the loader would yield it by then, on the loader's stream.

    Images of unequal size come one at a time, each as a batch of one. The result is copied, since `lambd`
    may reuse its memory. Later ops read a uint8 result as levels from 0 to 255.
    """

    lambd: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        if not callable(self.lambd):
            raise TypeError(f"Lambda takes a function, not {self.lambd!r}.")

    def apply(self, batch: Batch, draws: Draws) -> Batch:
        if not isinstance(batch.images, list):
            return batch._replace(images=self._call(batch.images, batch.annotated))
        images = [self._call(image[None], batch.annotated)[0] for image in batch.images]
        is_uniform = len({image.shape for image in images}) == 1
        return batch._replace(images=torch.stack(images) if is_uniform else images)

    def _call(self, images: Tensor, annotated: bool) -> Tensor:
        with torch.no_grad():
            result = self.lambd(images)
        if not (isinstance(result, Tensor) and result.shape[:1] == images.shape[:1]):
            given = (
                f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            )
            raise ValueError(
                f"{self} must return a tensor with a row for each of {len(images)} images, not {given}."
            )
        if annotated and result.shape[-2:] != images.shape[-2:]:
            raise ValueError(f"{self} changed the images' size, and masks and boxes cannot follow it.")
        return result.detach().clone()
