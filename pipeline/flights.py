"""Taking bundles through the device: plan, launch on a side stream, wait, and repair."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpfeed.batch import Result
from warpfeed.bundle import Bundle
from warpfeed.cache import Claim
from warpfeed.chunk import Piece
from warpfeed.datasets.threads import check_stop
from warpfeed.digesting import DigestOutput
from warpfeed.masks import Masks, plan_masks, remap_tables
from warpfeed.ops import plain
from warpfeed.ops.cuda.gpu import LANE_BYTES, Gpu, Lane
from warpfeed.ops.cuda.work import Work
from warpfeed.ops.jpeg.decoder import decode_jpegs, find_regular_scans, irregular
from warpfeed.ops.orientation import orient_ragged
from warpfeed.ops.ragged import Ints
from warpfeed.ops.resample.gpu import resample
from warpfeed.output import MASK_FORMAT, Output
from warpfeed.reader import LEAST_PIXELS, Part, Read, Reader
from warpfeed.timings import Stopwatch
from warpfeed.track import OversizedImageError

PILLOW_GROUP_BYTES = 64 << 20  # of its results, that are gathered for one flight


@dataclass
class Job:
    """A bundle on its way through the device."""

    bundle: Bundle
    output: Output
    flights: int = 0
    scratch_bytes: int = 0
    failed: list[int] = field(default_factory=list)  # rows that the kernels gave up on
    error: Exception | None = None  # that arose while another job had the turn


class _Flight(NamedTuple):
    job: Job
    rows: Ints  # whose images it writes
    work: Work
    lane: Lane
    claim: Claim | None  # if it writes entries of the cache


# Adds the launches for some pieces. Returns the rows whose images they write, or None for too many.
_Planning = Callable[[Work, Job, Ints, Sequence[Piece]], Ints | None]


class Flights:
    """Keeps a flight, which is one chain of launches, on each lane. Only one thread may use it."""

    def __init__(self, gpu: Gpu, reader: Reader, stopwatch: Stopwatch) -> None:
        self._gpu, self._reader, self._stopwatch = gpu, reader, stopwatch
        self._free_lanes = gpu.new_lanes()
        self._flying: deque[_Flight] = deque()

    def start(self, read: Read) -> Job:
        """Launch all of a bundle, waiting for earlier flights as lanes are needed."""
        bundle, digest = read.bundle, read.bundle.recipe.digest
        job = Job(bundle, DigestOutput(bundle, self._gpu, digest) if digest else Output(bundle, self._gpu))
        self._launch_parts(job, read.parts)
        if rows := job.bundle.take_replaced():  # now, so that `finish` has no flight of its own to wait for
            self._launch_again(job, rows, kernels=True)
        return job

    def finish(self, job: Job) -> list[Result]:
        """Wait for its flights, and for those of its repairs and substitutes."""
        while True:
            while job.flights:
                self._land()
            if job.error:
                raise job.error
            if not job.failed:
                job.bundle.reject_suspects()
            rows, kernels = (sorted(job.failed), False) if job.failed else (job.bundle.take_replaced(), True)
            if not rows:
                return job.output.finish()
            job.failed = []
            self._launch_again(job, rows, kernels)

    def close(self) -> None:
        """Wait for all flights, whose memory is about to be freed."""
        while self._flying:
            self._wait(self._flying.popleft())

    def _launch_again(self, job: Job, rows: list[int], kernels: bool) -> None:
        with self._stopwatch("reading"):
            parts = self._reader.parts(job.bundle, np.array(rows), kernels)
        self._launch_parts(job, parts)

    def _launch_parts(self, job: Job, parts: Iterator[Part]) -> None:
        while part := self._stopwatch.next(parts, "reading"):
            for piece in part.ready:
                self._launch_images(job, [piece])
            while pieces := self._gather(part.decoding):
                self._launch_images(job, pieces)
            if part.masks:
                self._launch_masks(job, *part.masks)

    def _launch_images(self, job: Job, pieces: Sequence[Piece]) -> None:
        while pieces:
            try:
                return self._launch(job, pieces, _plan_images)
            except OversizedImageError as error:  # from the plan of all rows, so none has been launched
                rows = _join_rows(pieces)
                valid_rows = rows[job.bundle.reject_oversized(rows, error)]
                selected = (piece.select(np.isin(piece.rows, valid_rows)) for piece in pieces)
                pieces = [piece for piece in selected if len(piece.rows)]

    def _launch_masks(self, job: Job, masks: Masks, decoding: Iterator[Piece]) -> None:
        while pieces := self._gather(decoding):
            by_fill = defaultdict(list)
            for piece in pieces:
                for fill, indices in masks.group_valid(piece.rows, plain.plain_sizes(piece.records)).items():
                    by_fill[fill].append(piece.select(indices))
            for group in by_fill.values():
                self._launch(job, group, _plan_masks)
        masks.report()

    def _gather(self, decoding: Iterator[Piece]) -> list[Piece]:
        pieces, size = [], 0
        while size < PILLOW_GROUP_BYTES and (piece := self._stopwatch.next(decoding, "pillow")):
            pieces.append(piece)
            size += max(len(piece.data), LEAST_PIXELS * len(piece.rows))
        return pieces

    def _launch(self, job: Job, pieces: Sequence[Piece], plan: _Planning) -> None:
        """In halves, for as long as they need too much memory."""
        check_stop()
        if not self._try_launch(job, pieces, plan):
            if len(pieces) == 1:
                pieces = [pieces[0].select(half) for half in _halves(len(pieces[0].rows))]
            for half in _halves(len(pieces)):
                self._launch(job, pieces[half], plan)

    def _try_launch(self, job: Job, pieces: Sequence[Piece], plan: _Planning) -> bool:
        """Start one flight for `pieces`. Return False if they need too much memory for one."""
        rows, work, cache, claim = _join_rows(pieces), Work(self._gpu), self._reader.cache, None
        with ExitStack() as unless_started:
            if cache and cache.accepts_entries and pieces[0].decoder is decode_jpegs:
                claim = cache.claim(job.bundle, *pieces)
            if cache and claim:
                pieces = [claim.files]
                unless_started.callback(cache.release, claim)
            written = plan(work, job, rows, pieces)
            if written is None or (len(rows) > 1 and work.device_bytes > LANE_BYTES * job.bundle.scale):
                return False
            if not self._free_lanes:
                self._land()
            work.start(self._free_lanes[-1])
            unless_started.pop_all()
        self._flying.append(_Flight(job, written, work, self._free_lanes.pop(), claim))
        job.flights += 1
        job.scratch_bytes += work.scratch_bytes
        return True

    def _land(self) -> None:
        """Wait for the oldest flight."""
        job, rows, work, lane, _ = flight = self._flying.popleft()
        self._free_lanes.append(lane)
        job.flights -= 1
        with self._stopwatch("gpu"):
            failed = self._wait(flight)
        job.failed += rows[failed].tolist() if failed else ()
        try:
            job.output.settle(work, lane, np.delete(rows, failed) if failed else rows)
        except Exception as error:
            job.error = job.error or error

    def _wait(self, flight: _Flight) -> list[int]:
        """Returns which of its images the kernels gave up on."""
        failed = irregular(reply := flight.work.finish(flight.lane))
        if flight.job.bundle.recipe.offline:  # which searches whole scans
            flight.job.bundle.has_valid_scan[flight.rows[find_regular_scans(reply)]] = True
        if flight.claim and self._reader.cache:
            self._reader.cache.confirm(flight.claim, failed)
        return failed


def _plan_images(work: Work, job: Job, rows: Ints, pieces: Sequence[Piece]) -> Ints | None:
    (_, data, records, decoder), bundle, grey = pieces[0], job.bundle, job.bundle.mode == "L"
    if decoder:
        stages, records = bundle.plan_windows(rows, records)
    else:
        stages = bundle.plan(rows, _plain_sizes(pieces))
    plans = list(zip(bundle.recipe.tracks, stages, strict=True))
    if len(rows) > 1 and not all(job.output.can_take(track, stage.sizes) for track, stage in plans):
        return None
    if decoder:
        images = decoder(work, data, records, grey)
    elif pixel := bundle.recipe.floats:
        images = plain.upload_floats(work, _buffers(pieces), pixel.channels, pixel.itemsize)
    else:
        images = plain.upload(work, _buffers(pieces), grey)
    for track, stage in plans:
        job.output.write(work, track, rows, stage, images)
    return rows


def _plan_masks(work: Work, job: Job, rows: Ints, pieces: Sequence[Piece]) -> Ints:
    values = [_get_mask_values(piece, index) for piece in pieces for index in range(len(piece.rows))]
    stages = plan_masks(job.bundle, rows, values)
    masks = plain.upload_masks(work, _buffers(pieces), *remap_tables(job.bundle.targets.of(rows)))
    masks = orient_ragged(masks, job.bundle.annotation_orientations[rows], job.bundle.sizes[:, rows])
    for stage, canvas in zip(stages, job.output.masks, strict=True):
        resample(work, stage, masks, canvas.reserve(rows, stage.sizes), MASK_FORMAT)
    return rows[:0]


def _get_mask_values(piece: Piece, index: int) -> NDArray[Any]:
    record = piece.records[index]
    dtype = np.uint8 if record["channels"] == 1 else np.int32
    return np.ndarray((record["height"], record["width"]), dtype, piece.data, record["start"])


def _join_rows(pieces: Sequence[Piece]) -> Ints:
    return np.concatenate([piece.rows for piece in pieces]) if len(pieces) > 1 else pieces[0].rows


def _buffers(pieces: Sequence[Piece]) -> plain.Buffers:
    return [(piece.data, piece.records) for piece in pieces]


def _plain_sizes(pieces: Sequence[Piece]) -> Ints:
    return np.hstack([plain.plain_sizes(piece.records) for piece in pieces])


def _halves(count: int) -> tuple[slice, slice]:
    return slice(count // 2), slice(count // 2, None)
