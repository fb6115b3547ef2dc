"""Instance norm."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.cuda.source import Kernel, Source, template
from warpfeed.ops.dense import Dense
from warpfeed.ops.functional import tensors
from warpfeed.ops.functional.interop import Array, takes_arrays
from warpfeed.ops.pointwise import Ending

SOURCE = Source(Path(__file__).with_suffix(".cu"))

_KERNEL = SOURCE.kernels["instance_norm"]
_PACKED_CHANNELS = 8
_STRIP_BYTES = 64  # of each pixel, where there are more channels
_THREAD_BYTES = 96
_MAX_LOADS = 18
_FEW_PIECES = 32  # that float32 can add up
_LAG_BYTES = 10 << 20  # enough for a strip's total to be ready, and few enough for the L2 cache to hold


@takes_arrays()
def instance_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    layout: str = "NCHW",
    return_stats: bool = False,
) -> Array:
    """Give each channel of each sample a mean of 0 and a variance of 1, then apply `weight` and `bias`.

    `x` has 2 to 5 axes. `weight` and `bias` have the shape (C,), and the dtype of `x`, or float32 if that
    is wider. With `return_stats`, the result is `(y, mean, inverse_std)`; the last two have shape (N * C,).
    """
    tensors.check_input(x, tensors.ALL_FLOATS, ranks=(2, 3, 4, 5))
    dense, real = Dense.of(x, layout), tensors.get_accumulation_dtype(x.dtype)
    images, channels = dense.shape[:2]
    weight = tensors.channel_values("weight", weight, x, real, channels)
    bias = tensors.channel_values("bias", bias, x, real, channels)
    stats = [x.new_empty(images * channels, dtype=real) for _ in range(2)] if return_stats else []
    gpu = None if tensors.tracks_gradients(x, weight, bias) else tensors.kernel_gpu(x)
    y = standardize(gpu, dense, weight, bias, tensors.check_epsilon(eps), Ending(x.dtype), stats)
    return (y, *stats) if return_stats else y


def standardize(
    gpu: Gpu | None,
    dense: Dense,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    ending: Ending,
    stats: Sequence[Tensor] = (),
) -> Tensor:
    """`stats` may hold two tensors, which receive the means and the inverse standard deviations."""
    x, shape = dense.tensor, dense.shape
    if not gpu:
        return dense.from_nchw(ending(_with_torch(dense.nchw, weight, bias, eps, stats))).tensor
    y = torch.empty_like(x, dtype=ending.dtype)
    plan = _plan(shape, x.dtype, dense.interleaved, tensors.widest_vector(x), ending)
    mailboxes = x.new_zeros(plan.mailbox_words, dtype=torch.int64) if plan.mailbox_words else None
    pointers = map(tensors.address, (x, y, weight, bias, *(stats or (None, None)), mailboxes))
    gpu.run(plan.kernel, plan.blocks, *pointers, eps, *plan.sizes, ending.pack(shape[1], gpu.device))
    return y


def _with_torch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, stats: Sequence[Tensor]
) -> Tensor:
    pixel_count = math.prod(x.shape[2:])
    values = x.to(tensors.get_accumulation_dtype(x.dtype)).reshape(*x.shape[:2], pixel_count)

    def compute_mean(terms: Tensor) -> Tensor:
        return terms.sum(2, keepdim=True) / max(pixel_count, 1)  # an empty plane must not give NaN gradients

    guess = compute_mean(values)
    deviations = values - guess
    error = compute_mean(deviations)  # as in the kernel; torch.var_mean is slower
    variance = (compute_mean(deviations.square()) - error.square()).clamp(min=0)
    inverse_std = torch.rsqrt(variance + float(np.float32(eps)))
    for target, found in zip(stats, (guess + error, inverse_std), strict=False):
        target.copy_(found.flatten())
    scale = inverse_std if weight is None else inverse_std * weight[:, None]
    y = torch.addcmul((0 if bias is None else bias[:, None]) - error * scale, deviations, scale)
    return y.view(x.shape)


class _Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    mailbox_words: int
    sizes: tuple[int, ...]


@lru_cache(maxsize=256)
def _plan(shape: Sequence[int], dtype: torch.dtype, interleaved: bool, vector: int, ending: Ending) -> _Plan:
    """instance.cu explains the words."""
    images, channels, pixels = shape[0], shape[1], math.prod(shape[2:])
    slabs, pixel_size = (images, channels) if interleaved else (images * channels, 1)
    packed = pixel_size <= _PACKED_CHANNELS
    vector = math.gcd(vector, pixel_size * pixels if packed else pixel_size)
    slots, lanes = (pixel_size, 1) if packed else (vector, _STRIP_BYTES // (vector * dtype.itemsize))
    lanes = min(lanes, _power_of_two(-(-pixel_size // slots)))
    strips, strip_vectors = slabs * -(-pixel_size // (lanes * slots)), pixels * lanes * slots // vector

    cycle = slots // math.gcd(slots, vector)  # so many loads end on a whole pixel
    most_loads = max(min(_THREAD_BYTES // (vector * dtype.itemsize), _MAX_LOADS) // cycle, 1) * cycle
    team = min(max(_power_of_two(-(-strip_vectors // most_loads)), lanes), _KERNEL.threads)
    pieces = -(-strip_vectors // (team * most_loads))
    deal = template(*(("Packed", slots) if packed else ("Striped", lanes)), vector, team, most_loads)
    sums = torch.float64 if pieces > _FEW_PIECES else tensors.get_accumulation_dtype(dtype)
    kernel = _KERNEL.instance(dtype, ending.dtype, deal, pieces > 1, sums, ending.template)
    sizes = slabs, pixels, pixel_size, channels
    if pieces == 1:
        return _Plan(kernel, kernel.blocks(strips * team), 0, (*sizes, 0))
    piece_bytes = team * most_loads * vector * dtype.itemsize
    lag = min(pieces + _LAG_BYTES // piece_bytes, strips * pieces)
    words = strips * (pieces + 1) * lanes * slots * tensors.get_accumulation_dtype(dtype).itemsize // 2
    return _Plan(kernel, 2 * (strips * pieces + lag), words, (*sizes, lag))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
