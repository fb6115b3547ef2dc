"""The GPU path's way for files that the kernels refuse: through Pillow, into pinned memory."""

import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from warpfeed.backlog import Backlog
from warpfeed.chunk import Chunk, Piece, split
from warpfeed.datasets.source import Bytes
from warpfeed.datasets.threads import check_stop
from warpfeed.helpers import Helpers
from warpfeed.ops import pillow, plain
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.pillow.state import capture_state
from warpfeed.ops.ragged import Ints, pack

# Files are shared evenly among the threads, in tasks within these sizes. Each counts as at least the third.
LEAST_TASK_BYTES, MOST_TASK_BYTES, FILE_BYTES = 256 << 10, 4 << 20, 4 << 10
MASK_BYTES = 32 << 10  # its file is far smaller than the work that it takes
_FEW = 4  # samples in a task, where their sizes say nothing

# Only decoding tells how much memory it takes. A task stops at the first budget, and leaves its other files
# to later ones. While the second is spent, only tasks that the planner waits for run.
TASK_PIXEL_BYTES = 8 << 20
AHEAD_PIXEL_BYTES = 768 << 20


class Owner(Protocol):
    """Of some rows' files: a bundle, or its masks."""

    decode_options: pillow.DecodeOptions
    pillow_reasons: dict[int, str]
    orientations: Ints

    def decode(self, row: int, data: memoryview | Bytes | None) -> Image.Image | None: ...


class _Task(NamedTuple):
    files: Chunk
    helped: bool  # whether a process may do it


class _Decoded(NamedTuple):
    """A task's first files."""

    shapes: list[pillow.Shape | None]
    buffer: Bytes  # the pixels of those with a shape, end to end
    retried: list[int]  # those that a helper leaves to this process


class Fallback:
    def __init__(self, gpu: Gpu, pool: Executor, threads: int, helpers: Helpers) -> None:
        self._threads, self._helpers = threads, helpers
        self._buffers = _Buffers(gpu)
        self._backlog: Backlog[_Task, Piece | None] = Backlog(pool, threads, self._buffers.have_room)

    def start(self, owner: Owner, chunk: Chunk) -> Iterator[Piece]:
        """Begin on a chunk's rows at once. The result waits for each piece as it is taken."""
        least = MASK_BYTES if owner.decode_options.mode == pillow.MASK else FILE_BYTES
        return filter(None, self._backlog.start(partial(self._run, owner), self._divide(chunk, least)))

    @cached_property
    def _pillow_state(self) -> str:
        """Captured once in a pass, since that takes milliseconds."""
        return capture_state()

    def _divide(self, chunk: Chunk, least: int) -> Iterator[_Task]:
        is_file = (chunk.spans["length"] > 0) & ~chunk.holds_pixels()
        files, others = chunk.select(is_file), chunk.select(~is_file)
        lengths = np.maximum(files.spans["length"], least)
        budget = min(max(int(lengths.sum()) // self._threads, LEAST_TASK_BYTES), MOST_TASK_BYTES)
        helped = self._helpers.are_worth(len(lengths))
        yield from _in_runs(others, _FEW, helped=False)
        yield from (_Task(files.select(run), helped) for run in split(lengths, budget))

    def _run(self, owner: Owner, task: _Task) -> tuple[Piece | None, list[_Task]]:
        check_stop()
        files = task.files
        shapes, buffer, retried = (self._decode_by_helper if task.helped else self._decode_here)(owner, files)
        left = _in_runs(files.select(slice(len(shapes), None)), len(shapes), task.helped)
        return _piece(files, shapes, buffer), [*left, *_in_runs(files.select(retried), _FEW, helped=False)]

    def _decode_by_helper(self, owner: Owner, files: Chunk) -> _Decoded:
        outcomes, buffer = self._helpers.decode(
            files, owner.decode_options, self._pillow_state, TASK_PIXEL_BYTES, self._buffers.allocate
        )
        for row, outcome in zip(files.rows.tolist(), outcomes, strict=False):
            if outcome:
                _, owner.pillow_reasons[row], owner.orientations[row] = outcome
        retried = [index for index, outcome in enumerate(outcomes) if not outcome]
        return _Decoded([outcome[0] if outcome else None for outcome in outcomes], buffer, retried)

    def _decode_here(self, owner: Owner, files: Chunk) -> _Decoded:
        shapes: list[pillow.Shape | None] = []
        arrays, size = [np.empty(0, np.uint8)], 0
        for number, row in enumerate(files.rows.tolist()):
            if size >= TASK_PIXEL_BYTES:
                break
            if image := owner.decode(row, files.data(number)):
                data, shape = pillow.to_bytes(image)
                arrays.append(np.frombuffer(data, np.uint8))
                size += len(data)
            shapes.append(shape if image else None)
        return _Decoded(shapes, np.concatenate(arrays, out=self._buffers.allocate(size)), [])


class _Buffers:
    """Those of decoded images, which live until their flight has landed."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._sizes: dict[int, int] = {}

    def allocate(self, size: int) -> Bytes:
        buffer = self._gpu.pinned(size)
        self._sizes[id(buffer)] = size
        weakref.finalize(buffer, self._sizes.pop, id(buffer))
        return buffer

    def have_room(self) -> bool:
        return sum(self._sizes.copy().values()) <= AHEAD_PIXEL_BYTES


def _in_runs(chunk: Chunk, length: int, helped: bool) -> list[_Task]:
    return [_Task(chunk.select(slice(at, at + length)), helped) for at in range(0, len(chunk.rows), length)]


def _piece(files: Chunk, shapes: Sequence[pillow.Shape | None], buffer: Bytes) -> Piece | None:
    if not (decoded := [number for number, shape in enumerate(shapes) if shape]):
        return None
    table = np.array([shapes[number] for number in decoded]).T
    return Piece(files.rows[decoded], buffer, plain.describe(pack(table.prod(axis=0))[0], table))
