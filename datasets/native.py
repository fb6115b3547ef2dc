"""Measuring and reading many spans on threads that Python never sees, so that none needs the GIL."""

import os
from typing import Any

import numba
import numpy as np
from numba import types
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from warpfeed.datasets import libc, snappy
from warpfeed.datasets.source import SPAN, Bytes, Ints
from warpfeed.ops.jit import compile_callback, jit_helper, jit_without_gil

_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # a named pipe must not hang the loader
_END = os.SEEK_END

_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_STATX_MASK = 0x2C0  # STATX_SIZE | STATX_MTIME | STATX_CTIME
_STATX_WORDS, _SIZE, _CTIME, _MTIME = 32, 5, 12, 14  # Linux's struct statx, in 64-bit words
_EMPTY_STRING = np.zeros(1, np.uint8)

# A thread gets the address of a job that says how many, from there on, are its share.
_JOB = np.dtype([*SPAN.descr, ("row", "i8"), ("destination", "i8"), ("share", "i8")])

# A further thread starts for so many bytes. Opening a file counts too, since storage may be slow to answer.
_BYTES_PER_THREAD = 2 << 20
_BYTES_PER_OPEN = 32 << 10

_NICENESS = 10  # on Linux, of one thread: copying must not push aside a thread that holds the GIL
_STACK_BYTES = 1 << 20  # small enough for libc to keep them all for the next call

_NOWHERE = np.empty(0, np.uint8)
_NO_OFFSETS = np.empty(0, np.int64)
_compiled: list[Any] = []


def measure(spans: NDArray[Any], threads: int) -> None:
    """Give each span with a path and no length its file's size, if it opens."""
    _run(spans, _NOWHERE, _NO_OFFSETS, threads, _thread_function())


def read(spans: NDArray[Any], buffer: Bytes, offsets: Ints, threads: int) -> None:
    """Read each span to its offset, which needs room for one byte more than its length.

    One that cannot be read, or whose file has another size or other `file_times` by now, gets the length 0.
    """
    _run(spans, buffer, offsets, threads, _thread_function())


@jit_without_gil
def sizes_and_times(paths: Ints) -> Ints:
    """For each address of a path: the bytes, and the nanoseconds of the last change. Zeros for no file."""
    facts, status = np.zeros((len(paths), 2), np.int64), np.zeros(_STATX_WORDS, np.int64)
    for row, path in enumerate(paths):
        if _read_status(_AT_FDCWD, path, 0, status):
            facts[row] = status[_SIZE], _get_nanoseconds(status, _MTIME)
    return facts


@jit_helper
def _read_status(directory: int, path: Any, flags: int, status: Ints) -> bool:
    """Fill `status` with `statx`, and return whether that succeeded."""
    while libc.statx(directory, path, flags, _STATX_MASK, status.ctypes.data) != 0:
        if not libc.was_interrupted():
            return False
    return True


@jit_helper
def _get_nanoseconds(status: Ints, index: int) -> Any:
    return status[index] * 10**9 + (status[index + 1] & 0xFFFFFFFF)


@jit_without_gil
def _run(spans: Any, buffer: Bytes, offsets: Ints, threads: int, function: int) -> None:
    jobs: Any = np.empty(len(spans), _JOB)
    count = cost = 0
    for row in range(len(spans)):
        span, job = spans[row], jobs[count]
        if span.length != 0 if len(buffer) else span.length == 0 and span.path != 0:
            libc.bcopy(spans[row:].ctypes.data, jobs[count:].ctypes.data, spans.itemsize)
            job.row, job.destination = row, np.int64(buffer.ctypes.data) + offsets[row] if len(buffer) else 0
            count += 1
            cost += span.length + (_BYTES_PER_OPEN if span.path else 0)

    threads = min(threads, count, max(cost // _BYTES_PER_THREAD, 1))
    handles, attributes = np.empty(threads, np.int64), np.empty(16, np.int64)
    libc.pthread_attr_init(attributes.ctypes.data)
    libc.pthread_attr_setstacksize(attributes.ctypes.data, _STACK_BYTES)
    for thread in range(threads):
        share = jobs[thread * count // threads : (thread + 1) * count // threads]
        share[0].share = len(share)
        slot, last = handles[thread:].ctypes.data, thread == threads - 1
        if last or libc.pthread_create(slot, attributes.ctypes.data, function, share.ctypes.data) != 0:
            handles[thread] = 0
            _do_share(share)
    for handle in handles:
        if handle:
            libc.pthread_join(handle, 0)
    for job in jobs[:count]:
        spans[job.row].length = job.length


@jit_helper
def _do_share(jobs: Any) -> None:
    room = 0
    for job in jobs:
        room = max(room, job.packed + (job.skip + job.length if job.skip else 0))
    scratch, status = np.empty(room, np.uint8), np.empty(_STATX_WORDS, np.int64)
    for job in jobs:
        if not job.path:
            libc.bcopy(job.start, job.destination, job.length)
            continue
        file = _open_file(job.path)
        if file >= 0 and not job.destination:
            job.length = max(libc.lseek(file, 0, _END), 0)
        elif file < 0 or not (_read(file, job, scratch) and _is_unchanged(file, job, status)):
            job.length = 0
        if file >= 0:
            libc.close(file)


@jit_helper
def _read(file: int, job: Any, scratch: Bytes) -> Any:
    if not job.file_size:
        return _read_exactly(file, job.destination, 0, job.length, job.length + 1)
    if not job.packed:
        return _read_exactly(file, job.destination, job.start, job.length, job.length)
    is_complete = _read_exactly(file, np.int64(scratch.ctypes.data), job.start, job.packed, job.packed)
    return is_complete and snappy.unpack(scratch, job)


@jit_helper
def _is_unchanged(file: int, job: Any, status: Ints) -> Any:
    """Compare a shard with its index. Called after the read, this also detects an overwrite during it."""
    if not job.file_size:
        return True
    if not _read_status(file, np.int64(_EMPTY_STRING.ctypes.data), _AT_EMPTY_PATH, status):
        return libc.lseek(file, 0, _END) == job.file_size  # old kernels and seccomp profiles lack statx
    file_times = _get_nanoseconds(status, _CTIME) + _get_nanoseconds(status, _MTIME)
    return status[_SIZE] == job.file_size and job.file_times in (0, file_times)


@jit_helper
def _open_file(path: int) -> Any:
    while True:
        file = libc.open(path, _FLAGS)
        if file >= 0 or not libc.was_interrupted():
            return file


@jit_helper
def _read_exactly(file: int, destination: Any, offset: int, length: int, capacity: int) -> Any:
    """Read `length` bytes at `offset`, across the short reads of network and FUSE file systems.

    A `capacity` above `length` detects a file that has grown, without a further system call.
    """
    byte_count = 0
    while byte_count < length:
        result = libc.pread(file, destination + byte_count, capacity - byte_count, offset + byte_count)
        if result > 0:
            byte_count += result
        elif result == 0 or not libc.was_interrupted():
            break
    return byte_count == length


def _thread_main(first_job: Any) -> int:
    libc.nice(_NICENESS)
    _do_share(carray(first_job, carray(first_job, 1)[0].share))
    return 0


def _thread_function() -> int:
    """Compiled on first use, where the decorator would do it on import."""
    if not _compiled:
        signature = types.int64(types.CPointer(numba.from_dtype(_JOB)))
        _compiled.append(compile_callback(_thread_main, signature))
    return int(_compiled[0].address)
