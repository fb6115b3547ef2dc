"""Making batches without a GPU. Each batch is shared among the threads, a few images to a task."""

import ctypes
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch

from warpfeed.backlog import Backlog
from warpfeed.batch import Request, Result
from warpfeed.bundle import Bundle
from warpfeed.chunk import split
from warpfeed.cpu_tasks import render_rows
from warpfeed.datasets.source import Source
from warpfeed.datasets.threads import thread_pool
from warpfeed.ops.ragged import Ints
from warpfeed.output import Output
from warpfeed.prefetch import ahead, thread_count
from warpfeed.recipe import Recipe
from warpfeed.timings import Stopwatch, Timings

# A task takes files up to TASK_BYTES, each counted as at least FILE_BYTES: some twenty photographs.
TASK_BYTES = 2 << 20
FILE_BYTES = 32 << 10
AHEAD_BYTES = 256 << 20  # of decoded results beyond the awaited batch and the next, at which tasks pause


@dataclass
class _PendingBatch:
    request: Request
    stored_bytes: int = 0


def run_on_cpu(
    source: Source, recipe: Recipe, requests: Iterable[Request], batch_size: int, timings: Timings
) -> Generator[Result, None, None]:
    threads, stopwatch = thread_count(), Stopwatch(timings)
    depth = min(2 + threads * (TASK_BYTES // FILE_BYTES) // batch_size, 2 * threads)  # tasks for every thread
    pending: deque[_PendingBatch] = deque()  # those after the awaited one

    def has_capacity() -> bool:
        return sum(batch.stored_bytes for batch in list(pending)[1:]) <= AHEAD_BYTES

    def submit_batch(request: Request) -> Future[tuple[Output, Iterator[None]]]:
        pending.append(batch := _PendingBatch(request))
        return pool.submit(_start_batch, backlog, source, recipe, batch)

    with thread_pool("worker", threads, _work_alone) as pool:
        backlog: Backlog[Ints, None] = Backlog(pool, threads, has_capacity)
        for started in ahead(map(submit_batch, requests), depth):
            pending.popleft()
            with stopwatch("reading"):
                output, tasks = started.result()
            with stopwatch("pillow"):
                list(tasks)
            [result] = output.finish()
            with stopwatch("consumer"):
                yield result


def _work_alone() -> None:
    """Keep torch from giving this worker a thread for every core. Its own setter would affect all threads."""
    torch.get_num_threads()  # which makes it apply its setting now, and not later
    ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


def _start_batch(
    backlog: Backlog[Ints, None], source: Source, recipe: Recipe, batch: _PendingBatch
) -> tuple[Output, Iterator[None]]:
    """Return the batch's output, and an iterator that waits for each of its tasks."""
    bundle = Bundle(source, recipe, [batch.request], threads=1)
    output, rows = Output(bundle, None), np.arange(len(bundle.indices))

    def run_task(task_rows: Ints) -> tuple[None, list[Ints]]:
        remaining = render_rows(bundle, task_rows, output)
        batch.stored_bytes = output.nbytes
        return None, remaining

    groups = split(bundle.lengths[rows], TASK_BYTES, least=FILE_BYTES)
    return output, backlog.start(run_task, [rows[group] for group in groups])
