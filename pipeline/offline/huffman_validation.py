"""Parse the Huffman codes of one restart interval of a JPEG scan.

The bits are in `words`: big-endian uint32 values without stuffed bytes. A parser takes a bit position, and
returns the position after its block, or a negated status.
"""

from typing import Any, NamedTuple

import numpy as np

from warpfeed.datasets.source import Bytes, Ints
from warpfeed.ops.jit import jit_helper

(
    VALID,
    TRUNCATED,
    INVALID_CODE,
    INVALID_RUN,
    EXCESS_DATA,
    WRONG_RESTART,
    INVALID_PROGRESSION,
    MISSING_SCANS,
    MALFORMED_SEGMENT,
) = range(9)
STATUS_MESSAGES = (
    "",
    "its JPEG scan is damaged: the data ends before the last block",
    "its JPEG scan is damaged: it has an invalid Huffman code",
    "its JPEG scan is damaged: a run of zeros exceeds its block",
    "its JPEG scan is damaged: the data continues after the last block",
    "its JPEG scan is damaged: a restart marker is missing or out of sequence",
    "its JPEG scans are damaged: one is missing, repeated or out of sequence",
    "its JPEG scans are damaged: they end before all coefficients are complete",
    "its JPEG scans are damaged: a marker segment is malformed",
)

SEQUENTIAL, LOSSLESS, DC_FIRST, DC_REFINEMENT, AC_FIRST, AC_REFINEMENT = range(6)

# A table has `length << 8 | symbol` for each prefix of _LOOKUP_BITS, or 0 if the code is longer. Then come,
# for each code length, the first code that is too large and the offset from a code to its symbol's index.
_LOOKUP_BITS = 10
_LIMITS = 1 << _LOOKUP_BITS
_SYMBOL_OFFSETS = _LIMITS + 17
_SYMBOLS = _SYMBOL_OFFSETS + 17
TABLE_LENGTH = _SYMBOLS + 256
_AC_TABLES, TABLE_COUNT = 4, 8

PADDING_WORDS = 80  # for a block that starts at the last bit: 64 codes with their values take 31 bits each

to_int64: Any = np.int64  # Numba's `int` would keep a byte unsigned


class Scan(NamedTuple):
    kind: int
    first: int  # the spectral selection, inclusive
    last: int
    high_bit: int  # the successive approximation
    low_bit: int
    table_selectors: Ints  # for each block of an MCU: the DC slot << 4 | the AC slot


@jit_helper
def read_tables(segment: Bytes, tables: Any) -> None:
    """Store the tables of a DHT segment in the rows of `tables`."""
    offset = 0
    while offset + 17 <= len(segment):
        table = tables[(segment[offset] >> 4 & 1) * _AC_TABLES + (segment[offset] & 3)]
        table.fill(0)
        code = symbol_count = 0
        for length in range(1, 17):
            table[_SYMBOL_OFFSETS + length] = _SYMBOLS + symbol_count - code
            for _ in range(segment[offset + length]):
                symbol = to_int64(segment[offset + 17 + symbol_count])
                table[_SYMBOLS + symbol_count] = symbol
                if length <= _LOOKUP_BITS:
                    shift = _LOOKUP_BITS - length
                    table[code << shift : min((code + 1) << shift, _LIMITS)].fill(length << 8 | symbol)
                code, symbol_count = code + 1, symbol_count + 1
            table[_LIMITS + length] = code
            code <<= 1
        offset += 17 + symbol_count


@jit_helper
def validate_interval(
    words: Any, bit_count: int, scan: Scan, tables: Any, nonzero_masks: Ints, first_mcu: int, end_mcu: int
) -> int:
    """Return the status of an interval of `bit_count` bits that must hold the MCUs up to `end_mcu`."""
    position = eob_run = 0
    for mcu in range(first_mcu, end_mcu):
        if scan.kind < AC_FIRST:
            position = _parse_mcu(words, position, bit_count, scan, tables)
        else:
            position, eob_run, nonzero_masks[mcu] = _parse_band(
                words, position, scan, tables, eob_run, nonzero_masks[mcu]
            )
        if position < 0:
            return -position
        if position > bit_count:
            return TRUNCATED
    if eob_run:
        return INVALID_RUN
    return (
        EXCESS_DATA
        if bit_count - position >= 8 and not _is_filler(words, position, bit_count, scan, tables)
        else VALID
    )


@jit_helper
def _is_filler(words: Any, position: int, bit_count: int, scan: Scan, tables: Any) -> bool:
    """Tell the bytes that some cameras append to a complete scan from the remainder of a damaged one.

    An encoder pads its last byte with ones. A parser that damage has shifted stops at an arbitrary bit, in a
    range that was overwritten with zeros, or before further valid MCUs.
    """
    ends_in_zeros = position >= 32 and not _peek_bits(words, position - 32) | _peek_bits(words, position - 16)
    if ends_in_zeros or not _is_padded(words, position):
        return False
    while scan.kind == SEQUENTIAL and 0 <= position <= bit_count - 8:
        position = _parse_mcu(words, position, bit_count, scan, tables)
    return not (bit_count - 8 < position < bit_count and _is_padded(words, position))


@jit_helper
def _is_padded(words: Any, position: int) -> bool:
    """Return whether the bits from `position` to the end of its byte are all ones."""
    padding_bits = -position & 7
    return bool(_peek_bits(words, position) >> (16 - padding_bits) == (1 << padding_bits) - 1)


@jit_helper
def _parse_mcu(words: Any, position: int, bit_count: int, scan: Scan, tables: Any) -> int:
    for selector in scan.table_selectors:
        if position > bit_count:
            break
        if scan.kind == DC_REFINEMENT:
            position += 1
            continue
        entry = _decode_symbol(words, position, tables, selector >> 4 & 3)
        position += (entry >> 8) + (entry & 15)  # the lossless category 16 has no further bits
        coefficient, slot = 1 if scan.kind == SEQUENTIAL else 64, _AC_TABLES + (selector & 3)
        while entry and coefficient < 64:
            # The lookup is repeated here, since Numba counts references to the arrays in each call.
            prefix = _peek_bits(words, position) >> (16 - _LOOKUP_BITS)
            entry = to_int64(tables[slot, prefix]) or _decode_symbol(words, position, tables, slot)
            position += (entry >> 8) + (entry & 15)
            if not entry & 15 and entry & 0xF0 != 0xF0:
                break
            coefficient += (entry >> 4 & 15) + 1
        if not entry or coefficient > 64:
            return -TRUNCATED if position + 8 > bit_count else -INVALID_RUN if entry else -INVALID_CODE
    return position


@jit_helper
def _parse_band(
    words: Any, position: int, scan: Scan, tables: Any, eob_run: int, nonzero_mask: int
) -> tuple[int, int, int]:
    """Parse a block of a progressive AC scan. Also return the new `eob_run` and `nonzero_mask`."""
    refined_mask = nonzero_mask if scan.kind == AC_REFINEMENT else 0  # each takes a correction bit
    coefficient, slot = scan.first, _AC_TABLES + (scan.table_selectors[0] & 3)
    while not eob_run and coefficient <= scan.last:
        prefix = _peek_bits(words, position) >> (16 - _LOOKUP_BITS)
        entry = to_int64(tables[slot, prefix]) or _decode_symbol(words, position, tables, slot)
        zero_count, size = entry >> 4 & 15, entry & 15
        if not entry or (scan.kind == AC_REFINEMENT and size > 1):
            return -INVALID_CODE, 0, 0
        position += (entry >> 8) + size
        if not size and zero_count < 15:
            eob_run = (1 << zero_count) + (_peek_bits(words, position) >> (16 - zero_count))
            position += zero_count
            break
        while coefficient <= scan.last and (zero_count or refined_mask >> coefficient & 1):
            is_refined = refined_mask >> coefficient & 1
            position, zero_count, coefficient = (
                position + is_refined,
                zero_count - 1 + is_refined,
                coefficient + 1,
            )
        if coefficient > scan.last:
            return -INVALID_RUN, 0, 0
        nonzero_mask |= to_int64(size > 0) << coefficient
        coefficient += 1
    if refined_mask:
        for remaining in range(coefficient, scan.last + 1):
            position += refined_mask >> remaining & 1
    return position, max(eob_run - 1, 0), nonzero_mask


@jit_helper
def _decode_symbol(words: Any, position: int, tables: Any, slot: int) -> int:
    """Return `length << 8 | symbol` for the code at `position`, or 0 if the table has no such code."""
    bits = _peek_bits(words, position)
    entry: int = to_int64(tables[slot, bits >> (16 - _LOOKUP_BITS)])
    if entry:
        return entry
    for length in range(_LOOKUP_BITS + 1, 17):
        code = bits >> (16 - length)
        if code < tables[slot, _LIMITS + length]:
            symbol: int = tables[slot, code + tables[slot, _SYMBOL_OFFSETS + length]]
            return length << 8 | symbol
    return 0


@jit_helper
def _peek_bits(words: Any, position: int) -> int:
    """Return the 16 bits from `position` on."""
    index = np.uint32(position >> 5)  # unsigned, so that Numba adds no code for negative indices
    pair: int = to_int64(words[index]) << 32 | to_int64(words[index + np.uint32(1)])
    return (pair >> (48 - (position & 31))) & 0xFFFF
