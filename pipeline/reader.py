"""The host's share of the GPU path: files into pinned memory, sorted by who decodes them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np

from warpfeed.batch import Request
from warpfeed.bundle import Bundle
from warpfeed.cache import Cache
from warpfeed.chunk import Chunk, Piece, split
from warpfeed.dali import Dali
from warpfeed.datasets.annotations import Mask
from warpfeed.datasets.source import Source
from warpfeed.datasets.threads import thread_pool
from warpfeed.fallback import Fallback
from warpfeed.helpers import Helpers
from warpfeed.masks import Masks
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.ragged import Ints
from warpfeed.prefetch import ahead, thread_count
from warpfeed.recipe import Recipe
from warpfeed.track import OversizedImageError

READ_AHEAD = 5  # bundles
SHARES = 4  # of the cores, one for each read; fewer than READ_AHEAD, since reads also parse and wait

# Large images go through in parts.
CHUNK_BYTES = 240 << 20  # of files in one buffer, which must fit in a slab of pinned memory
GROUP_PIXELS = 160 << 20  # that are first tried in one chain of launches, times the bundle's scale
LEAST_PIXELS = 4096  # what an image counts for, so that a group fits in a grid


class Part(NamedTuple):
    """What came of one chunk, or from the cache."""

    ready: list[Piece]
    decoding: Iterator[Piece] = iter(())  # by Pillow
    masks: tuple[Masks, Iterator[Piece]] | None = None


class Read(NamedTuple):
    bundle: Bundle
    parts: Iterator[Part]


class Aids(NamedTuple):
    """What a loader keeps from one pass to the next."""

    helpers: Helpers
    cache: Cache | None = None
    dali: Dali | None = None


class Reader:
    def __init__(
        self, gpu: Gpu, source: Source, recipe: Recipe, aids: Aids, workers: Executor, fallback: Fallback
    ) -> None:
        self._gpu, self._source, self._recipe = gpu, source, recipe
        self.cache, self._dali = aids.cache, aids.dali
        self._workers, self._threads, self._fallback = workers, thread_count(), fallback

    def start(self, requests: Sequence[Request], scale: int = 1) -> Future[Read]:
        return self._workers.submit(self.read, requests, scale)

    def read(self, requests: Sequence[Request], scale: int = 1) -> Read:
        bundle = Bundle(self._source, self._recipe, requests, -(-self._threads // SHARES), scale)
        bundle.targets.send(bundle.kept_rows(), self._gpu.device)
        return Read(bundle, self.parts(bundle, np.arange(len(bundle.lengths)), kernels=True))

    def parts(self, bundle: Bundle, rows: Ints, kernels: bool) -> Iterator[Part]:
        """Look in the cache, and read the first chunk of the other rows. Each later one is started as the one
        before it is taken."""
        now = []
        if kernels and self.cache:
            entries, rows = self.cache.find(bundle, rows)
            if len(entries.rows):
                now.append(self._with_masks(Part(_groups(bundle, entries)), _masks(bundle, entries.rows)))
        chunks = [rows[run] for run in split(bundle.lengths[rows], CHUNK_BYTES)]
        later = ahead((self._workers.submit(self._read_part, bundle, own, kernels) for own in chunks[1:]), 1)
        now += [self._read_part(bundle, own, kernels) for own in chunks[:1]]
        # Unlike a list, its iterator lets go of the first parts.
        return chain(iter(now), (part.result() for part in later))

    def _read_part(self, bundle: Bundle, rows: Ints, kernels: bool) -> Part:
        masks = _masks(bundle, rows)  # before any row is replaced
        chunk = bundle.read(rows, self._gpu.pinned)
        ready, others = self._sort(bundle, chunk) if kernels else ([], chunk)
        return self._with_masks(
            Part(ready, self._fallback.start(bundle, others)) if others else Part(ready), masks
        )

    def _with_masks(self, part: Part, masks: Masks | None) -> Part:
        return part._replace(masks=(masks, self._fallback.start(masks, masks.read()))) if masks else part

    def _sort(self, bundle: Bundle, chunk: Chunk) -> tuple[list[Piece], Chunk | None]:
        """What the kernels take, and what is left to Pillow."""
        jpegs = chunk.jpegs(self._recipe.exif)
        taken = jpegs.records["width"] > 0
        if self._dali:
            try:
                ready = self._dali.decode(bundle, jpegs.select(taken))
            except OversizedImageError:  # which the planner rejects
                ready = _groups(bundle, jpegs.select(taken))
            taken = np.isin(chunk.rows, [row for piece in ready for row in piece.rows])
        elif taken.all():
            return _groups(bundle, jpegs), None
        else:
            ready = _groups(bundle, jpegs.select(taken))
        background = None if self._recipe.floats else self._recipe.decode_options.background
        if (is_pixels := chunk.composite_pixels(background)).all():
            return _groups(bundle, chunk.pixels()), None
        return ready + _groups(bundle, chunk.select(is_pixels).pixels()), chunk.select(~(taken | is_pixels))


@contextmanager
def open_reader(gpu: Gpu, source: Source, recipe: Recipe, aids: Aids) -> Iterator[Reader]:
    threads = thread_count()
    decoders = threads + threads // 4  # each leaves its core idle between tasks, while it waits for the GIL
    with (
        thread_pool("reader", min(threads, 2 * READ_AHEAD), gpu.adopt_thread) as workers,
        thread_pool("pillow", decoders, gpu.adopt_thread) as pool,
    ):
        yield Reader(gpu, source, recipe, aids, workers, Fallback(gpu, pool, decoders, aids.helpers))


def _masks(bundle: Bundle, rows: Ints) -> Masks | None:
    return Masks(bundle, rows) if bundle.targets.annotation is Mask else None


def _groups(bundle: Bundle, piece: Piece) -> list[Piece]:
    return piece.groups(GROUP_PIXELS * bundle.scale, LEAST_PIXELS * bundle.scale)
