"""Laying out and launching the decoding of a batch of JPEG files."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.cuda.work import NULL, Work
from warpfeed.ops.jit import jit
from warpfeed.ops.jpeg.header import Bytes
from warpfeed.ops.jpeg.kernels import (
    FILE_ALIGNMENT,
    HUFFMAN_TABLES,
    MAILBOX_BYTES,
    MCUS_PER_TASK,
    PIECE_BYTES,
    SOURCE,
    START,
    TABLES,
    TASK,
    TILE_BYTES,
    VERDICT,
)
from warpfeed.ops.jpeg.windows import strides
from warpfeed.ops.ragged import Ints, Ragged

# Adds the launches that decode the windows of these records, in grey or not. The work's reply is for
# `irregular`. The second argument holds the images' data, and each decoder says in what form.
Decoder = Callable[[Work, Any, NDArray[Any], bool], Ragged]


def decode_jpegs(work: Work, buffer: Bytes, jpegs: NDArray[Any], grey: bool) -> Ragged:
    """From a pinned buffer that holds the whole files, in the records' order."""
    scans = Scans(work, jpegs, buffer)
    scans.search()
    return scans.decode(grey)


def irregular(reply: Bytes) -> list[int]:
    """The images that the kernels gave up on."""
    return _flagged(np.frombuffer(reply, VERDICT))


def find_regular_scans(reply: Bytes) -> NDArray[np.int64]:
    """Return the images in whose scans the kernels found no error, not even one that libjpeg tolerates."""
    verdicts = np.frombuffer(reply, VERDICT)
    return np.flatnonzero((verdicts["broken"] | verdicts["has_anomaly"]) == 0)


class Scans:
    """A batch's scans on the device, and the memory of their decoding. It takes the records for its own.

    With a buffer, it uploads and unstuffs the files. Without, a kernel has to fill `files` with tables and
    scans before `build_tables`. Either way, some kernel must write `starts` before `decode`.
    """

    def __init__(self, work: Work, jpegs: NDArray[Any], buffer: Bytes | None) -> None:
        self.work, self.count = work, len(jpegs)
        self._geometry, parts = np.empty((3, self.count), np.int64), np.empty((3, self.count), np.int64)
        sizes = PIECE_BYTES * (buffer is not None), TILE_BYTES, MCUS_PER_TASK
        start, end, mcus, samples, self._area, task_count = _lay_out(jpegs, self._geometry, parts, *sizes)
        tasks = np.empty(task_count, TASK)
        piece_count, self._tile_count, self.window_count = list_tasks(parts, tasks)

        self.verdicts, self._planes = work.reply(self.count * VERDICT.itemsize), work.scratch(samples)
        self.records, pieces = work.share(jpegs), work.share(tasks)
        self._tiles = pieces + piece_count * TASK.itemsize
        self.windows = self._tiles + self._tile_count * TASK.itemsize
        self.files = NULL if buffer is None else work.upload(buffer[start : end + FILE_ALIGNMENT])
        self.scans, self.tables = work.scratch(end - start), work.scratch(self.count * TABLES.itemsize)
        self.starts = work.scratch(mcus * START.itemsize)
        if buffer is None:
            self.files = self.scans
            return
        self.build_tables()
        inputs = self.files, self.records, pieces, work.zeros(MAILBOX_BYTES * piece_count)
        self._launch("unstuff", piece_count, *inputs, self.scans, self.starts, self.verdicts)

    def build_tables(self) -> None:
        kernel = SOURCE.kernels["build_tables"]
        self.work.launch(kernel, (self.count, HUFFMAN_TABLES), self.files, self.records, self.tables)

    def search(self) -> None:
        mailboxes = self.work.zeros(2 * MAILBOX_BYTES * self._tile_count)
        inputs = self.scans, self.records, self.tables, self._tiles, mailboxes
        self._launch("find_mcus", self._tile_count, *inputs, self.starts, self.verdicts)

    def decode(self, grey: bool) -> Ragged:
        inputs = self.files, self.scans, self.records, self.tables, self.windows, self.starts
        self._launch("decode_blocks", self.window_count, *inputs, self._planes, self.verdicts)
        self.work.recycle(self.files)
        pixels = self.work.scratch(4 * self._area)
        self._launch(
            "convert_colour", self.window_count, self.records, self.windows, self._planes, pixels, grey
        )
        return Ragged(pixels, self._geometry[0], self._geometry[1], self._geometry[2])

    def _launch(self, name: str, blocks: int, *arguments: int) -> None:
        self.work.launch(SOURCE.kernels[name], (blocks, 1), *arguments)


@jit
def list_tasks(parts: Ints, tasks: Any) -> list[int]:
    """Write all tasks end to end, and count each kernel's. `parts` has their numbers, by kernel and image."""
    at, counts = 0, []
    for kernel in range(len(parts)):
        first = at
        for image in range(parts.shape[1]):
            for part in range(parts[kernel, image]):
                tasks[at].image, tasks[at].part = image, part
                at += 1
        counts.append(at - first)
    return counts


@jit
def _flagged(verdicts: Any) -> list[int]:
    return [image for image, verdict in enumerate(verdicts) if verdict.broken or verdict.overflows]


@jit
def _lay_out(
    jpegs: Any, geometry: Ints, parts: Ints, piece_bytes: int, tile_bytes: int, task_mcus: int
) -> tuple[int, ...]:
    """Fill in the windows' places, the fields of `Ragged`, and each kernel's task counts.

    Returns where the files begin and end in their buffer, and the totals of starts, samples, pixels and
    tasks. The kernels' constants are arguments because Numba's cache would keep the old value of a global.
    `piece_bytes` is 0 for scans that are unstuffed and searched already.
    """
    start, end = jpegs[0].file, jpegs[-1].file + jpegs[-1].length
    mcus = samples = pixels = tasks = 0
    for i, jpeg in enumerate(jpegs):
        origin, geometry[1, i], geometry[2, i] = strides(jpeg, 8 * jpeg.luma_columns * jpeg.window_columns)
        geometry[0, i] = pixels + origin

        window_mcus = jpeg.window_rows * jpeg.window_columns
        parts[0, i] = piece_bytes and (jpeg.length - jpeg.scan // 16 * 16 - 1) // piece_bytes + 1
        parts[1, i] = piece_bytes and (jpeg.length - jpeg.scan - 1) // tile_bytes + 1
        parts[2, i] = (window_mcus - 1) // task_mcus + 1

        jpeg.file -= start
        jpeg.starts, jpeg.planes, jpeg.pixels = mcus, samples, pixels
        luma_blocks = jpeg.luma_rows * jpeg.luma_columns
        mcus += jpeg.mcus + 1
        tasks += parts[0, i] + parts[1, i] + parts[2, i]
        samples += 64 * window_mcus * (luma_blocks + jpeg.components - 1)
        pixels += 64 * window_mcus * luma_blocks
    return start, end, mcus, samples, pixels, tasks
