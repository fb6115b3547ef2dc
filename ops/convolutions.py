"""Convolutions as ops, with the arguments of their functions, less `x`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from warpfeed.ops import arguments
from warpfeed.ops.activation import ActivationLike, as_activation
from warpfeed.ops.arguments import Size, frozen
from warpfeed.ops.axis import uniform
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.dense import Dense
from warpfeed.ops.draws import Draws
from warpfeed.ops.functional.convolution_dispatch import convolve
from warpfeed.ops.functional.padding import Filter, Padding, check_filter, check_inputs, fit
from warpfeed.ops.limits import check_size
from warpfeed.ops.op import FloatOp
from warpfeed.ops.plan import Misfit, Plan
from warpfeed.ops.pointwise import Ending
from warpfeed.ops.weights import Weights, on_device


@dataclass(frozen=True, eq=False)
class _Convolution(FloatOp):
    weight: Any
    bias: Any = None
    _: KW_ONLY
    stride: Size = 1
    padding: Padding = 0
    dilation: Size = 1
    activation: ActivationLike = None
    layout: str = "NCHW"

    def __post_init__(self) -> None:
        self._settle(weight=Weights("weight", self.weight), bias=Weights.optional("bias", self.bias))
        self._settle(stride=frozen(self.stride), padding=frozen(self.padding), dilation=frozen(self.dilation))
        outputs = self._filter(channels=1).outputs
        if self.bias:
            self.bias.check_shape((outputs,))
        as_activation(self.activation)
        arguments.check_loader_layout(self.layout)

    @property
    def needs_tensors(self) -> bool:
        return True

    @property
    def result_version(self) -> int:
        """1 if version 0 of this op, in which "same" padding ignored `dilation`, gave other results; else 0.

        Manifests record it, so that a job never mixes the results of both versions.
        """
        filter = self._filter(channels=1)
        return int(filter.pads is None and filter.dilation != (1, 1))

    def channels_after(self, channels: int) -> int:
        filter = self._filter(channels)
        check_inputs(filter, channels)
        return filter.outputs

    def extend(self, plan: Plan, draws: Draws) -> None:
        filter, sizes = self._filter(channels=1), []
        for row, size in enumerate(plan.sizes.T[: 1 if uniform(plan.sizes) else None].tolist()):
            try:
                geometry = fit(filter, filter.inputs, *size)
                check_size("The padded image", geometry.rows.padded_length, geometry.columns.padded_length)
            except ValueError as error:
                raise Misfit(row, str(error)) from None
            sizes.append((geometry.rows.size, geometry.columns.size))
        plan.apply(self, np.full(plan.sizes.shape, np.transpose(sizes)))

    def run(self, gpu: Gpu | None, images: Dense, ending: Ending) -> torch.Tensor:
        _, channels, height, width = images.shape
        geometry = fit(self._filter(channels), channels, height, width)
        weight, bias = (on_device(weights, images.tensor.device) for weights in (self.weight, self.bias))
        return convolve(
            gpu, images, weight, bias, geometry, ending._replace(activation=as_activation(self.activation))
        )

    def _filter(self, channels: int) -> Filter:
        """For images with so many channels, which change no size."""
        return check_filter(
            self.weight.shape, self.stride, self.padding, self.dilation, *self._others(channels)
        )

    def _others(self, channels: int) -> tuple[Any, ...]:
        """The rest of `check_filter`'s arguments."""
        return (channels,)


@dataclass(frozen=True, eq=False)
class DepthwiseConv2d(_Convolution):
    """Filter each channel by itself. `weight` has the shape (m * channels, 1, height, width)."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv2d(_Convolution):
    """Correlate each image with `weight`, of shape (outputs, inputs / groups, height, width)."""

    groups: int = 1

    def __post_init__(self) -> None:
        self._settle(groups=arguments.copy_argument(self.groups))
        super().__post_init__()

    def _others(self, channels: int) -> tuple[Any, ...]:
        return (self.groups,)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvTranspose2d(_Convolution):
    """Spread each pixel over the result with `weight`, of shape (inputs, outputs / groups, height, width)."""

    groups: int = 1
    output_padding: Size = 0
    output_size: Sequence[int] | None = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        self._settle(groups=arguments.copy_argument(self.groups))
        self._settle(output_padding=frozen(self.output_padding), output_size=frozen(self.output_size))
        super().__post_init__()

    def check_dtype(self, dtype: torch.dtype) -> None:
        super().check_dtype(dtype)
        arguments.check_loader_dtype(self.dtype, dtype)

    def _others(self, channels: int) -> tuple[Any, ...]:
        return self.groups, True, self.output_padding, self.output_size
