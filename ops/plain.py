"""Images that are already pixels: a user's arrays, and Pillow's results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warpfeed.ops import pillow
from warpfeed.ops.alpha import RgbaArray
from warpfeed.ops.cuda.source import Kernel, Source
from warpfeed.ops.cuda.work import NULL, Work
from warpfeed.ops.ragged import Ints, Ragged, pack

SOURCE = Source(Path(__file__).with_name("plain.cu"))

PLAIN = SOURCE.dtype("Plain")


Buffers = Sequence[tuple[NDArray[np.uint8], NDArray[Any]]]  # each with its images' records, in order

_PIXELS_PER_BLOCK = 8 * SOURCE.constant("PLAIN_THREADS")


def describe(starts: Ints, shapes: Any, planar: Any = False) -> NDArray[Any]:
    """Records, from where each image starts in its buffer, and their heights, widths and channels."""
    images = np.zeros(len(starts), PLAIN)
    images["start"], images["planar"] = starts, planar
    images["height"], images["width"], images["channels"] = shapes
    return images


def plain_sizes(images: NDArray[Any]) -> Ints:
    return np.array([images["height"], images["width"]], np.int64)


def upload(work: Work, buffers: Buffers, grey: bool) -> Ragged:
    """Add the launches that fetch these images."""
    return _spread(work, *_join(buffers), SOURCE.kernels["spread_pixels"], grey)


def upload_masks(work: Work, buffers: Buffers, tables: NDArray[np.float32], choices: Sequence[int]) -> Ragged:
    """The same for masks, whose values each go through their choice among the rows of `tables`."""
    images, parts = _join(buffers)
    images["table"] = choices
    return _spread(work, images, parts, SOURCE.kernels["spread_masks"], work.share(tables), tables.shape[1])


def upload_floats(work: Work, buffers: Buffers, channels: int, itemsize: int) -> Ragged:
    """The same for float16 or float32 images, which become float32 planes."""
    return _spread(work, *_join(buffers), SOURCE.kernels["spread_floats"], itemsize, planes=channels)


def adopt(work: Work, images: NDArray[Any], grey: bool = False) -> Ragged:
    """The same for images on the device, whose records have their addresses."""
    return _spread(work, images, (), SOURCE.kernels["spread_pixels"], grey)


def _join(buffers: Buffers) -> tuple[NDArray[Any], list[NDArray[np.uint8]]]:
    """The used part of each buffer, and records for all images once those parts lie end to end."""
    images = np.concatenate([records.view(np.uint8) for _, records in buffers]).view(PLAIN)
    starts, counts = images["start"], [len(records) for _, records in buffers]
    firsts, _ = pack(np.array(counts))
    begins = starts[firsts]
    ends = (starts + plain_sizes(images).prod(axis=0) * images["channels"])[firsts + counts - 1]
    starts += np.repeat(pack(ends - begins)[0] - begins, counts)
    parts = [buffer[begin:end] for (buffer, _), begin, end in zip(buffers, begins, ends, strict=True)]
    return images, parts


def _spread(
    work: Work,
    images: NDArray[Any],
    parts: Sequence[NDArray[np.uint8]],
    kernel: Kernel,
    *settings: int,
    planes: int = 1,
) -> Ragged:
    sizes = plain_sizes(images)
    origins, total = pack(planes * sizes.prod(axis=0))
    images["origin"], pixels = origins, work.scratch(4 * total)
    source = work.upload(*parts) if parts else NULL
    grid = total // planes // len(images) // _PIXELS_PER_BLOCK + 1, len(images)
    work.launch(kernel, grid, source, work.share(images), pixels, *settings)
    if parts:
        work.recycle(source)
    return Ragged.dense(pixels, origins, sizes)


def mask_image(mask: Image.Image, remap: Ints) -> Image.Image:
    """What `upload_masks` does, on the CPU."""
    values = np.asarray(mask)
    is_listed = (values >= 0) & (values < len(remap))
    return Image.fromarray(np.where(is_listed, remap.take(values, mode="clip"), values).astype(np.float32))


def to_array(image: Image.Image) -> NDArray[np.uint8]:
    """HWC, with one channel or three."""
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, len(image.getbands()))


def to_image(array: NDArray[np.uint8], options: pillow.DecodeOptions) -> Image.Image:
    """From HWC."""
    image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    return pillow.convert(image, options, is_alpha_declared=isinstance(array, RgbaArray))
