"""Launching the kernels of convolution.cu. Each function returns None for work that is left to torch."""

import math
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.cuda.source import Kernel, Source, template
from warpfeed.ops.dense import Dense
from warpfeed.ops.functional import tiling
from warpfeed.ops.functional.padding import Geometry
from warpfeed.ops.functional.tensors import FLOATS, VECTOR_BYTES, address, widest_vector
from warpfeed.ops.functional.tiling import Tile
from warpfeed.ops.pointwise import Ending

SOURCE = Source(Path(__file__).with_name("convolution.cu"))

_SIZES = SOURCE.dtype("Sizes")
_GRADIENT_BLOCKS = SOURCE.constant("GRADIENT_BLOCKS")
_WARP = SOURCE.constant("WARP")
_MAX_TILES = 1 << 31

_Operand = tuple[torch.dtype, int]  # and the widest vector that its address allows


class _Plan(NamedTuple):
    kernel: Kernel
    parts: int
    blocks: int  # that cover a part
    sizes: bytes


def convolve(
    gpu: Gpu, dense: Dense, weight: Tensor, bias: Tensor | None, geometry: Geometry, ending: Ending
) -> Tensor | None:
    x, interleaved, _ = dense
    images = x.shape[0]
    plan = _plan_convolution(geometry, images, x.dtype, interleaved, widest_vector(x), ending)
    if not plan:
        return None
    y = dense.empty(images, geometry.outputs, geometry.rows.size, geometry.columns.size, ending.dtype)
    weight = weight.contiguous()
    pointers = x.data_ptr(), weight.data_ptr(), address(bias), y.data_ptr()
    gpu.run(
        plan.kernel,
        plan.parts * plan.blocks,
        *pointers,
        plan.sizes,
        ending.pack(geometry.outputs, gpu.device),
    )
    return y


def supports_convolution(dense: Dense, geometry: Geometry, ending: Ending) -> bool:
    """Return whether `convolve` launches a kernel for these arguments."""
    x, interleaved, _ = dense
    return bool(_plan_convolution(geometry, x.shape[0], x.dtype, interleaved, widest_vector(x), ending))


def filter_gradient(gpu: Gpu, dense: Dense, weight: Tensor, dy: Tensor, geometry: Geometry) -> Tensor | None:
    """`dy` is in the order of `dense`."""
    x, interleaved, _ = dense
    plan = _plan_gradient(geometry, x.shape[0], x.dtype, interleaved, widest_vector(x), widest_vector(dy))
    if not plan:
        return None
    count = max(min(_GRADIENT_BLOCKS * gpu.multiprocessors // plan.parts, plan.blocks), 1)
    gradient, weights, add = x.new_empty(*weight.shape), weight.numel(), _add_shares(x.dtype)
    shares = x.new_empty(count * weights, dtype=torch.float32)
    gpu.run(plan.kernel, plan.parts * count, x.data_ptr(), dy.data_ptr(), shares.data_ptr(), plan.sizes)
    gpu.run(add, add.blocks(weights * _WARP), shares.data_ptr(), gradient.data_ptr(), weights, count)
    return gradient


@cache
def _add_shares(dtype: torch.dtype) -> Kernel:
    return SOURCE.kernels["add_shares"].instance(dtype)


@lru_cache(maxsize=1024)
def _plan_convolution(
    geometry: Geometry, images: int, dtype: torch.dtype, interleaved: bool, vector: int, ending: Ending
) -> _Plan | None:
    tile = dtype in FLOATS and tiling.convolution_tile(geometry, interleaved)
    if not tile:
        return None
    walk = _walk(
        geometry, tile, interleaved, (dtype, vector), (ending.dtype, VECTOR_BYTES // ending.dtype.itemsize)
    )
    return _plan(
        SOURCE.kernels["convolve"].instance(walk, tile.rounds, ending.template), geometry, tile, images
    )


@lru_cache(maxsize=256)
def _plan_gradient(
    geometry: Geometry, images: int, dtype: torch.dtype, interleaved: bool, x_vector: int, dy_vector: int
) -> _Plan | None:
    tile = dtype in FLOATS and tiling.gradient_tile(geometry, interleaved, dtype.itemsize)
    if not tile:
        return None
    walk = _walk(geometry, tile, interleaved, (dtype, x_vector), (dtype, dy_vector))
    return _plan(SOURCE.kernels["correlate"].instance(walk), geometry, tile, images)


def _plan(kernel: Kernel, geometry: Geometry, tile: Tile, images: int) -> _Plan | None:
    inputs, outputs, _, rows, columns, _ = geometry
    across, down = -(-columns.size // tile.width), -(-rows.size // tile.height)
    tiles, parts = images * down * across, outputs // tile.outputs
    if tiles >= _MAX_TILES:
        return None
    sizes = tiles, across, down, parts, inputs, rows.length, columns.length, outputs, rows.size, columns.size
    bands, blocks = rows.taps // tile.tap_rows, kernel.blocks(-(-tiles // tile.rounds))
    return _Plan(kernel, parts * bands, blocks, np.array(sizes, _SIZES).tobytes())


def _walk(geometry: Geometry, tile: Tile, interleaved: bool, x: _Operand, y: _Operand) -> str:
    inputs, outputs, groups, rows, columns, transposed = geometry

    def view(operand: _Operand, channels: int, own: int, width: int, step: int) -> str:
        (dtype, vector), pixel = operand, channels if interleaved else 1
        contiguous = math.gcd(width, step) * pixel if pixel in (1, own) else own
        return template("View", dtype, own, pixel, math.gcd(vector, contiguous))

    step = tile.width // columns.stride if transposed else tile.width * columns.stride
    return template(
        "Tiles",
        view(x, inputs, inputs // groups * tile.groups, columns.length, step),
        view(y, outputs, tile.outputs, columns.size, tile.width),
        template("Axis", tile.tap_rows, rows.stride, rows.dilation, rows.before, tile.height, transposed),
        template(
            "Axis", columns.taps, columns.stride, columns.dilation, columns.before, tile.width, transposed
        ),
        tile.groups,
        outputs // groups,
        rows.taps,
        tile.unrolled,
    )
