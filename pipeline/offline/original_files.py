"""Read samples' files outside the engine."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.chunk import Chunk, read_chunk, split
from warpfeed.datasets.source import Ints, Source, StoreError
from warpfeed.offline import tars
from warpfeed.ops.jpeg.kernels import MAX_FILE_BYTES
from warpfeed.ops.pillow import MAX_PIXELS
from warpfeed.ops.pillow.plugins import open_image

_CHUNK_BYTES = 4 << 20


def load_unread_spans(source: Source, indices: Ints, spans: NDArray[Any]) -> object:
    """Point each of `spans` that has no length at its file's bytes in memory. Return their owner."""
    if not (is_unread := spans["length"] == 0).any():
        return None
    files: list[Any] = [source.sample(index)[0] for index in indices[is_unread].tolist()]
    spans[is_unread], owner = tars.spans_of(
        [file if isinstance(file, bytes) else Path(file).read_bytes() for file in files]
    )
    return owner


def read_files(source: Source, indices: Ints, spans: NDArray[Any]) -> Iterator[Chunk]:
    """Yield the files of the samples `indices`, which the engine has just decoded. Rows index `indices`."""
    owner = load_unread_spans(source, indices, spans)
    for chunk in _read_chunks(spans):
        for row in chunk.rows[chunk.spans["length"] == 0]:
            raise StoreError(f"{source.name(int(indices[row]))} changed while it was read.")
        yield chunk
    del owner


def count_pixels(source: Source, indices: Ints) -> Ints:
    """Return each sample's number of pixels by its header, or MAX_PIXELS where that is unreadable."""
    fetched = source.fetch(indices, 1)
    spans = fetched.spans
    pixel_counts: Ints = spans["height"].astype(np.int64) * spans["width"]
    spans["length"][(pixel_counts > 0) | (spans["length"] > MAX_FILE_BYTES)] = 0
    for chunk in _read_chunks(spans):
        jpegs = chunk.jpegs(exif=False).records
        pixel_counts[chunk.rows] += jpegs["width"].astype(np.int64) * jpegs["height"]
        for position in np.flatnonzero(pixel_counts[chunk.rows] == 0).tolist():
            pixel_counts[chunk.rows[position]] = _count_file_pixels(chunk.data(position))
    return pixel_counts


def _count_file_pixels(data: Any) -> int:
    try:
        return math.prod(open_image(io.BytesIO(data)).size)
    except Exception:  # Pillow's readers raise many types, and the engine reports the cause
        return MAX_PIXELS


def _read_chunks(spans: NDArray[Any]) -> Iterator[Chunk]:
    for rows in split(spans["length"].copy(), _CHUNK_BYTES):
        yield read_chunk(
            np.arange(len(spans))[rows], spans[rows].copy(), lambda size: np.empty(size, np.uint8), 1
        )
