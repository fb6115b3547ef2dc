"""One task of the CPU engine: read, decode and write some rows of a batch, with their masks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from warpfeed.bundle import Bundle
from warpfeed.chunk import Chunk, Piece
from warpfeed.datasets.annotations import Mask
from warpfeed.datasets.threads import check_stop
from warpfeed.masks import Masks, plan_masks
from warpfeed.ops import pillow, plain
from warpfeed.ops.jpeg.windows import upright_sizes
from warpfeed.ops.orientation import orient_array
from warpfeed.ops.ragged import Ints
from warpfeed.ops.resample.cpu import Planes, resample, to_planes
from warpfeed.output import MASK_FORMAT, Output
from warpfeed.track import OversizedImageError

# A file's size says little about its pixels, so a task stops at so many and postpones its other rows.
TASK_PIXELS = 8 << 20

_HEADER = "file", "length", "width", "height", "components", "orientation"


def render_rows(bundle: Bundle, rows: Ints, output: Output) -> list[Ints]:
    """Write `rows` up to TASK_PIXELS. Return new tasks for the others, and for substitutes."""
    masks = Masks(bundle, rows) if bundle.targets.annotation is Mask else None  # before any row is replaced
    chunk = bundle.read(rows, lambda size: np.empty(size, np.uint8))
    postponed: list[int] = []
    if pixel := bundle.recipe.floats:
        _write_floats(bundle, output, chunk, np.dtype(f"f{pixel.itemsize}"))
    else:
        postponed = _write_files(bundle, output, chunk)
    if masks:
        _write_masks(bundle, output, masks, masks.read(postponed))
    bundle.reject_suspects(rows)
    remaining, task_size = postponed + bundle.take_replaced(rows), len(rows) - len(postponed)
    return [np.array(remaining[start : start + task_size]) for start in range(0, len(remaining), task_size)]


def _write_floats(bundle: Bundle, output: Output, chunk: Chunk, dtype: np.dtype[Any]) -> None:
    def load_planes(index: int) -> Planes:
        return to_planes(np.asarray(chunk.data(index, dtype), np.float32).transpose(2, 0, 1))

    for row in chunk.rows[~chunk.holds_pixels()].tolist():
        bundle.decode(row, None)  # which raises the cause
    _write_images(bundle, output, chunk.rows, plain.plain_sizes(chunk.spans), load_planes)


def _write_files(bundle: Bundle, output: Output, chunk: Chunk) -> list[int]:
    """Write at least one row. Return the rows that are postponed."""
    jpegs, failed = chunk.jpegs(bundle.recipe.exif), list[int]()
    is_other, postponed = jpegs.records["width"] == 0, list[int]()
    # JPEG headers give the sizes, so each file is decoded just before its resampling, in the CPU's cache.
    if not is_other.all():
        jpegs, *later = (jpegs.select(~is_other) if is_other.any() else jpegs).groups(TASK_PIXELS, 0)
        postponed += [row for piece in later for row in piece.rows.tolist()]
        load = _create_jpeg_loader(jpegs, bundle.recipe.mode, failed)
        _write_images(bundle, output, jpegs.rows, bundle.record_headers(jpegs.rows, jpegs.records), load)
    if failed or is_other.any():
        rows, images, others = _decode_group(bundle, chunk.select(is_other | np.isin(chunk.rows, failed)))
        _write_images(bundle, output, rows, _get_sizes(images), lambda index: [images[index]])
        postponed += others.rows.tolist()
    return postponed


def _write_images(
    bundle: Bundle, output: Output, rows: Ints, sizes: Ints, load: Callable[[int], Planes]
) -> None:
    """`load` returns an image by its index in `rows`, and is called once for each valid one."""
    indices = np.arange(len(rows))
    while len(rows):
        try:
            stages = bundle.plan(rows, sizes)
            break
        except OversizedImageError as error:
            is_valid = bundle.reject_oversized(rows, error)
            rows, sizes, indices = rows[is_valid], sizes.compress(is_valid, axis=1), indices[is_valid]
    else:
        return
    images: Iterable[Planes] = map(load, indices.tolist())
    images = list(images) if len(output.views) > 1 else images
    for track, stage in zip(bundle.recipe.tracks, stages, strict=True):
        output.reserve(track, rows, stage.sizes)
        sources = _until_stopped(image for _ in track.views for image in images)
        targets = (output.views[view].bits(row) for view in track.views for row in rows.tolist())
        resample(stage, sources, targets, track.format)


def _until_stopped(images: Iterable[Planes]) -> Iterator[Planes]:
    for image in images:
        check_stop()
        yield image


def _write_masks(bundle: Bundle, output: Output, masks: Masks, chunk: Chunk) -> None:
    while len(chunk.rows):
        decoded_rows, images, chunk = _decode_group(masks, chunk)
        for indices in masks.group_valid(decoded_rows, _get_sizes(images)).values():
            rows, stored = decoded_rows[indices], [np.asarray(images[index]) for index in indices]
            stages = plan_masks(bundle, rows, stored)
            oriented = map(orient_array, stored, bundle.annotation_orientations[rows])
            pairs = zip(oriented, bundle.targets.of(rows), strict=True)
            sources = [[plain.mask_image(Image.fromarray(values), mask.remap)] for values, mask in pairs]
            for stage, canvas in zip(stages, output.masks, strict=True):
                canvas.reserve(rows, stage.sizes)
                resample(stage, sources, map(canvas.bits, rows.tolist()), MASK_FORMAT)
    masks.report()


def _get_sizes(images: Sequence[Image.Image]) -> Ints:
    return np.array([[image.height for image in images], [image.width for image in images]], np.int64)


def _create_jpeg_loader(jpegs: Piece, mode: str, failed: list[int]) -> Callable[[int], Planes]:
    """Return a decoder by index. A blank image replaces each `failed` file until its row is rewritten."""
    headers = list(zip(*(jpegs.records[name].tolist() for name in _HEADER), strict=True))

    def load_jpeg(index: int) -> Planes:
        start, length, width, height, components, orientation = headers[index]
        data = jpegs.data.data[start : start + length]
        try:
            return [pillow.decode_parsed_jpeg(data, (width, height), components, orientation, mode)]
        except ValueError:
            failed.append(int(jpegs.rows[index]))
            return [Image.new(mode, upright_sizes(jpegs.records)[::-1, index].tolist())]

    return load_jpeg


def _decode_group(owner: Bundle | Masks, chunk: Chunk) -> tuple[Ints, list[Image.Image], Chunk]:
    """Decode files up to TASK_PIXELS. Return the valid ones' rows and images, and the files not yet tried."""
    rows, images, pixel_count, index = [], [], 0, 0
    while index < len(chunk.rows) and pixel_count < TASK_PIXELS:
        if image := owner.decode(row := int(chunk.rows[index]), chunk.data(index)):
            rows.append(row)
            images.append(image)
            pixel_count += image.width * image.height
        index += 1
    return np.array(rows, np.int64), images, chunk.select(slice(index, None))
