"""Making a job's shards. The engine, the writes and the waits for the disk all overlap."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import NamedTuple

import numpy as np

from warpfeed.batch import Result
from warpfeed.datasets.prepared import ShardIndex
from warpfeed.datasets.source import Ints, StoreError, Targets
from warpfeed.datasets.texts import Texts
from warpfeed.datasets.threads import ThreadPool
from warpfeed.datasets.urls import redact_urls_in_text
from warpfeed.offline import tars
from warpfeed.offline.destination import Destination
from warpfeed.offline.formats import Format, Part
from warpfeed.offline.sweep import Inputs, Sweep, samples_in
from warpfeed.offline.target_storage import build_target_column

WRITERS = 4
WAITING_BYTES = 256 << 20  # of batches that are not yet written
SYNCING_SHARDS = 4


class Job(NamedTuple):
    """All that a process needs to make any of the shards."""

    inputs: Inputs
    format: Format
    destination: Destination
    runs: list[range]  # each shard's samples
    root: str  # that origins leave out


def write_shards(job: Job, sweep: Sweep, numbers: Sequence[int], advance: Callable[[int], object]) -> None:
    """`sweep` is its format's. After an error, the shards that were complete by then are still kept."""
    writes: deque[tuple[int, Future[None]]] = deque()
    syncs: deque[Future[None]] = deque()
    with (
        ThreadPool(WRITERS, "warpfeed-writer") as writers,
        ThreadPool(SYNCING_SHARDS, "warpfeed-syncer") as syncers,
        sweep.results([job.runs[number] for number in numbers]) as results,
        closing(job.format.prepare(results, sweep)) as batches,
    ):
        for number in numbers:
            shard, remaining_count = _Shard(job, sweep, number), len(job.runs[number])
            while remaining_count:
                result, make_part = next(batches)
                remaining_count -= samples_in(result)
                if write := shard.add(result, make_part, writers):
                    writes.append(write)
                while writes and (writes[0][1].done() or sum(size for size, _ in writes) > WAITING_BYTES):
                    writes.popleft()[1].result()
                advance(samples_in(result))
            syncs.append(syncers.submit(shard.finish))
            while syncs and (syncs[0].done() or len(syncs) > SYNCING_SHARDS):
                syncs.popleft().result()
        for sync in syncs:
            sync.result()


class _Shard:
    def __init__(self, job: Job, sweep: Sweep, number: int) -> None:
        self._job, self._source, self._number = job, sweep.source, number
        self._draft, self._size = job.destination.new_draft(), len(job.format.header(0))
        self._columns: list[Ints] = [np.empty((3, 0), np.int64)]
        self._origins: list[str] = []
        self._targets: list[Targets] = []
        self._skipped: list[tuple[int, str, str]] = []
        self._writes: list[Future[None]] = []

    def add(
        self, result: Result, make_part: Callable[[list[str]], Part], writers: ThreadPool
    ) -> tuple[int, Future[None]] | None:
        """Start writing a batch. Returns its bytes and its end."""
        root = self._job.root
        self._skipped += [
            (index, name.removeprefix(root), redact_urls_in_text(cause))
            for index, name, cause in result.skipped
        ]
        if not len(result.indices):
            return None
        assert result.originals
        origins = [name.removeprefix(root).replace("\0", "") for name in self._source.names(result.indices)]
        part = make_part(origins)
        self._columns.append(np.array([self._size + part.starts, part.lengths, result.indices]))
        self._origins += origins
        self._targets.append(result.originals.targets)
        self._writes.append(writers.submit(self._write, part, self._size))
        self._size += part.size
        return part.size, self._writes[-1]

    def finish(self) -> None:
        for write in self._writes:
            write.result()
        with self._draft.open("r+b") as file:
            file.write(self._job.format.header(len(self._origins)))
            file.seek(self._size)
            size = self._size + file.write(self._job.format.footer())
        starts, lengths, indices = np.hstack(self._columns)
        column = build_target_column(self._targets, self._origins)
        index = ShardIndex(starts, lengths, indices, Texts.of(self._origins), column, size, self._skipped)
        self._job.destination.keep_shard(self._number, self._draft, index)

    def _write(self, part: Part, start: int) -> None:
        with self._draft.open("r+b") as file:
            file.seek(start)
            try:
                for buffer in part.buffers():
                    file.write(buffer.data)
            except tars.Unread as unread:
                raise StoreError(f"{self._source.name(*unread.args)} changed while it was read.") from None
