"""Convolutions by torch: on the CPU, and wherever cuDNN suits them better than our kernels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from warpfeed.ops.functional.padding import Geometry
from warpfeed.ops.functional.tensors import get_autocast_device


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, dtype: torch.dtype
) -> Tensor:
    """Convolve with at most one rounding, to `dtype` or a wider dtype."""
    if device_type := get_autocast_device(x):  # the caller has already chosen the dtypes
        with torch.autocast(device_type, enabled=False):
            return convolve(x, weight, bias, geometry, dtype)
    # torch rounds cuDNN's sums before it adds the bias.
    if (real := _real(x, dtype if bias is None else torch.float32)) != x.dtype:
        x, weight, bias = x.to(real), weight.to(real), None if bias is None else bias.to(real)
    _, _, groups, rows, columns, transposed = geometry
    stride, dilation = (rows.stride, columns.stride), (rows.dilation, columns.dilation)
    if not transposed:
        x, padding = _pad(x, geometry)
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)

    extra = rows.size - rows.spread, columns.size - columns.spread
    if _is_symmetric(geometry) and extra[0] < stride[0] and extra[1] < stride[1]:
        return F.conv_transpose2d(
            x, weight, bias, stride, (rows.before, columns.before), extra, groups, dilation
        )
    whole = F.conv_transpose2d(x, weight, None, stride, 0, 0, groups, dilation)
    whole = F.pad(whole, (0, extra[1], 0, extra[0])) if any(extra) else whole
    y = whole[:, :, rows.before : rows.before + rows.size, columns.before : columns.before + columns.size]
    return y if bias is None else y + bias[:, None, None]


def filter_gradient(x: Tensor, weight: Tensor, dy: Tensor, geometry: Geometry) -> Tensor:
    real, (_, _, groups, rows, columns, _) = _real(x, x.dtype), geometry
    padded, padding = _pad(x.to(real), geometry)
    options = (rows.stride, columns.stride), padding, (rows.dilation, columns.dilation), False, (0, 0), groups
    _, gradient, _ = torch.ops.aten.convolution_backward(
        dy.to(real), padded, weight.to(real), None, *options, (False, True, False)
    )
    return torch.Tensor.to(gradient, weight.dtype)


def _real(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """cuDNN sums half-precision products in float32, which torch's CPU kernels do not promise."""
    return x.dtype if x.dtype == torch.float64 or (x.is_cuda and x.dtype == dtype) else torch.float32


def _is_symmetric(geometry: Geometry) -> bool:
    return geometry.rows.before == geometry.rows.after and geometry.columns.before == geometry.columns.after


def _pad(x: Tensor, geometry: Geometry) -> tuple[Tensor, tuple[int, int]]:
    """`x`, and the padding that is left for torch, which pads both ends alike."""
    rows, columns = geometry.rows, geometry.columns
    # The adjoint of a transposed convolution with output_padding >= stride has more windows than outputs.
    has_extra_windows = rows.window_count > rows.size or columns.window_count > columns.size
    if _is_symmetric(geometry) and not has_extra_windows:
        return x, (rows.before, columns.before)
    padded = F.pad(x, (columns.before, columns.after, rows.before, rows.after))
    if has_extra_windows:
        height, width = ((axis.size - 1) * axis.stride + axis.span for axis in (rows, columns))
        padded = padded[:, :, :height, :width]
    return padded, (0, 0)
