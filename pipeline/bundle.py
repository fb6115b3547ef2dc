"""Batches on the host: their samples and bytes, and what becomes of a bad one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from warpfeed.alignment import AlignmentError, Layout, align_annotation, get_boxes_layout
from warpfeed.batch import ImageError, Originals, Request, Result, Skipped, Targets
from warpfeed.chunk import Chunk, read_chunk
from warpfeed.datasets.annotations import Mask, Objects
from warpfeed.datasets.source import FILE_ERRORS, Bytes, Fetched, Source, StoreError, StrPath
from warpfeed.datasets.threads import check_stop
from warpfeed.faults import cause_of, decode_item
from warpfeed.ops.boxes import Boxes
from warpfeed.ops.draws import SUBSTITUTE, Draws
from warpfeed.ops.jit import jit
from warpfeed.ops.jpeg.kernels import MAX_FILE_BYTES
from warpfeed.ops.jpeg.windows import upright_sizes, with_windows
from warpfeed.ops.orientation import orient_boxes
from warpfeed.ops.ragged import Bools, Ints, Region
from warpfeed.ops.stage import Stage
from warpfeed.recipe import Recipe
from warpfeed.targets import BundleTargets
from warpfeed.track import OversizedImageError, Samples

SUBSTITUTE_TRIES = 100


class DatasetError(Exception):
    """Wraps an exception of any type that the dataset raised for one of a bundle's several batches."""

    def __init__(self, original: Exception) -> None:
        self.original = original


class Bundle:
    """Consecutive batches of an epoch, which are read and planned together. Rows count across them."""

    def __init__(
        self, source: Source, recipe: Recipe, requests: Sequence[Request], threads: int, scale: int = 1
    ) -> None:
        """`scale` multiplies the memory that each of its flights may take."""
        check_stop()
        self.scale = scale
        self.recipe, self._source, self._requests, self.threads = recipe, source, requests, threads
        self.mode, self.exif, self.decode_options = recipe.mode, recipe.exif, recipe.decode_options
        self.batch_sizes = [len(request.indices) for request in requests]
        self._bounds = list(pairwise(accumulate(self.batch_sizes, initial=0)))
        self.indices = np.concatenate([request.indices for request in requests])
        self._places = np.concatenate([request.places for request in requests])
        self.spans, targets, owners = self._fetch(self.indices)
        self.targets = BundleTargets(targets)
        self._owners, self.lengths = [owners], self.spans["length"]
        # Threads fill these in, each for rows of its own.
        self.pillow_reasons: dict[int, str] = {}
        self.mask_reasons: dict[int, str] = {}  # the same for the masks, all of which Pillow decodes
        # The EXIF orientations that were applied, and those that masks or boxes still need.
        self.orientations, self.annotation_orientations = _create_orientations(len(self.indices))
        self._skipped: dict[int, list[Skipped]] = {}
        self._replaced: set[int] = set()
        self.sizes = np.zeros((2, len(self.indices)), np.int64)  # of images that seem good, if asked for
        self._suspects: dict[int, str] = {}
        self.cached, self.has_valid_scan = np.zeros((2, len(self.indices)), bool)

    def name(self, row: int) -> str:
        return self._source.name(int(self.indices[row]))

    def read(self, rows: Ints, allocate: Callable[[int], Bytes]) -> Chunk:
        return read_chunk(rows, self.spans.take(rows), allocate, self.threads)

    def decode(self, row: int, data: memoryview | Bytes | None) -> Image.Image | None:
        """Pillow's verdict on a row, which is final. `data` is its file or its pixels, if they were read.

        None means that the row's sample was rejected.
        """
        item: StrPath | bytes | memoryview | Bytes | None = data
        if item is None:
            [known] = self.targets.of([row])
            try:
                with self._wrap_dataset_errors():
                    item, self.targets[row] = self._source.sample(int(self.indices[row]))
                if self.recipe.floats:  # Pillow cannot stand in for the read that failed
                    raise StoreError(f"Cannot read {self.name(row)}.")
            except FILE_ERRORS as error:
                self.reject(row, error)
                return None
            if known is None and self.targets.annotation is Mask and self.targets.of([row]) != [None]:
                self._replaced.add(row)  # by itself, to be read with its mask
                return None
        try:
            image, reason, self.orientations[row] = decode_item(item, self.decode_options)
        except Exception as error:  # Pillow's many readers raise many types
            self.reject(row, error)
            return None
        if reason:
            self.pillow_reasons[row] = reason
        return image

    def reject(self, row: int, error: Exception | str) -> None:
        """Raise an error for a row's sample, or skip it: drop the row, or put a substitute there."""
        name, origin = self.name(row), error if isinstance(error, Exception) else None
        cause = cause_of(error, name)
        if not self.recipe.skips:
            raise ImageError(name, cause) from origin
        self.sizes[:, row], self.orientations[row] = 0, 1
        self._suspects.pop(row, None)
        skipped = self._skipped.setdefault(row, [])
        skipped.append(Skipped(int(self.indices[row]), name, cause))
        request = next(r for r, (_, end) in zip(self._requests, self._bounds, strict=True) if row < end)
        if request.spares is None:
            self.targets.drop(row)
        elif len(skipped) <= SUBSTITUTE_TRIES:
            draws = Draws(request.seed, request.epoch, SUBSTITUTE, self._places[row : row + 1])
            self._replace(row, request.spares[int(draws.uniform(len(skipped))[-1, 0] * len(request.spares))])
        else:
            more = f"{SUBSTITUTE_TRIES} samples that were drawn in its place are bad too."
            raise ImageError(skipped[0].name, f"{skipped[0].cause}. {more}") from origin

    def reject_oversized(self, rows: Ints, error: OversizedImageError) -> Bools:
        """Reject the rows for which planning `rows` raised `error`. Return a mask of the others."""
        is_valid = np.ones(len(rows), bool)
        for index, cause in sorted(error.causes.items()):
            self.reject(int(rows[index]), cause)
            is_valid[index] = False
        return is_valid

    def take_replaced(self, among: Ints | None = None) -> list[int]:
        """The rows that have got a substitute since the last call, and so have to be read again."""
        rows = sorted(row for row in self._replaced.copy() if among is None or row in among)
        self._replaced.difference_update(rows)
        return rows

    def suspect(self, row: int, cause: str) -> None:
        """Note a fault in a good image's annotation. The device may still be writing that row."""
        if self.sizes[0, row]:
            self._suspects[row] = cause

    def reject_suspects(self, among: Ints | None = None) -> None:
        for row in sorted(row for row in self._suspects.copy() if among is None or row in among):
            self.reject(row, self._suspects[row])

    def align(self, row: int, layout: Layout) -> bool:
        """Whether a row has a good image that its annotation fits. If it does not fit, the row is suspect."""
        if not (size := self.sizes[:, row].tolist())[0]:
            return False
        try:
            self.annotation_orientations[row] = align_annotation(
                layout, size, self.orientations[row], self.exif
            )
        except AlignmentError as error:
            self.suspect(row, str(error))
            return False
        return True

    def samples(self, rows: Ints) -> Samples:
        request = self._requests[0]
        return Samples(
            request.seed, request.epoch, self._places[rows], lambda number: self.name(rows[number])
        )

    def boxes(self, rows: Ints, sizes: Ints) -> Boxes:
        lists = [objects.boxes for objects in self.targets.of(rows)]
        images = np.arange(len(rows)).repeat(list(map(len, lists)))
        boxes = Boxes(np.concatenate(lists).reshape(-1, 2, 2), images)
        return orient_boxes(boxes, self.annotation_orientations[rows], sizes).clip(sizes)

    def plan(self, rows: Ints, sizes: Ints) -> list[Stage]:
        """Each track's head, for these rows' images, whose sizes are now known.

        After an OversizedImageError, the caller calls `reject_oversized` and plans the other rows.
        """
        boxes, samples = None, self.samples(rows)
        if (annotation := self.targets.annotation) or self.recipe.offline:
            self.sizes[:, rows] = sizes
        if annotation:
            targets = self.targets.of(rows)
            if bare := [row for row, own in zip(rows, targets, strict=True) if type(own) is not annotation]:
                raise TypeError(f"{self.name(bare[0])} lacks the masks or boxes that other samples have.")
        if annotation is Objects:
            for row, objects in zip(rows.tolist(), targets, strict=True):
                self.align(row, get_boxes_layout(objects, self.exif))
            boxes = self.boxes(rows, sizes)
        return [track.plan(samples, sizes, boxes) for track in self.recipe.tracks]

    def record_headers(self, rows: Ints, jpegs: NDArray[Any]) -> Ints:
        """Note the orientations of these rows' JPEG files, and return their sizes after those."""
        if self.targets.annotation:
            self.orientations[rows] = jpegs["orientation"]
        return upright_sizes(jpegs)

    def plan_windows(self, rows: Ints, jpegs: NDArray[Any]) -> tuple[list[Stage], NDArray[Any]]:
        """The same for JPEG files, and their records with the windows that all tracks need."""
        stages = self.plan(rows, self.record_headers(rows, jpegs))
        return stages, with_windows(jpegs, Region.around((stage.needed() for stage in stages), len(rows)))

    def kept_rows(self) -> list[Sequence[int]]:
        """Of each batch."""
        return [self.targets.kept(range(start, end)) for start, end in self._bounds]

    def result(self, number: int, images: Any, targets: Targets, tensors: list[torch.Tensor]) -> Result:
        """Of one of its batches."""
        start, end = self._bounds[number]
        rows = self.targets.kept(range(start, end))
        indices = self.indices[start:end] if len(rows) == end - start else self.indices[rows]
        skipped = [bad for row in sorted(self._skipped) if start <= row < end for bad in self._skipped[row]]
        reasons = [reason for row, reason in self.pillow_reasons.items() if start <= row < end]
        reasons += [f"{reason} mask" for row, reason in self.mask_reasons.items() if start <= row < end]
        originals = self._originals(np.array(rows, np.int64)) if self.recipe.offline else None
        cached = np.count_nonzero(self.cached[start:end])
        return Result(images, targets, indices, skipped, reasons, tensors, originals, int(cached))

    def _originals(self, rows: Ints) -> Originals:
        reasons = [self.pillow_reasons.get(row, "") for row in rows.tolist()]
        spans = self.spans.take(rows)
        targets, has_valid_scan = self.targets.collated(rows), self.has_valid_scan[rows]
        return Originals(self.sizes[:, rows], targets, reasons, has_valid_scan, spans, self._owners)

    def _replace(self, row: int, index: int) -> None:
        spans, targets, owners = self._fetch(np.array([index]))
        self.indices[row], self.spans[row], self.targets[row] = index, spans[0], targets[0]
        self._owners.append(owners)
        self._replaced.add(row)

    def _fetch(self, indices: Ints) -> Fetched:
        with self._wrap_dataset_errors():
            fetched = self._source.fetch(indices, self.threads)
        lengths = fetched.spans["length"]
        if lengths.max() > MAX_FILE_BYTES and not self.recipe.floats:  # Pillow reads larger files itself
            lengths[lengths > MAX_FILE_BYTES] = 0
        return fetched

    @contextmanager
    def _wrap_dataset_errors(self) -> Iterator[None]:
        """Let the planner tell a dataset's exceptions from its own. File errors need no wrapper for that."""
        try:
            yield
        except Exception as error:
            if len(self._requests) == 1 or isinstance(error, FILE_ERRORS):
                raise
            raise DatasetError(error) from error


@jit
def _create_orientations(row_count: int) -> Ints:
    """Return two rows of ones. NumPy would release the GIL to fill them."""
    return np.ones((2, row_count), np.int64)
