"""Making batches on a GPU.

Worker threads read ahead, and one planner thread keeps the device busy. The interpreter is the scarce part:
it runs several times slower when threads take turns at the same objects, hence one planner; and planning
costs the same for any number of images, hence bundles of batches.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import repeat
from typing import NamedTuple

import torch

from warpfeed.batch import Request, Result
from warpfeed.bundle import DatasetError
from warpfeed.bundler import Bundler
from warpfeed.datasets.source import Source
from warpfeed.datasets.threads import thread_pool
from warpfeed.flights import Flights, Job
from warpfeed.ops.cuda.gpu import LANES, Gpu
from warpfeed.ops.jpeg.kernels import SOURCE as DECODING
from warpfeed.ops.resample.gpu import SOURCE as RESAMPLING
from warpfeed.output import Overgrown
from warpfeed.prefetch import ahead
from warpfeed.reader import READ_AHEAD, Aids, Read, Reader, open_reader
from warpfeed.recipe import Recipe
from warpfeed.timings import Stopwatch, Timings

_MEMORY_ERRORS = Overgrown, MemoryError, torch.OutOfMemoryError  # that single batches may avoid
_SAMPLE_ERRORS = ValueError, OSError, DatasetError  # a bad file, an op that does not fit it, a failed read


def run_on_gpu(
    gpu: Gpu,
    source: Source,
    recipe: Recipe,
    requests: Iterable[Request],
    bundler: Bundler,
    aids: Aids,
    timings: Timings,
) -> Generator[Result, None, None]:
    with (
        open_reader(gpu, source, recipe, aids) as reader,
        thread_pool("planner", 1, gpu.adopt_thread) as planner,
    ):
        bundles = _Planner(gpu, reader, bundler, timings).results(requests)
        for future in ahead((planner.submit(next, bundles, None) for _ in repeat(None)), 1):
            if (results := future.result()) is None:
                return
            while results:
                result = results.pop(0)
                gpu.hand_over(result.tensors, result.ready)
                yield result


def run_once_on_gpu(gpu: Gpu, source: Source, recipe: Recipe, request: Request, aids: Aids) -> Result:
    """One batch on the caller's thread, which is sooner than threads could start."""
    with (
        gpu.borrow_thread(),
        open_reader(gpu, source, recipe, aids) as reader,
        closing(Flights(gpu, reader, Stopwatch(Timings()))) as flights,
    ):
        [result] = flights.finish(flights.start(reader.read([request])))
    gpu.hand_over(result.tensors, result.ready)
    return result


class _Started(NamedTuple):
    requests: Sequence[Request]
    job: Job | Exception


class _Planner:
    def __init__(self, gpu: Gpu, reader: Reader, bundler: Bundler, timings: Timings) -> None:
        self._gpu, self._reader, self._bundler = gpu, reader, bundler
        self._timings, self._stopwatch = timings, Stopwatch(timings)
        self._flights = Flights(gpu, reader, self._stopwatch)

    def results(self, requests: Iterable[Request]) -> Iterator[list[Result]]:
        reads = ahead(
            ((batches.requests, self._reader.start(*batches)) for batches in self._bundler.group(requests)),
            READ_AHEAD,
        )
        self._gpu.load(DECODING, RESAMPLING)  # while the first read compiles its own code
        started: deque[_Started] = deque()
        with closing(self._flights):
            for bundle, read in reads:
                # Hand over what has landed. With nothing to start, or no lane for it, wait for the oldest.
                while started and not (_is_flying(started[0].job) and read.done() and len(started) < LANES):
                    yield from self._finish(*started.popleft())
                started.append(self._start(bundle, read))
            while started:
                yield from self._finish(*started.popleft())

    def _start(self, requests: Sequence[Request], read: Future[Read]) -> _Started:
        """An error waits for its turn."""
        try:
            with self._stopwatch("reading"):
                parts = read.result()
            job = self._flights.start(parts)
        except Exception as error:
            return _Started(requests, error)
        self._bundler.observe(job)
        return _Started(requests, job)

    def _finish(self, requests: Sequence[Request], job: Job | Exception) -> Iterator[list[Result]]:
        try:
            if isinstance(job, Exception):
                raise job
            results = self._flights.finish(job)
        except Exception as error:
            yield from self._recover(requests, job.output.results if isinstance(job, Job) else [], error)
            return
        self._bundler.observe(job, results)
        with self._stopwatch("consumer"):
            yield results
        self._bundler.pace(job.bundle, self._timings)

    def _recover(
        self, requests: Sequence[Request], completed: list[Result], error: Exception
    ) -> Iterator[list[Result]]:
        """Yield the batches before the one that `error` belongs to, and raise it.

        Only a memory error of several batches is not raised, if they then succeed one at a time.
        """
        remaining = requests[len(completed) :]
        if completed:
            with self._stopwatch("consumer"):
                yield completed
        if isinstance(error, _MEMORY_ERRORS) and len(requests) > 1:
            yield from self._run_separately(remaining)
            return
        if isinstance(error, _SAMPLE_ERRORS) and len(remaining) == len(requests):
            yield from self._run_separately(requests[:-1])  # if none of these fails, it is the last one's
        raise error.original if isinstance(error, DatasetError) else error

    def _run_separately(self, requests: Sequence[Request]) -> Iterator[list[Result]]:
        for request in requests:
            yield from self._finish(*self._start([request], self._reader.start([request])))


def _is_flying(job: Job | Exception) -> bool:
    return isinstance(job, Job) and job.flights > 0
