"""Batch-norm inference with an activation."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpfeed.ops.activation import ActivationLike, as_activation
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.cuda.source import Kernel, Source
from warpfeed.ops.dense import Dense
from warpfeed.ops.functional import tensors
from warpfeed.ops.functional.interop import Array, takes_arrays
from warpfeed.ops.pointwise import Ending

SOURCE = Source(Path(__file__).with_suffix(".cu"))

_ROWS = 4  # vectors for each thread


class Statistics(NamedTuple):
    """Tensors in the accumulation dtype: C values each, or (1, C, H, W) in the images' order in memory."""

    mean: Tensor | None = None
    var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


@takes_arrays()
def batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    layout: str = "NCHW",
) -> Array:
    """`activation(weight * (x - mean) / sqrt(var + eps) + bias)`, in float32 with one final rounding.

    The four parameters have the dtype of `x`, or float32 if that is wider. They share one shape: (C,) or
    (1, C, 1, 1) for a value per channel, or that of one image of `x`, with its leading 1, for a value
    per element.
    """
    tensors.check_input(x, tensors.ALL_FLOATS)
    dense, ending = Dense.of(x, layout), Ending(x.dtype, as_activation(activation))
    channels = x.shape[3 if dense.last else 1]
    spatial = (channels,), (1, channels, 1, 1), *([(1, 1, 1, channels)] if dense.last else [])
    dtype = tensors.get_accumulation_dtype(x.dtype)
    mean = tensors.check_operand("mean", mean, x, dtype)
    shape = mean.shape
    each = shape not in spatial
    if each:
        tensors.check_operand("mean", mean, x, dtype, *spatial, (1, *x.shape[1:]))

    def arrange(name: str, operand: Tensor) -> Tensor:
        operand = tensors.check_operand(name, operand, x, dtype, shape)
        return dense.like(operand).nchw if each else operand.contiguous()

    statistics = Statistics(
        dense.like(mean).nchw if each else mean.contiguous(),
        arrange("var", var),
        None if weight is None else arrange("weight", weight),
        None if bias is None else arrange("bias", bias),
    )
    gpu = None if tensors.tracks_gradients(x, *statistics) else tensors.kernel_gpu(x)
    return normalize(gpu, dense, statistics, tensors.check_epsilon(eps), ending)


def normalize(gpu: Gpu | None, dense: Dense, statistics: Statistics, eps: float, ending: Ending) -> Tensor:
    x, shape = dense.tensor, dense.shape
    if not gpu or x.dtype == torch.float64:
        return dense.from_nchw(ending(_with_torch(dense.nchw, statistics, eps))).tensor
    y = torch.empty_like(x, dtype=ending.dtype)
    period = shape[1] if statistics.mean is None else statistics.mean.numel()
    kernel, blocks, sizes = _plan(shape, x.dtype, dense.interleaved, tensors.widest_vector(x), period, ending)
    pointers = x.data_ptr(), y.data_ptr(), *map(tensors.address, statistics)
    gpu.run(kernel, blocks, *pointers, eps, *sizes, ending.pack(shape[1], gpu.device))
    return y


def finish(gpu: Gpu | None, dense: Dense, ending: Ending) -> Tensor:
    """Apply `ending` to results that one of torch's kernels wrote."""
    if ending.only_rounds and dense.tensor.dtype == ending.dtype:
        return dense.tensor
    return normalize(gpu, dense, Statistics(), 0.0, ending)


def _with_torch(x: Tensor, statistics: Statistics, eps: float) -> Tensor:
    mean, var, weight, bias = (
        t.reshape(x.shape[1], 1, 1) if t is not None and t.numel() == x.shape[1] else t for t in statistics
    )
    if mean is None or var is None:
        return x
    scale = torch.rsqrt(var + eps) * (1 if weight is None else weight)
    return (x - mean) * scale if bias is None else torch.addcmul(bias, x - mean, scale)


@lru_cache(maxsize=256)
def _plan(
    shape: Sequence[int], dtype: torch.dtype, interleaved: bool, vector: int, period: int, ending: Ending
) -> tuple[Kernel, int, tuple[int, ...]]:
    count, channels, plane = math.prod(shape), shape[1], 1 if interleaved else shape[2] * shape[3]
    run, channel_run = (plane, 1) if period == channels else (1, plane)
    vector = min(vector, tensors.VECTOR_BYTES // ending.dtype.itemsize)
    slots = 1 if run % vector == 0 else min(run * period, vector)
    unit = math.lcm(run * period, vector)
    distance = min(-(-count // (_ROWS * unit)) * unit, count)
    kernel = SOURCE.kernels["batch_norm"].instance(dtype, ending.dtype, vector, slots, _ROWS, ending.template)
    sizes = count, distance, run, period, channel_run, channels
    return kernel, kernel.blocks(-(-distance // vector)), sizes
