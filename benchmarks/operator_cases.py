"""The operators' work in operators.py: for each, our call and the same in torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from warpfeed import ops
from warpfeed.ops import functional

Results = Tensor | tuple[Tensor, ...]


class Column(NamedTuple):
    dtype: torch.dtype
    layout: str

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {self.layout}"

    def noise(self, *shape: int) -> Tensor:
        """NCHW, and stored in the column's order, which is how torch takes NHWC."""
        order = torch.channels_last if self.layout == "NHWC" else torch.contiguous_format
        return torch.empty(shape, dtype=self.dtype, device="cuda", memory_format=order).normal_()

    def ours(self, images: Tensor) -> Tensor:
        return images.movedim(1, -1) if self.layout == "NHWC" else images


class Case(NamedTuple):
    name: str
    most_floors: float | None  # None for wide convolutions, whose target is torch's time
    inputs: Callable[[], list[Tensor]]
    ours: Callable[..., Results]  # of the inputs, with floats in the column's layout
    torch: Callable[..., Results]  # of the inputs, also as float64


def cases(column: Column, images: int, height: int, width: int) -> list[Case]:
    dtype, layout = column
    mean, variance, weight, bias = torch.rand(4, 3, device="cuda") + 0.5
    levels = {"mean": [255 * m for m in ops.IMAGENET_MEAN], "std": [255 * s for s in ops.IMAGENET_STD]}
    level_mean, level_std = (torch.tensor(values, device="cuda") for values in levels.values())
    mirror = torch.rand(images, device="cuda") < 0.5

    def pixels() -> list[Tensor]:
        return [torch.randint(256, (images, height + 32, width + 32, 3), dtype=torch.uint8, device="cuda")]

    def crop(x: Tensor) -> Tensor:
        x = x[:, 16:-16, 16:-16]
        y = (torch.where(mirror[:, None, None, None], x.flip(2), x).float() - level_mean) / level_std
        order = torch.channels_last if layout == "NHWC" else torch.contiguous_format
        return y.movedim(-1, 1).to(dtype).contiguous(memory_format=order)

    def batch(count: int = 1, channels: int = 3, shrink: int = 1) -> Callable[[], list[Tensor]]:
        return lambda: [
            column.noise(images, channels, height // shrink, width // shrink) for _ in range(count)
        ]

    def beside(x: Tensor, *parameters: Tensor) -> list[Tensor]:
        return [p.double() for p in parameters] if x.dtype == torch.float64 else list(parameters)

    def convolution(name: str, target: float | None, *shape: int, shrink: int = 1, **options: int) -> Case:
        filter, channels = column.noise(*shape) / shape[2], shape[1] * options.get("groups", 1)
        plain = filter.contiguous()
        return Case(
            name,
            target,
            batch(channels=channels, shrink=shrink),
            lambda x: functional.conv2d(x, filter if target is None else plain, layout=layout, **options),
            lambda x: F.conv2d(x, *beside(x, filter), **options),
        )

    small, spread = (column.noise(3, 3, side, side).contiguous() / side for side in (3, 4))
    backward = None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1, (True, True, False)
    return [
        Case(
            "crop-mirror-normalize",
            1.15,
            pixels,
            lambda x: functional.crop_mirror_normalize(
                x, crop=(height, width), mirror=mirror, layout=layout, dtype=dtype, **levels
            ),
            crop,
        ),
        Case(
            "instance norm",
            1.3,
            batch(),
            lambda x: functional.instance_norm(x, weight, bias, layout=layout),
            lambda x: F.instance_norm(x, None, None, *beside(x, weight, bias)),
        ),
        Case(
            "batch norm + ReLU",
            1.15,
            batch(),
            lambda x: functional.batch_norm(
                x, mean, variance, weight, bias, activation="relu", layout=layout
            ),
            lambda x: F.batch_norm(x, *beside(x, mean, variance, weight, bias)).relu_(),
        ),
        convolution("depthwise 5x5", 2, 3, 1, 5, 5, padding=2, groups=3),
        convolution("conv 3 to 3, 3x3", 2, 3, 3, 3, 3, padding=1),
        Case(
            "its two gradients",
            3,
            batch(count=2),
            lambda x, dy: functional.conv2d_backward(x, small, dy, padding=1, layout=layout),
            lambda x, dy: torch.ops.aten.convolution_backward(dy, x, *beside(x, small), *backward)[:2],
        ),
        Case(
            "transposed 4x4, stride 2, + ReLU",
            2,
            batch(shrink=2),
            lambda x: functional.conv_transpose2d(
                x, spread, stride=2, padding=1, activation="relu", layout=layout
            ),
            lambda x: F.conv_transpose2d(x, *beside(x, spread), stride=2, padding=1).relu_(),
        ),
        convolution("conv 3 to 64, 7x7, stride 2", None, 64, 3, 7, 7, stride=2, padding=3),
        convolution("conv 64 to 64, 3x3, quarter size", None, 64, 64, 3, 3, shrink=4, padding=1),
    ]
