"""Instance norm and batch norm as ops, with the arguments of their functions, less `x`."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch

from warpfeed.ops import arguments
from warpfeed.ops.activation import ActivationLike, as_activation
from warpfeed.ops.axis import pair
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.dense import Dense
from warpfeed.ops.draws import Draws
from warpfeed.ops.functional import batch, instance
from warpfeed.ops.functional.tensors import check_epsilon
from warpfeed.ops.image_statistics import check_float_statistics
from warpfeed.ops.op import FloatOp
from warpfeed.ops.plan import Plan
from warpfeed.ops.pointwise import Ending, Pointwise
from warpfeed.ops.weights import Weights, on_device


@dataclass(frozen=True, eq=False)
class InstanceNorm(FloatOp):
    """Give each channel of each image a mean of 0 and a variance of 1, then apply `weight` and `bias`."""

    weight: Any = None
    bias: Any = None
    _: KW_ONLY
    eps: float = 1e-5
    layout: str = "NCHW"

    def __post_init__(self) -> None:
        self._settle(weight=Weights.optional("weight", self.weight), bias=Weights.optional("bias", self.bias))
        self._settle(eps=arguments.copy_argument(self.eps))
        check_epsilon(self.eps)
        arguments.check_loader_layout(self.layout)

    @property
    def needs_tensors(self) -> bool:
        return True

    def channels_after(self, channels: int) -> int:
        for weights in filter(None, (self.weight, self.bias)):
            weights.check_shape((channels,))
        return channels

    def extend(self, plan: Plan, draws: Draws) -> None:
        plan.apply(self, plan.sizes)

    def run(self, gpu: Gpu | None, images: Dense, ending: Ending) -> torch.Tensor:
        weight, bias = (on_device(weights, images.tensor.device) for weights in (self.weight, self.bias))
        return instance.standardize(gpu, images, weight, bias, self.eps, ending)


@dataclass(frozen=True, eq=False)
class BatchNorm(FloatOp):
    """`activation(weight * (x - mean) / sqrt(var + eps) + bias)`.

    The four share a shape: (C,) or (1, C, 1, 1), which folds into the kernel before it, or (1, C, H, W).
    """

    mean: Any
    var: Any
    weight: Any = None
    bias: Any = None
    _: KW_ONLY
    eps: float = 1e-5
    activation: ActivationLike = None
    layout: str = "NCHW"

    def __post_init__(self) -> None:
        self._settle(
            mean=Weights("mean", self.mean),
            var=Weights("var", self.var),
            weight=Weights.optional("weight", self.weight),
            bias=Weights.optional("bias", self.bias),
            eps=arguments.copy_argument(self.eps),
        )
        for weights in filter(None, (self.var, self.weight, self.bias)):
            weights.check_shape(self.mean.shape)
        if not (self.var.values + check_epsilon(self.eps) > 0).all():
            raise ValueError(f"var + eps must be above 0, but var goes down to {self.var.values.min()}.")
        as_activation(self.activation)
        arguments.check_loader_layout(self.layout)

    @property
    def needs_tensors(self) -> bool:
        return self.mean.shape[2:] not in ((), (1, 1))

    def channels_after(self, channels: int) -> int:
        size = self.mean.shape[2:] if len(self.mean.shape) == 4 else (1, 1)
        self.mean.check_shape((channels,), (1, channels, *size))
        return channels

    def check_image_statistics(self) -> None:
        check_float_statistics(
            self.mean.values.numpy(), self.var.values.clamp(min=0).sqrt().numpy(), "sqrt(var)"
        )

    def extend(self, plan: Plan, draws: Draws) -> None:
        if not self.needs_tensors:
            plan.then(self._pointwise)
            return
        size = self.mean.shape[2:]
        plan.check_fit(
            plan.sizes != pair(size), "Its statistics are for images {} high and {} wide.".format(*size)
        )
        plan.apply(self, plan.sizes)

    def run(self, gpu: Gpu | None, images: Dense, ending: Ending) -> torch.Tensor:
        order = torch.channels_last if images.interleaved else torch.contiguous_format
        all_weights = self.mean, self.var, self.weight, self.bias
        statistics = batch.Statistics(
            *(on_device(weights, images.tensor.device, order) for weights in all_weights)
        )
        ending = ending._replace(activation=as_activation(self.activation))
        return batch.normalize(gpu, images, statistics, self.eps, ending)

    @cached_property
    def _pointwise(self) -> Pointwise:
        return Pointwise(
            mean=arguments.per_channel("mean", self.mean.values),
            scale=arguments.per_channel("weight", self.weight.values if self.weight else 1),
            std=arguments.per_channel("var", (self.var.values + self.eps).sqrt()),
            bias=arguments.per_channel("bias", self.bias.values if self.bias else 0),
            activation=as_activation(self.activation),
        )
