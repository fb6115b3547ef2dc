"""Laying out and launching the encoding of a batch as JPEG files."""

import io
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin

from warpfeed.ops.axis import Pairs
from warpfeed.ops.cuda.source import Source
from warpfeed.ops.cuda.work import Pointer, Work
from warpfeed.ops.jpeg.decoder import list_tasks
from warpfeed.ops.jpeg.kernels import MAILBOX_BYTES, TASK
from warpfeed.ops.ragged import Ints, Ragged, pack

SOURCE = Source(Path(__file__).with_name("encode.cu"))

MAX_SIDE = 65_500  # libjpeg's limit

_CODING = SOURCE.dtype("Coding")
_MAX_BLOCK_BYTES = SOURCE.constant("MAX_BLOCK_BYTES")
_COLOUR_BLOCKS = SOURCE.constant("COLOUR_BLOCKS")
_BLOCKS_PER_TASK = SOURCE.constant("BLOCKS_PER_TASK")
_FRAME, _HUFFMAN_TABLE, _SCAN = 0xC0, 0xC4, 0xDA
_MARKER_BYTES = 2


class _Template(NamedTuple):
    """What all files of one quality share."""

    header: NDArray[np.uint8]
    size_at: int
    coding: NDArray[Any]


def encode_jpegs(work: Work, images: Ragged, sizes: Pairs, grey: bool, quality: int) -> tuple[Ints, Pointer]:
    """Add the launch. Returns a pointer to each file, and one to their int64 lengths."""
    header, size_at, coding = _template(grey, quality)
    side, mcu_blocks = (8, 1) if grey else (16, _COLOUR_BLOCKS)
    blocks = mcu_blocks * (-(-sizes.astype(np.int64) // side)).prod(axis=0)
    starts, room = pack(len(header) + _MAX_BLOCK_BYTES * blocks + _MARKER_BYTES)
    counts = -(-blocks // _BLOCKS_PER_TASK)
    tasks = np.empty(counts.sum(), TASK)
    [count] = list_tasks(counts[None], tasks)

    source = images.pixels, *work.share_each(images.pictures(sizes), tasks)
    settings = grey, *work.share_each(coding, header), len(header), size_at
    mailboxes, files, lengths = (
        work.zeros(2 * MAILBOX_BYTES * count),
        work.scratch(room),
        work.scratch(starts.nbytes),
    )
    work.launch(
        SOURCE.kernels["encode"],
        (count, 1),
        *source,
        *settings,
        mailboxes,
        files,
        work.share(starts),
        lengths,
    )
    return files + starts, lengths


@cache
def _template(grey: bool, quality: int) -> _Template:
    """Taken from a file that Pillow writes, so that its tables are Pillow's."""
    file, coding = io.BytesIO(), np.zeros(1, _CODING)
    Image.new("L" if grey else "RGB", (1, 1)).save(file, "JPEG", quality=quality)
    data = file.getvalue()
    for table, divisors in JpegImagePlugin.JpegImageFile(io.BytesIO(data)).quantization.items():
        coding["divisors"][0, table] = divisors
    marker, end, size_at = 0, _MARKER_BYTES, 0
    while marker != _SCAN:
        marker, start = data[end + 1], end + 4
        end += _MARKER_BYTES + int.from_bytes(data[end + 2 : start])
        if marker == _FRAME:
            size_at = start + 1
        elif marker == _HUFFMAN_TABLE:
            is_ac, table = divmod(data[start], 16)
            symbols, codes = data[start + 17 : end], _canonical_codes(data[start + 1 : start + 17])
            coding["ac_codes" if is_ac else "dc_codes"][0, table, list(symbols)] = list(codes)
    return _Template(np.frombuffer(data[:end], np.uint8), size_at, coding)


def _canonical_codes(counts: bytes) -> Iterator[int]:
    """From how many there are of each length."""
    first = 0
    for length, count in enumerate(counts, 1):
        yield from (code << 8 | length for code in range(first, first + count))
        first = 2 * (first + count)
