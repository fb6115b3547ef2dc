"""Reading JPEG headers, and deciding which files the kernels take.

The kernels trust what is accepted here. Whatever is unusual is refused without a reason: it goes to
Pillow, which decodes it or names the fault.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warpfeed.ops.jit import jit_helper, jit_without_gil
from warpfeed.ops.jpeg.kernels import JPEG
from warpfeed.ops.pillow import MAX_PIXELS
from warpfeed.ops.ragged import Ints

Bytes = NDArray[np.uint8]

SOF0, SOF1, DHT, SOI, EOI, SOS, DQT, DRI, COM = 0xC0, 0xC1, 0xC4, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD, 0xFE
APP0, APP1, APP14, APP15 = 0xE0, 0xE1, 0xEE, 0xEF

_JFIF, _ADOBE, _RGB, _EXIF, _XMP, _XMP_ORIENTATION, _INTEL, _MOTOROLA = (
    np.frombuffer(text, np.uint8)
    for text in [
        b"JFIF\0",
        b"Adobe",
        b"RGB",
        b"Exif\0\0",
        b"http://ns.adobe.com/xap/1.0/\0",
        b"tiff:Orientation",
        b"II*\0",
        b"MM\0*",
    ]
)
_TIFF_TYPE_BYTES = (0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8)
_ORIENTATION_TAG, _SHORT = 0x0112, 3
_ABSENT, _UNCLEAR = -1, -2

_MAX_SIDE = 65500  # libjpeg's

# Rows of the array that holds each table's latest offset, by slot.
_DC, _AC, _QUANTISATION = 0, 1, 2


def read_headers(buffer: Bytes, offsets: Ints, lengths: Ints, exif: bool) -> NDArray[Any]:
    """A `Jpeg` record for each file in `buffer`. Its width is 0 if the kernels do not take the file.

    That includes a file which is cut short. The kernels would find out too, but by then the batches behind
    it would have to wait for Pillow.
    """
    jpegs = np.zeros(len(offsets), JPEG)
    max_pixels = int(
        min(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS)
    )  # larger ones are Pillow's to judge
    _read_all(buffer, offsets, lengths, exif, max_pixels, jpegs)
    return jpegs


@jit_without_gil
def _read_all(buffer: Bytes, offsets: Ints, lengths: Ints, exif: bool, max_pixels: int, jpegs: Any) -> None:
    tables = np.empty((3, 4), np.int64)
    for i in range(len(jpegs)):
        jpeg = jpegs[i]
        jpeg.file, jpeg.length = offsets[i], lengths[i]
        tables.fill(0)
        file = buffer[offsets[i] : offsets[i] + lengths[i]]
        is_taken = _read_segments(file, exif, tables, jpeg) and jpeg.width * jpeg.height <= max_pixels
        end = len(file) - 1
        while is_taken and not (file[end - 1] == 0xFF and file[end] == EOI):
            end -= 1
            is_taken = end > jpeg.scan
        if not is_taken:
            jpeg.width = 0


@jit_helper
def _read_segments(file: Bytes, exif: bool, tables: Any, jpeg: Any) -> bool:
    if len(file) < 4 or file[0] != 0xFF or file[1] != SOI:
        return False
    frame = exif_data = xmp = file[:0]
    jfif, adobe_transform = False, _ABSENT
    end = 2
    while True:
        while end + 1 < len(file) and file[end] == 0xFF and file[end + 1] == 0xFF:
            end += 1
        if end + 4 > len(file) or file[end] != 0xFF:
            return False
        marker, start = file[end + 1], end + 4
        end += 2 + _integer(file, end + 2, 2, True)
        if not start <= end <= len(file):
            return False
        segment = file[start:end]
        if marker == SOS:
            break
        if marker in (SOF0, SOF1):
            if len(frame) or not _read_frame(segment, jpeg):
                return False
            frame = segment
        elif marker in (DQT, DHT):
            if not _read_tables(segment, start, marker == DHT, tables):
                return False
        elif marker == DRI and len(segment) == 2:
            jpeg.restart_interval = _integer(segment, 0, 2, True)
        elif marker == APP0 and len(segment) >= 14 and _has(segment, 0, _JFIF):
            jfif = True
        elif marker == APP14 and len(segment) >= 12 and _has(segment, 0, _ADOBE):
            adobe_transform = segment[11]
        elif marker == APP1 and not len(exif_data) and _has(segment, 0, _EXIF):
            exif_data = segment[len(_EXIF) :]
        elif marker == APP1 and _has(segment, 0, _XMP):
            xmp = segment
        elif not (APP0 <= marker <= APP15 or marker == COM):
            return False

    if not len(frame) or not _read_scan(segment, frame, tables, jpeg):
        return False
    if jpeg.components == 3 and not jfif:
        named_rgb = frame[6] == _RGB[0] and frame[9] == _RGB[1] and frame[12] == _RGB[2]
        if adobe_transform == 0 or (adobe_transform == _ABSENT and named_rgb):
            return False

    orientation = _exif_orientation(exif_data) if exif else 1
    if orientation == _ABSENT:
        orientation = _xmp_orientation(xmp)
    jpeg.orientation = orientation if 1 <= orientation <= 8 else 1
    jpeg.scan = end
    # A block takes two bits at the least, so a small file cannot claim a huge image's memory.
    blocks = jpeg.mcus * (jpeg.luma_columns * jpeg.luma_rows + jpeg.components - 1)
    return bool(orientation != _UNCLEAR and blocks <= 4 * (len(file) - end))


@jit_helper
def _read_frame(segment: Bytes, jpeg: Any) -> bool:
    if len(segment) not in (9, 15) or segment[0] != 8 or len(segment) != 6 + 3 * segment[5]:
        return False
    jpeg.height, jpeg.width = _integer(segment, 1, 2, True), _integer(segment, 3, 2, True)
    jpeg.components = segment[5]
    columns, rows = segment[7] >> 4, segment[7] & 15
    if jpeg.components == 1:
        if not (1 <= columns <= 4 and 1 <= rows <= 4):
            return False
        jpeg.luma_columns = jpeg.luma_rows = 1
    else:
        distinct_ids = segment[6] != segment[9] != segment[12] != segment[6]
        if not (1 <= columns <= 2 and 1 <= rows <= 2 and segment[10] == segment[13] == 0x11 and distinct_ids):
            return False
        jpeg.luma_columns, jpeg.luma_rows = columns, rows
    jpeg.mcu_columns = (jpeg.width - 1) // (8 * jpeg.luma_columns) + 1
    jpeg.mcus = jpeg.mcu_columns * ((jpeg.height - 1) // (8 * jpeg.luma_rows) + 1)
    return bool(1 <= jpeg.width <= _MAX_SIDE and 1 <= jpeg.height <= _MAX_SIDE)


@jit_helper
def _read_tables(segment: Bytes, offset: int, huffman: bool, tables: Any) -> bool:
    at = 0
    while at < len(segment):
        kind, slot = np.int64(segment[at]) >> 4, np.int64(segment[at]) & 15
        if kind > 1 or slot > 3:
            return False
        if huffman:
            tables[kind, slot] = offset + at + 1
            size = _huffman_table_size(segment[at + 1 :], kind == _DC)
        else:
            tables[_QUANTISATION, slot] = offset + at
            size = 64 * (1 + int(kind))
        if not size:
            return False
        at += 1 + size
    return at == len(segment)


@jit_helper
def _huffman_table_size(table: Bytes, dc: bool) -> int:
    """The bytes that a table takes, or 0 if libjpeg would refuse it."""
    if len(table) < 16:
        return 0
    size, code_space = 16, 0
    for n in range(16):
        size += int(table[n])
        code_space += int(table[n]) << (15 - n)
    if size > min(len(table), 16 + 256) or code_space >= 1 << 16:
        return 0
    for i in range(16, size):
        if dc and table[i] > 15:
            return 0
    return size


@jit_helper
def _read_scan(segment: Bytes, frame: Bytes, tables: Any, jpeg: Any) -> bool:
    if len(segment) != 4 + 2 * jpeg.components or segment[0] != jpeg.components:
        return False
    for component in range(jpeg.components):
        selectors, slot = np.int64(segment[2 + 2 * component]), frame[8 + 3 * component]
        if segment[1 + 2 * component] != frame[6 + 3 * component] or selectors & 0xCC or slot > 3:
            return False
        dc, ac = tables[_DC, selectors >> 4], tables[_AC, selectors & 15]
        if not (dc and ac and tables[_QUANTISATION, slot]):
            return False
        jpeg.quantisation[component] = tables[_QUANTISATION, slot]
        pair = 2 if component else 0
        jpeg.huffman[pair + _DC], jpeg.huffman[pair + _AC] = dc, ac
    # The kernels hold one pair of tables for both chroma components. If luma used that pair too, nothing in
    # the bits would say which block comes next, and the search for MCUs would never fall into step.
    return bool(jpeg.components == 1 or segment[2] != segment[4] == segment[6])


@jit_helper
def _exif_orientation(tiff: Bytes) -> int:
    """The tag's value, _ABSENT, or _UNCLEAR where only Pillow can say what Pillow would read."""
    if not len(tiff):
        return _ABSENT
    big = _has(tiff, 0, _MOTOROLA)
    if len(tiff) < 8 or not (big or _has(tiff, 0, _INTEL)):
        return _UNCLEAR
    first = _integer(tiff, 4, 4, big) + 2
    if first > len(tiff):
        return _UNCLEAR
    end = first + 12 * _integer(tiff, first - 2, 2, big)
    if end > len(tiff):
        return _UNCLEAR
    orientation, sound = _ABSENT, True
    for entry in range(first, end, 12):
        kind, count = _integer(tiff, entry + 2, 2, big), _integer(tiff, entry + 4, 4, big)
        if _integer(tiff, entry, 2, big) == _ORIENTATION_TAG:
            if not sound or orientation != _ABSENT or kind != _SHORT or count != 1:
                return _UNCLEAR
            orientation = _integer(tiff, entry + 8, 2, big)
        size = count * _TIFF_TYPE_BYTES[kind] if kind < len(_TIFF_TYPE_BYTES) else 0
        if size > 4 and _integer(tiff, entry + 8, 4, big) + size > len(tiff):
            sound = False
    return orientation


@jit_helper
def _xmp_orientation(xmp: Bytes) -> int:
    """Pillow falls back on this when EXIF has no orientation."""
    for at in range(len(xmp) - len(_XMP_ORIENTATION) - 2):
        if xmp[at] == _XMP_ORIENTATION[0] and _has(xmp, at, _XMP_ORIENTATION):
            at += len(_XMP_ORIENTATION)
            attribute = xmp[at] == ord("=") and xmp[at + 1] == ord('"')
            digit = int(xmp[at + 2 if attribute else at + 1]) - ord("0")
            if (attribute or xmp[at] == ord(">")) and 0 <= digit <= 9:
                return digit
    return _ABSENT


@jit_helper
def _integer(data: Bytes, at: int, size: int, big_endian: bool) -> int:
    value = 0
    for i in range(size):
        value = value * 256 + int(data[at + (i if big_endian else size - 1 - i)])
    return value


@jit_helper
def _has(data: Bytes, at: int, text: Bytes) -> bool:
    matched = 0
    while matched < min(len(text), len(data) - at) and data[at + matched] == text[matched]:
        matched += 1
    return matched == len(text)
