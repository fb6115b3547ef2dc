"""Writing a cache's entries while their files are decoded, and decoding from entries."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.cuda.source import Source
from warpfeed.ops.cuda.work import Work
from warpfeed.ops.jpeg.decoder import Scans
from warpfeed.ops.jpeg.header import Bytes
from warpfeed.ops.jpeg.kernels import HUFFMAN_TABLES, JPEG, MCUS_PER_TASK
from warpfeed.ops.ragged import Ragged

SOURCE = Source(Path(__file__).with_name("entries.cu"))

MAX_ENTRY_BYTES = SOURCE.constant("MAX_ENTRY_BYTES")
ENTRY_ALIGNMENT = 128  # of addresses and sizes, as the bus fetches such lines
BUS_BLOCKS = 8  # of `gather`, that keep the bus from the host busy

_QUANTISATION = SOURCE.constant("QUANTISATION_SLOT") * np.arange(3)
_HUFFMAN = SOURCE.constant("HUFFMAN_OFFSET") + SOURCE.constant("HUFFMAN_SLOT") * np.arange(HUFFMAN_TABLES)
_STARTS_OFFSET, _SPARE_BYTES = SOURCE.constant("STARTS_OFFSET"), SOURCE.constant("SPARE_BYTES")
_START_BYTES = SOURCE.dtype("PackedStart").itemsize
_BYTES_PER_BLOCK = 32 << 10  # of `keep`


def describe_entries(jpegs: NDArray[Any]) -> NDArray[Any]:
    """The records that these files' entries have. An entry takes `length` bytes from its address."""
    entries = jpegs.view(np.uint8).copy().view(JPEG)  # NumPy would go field by field
    entries["scan"] = _round_up(_STARTS_OFFSET + _START_BYTES * (jpegs["mcus"] + 1), ENTRY_ALIGNMENT)
    scan_bytes = jpegs["length"] - jpegs["scan"] + _SPARE_BYTES
    entries["length"] = entries["scan"] + _round_up(scan_bytes, ENTRY_ALIGNMENT)
    entries["quantisation"], entries["huffman"] = _QUANTISATION, _HUFFMAN * (jpegs["huffman"] > 0)
    entries["restart_interval"] = 0
    return entries


def decode_and_keep(work: Work, buffer: Bytes, jpegs: NDArray[Any], grey: bool) -> Ragged:
    """As `decode_jpegs`. Each regular file whose record has an address also gets its entry there."""
    scans = Scans(work, jpegs, buffer)
    scans.search()
    grid = int(jpegs["length"].mean()) // _BYTES_PER_BLOCK + 1, len(jpegs)
    inputs = scans.files, scans.scans, scans.records, work.share(describe_entries(jpegs)), scans.starts
    work.launch(SOURCE.kernels["keep"], grid, *inputs, scans.verdicts)
    return scans.decode(grey)


def decode_entries(work: Work, on_host: bool, entries: NDArray[Any], grey: bool) -> Ragged:
    """From entries whose `file` fields put them end to end."""
    scans, gather = Scans(work, entries, None), SOURCE.kernels["gather"]
    blocks = gather.blocks(scans.window_count * MCUS_PER_TASK)
    grid = min(blocks, BUS_BLOCKS) if on_host else blocks, 1
    work.launch(gather, grid, scans.records, scans.windows, scans.window_count, scans.files, scans.starts)
    scans.build_tables()
    return scans.decode(grey)


def _round_up(sizes: NDArray[Any], unit: int) -> NDArray[Any]:
    return np.asarray(sizes + -sizes % unit)
