"""MixUp and CutMix, with the arguments and defaults of torchvision's. Each sample meets the one before it."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from warpfeed.ops import arguments
from warpfeed.ops.draws import Draws
from warpfeed.ops.limits import check_count
from warpfeed.ops.op import Batch, BatchOp, check_floats
from warpfeed.ops.plan import Misfit

_MAX_CLASSES = 1 << 28


@dataclass(frozen=True, kw_only=True)
class _Mix(BatchOp):
    alpha: float = 1.0
    num_classes: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"alpha must be above 0, not {self.alpha}.")
        if self.num_classes is not None:
            [class_count] = arguments.integers("num_classes", self.num_classes, (1,), least=1)
            check_count("num_classes", class_count, _MAX_CLASSES)

    @property
    def mixes(self) -> bool:
        return True

    def apply(self, batch: Batch, draws: Draws) -> Batch:
        labels = self._soft_labels(batch)
        if isinstance(batch.images, list):
            other = next(
                row for row, image in enumerate(batch.images) if image.shape != batch.images[0].shape
            )
            raise Misfit(
                other, "A batch's images must have one size. Put a crop or a Resize to a size before it."
            )
        images, share = self._mix(batch.images, draws.first().beta(self.alpha), draws.first().within(0))
        return batch._replace(images=images, targets=labels.roll(1, 0).lerp_(labels, share))

    @abstractmethod
    def _mix(self, images: Tensor, share: float, draws: Draws) -> tuple[Tensor, float]:
        """Also returns the share of each result that really is its own image."""

    def _soft_labels(self, batch: Batch) -> Tensor:
        targets, classes = batch.targets, self.num_classes
        if isinstance(targets, Tensor) and targets.ndim == 2 and classes in (None, targets.shape[1]):
            return targets if targets.is_floating_point() else targets.float()
        if not (
            classes and isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()
        ):
            raise Misfit(0, "Its targets must be labels below num_classes, or rows of so many probabilities.")
        labels = np.asarray(batch.labels)  # checked here, since a bad index on a GPU would end the process
        if (outside := (labels < 0) | (labels >= classes)).any():
            raise Misfit(
                int(outside.argmax()), f"Its label is {labels[outside][0]}, not one of 0 to {classes - 1}."
            )
        return targets.new_zeros(len(targets), classes, dtype=torch.float32).scatter_(
            1, targets.long()[:, None], 1
        )


class MixUp(_Mix):
    """Blend images and labels, by a share that a batch draws from Beta(alpha, alpha) (arXiv 1710.09412)."""

    def check_dtype(self, dtype: torch.dtype) -> None:
        check_floats(dtype)

    def _mix(self, images: Tensor, share: float, draws: Draws) -> tuple[Tensor, float]:
        mixed = torch.empty_like(images)  # in one pass, where rolling would make two
        torch.lerp(images[:-1], images[1:], share, out=mixed[1:])
        torch.lerp(images[-1], images[0], share, out=mixed[0])
        return mixed, share


class CutMix(_Mix):
    """Paste in a rectangle of another image, and blend the labels by its area (arXiv 1905.04899)."""

    def _mix(self, images: Tensor, share: float, draws: Draws) -> tuple[Tensor, float]:
        spans = []
        for length, place in zip(images.shape[-2:], draws.uniform(2)[:, 0], strict=True):
            middle, reach = int(place * length), int(0.5 * math.sqrt(1 - share) * length)
            spans.append(slice(max(middle - reach, 0), min(middle + reach, length)))
        mixed, patch = images.clone(), images[..., spans[0], spans[1]]
        mixed[..., spans[0], spans[1]] = patch.roll(1, 0)
        return mixed, 1 - patch.numel() / images.numel()
