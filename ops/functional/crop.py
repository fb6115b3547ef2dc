"""Crop, mirror and normalize."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from warpfeed.ops import arguments
from warpfeed.ops.arguments import Size, freeze_floats, freeze_integers, frozen
from warpfeed.ops.cuda.source import Kernel, Source
from warpfeed.ops.dense import channels_are_last
from warpfeed.ops.functional import tensors
from warpfeed.ops.functional.interop import Array, import_array, takes_arrays
from warpfeed.ops.image_statistics import check_uint8_statistics
from warpfeed.ops.pointwise import PerChannel

SOURCE = Source(Path(__file__).with_suffix(".cu"))

_INPUT_DTYPES = torch.uint8, torch.int16, torch.uint16, torch.int32, *tensors.FLOATS
_OUTPUT_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8
_THREAD_BYTES = 16  # that each writes at least
_MAX_CHANNELS = 256  # whose statistics fit among a kernel's arguments


@takes_arrays(x="NHWC")
def crop_mirror_normalize(
    x: Array,
    *,
    crop: Size | None = None,
    crop_pos: float | Sequence[float] = (0.5, 0.5),
    mean: ArrayLike = 0,
    std: ArrayLike = 1,
    mirror: Array | Sequence[int] | int | None = None,
    layout: str = "NCHW",
    dtype: Any = None,
) -> Array:
    """Cut a window from NHWC images, mirror some, and give `(x - mean) * (1 / std)` in `layout`.

    Args:
        crop: The window's height and width. None takes whole images.
        crop_pos: Its place from top (0) to bottom (1), and from left to right.
        mean, std: In the units of `x`, which are 0..255 for uint8; one number, or one for each channel.
        mirror: A bool or integer flag for each image, or one for all.
        dtype: float32 by default; also float16 and bfloat16, and int8 and uint8, which round and saturate.
    """
    tensors.check_input(x, _INPUT_DTYPES)
    planar, dtype = not channels_are_last(layout), tensors.result_dtype(dtype, _OUTPUT_DTYPES)
    window, is_uint8 = Window.of(crop, crop_pos, mean, std), x.dtype == torch.uint8
    mirror = None if mirror is None else _convert_mirror(mirror, x)
    images, height, width, channels = x.shape
    top, left, height, width = _place(window, height, width, channels, is_uint8)
    shape = (images, channels, height, width) if planar else (images, height, width, channels)

    gpu = tensors.kernel_gpu(x) if is_uint8 and dtype.is_floating_point else None
    if not gpu or channels > _MAX_CHANNELS or max(height, width * channels) > tensors.MAX_SIDE:
        pixels = x[:, top : top + height, left : left + width]
        pixels = pixels if is_uint8 else pixels.float()  # torch cannot flip uint16
        if mirror is not None:
            pixels = torch.where(mirror.bool()[:, None, None, None], pixels.flip(2), pixels)
        y = x.new_empty(shape, dtype=torch.float32)
        values = (y.movedim(1, -1) if planar else y).copy_(pixels)
        values.sub_(values.new_tensor(window.mean)).mul_(values.new_tensor(window.inverse_std))
        if not dtype.is_floating_point:
            y.round_().clamp_(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return y.to(dtype)

    y = x.new_empty(*shape, dtype=dtype)
    if x.stride()[2:] != (channels, 1):
        x = x.contiguous()
    kernel, blocks, statistics = _plan(window, images, height, width, channels, planar, dtype)
    image_stride, row_stride = x.stride()[:2]
    pointers = x.data_ptr() + top * row_stride + left * channels, tensors.address(mirror), y.data_ptr()
    gpu.run(kernel, blocks, *pointers, images, image_stride, row_stride, height, width, statistics)
    return y


class Window(NamedTuple):
    """The checked arguments that do not depend on the images."""

    size: tuple[int, int] | None
    position: tuple[float, float]
    mean: PerChannel
    inverse_std: PerChannel

    @staticmethod
    def of(crop: Size | None, crop_pos: ArrayLike, mean: ArrayLike, std: ArrayLike) -> "Window":
        """Validate the arguments. Types are checked on every call, and values once for each combination."""
        return _create_window(
            None if crop is None else _freeze_crop(crop),
            freeze_floats("crop_pos", crop_pos),
            freeze_floats("mean", mean),
            freeze_floats("std", std),
        )

    def check_image_statistics(self) -> None:
        check_uint8_statistics(self.mean, [1 / inverse for inverse in self.inverse_std])

    def check_channels(self, channels: int) -> None:
        arguments.check_channels(channels, mean=self.mean, std=self.inverse_std)

    def corners(self, spare: ArrayLike) -> Any:
        """Tops and lefts, from a row of spare heights and a row of spare widths. The product is float32."""
        return (np.asarray(spare, np.float32) * np.array(self.position, np.float32)[:, None]).astype(np.int64)


def _freeze_crop(crop: Any) -> int | tuple[int, ...]:
    """Also take floats without a fraction, since DALI's `crop` is a float argument."""
    try:
        return freeze_integers("crop", crop)
    except TypeError:
        sides = values if isinstance(values := frozen(crop), tuple) else (values,)
        return freeze_integers("crop", [int(s) if type(s) is float and s.is_integer() else s for s in sides])


@lru_cache(maxsize=256)
def _create_window(crop: Size | None, crop_pos: ArrayLike, mean: ArrayLike, std: ArrayLike) -> Window:
    position = np.asarray(crop_pos, float).ravel().tolist()
    if len(position) not in (1, 2) or not all(0 <= share <= 1 for share in position):
        raise ValueError(f"crop_pos takes (down, across), each from 0 to 1, not {crop_pos!r}.")
    size = None if crop is None else arguments.pair("crop", crop, least=1)
    inverse_std = 1 / np.array(arguments.divisors("std", std), np.float32)
    mean = arguments.per_channel("mean", mean)
    return Window(size, (position[0], position[-1]), mean, tuple(inverse_std.tolist()))


@lru_cache(maxsize=256)
def _place(
    window: Window, height: int, width: int, channels: int, is_uint8: bool
) -> tuple[int, int, int, int]:
    window.check_channels(channels)
    if is_uint8:
        window.check_image_statistics()
    rows, columns = window.size or (height, width)
    if rows > height or columns > width:
        raise ValueError(f"crop={window.size} does not fit images that are {height} high and {width} wide.")
    [top], [left] = window.corners([[height - rows], [width - columns]]).tolist()
    return top, left, rows, columns


def _convert_mirror(mirror: Any, x: Tensor) -> Tensor:
    """Return one byte for each image of `x`, on its device, which is nonzero if the image is mirrored."""
    flags: Tensor = mirror if isinstance(mirror, Tensor) else import_array(mirror)
    if not isinstance(flags, Tensor):
        values = np.asarray(mirror)
        if values.dtype.kind not in "biu" and not np.isin(values, (0, 1)).all():
            raise ValueError(
                f"mirror takes bool or integer flags, not {mirror!r}. "
                "Only ops.CropMirrorNormalize takes a probability."
            )
        flags = torch.from_numpy(values.astype(bool))
    if flags.dtype.is_floating_point or flags.dtype.is_complex:
        raise TypeError(
            f"mirror must be torch.bool or an integer dtype such as torch.int8, not {flags.dtype}."
        )
    image_count, shape = x.shape[0], flags.shape
    if not shape:
        return x.new_empty(image_count, dtype=torch.bool).fill_(flags.bool())
    if shape not in ((image_count,), (image_count, 1)):
        raise ValueError(
            f"mirror must have a flag for each of {image_count} images, not the shape {tuple(shape)}."
        )
    flags = flags if flags.itemsize == 1 else flags.bool()
    return (flags if len(shape) == 1 else flags[:, 0]).to(x.device).contiguous()


@lru_cache(maxsize=256)
def _plan(
    window: Window, images: int, height: int, width: int, channels: int, planar: bool, dtype: torch.dtype
) -> tuple[Kernel, int, bytes]:
    pitch = width if planar else width * channels
    vector = math.gcd(pitch, tensors.VECTOR_BYTES // dtype.itemsize)
    rows = max(_THREAD_BYTES // (vector * dtype.itemsize * (channels if planar else 1)), 1)
    kernel = SOURCE.kernels["crop_mirror_normalize"].instance(dtype, channels, planar, vector, rows)
    statistics = (values * (channels // len(values)) for values in (window.mean, window.inverse_std))
    packed = b"".join(struct.pack(f"{channels}f", *values) for values in statistics)
    return kernel, kernel.blocks(images * -(-height // rows) * (pitch // vector)), packed
