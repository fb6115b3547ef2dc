"""Comparing a tar that `preprocess` wrote with its index.

Each sample has three consecutive ustar members: the image, the target and a JSON object with the origin.
"""

import json
import tarfile
from typing import Any, BinaryIO

import numpy as np

from warpfeed.datasets.index import Index
from warpfeed.datasets.source import StrPath

_NAME_FIELD, _SIZE_FIELD = slice(0, 100), slice(124, 135)


def find_mismatched_row(path: StrPath, index: Index, row_count: int, compares_targets: bool) -> int | None:
    """Compare up to `row_count` evenly spaced samples with `index`, and return the first row that differs."""
    rows = np.linspace(0, len(index.names) - 1, min(row_count, len(index.names))).round().astype(np.int64)
    with open(path, "rb") as file:
        for row, (start, length, *_) in zip(rows.tolist(), index.extents[rows].tolist(), strict=True):
            try:
                file.seek(start - tarfile.BLOCKSIZE)
                image_length = _read_header(file)[1]
                file.seek(start + _pad_to_block(length))
                target_name, target_data = _read_member(file, index.size)
                origin = json.loads(_read_member(file, index.size)[1])["origin"]
                if (image_length, origin) != (length, index.names[row]):
                    return int(row)
                if compares_targets and not _is_same_target(target_name, target_data, index.target(row)):
                    return int(row)
            except (ValueError, LookupError, TypeError):  # there is no such member at this offset
                return int(row)
    return None


def _read_header(file: BinaryIO) -> tuple[bytes, int]:
    """Return a member's name and size. `tarfile` would parse every field, ten times as slowly."""
    header = file.read(tarfile.BLOCKSIZE)
    return header[_NAME_FIELD].rstrip(b"\0"), int(header[_SIZE_FIELD], 8)


def _read_member(file: BinaryIO, max_size: int) -> tuple[bytes, bytes]:
    name, size = _read_header(file)
    if not 0 <= size <= max_size:
        raise ValueError(f"A member's size is {size}, but the tar's is {max_size}.")
    return name, file.read(_pad_to_block(size))[:size]


def _pad_to_block(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE


def _is_same_target(name: bytes, data: bytes, expected: Any) -> bool:
    if name.endswith(b".txt"):
        return data == str(expected).encode(errors="backslashreplace")
    actual = json.loads(data)
    return bool(actual == expected or json.dumps(actual) == json.dumps(expected))  # NaN != NaN
