"""The declarations of the JPEG kernels, as the host sees them."""

from pathlib import Path

from warpfeed.ops.cuda.source import Source

SOURCE = Source(Path(__file__).with_name("decoder.cu"))

JPEG = SOURCE.dtype("Jpeg")
TASK = SOURCE.dtype("Task")
VERDICT = SOURCE.dtype("Verdict")
START = SOURCE.dtype("Start")
TABLES = SOURCE.dtype("Tables")

MAILBOX_BYTES = 8
MAX_FILE_BYTES = SOURCE.constant("MAX_FILE_BYTES")
FILE_ALIGNMENT = SOURCE.constant("FILE_ALIGNMENT")
HUFFMAN_TABLES = SOURCE.constant("HUFFMAN_TABLES")
PIECE_BYTES = SOURCE.constant("PIECE_BYTES")
TILE_BYTES = SOURCE.constant("TILE_BYTES")
MCUS_PER_TASK = SOURCE.constant("MCUS_PER_TASK")
