"""Running a chain of copies and launches through the CUDA driver, in one call without the GIL.

Made one by one through torch and CuPy, each would give up the GIL and wait to win it back. Among busy
threads that costs more than the kernels do, and it slows the training loop that shares the interpreter.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import ArrayLike, NDArray

from warpfeed.ops.jit import jit_helper, jit_without_gil

Ints = NDArray[np.int64]

# A step is its kind and five numbers.
Step = tuple[int, int, int, int, int, int]
HOST_COPY = 0  # destination, source, size; done at once
COPY = 1  # destination, source, size; between pinned and device memory
ZERO = 2  # destination, 0, size
LAUNCH = 3  # function, the index of its first argument, threads, and the grid's two sizes

# A value below ADDRESS_TAG is a plain number, and ADDRESS_TAG + address is a pointer to that address.
# BUFFER_TAG + (index << BUFFER_SHIFT) + offset is a pointer into the buffer `addresses[index]`.
ADDRESS_TAG = 1 << 56
BUFFER_TAG = 1 << 62
BUFFER_SHIFT = 40


def _declare(name: str, parameters: int) -> Any:
    """A function of a loaded library. Each parameter is an integer or a pointer."""
    return types.ExternalFunction(name, types.intc(*[types.int64] * parameters))


_get_context = _declare("cuStreamGetCtx", 2)
_set_context = _declare("cuCtxSetCurrent", 1)
_push_context = _declare("cuCtxPushCurrent_v2", 1)
_pop_context = _declare("cuCtxPopCurrent_v2", 1)
_host_copy = _declare("memmove", 3)
_copy = _declare("cuMemcpyAsync", 4)
_set = _declare("cuMemsetD8Async", 4)
_launch = _declare("cuLaunchKernel", 11)
_record = _declare("cuEventRecord", 2)
_follow = _declare("cuStreamWaitEvent", 3)
_wait = _declare("cuEventSynchronize", 1)


def start(
    stream: int,
    event: int,
    after: int,
    addresses: Sequence[int],
    steps: ArrayLike,
    arguments: Sequence[int],
) -> int:
    """Queue `steps` on `stream`, behind the stream `after`, then `event`. Returns the first error, or 0."""
    # Made here: Numba frees its own arrays at their last mention, while the driver may hold an address.
    values, pointers = np.array(arguments, np.int64), np.empty(len(arguments) + 1, np.int64)
    return _start(stream, event, after, np.array(addresses), np.array(steps), values, pointers)


def launch(
    function: int, pool: int, stream: int, blocks: int, threads: int, values: bytes, offsets: Ints
) -> int:
    """Queue one kernel on `stream`, in the context of the stream `pool`, and leave the thread's as it was."""
    return _launch_one(
        function, pool, stream, blocks, threads, values, offsets, np.empty(len(offsets), np.int64)
    )


@jit_without_gil
def _launch_one(
    function: int,
    pool: int,
    stream: int,
    blocks: int,
    threads: int,
    values: bytes,
    offsets: Ints,
    pointers: Ints,
) -> int:
    error: int = _get_context(pool, pointers.ctypes.data) or _push_context(pointers[0])
    if not error:
        for i, offset in enumerate(offsets):
            pointers[i] = np.frombuffer(values, np.uint8)[offset:].ctypes.data
        error = _launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers.ctypes.data, 0)
        _pop_context(pointers.ctypes.data)
    return error


@jit_without_gil
def wait(event: int) -> int:
    error: int = _wait(event)
    return error


@jit_without_gil
def _start(
    stream: int, event: int, after: int, addresses: Ints, steps: Ints, values: Ints, pointers: Ints
) -> int:
    error: int = _get_context(stream, pointers.ctypes.data) or _set_context(pointers[0])
    error = error or _record(event, after) or _follow(stream, event, 0)
    for i in range(len(values)):
        values[i] = _resolve(values[i], addresses)  # an int parameter takes the low bytes
        pointers[i] = values[i:].ctypes.data
    for step in steps:
        kind, to, source, size = step[0], _resolve(step[1], addresses), _resolve(step[2], addresses), step[3]
        if error or not size:
            continue
        if kind == HOST_COPY:
            _host_copy(to, source, size)
        elif kind == COPY:
            error = _copy(to, source, size, stream)
        elif kind == ZERO:
            error = _set(to, 0, size, stream)
        else:
            error = _launch(to, step[4], step[5], 1, size, 1, 1, 0, stream, pointers[source:].ctypes.data, 0)
    last_error: int = _record(event, stream)
    if error:
        _wait(event)  # the caller will free the memory of what was queued
    return error or last_error


@jit_helper
def _resolve(value: int, addresses: Ints) -> int:
    if value < BUFFER_TAG:
        return value if value < ADDRESS_TAG else value - ADDRESS_TAG
    index, offset = divmod(value - BUFFER_TAG, 1 << BUFFER_SHIFT)
    return int(addresses[index] + offset)
