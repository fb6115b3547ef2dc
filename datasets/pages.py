"""Finding where a Parquet column's values lie in the file, which Arrow does not tell.

Arrow reads the values, and each is searched for in the column's pages. So nothing here knows an encoding, and
what is found is right. A column where the search fails is read from an unpacked copy instead.
"""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets import snappy
from warpfeed.datasets.source import EXTENT

_LENGTH_BYTES = 4  # before each plain value

# Fields of Parquet's PageHeader, and of its DataPageHeaderV2.
_SIZE, _STORED_SIZE, _V2 = 2, 3, 8
_DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 5, 6, 7


class _Page(NamedTuple):
    start: int
    data: bytes
    packed: bytes | None
    found: list[tuple[int, ...]]  # extents in `data`

    def extents(self) -> NDArray[Any] | None:
        """In the file."""
        extents = np.array(self.found, EXTENT)
        if self.packed and self.found and not snappy.locate(np.frombuffer(self.packed, np.uint8), extents):
            return None
        extents["start"] += self.start
        return extents


def locate(file: BinaryIO, column: Any, values: Iterable[bytes]) -> NDArray[Any] | None:
    """The extent of each value of a row group's column, given its metadata. None if one has none."""
    if column.compression not in ("UNCOMPRESSED", "SNAPPY"):
        return None
    pages, page, cursor = _pages(file, column), _Page(0, b"", None, []), 0
    extents: list[Any] = [np.zeros(1, EXTENT)]
    numbers, rows = {(0, hash(b"")): 0}, []  # a dictionary page has each value once
    for value in values:
        key = len(value), hash(value)
        if key not in numbers:
            while (at := _find(value, page.data, cursor)) < 0:
                extents.append(page.extents())
                if not (following := next(pages, None)):
                    return None
                page, cursor = following, 0
            page.found.append((at, len(value), 0, 0, 0))
            numbers[key], cursor = len(numbers), at + len(value)
        rows.append(numbers[key])
    extents.append(page.extents())
    return None if any(part is None for part in extents) else np.concatenate(extents)[rows]


def _find(value: bytes, data: bytes, cursor: int) -> int:
    usual = cursor + _LENGTH_BYTES
    return usual if data.startswith(value, usual) else data.find(value, cursor)


def _pages(file: BinaryIO, column: Any) -> Iterator[_Page]:
    import pyarrow

    at = column.dictionary_page_offset or column.data_page_offset
    end = at + column.total_compressed_size
    while at < end:
        file.seek(at)
        header = _struct(file)
        v2 = header.get(_V2, {})
        levels = v2.get(_DEFINITION_BYTES, 0) + v2.get(_REPETITION_BYTES, 0)  # never compressed
        start, at = file.tell() + levels, file.tell() + header[_STORED_SIZE]
        file.seek(start)
        stored = file.read(at - start)
        if column.compression == "SNAPPY" and v2.get(_IS_COMPRESSED, True) and stored:
            data = pyarrow.decompress(stored, header[_SIZE] - levels, "snappy", asbytes=True)
            yield _Page(start, data, stored, [])
        else:
            yield _Page(start, stored, None, [])


def _struct(file: BinaryIO) -> dict[int, Any]:
    """In Thrift's compact protocol, with the types that page headers have."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := file.read(1)[0]:
        number = number + (byte >> 4) if byte >> 4 else _signed(file)
        match byte & 15:
            case 1 | 2 as truth:
                fields[number] = truth == 1
            case 4 | 5 | 6:
                fields[number] = _signed(file)
            case 8:
                fields[number] = file.read(_unsigned(file))
            case 12:
                fields[number] = _struct(file)
            case kind:
                raise ValueError(f"a page header has a field of the unknown type {kind}")
    return fields


def _signed(file: BinaryIO) -> int:
    value = _unsigned(file)
    return value >> 1 ^ -(value & 1)


def _unsigned(file: BinaryIO) -> int:
    byte = file.read(1)[0]
    return byte if byte < 0x80 else byte & 0x7F | _unsigned(file) << 7
