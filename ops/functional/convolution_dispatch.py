"""Run convolutions and their gradients on our kernels or on torch's, for validated arguments.

A result has the same bits whether or not autograd records it: both cases compute the same float32 sums, apply
the same activation code to them, and round once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.dense import Dense
from warpfeed.ops.functional import batch, direct, library
from warpfeed.ops.functional.padding import Geometry, adjoint
from warpfeed.ops.functional.tensors import tracks_gradients
from warpfeed.ops.pointwise import Ending

_Order = tuple[bool, bool]  # a Dense's `interleaved` and `last`


def convolve(
    gpu: Gpu | None, dense: Dense, weight: Tensor, bias: Tensor | None, geometry: Geometry, ending: Ending
) -> Tensor:
    """Compute a convolution or a transposed convolution of `dense`, and apply `ending`."""
    x = dense.tensor
    is_recorded = tracks_gradients(x, weight, bias)
    if gpu and not is_recorded:
        y = direct.convolve(gpu, dense, weight, bias, geometry, ending)
        if y is not None:
            return y

    order, sum_dtype = dense[1:], ending.dtype if ending.commutes_with_rounding else torch.float32
    if gpu and is_recorded and direct.supports_convolution(dense, geometry, ending):
        sums = Dense(_Convolve.apply(x, weight, bias, gpu, order, geometry, sum_dtype), *order)
    else:
        sums = dense.from_nchw(library.convolve(dense.nchw, weight, bias, geometry, sum_dtype))
    if not is_recorded:
        return batch.finish(gpu, sums, ending)
    if gpu and sums.tensor.dtype == torch.float32 and not ending.commutes_with_rounding:
        activated: Tensor = _Activate.apply(sums.tensor, gpu, order, ending)
        return activated
    return batch.finish(None, sums, ending)


def compute_gradients(
    gpu: Gpu | None, dense: Dense, weight: Tensor, dy: Tensor, geometry: Geometry, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """Compute the gradients of `dense` and `weight` that `needs` selects, from the result's gradient."""
    dense_dy, dx, dweight = dense.like(dy), None, None
    if needs[0]:
        dx = convolve(gpu, dense_dy, weight, None, adjoint(geometry), Ending(dy.dtype))
    if needs[1] and geometry.transposed:
        dweight = _compute_weight_gradient(gpu, dense_dy, weight, dense, adjoint(geometry))
    elif needs[1]:
        dweight = _compute_weight_gradient(gpu, dense, weight, dense_dy, geometry)
    return dx, dweight


def _compute_weight_gradient(
    gpu: Gpu | None, x: Dense, weight: Tensor, dy: Dense, geometry: Geometry
) -> Tensor:
    gradient: Tensor | None = None
    if gpu and tracks_gradients(x.tensor, dy.tensor):
        gradient = _WeightGradient.apply(x.tensor, dy.tensor, weight.detach(), gpu, x[1:], geometry)
    elif gpu:
        gradient = direct.filter_gradient(gpu, x, weight, dy.tensor, geometry)
    return library.filter_gradient(x.nchw, weight, dy.nchw, geometry) if gradient is None else gradient


def _restore_order(tensor: Tensor, order: _Order) -> Dense:
    """Wrap a saved tensor, which a saved-tensor hook may have stored in another memory order."""
    return Dense(tensor, *order).like(tensor)


class _Convolve(torch.autograd.Function):
    """A direct convolution without activation, whose sums are stored as `dtype`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gpu: Gpu,
        order: _Order,
        geometry: Geometry,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.gpu, ctx.order, ctx.geometry = gpu, order, geometry
        return convolve(gpu, Dense(x, *order), weight, bias, geometry, Ending(dtype))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        # The kernels take one dtype. Autograd rounds each gradient to the dtype of its input.
        x, weight = (tensor.to(dy.dtype) for tensor in ctx.saved_tensors)
        dense, needs = _restore_order(x, ctx.order), ctx.needs_input_grad
        dbias = dy.sum((0, 1, 2) if dense.last else (0, 2, 3)) if needs[2] else None
        dx, dweight = compute_gradients(ctx.gpu, dense, weight, dy, ctx.geometry, needs)
        return dx, dweight, dbias, None, None, None, None


class _WeightGradient(torch.autograd.Function):
    """The gradient of a convolution's weight, which is linear in both `x` and `dy`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dy: Tensor, weight: Tensor, gpu: Gpu, order: _Order, geometry: Geometry
    ) -> Tensor:
        ctx.save_for_backward(x, dy)
        ctx.gpu, ctx.order, ctx.geometry = gpu, order, geometry
        return _compute_weight_gradient(gpu, Dense(x, *order), weight, Dense(dy, *order), geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, dy = (_restore_order(tensor, ctx.order) for tensor in ctx.saved_tensors)
        ending, needs = Ending(gradient.dtype), ctx.needs_input_grad
        x_gradient = (
            convolve(ctx.gpu, dy, gradient, None, adjoint(ctx.geometry), ending) if needs[0] else None
        )
        dy_gradient = convolve(ctx.gpu, x, gradient, None, ctx.geometry, ending) if needs[1] else None
        return x_gradient, dy_gradient, None, None, None, None


class _Activate(torch.autograd.Function):
    """An `Ending` with torch's derivative, but the kernel's values, whose last bits differ from torch's."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, gpu: Gpu, order: _Order, ending: Ending) -> Tensor:
        ctx.save_for_backward(sums)
        ctx.order, ctx.ending = order, ending
        return batch.finish(gpu, Dense(sums, *order), ending)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        [sums] = ctx.saved_tensors
        with torch.enable_grad():
            y = batch.finish(None, Dense(sums, *ctx.order), ctx.ending)
        return *torch.autograd.grad(y, sums, dy, create_graph=torch.is_grad_enabled()), None, None, None
