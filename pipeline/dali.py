"""Decoding with DALI, which gives most images to a GPU's hardware JPEG engines."""

import queue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.bundle import Bundle
from warpfeed.chunk import Piece
from warpfeed.ops import plain
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.cuda.support import import_for_cuda
from warpfeed.ops.cuda.work import Work
from warpfeed.ops.jit import jit
from warpfeed.ops.jpeg.windows import strides
from warpfeed.ops.ragged import Ints, Ragged
from warpfeed.prefetch import thread_count

BACKEND = "mixed"
PIPELINES = 4
HARDWARE_LOAD = 0.8  # DALI decodes the other images with the CPU and the multiprocessors
MAX_IMAGES, MAX_PIXELS = 256, 256 << 20  # in one run of a pipeline

_NO_DALI = "decoder='dali' needs DALI. Run `pip install nvidia-dali-cuda{major}0`."


class Dali:
    """Threads share its pipelines, which are built as they are needed."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._dali = gpu, import_for_cuda("nvidia.dali", _NO_DALI)
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(PIPELINES):
            self._idle.put(None)

    def decode(self, bundle: Bundle, files: Piece) -> list[Piece]:
        """The windows of whole files. Any run that has a file which DALI refuses is left out."""
        runs = files.groups(MAX_PIXELS, least=MAX_PIXELS // MAX_IMAGES)
        return [piece for run in runs if (piece := self._run(bundle, run))]

    def _run(self, bundle: Bundle, files: Piece) -> Piece | None:
        jpegs = bundle.plan_windows(files.rows, files.records)[1]
        corners, sizes = _boxes(jpegs)
        bounds = zip(jpegs["file"].tolist(), jpegs["length"].tolist(), strict=True)
        data = [files.data[start : start + length] for start, length in bounds]
        pipeline = self._idle.get()
        try:
            pipeline = pipeline or self._build()
            try:
                [output] = pipeline.run(files=data, corners=corners, sizes=sizes)
            except RuntimeError:
                pipeline = None  # it runs no more after an error
                return None
        finally:
            self._idle.put(pipeline)
        jpegs["entry"] = [image.data_ptr() for image in output]
        return Piece(files.rows, output, jpegs, _adopt)

    def _build(self) -> Any:
        fn, index = self._dali.fn, self._gpu.device.index
        threads = -(-thread_count() // PIPELINES)
        pipeline = self._dali.Pipeline(MAX_IMAGES, threads, index, prefetch_queue_depth=1, exec_dynamic=True)
        with pipeline:
            files = fn.external_source(name="files", no_copy=True)
            corners, sizes = fn.external_source(name="corners"), fn.external_source(name="sizes")
            box = {"axes": (0, 1), "normalized_anchor": False, "normalized_shape": False}
            options = {"device": BACKEND, "hw_decoder_load": HARDWARE_LOAD, "adjust_orientation": False}
            pipeline.set_outputs(fn.decoders.image_slice(files, corners, sizes, **box, **options))
        pipeline.build()
        return pipeline


def _adopt(work: Work, output: object, jpegs: NDArray[Any], grey: bool) -> Ragged:
    work.hold(output)
    heights, widths = _boxes(jpegs)[1].T
    images = plain.adopt(work, plain.describe(jpegs["entry"], (heights, widths, 3)), grey)
    origins, row_strides, column_strides = _all_strides(jpegs, images.row_stride)
    return Ragged(images.pixels, images.origin + origins, row_strides, column_strides)


@jit
def _boxes(jpegs: Any) -> tuple[Ints, Ints]:
    """The corner and the size of each window's part inside its stored image."""
    corners, sizes = np.empty((len(jpegs), 2), np.int64), np.empty((len(jpegs), 2), np.int64)
    for i, jpeg in enumerate(jpegs):
        top, left = 8 * jpeg.luma_rows * jpeg.window_top, 8 * jpeg.luma_columns * jpeg.window_left
        corners[i, 0], sizes[i, 0] = top, min(8 * jpeg.luma_rows * jpeg.window_rows, jpeg.height - top)
        corners[i, 1], sizes[i, 1] = left, min(8 * jpeg.luma_columns * jpeg.window_columns, jpeg.width - left)
    return corners, sizes


@jit
def _all_strides(jpegs: Any, pitches: Ints) -> Ints:
    table = np.empty((3, len(jpegs)), np.int64)
    for i, jpeg in enumerate(jpegs):
        table[0, i], table[1, i], table[2, i] = strides(jpeg, pitches[i])
    return table
