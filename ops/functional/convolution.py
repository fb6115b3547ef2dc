"""Convolution, its gradients, and transposed convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfeed.ops.activation import ActivationLike, as_activation
from warpfeed.ops.arguments import Size, frozen
from warpfeed.ops.dense import Dense
from warpfeed.ops.functional import tensors
from warpfeed.ops.functional.convolution_dispatch import compute_gradients, convolve
from warpfeed.ops.functional.interop import Array, takes_arrays
from warpfeed.ops.functional.padding import Geometry, Padding, check_filter, fit
from warpfeed.ops.pointwise import Ending

_NEEDS = (True, True), (True, False), (False, True), (False, False)


@takes_arrays(weight="NCHW")
def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    activation: ActivationLike = None,
    layout: str = "NCHW",
) -> Array:
    """Correlate images with `weight`, of shape (outputs, inputs / groups, height, width) in either layout.

    `padding` is one number, (rows, columns), (top, bottom, left, right), "valid" or "same". "same" gives
    ceil(size / stride) outputs, at any `dilation`. All arrays share one dtype, except under autocast.
    """
    x, weight, bias = tensors.unify_dtypes(x, weight, bias)
    dense, geometry = _check(x, weight, layout, stride, padding, dilation, groups)
    return _apply(dense, weight, bias, geometry, x.dtype, activation)


@takes_arrays(weight="NCHW")
def depthwise_conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    activation: ActivationLike = None,
    layout: str = "NCHW",
) -> Array:
    """`conv2d` with a group for each channel. `weight` has the shape (m * channels, 1, height, width)."""
    tensors.check_input(x, tensors.ALL_FLOATS)
    x, weight, bias = tensors.unify_dtypes(x, weight, bias)
    groups = x.shape[3 if layout == "NHWC" else 1]
    dense, geometry = _check(x, weight, layout, stride, padding, dilation, groups)
    return _apply(dense, weight, bias, geometry, x.dtype, activation)


@takes_arrays(weight="NCHW")
def conv_transpose2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    output_size: Sequence[int] | None = None,
    dilation: Size = 1,
    groups: int = 1,
    activation: ActivationLike = None,
    layout: str = "NCHW",
    dtype: Any = None,
) -> Array:
    """Spread each input over the output with `weight`, of shape (inputs, outputs / groups, height, width).

    `padding`, in the forms of `conv2d`, trims the output. `output_padding` or `output_size` extends it at the
    bottom and right. With half-precision arrays, `dtype` may ask for a float32 result.
    """
    x, weight, bias = tensors.unify_dtypes(x, weight, bias)
    growth = True, output_padding, output_size
    dense, geometry = _check(x, weight, layout, stride, padding, dilation, groups, *growth)
    dtype = tensors.result_dtype(dtype, (x.dtype, tensors.get_accumulation_dtype(x.dtype)))
    return _apply(dense, weight, bias, geometry, dtype, activation)


@takes_arrays(weight="NCHW")
def conv2d_backward(
    x: Array,
    weight: Array,
    dy: Array,
    *,
    needs: Sequence[bool] = (True, True),
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    layout: str = "NCHW",
) -> tuple[Array | None, Array | None]:
    """The gradients of `conv2d`'s `x` and `weight`, given its result's. One not in `needs` is None."""
    inputs = x, weight
    x, weight, dy = tensors.unify_dtypes(x, weight, dy)
    dense, geometry = _check(x, weight, layout, stride, padding, dilation, groups)
    channels, size = (geometry.outputs,), (geometry.rows.size, geometry.columns.size)
    shape = (x.shape[0], *(size + channels if dense.last else channels + size))
    tensors.check_operand("dy", dy, x, x.dtype, shape)
    if (flags := needs if type(needs) is tuple else frozen(needs)) not in _NEEDS:
        raise ValueError(f"needs takes a bool for x and one for weight, not {needs!r}.")
    dx, dweight = compute_gradients(tensors.kernel_gpu(x), dense, weight, dy, geometry, flags)
    if dx is not None and x is not inputs[0]:
        dx = dx.to(inputs[0].dtype)
    if dweight is not None and weight is not inputs[1]:
        dweight = dweight.to(inputs[1].dtype)
    return dx, dweight


def _check(
    x: Tensor, weight: Tensor, layout: str, stride: Size, padding: Padding, dilation: Size, *others: Any
) -> tuple[Dense, Geometry]:
    tensors.check_input(x, tensors.ALL_FLOATS)
    dense, shape = Dense.of(x, layout), tensors.check_operand("weight", weight, x, x.dtype).shape
    filter = check_filter(shape, stride, padding, dilation, *others)
    _, channels, height, width = dense.shape
    return dense, fit(filter, channels, height, width)


def _apply(
    dense: Dense,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    dtype: torch.dtype,
    activation: ActivationLike,
) -> Tensor:
    x, ending = dense.tensor, Ending(dtype, as_activation(activation))
    bias = tensors.channel_values("bias", bias, x, x.dtype, geometry.outputs)
    return convolve(tensors.kernel_gpu(x), dense, weight, bias, geometry, ending)
