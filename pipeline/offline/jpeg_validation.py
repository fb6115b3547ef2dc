"""Find the damage in a JPEG file's scans that libjpeg conceals, so that Pillow returns an image for it.

Every Huffman code of every scan is parsed as ITU T.81 specifies, and no coefficient is kept. The input is a
file that Pillow has decoded, so its headers need no validation.
"""

import io
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from warpfeed.datasets.source import Bytes, Ints
from warpfeed.offline import huffman_validation as huffman
from warpfeed.offline.huffman_validation import to_int64
from warpfeed.ops.jit import jit_helper, jit_without_gil
from warpfeed.ops.jpeg.header import DHT, DRI, EOI, SOI, SOS

_TEM, _RST0, _RST7 = 0x01, 0xD0, 0xD7
_SOF_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB)
_ARITHMETIC_BIT, _PROCESS_MASK, _PROGRESSIVE, _LOSSLESS = 8, 3, 2, 3  # of a SOF marker
_MAX_COMPONENTS = 4
_NOT_CODED = -1


def find_scan_errors(buffer: Bytes, offsets: Ints, lengths: Ints) -> dict[int, str]:
    """Describe the first error in the scans of each damaged JPEG file in `buffer`, by the file's index."""
    statuses = _validate_files(buffer, offsets, lengths, _read_default_tables())
    return {index: huffman.STATUS_MESSAGES[statuses[index]] for index in np.flatnonzero(statuses).tolist()}


@cache
def _read_default_tables() -> Any:
    """Return the standard Huffman tables, which Pillow writes and libjpeg assumes in Motion JPEG frames."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG")
    tables = np.zeros((huffman.TABLE_COUNT, huffman.TABLE_LENGTH), np.int32)
    _validate_file(np.frombuffer(file.getbuffer(), np.uint8), tables)
    return tables


@jit_without_gil
def _validate_files(buffer: Bytes, offsets: Ints, lengths: Ints, default_tables: Any) -> Ints:
    statuses = np.full(len(offsets), huffman.MALFORMED_SEGMENT)
    for index, offset in enumerate(offsets):
        try:  # noqa: SIM105 (Numba cannot compile `suppress`)
            statuses[index] = _validate_file(buffer[offset : offset + lengths[index]], default_tables.copy())
        except (
            Exception
        ):  # an index or a divisor from a header that Pillow passes under LOAD_TRUNCATED_IMAGES
            pass
    return statuses


@jit_without_gil
def _validate_file(file: Bytes, tables: Any) -> int:
    """Return the status of `file`. Its Huffman tables overwrite those in `tables`."""
    frame, frame_marker, restart_interval = file[:0], 0, 0
    # For each component: the lowest bit of each coefficient that is coded so far, and each block's bit mask
    # of nonzero coefficients.
    coded_bits = np.full((_MAX_COMPONENTS, 64), _NOT_CODED)
    nonzero_masks = np.zeros((_MAX_COMPONENTS, 0), np.int64)
    words = np.empty(len(file) // 4 + huffman.PADDING_WORDS, np.uint32)
    marker, offset = _find_marker(file, 2)
    while marker != EOI and offset + 2 <= len(file):
        if not (marker in (_TEM, SOI) or _RST0 <= marker <= _RST7):
            segment = file[offset + 2 : offset + _read_uint16(file, offset)]
            offset += 2 + len(segment)
            if marker == DHT:
                huffman.read_tables(segment, tables)
            elif marker == DRI:
                restart_interval = _read_uint16(segment, 0)
            elif marker in _SOF_MARKERS:
                frame, frame_marker = segment, marker
                if marker & _PROCESS_MASK == _PROGRESSIVE:
                    block_count = (_read_uint16(frame, 1) // 8 + 1) * (_read_uint16(frame, 3) // 8 + 1)
                    nonzero_masks = np.zeros((to_int64(frame[5]), block_count), np.int64)
            elif marker == SOS:
                scan, mcu_count, components = _describe_scan(segment, frame, frame_marker & _PROCESS_MASK)
                if not _record_progression(scan, components, coded_bits):
                    return huffman.INVALID_PROGRESSION
                if not frame_marker & _ARITHMETIC_BIT:  # such a scan may end early by the standard
                    masks = nonzero_masks[components[0] % len(nonzero_masks)]
                    interval = restart_interval or mcu_count
                    status, offset = _validate_scan(
                        file, offset, words, scan, tables, masks, mcu_count, interval
                    )
                    if status != huffman.VALID:
                        return status
                if scan.kind in (huffman.SEQUENTIAL, huffman.LOSSLESS) and len(components) == frame[5]:
                    return huffman.VALID  # libjpeg reads no further scan
        marker, offset = _find_marker(file, offset)
    return huffman.MISSING_SCANS if np.count_nonzero(coded_bits[: frame[5]]) else huffman.VALID


@jit_helper
def _describe_scan(header: Bytes, frame: Bytes, process: int) -> tuple[huffman.Scan, int, Ints]:
    """Return the scan of an SOS segment, its number of MCUs, and its components' indices in `frame`."""
    component_count = to_int64(header[0])
    components, table_selectors = np.full(component_count, -1), np.empty(4 * 16, np.int64)
    max_columns = max_rows = columns = rows = 1
    block_count = 0
    for index in range(frame[5]):
        max_columns = max(max_columns, to_int64(frame[7 + 3 * index]) >> 4)
        max_rows = max(max_rows, to_int64(frame[7 + 3 * index]) & 15)
    for position in range(component_count):
        index = 0
        while frame[6 + 3 * index] != header[1 + 2 * position] or index in components:  # IDs may repeat
            index += 1
        components[position] = index
        columns, rows = to_int64(frame[7 + 3 * index]) >> 4, to_int64(frame[7 + 3 * index]) & 15
        for _ in range(columns * rows if component_count > 1 else 1):
            table_selectors[block_count] = header[2 + 2 * position]
            block_count += 1
    if component_count > 1:
        columns = rows = 1
    block_side = 1 if process == _LOSSLESS else 8
    mcu_rows = -(-_read_uint16(frame, 1) * rows // (block_side * max_rows))
    mcu_columns = -(-_read_uint16(frame, 3) * columns // (block_side * max_columns))

    kind, first, last, high_bit, low_bit = huffman.SEQUENTIAL, 0, 63, 0, 0
    if process == _LOSSLESS:
        kind = huffman.LOSSLESS
    elif process == _PROGRESSIVE:
        first, last = to_int64(header[-3]), to_int64(header[-2])
        high_bit, low_bit = to_int64(header[-1]) >> 4, to_int64(header[-1]) & 15
        if first:
            kind = huffman.AC_REFINEMENT if high_bit else huffman.AC_FIRST
        else:
            kind = huffman.DC_REFINEMENT if high_bit else huffman.DC_FIRST
    scan = huffman.Scan(kind, first, last, high_bit, low_bit, table_selectors[:block_count])
    return scan, mcu_rows * mcu_columns, components


@jit_helper
def _record_progression(scan: huffman.Scan, components: Ints, coded_bits: Any) -> bool:
    """Update `coded_bits`, and return whether `scan` continues where the earlier scans ended."""
    for component in components:
        for coefficient in range(scan.first, scan.last + 1):
            if max(coded_bits[component, coefficient], 0) != scan.high_bit:
                return False
            coded_bits[component, coefficient] = scan.low_bit
    return True


@jit_helper
def _validate_scan(
    file: Bytes,
    offset: int,
    words: Any,
    scan: huffman.Scan,
    tables: Any,
    masks: Ints,
    mcu_count: int,
    interval: int,
) -> tuple[int, int]:
    """Validate the restart intervals from `offset` on. Return the status, and the offset after them."""
    for interval_index, first_mcu in enumerate(range(0, mcu_count, interval)):
        if first_mcu:
            marker, offset = _find_marker(file, offset)
            if marker != _RST0 + (interval_index - 1) % 8:
                return huffman.WRONG_RESTART if _RST0 <= marker <= _RST7 else huffman.TRUNCATED, offset
        byte_count, offset = _unstuff_interval(file, offset, words)
        end_mcu = min(first_mcu + interval, mcu_count)
        status = huffman.validate_interval(words, 8 * byte_count, scan, tables, masks, first_mcu, end_mcu)
        if status != huffman.VALID:
            return status, offset
    # Some encoders write a restart marker after the last interval too, but no data follows it.
    marker, marker_end = _find_marker(file, offset)
    has_more_data = _RST0 <= marker <= _RST7 and _unstuff_interval(file, marker_end, words)[0] > 0
    return huffman.EXCESS_DATA if has_more_data else huffman.VALID, offset


@jit_helper
def _unstuff_interval(file: Bytes, offset: int, words: Any) -> tuple[int, int]:
    """Copy the bytes up to the next marker to `words`, big-endian. Return their count and the end offset."""
    byte_count = word = 0
    while offset < len(file):
        value, next_offset = to_int64(file[offset]), offset + 1
        if value == 0xFF:
            while next_offset < len(file) and file[next_offset] == 0xFF:
                next_offset += 1
            if next_offset == len(file) or file[next_offset]:
                break
            next_offset += 1
        word, offset = word << 8 | value, next_offset
        words[byte_count >> 2] = word
        byte_count += 1
    words[byte_count >> 2] = word << 8 * (4 - (byte_count & 3))
    words[(byte_count >> 2) + 1] = 0
    return byte_count, offset


@jit_helper
def _find_marker(file: Bytes, start: int) -> tuple[int, int]:
    """Return the next marker from `start` on and the offset after it. The end of `file` counts as EOI."""
    for offset in range(start + 1, len(file)):
        if file[offset - 1] == 0xFF and 0 < file[offset] < 0xFF:
            return to_int64(file[offset]), offset + 1
    return EOI, len(file)


@jit_helper
def _read_uint16(data: Bytes, offset: int) -> int:
    return int(to_int64(data[offset]) << 8 | data[offset + 1])
