"""A chain of kernel launches, with their memory and their uploads."""

import math
from collections.abc import Sequence
from typing import Any, NewType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warpfeed.ops.cuda import driver
from warpfeed.ops.cuda.driver import (
    ADDRESS_TAG,
    BUFFER_SHIFT,
    BUFFER_TAG,
    COPY,
    HOST_COPY,
    LAUNCH,
    ZERO,
    Ints,
    Step,
)
from warpfeed.ops.cuda.gpu import Gpu, Lane
from warpfeed.ops.cuda.source import Kernel

# A buffer's number and an offset into it. Buffers get their addresses when the work starts.
Pointer = NewType("Pointer", int)

NULL = Pointer(ADDRESS_TAG)
_STAGING = BUFFER_TAG  # pinned: all small arrays, then the reply
_SHARED = BUFFER_TAG + (1 << BUFFER_SHIFT)  # the small arrays on the device
_FIRST_SCRATCH = BUFFER_TAG + (2 << BUFFER_SHIFT)

_ALIGNMENT = 256
_SHARED_ALIGNMENT = 16


class Work:
    """Collects launches, then runs them in order on a lane.

    Copies to a device queue behind each other, whatever their stream. One that stood between two kernels
    would wait for other batches' files, so everything is uploaded before the first launch.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._spans: list[tuple[int, int]] = []  # offset and size of each scratch buffer
        self._free = 0  # where the next one goes
        self.scratch_bytes = 0
        self._shared_bytes = 0
        self._held: list[object] = []
        self._stagings: list[Step] = []
        self._uploads: list[Step] = []
        self._steps: list[Step] = []
        self._arguments: list[int] = []
        self._reply, self._reply_size = NULL, 0
        self._addresses: list[int] = []  # of the buffers, once it has started

    @property
    def device_bytes(self) -> int:
        return self.scratch_bytes + self._shared_bytes

    def scratch(self, size: int) -> Pointer:
        self._spans.append((self._free, size))
        self._free += size + -size % _ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, self._free)
        return Pointer(_FIRST_SCRATCH + ((len(self._spans) - 1) << BUFFER_SHIFT))

    def recycle(self, first: Pointer) -> None:
        """Later launches use neither `first` nor scratch made since, so later scratch may overlap them."""
        self._free, _ = self._spans[(first - _FIRST_SCRATCH) >> BUFFER_SHIFT]

    def zeros(self, size: int) -> Pointer:
        pointer = self.scratch(size)
        self._steps.append((ZERO, pointer, 0, size, 0, 0))
        return pointer

    def reply(self, size: int) -> Pointer:
        """Zeros, for the kernels to write what `finish` returns."""
        self._reply, self._reply_size = self.zeros(size), size
        return self._reply

    def upload(self, *pinned: NDArray[np.uint8]) -> Pointer:
        """Scratch that holds these bytes, end to end, when the first kernel runs. Never after a `recycle`."""
        pointer, offset = self.scratch(sum(map(len, pinned))), 0
        for part in pinned:
            self._uploads.append((COPY, pointer + offset, self._keep(part), len(part), 0, 0))
            offset += len(part)
        return pointer

    def share(self, array: NDArray[Any]) -> Pointer:
        """A small array on the device, as it is when the work starts."""
        offset, size = self._shared_bytes, array.nbytes
        self._stagings.append((HOST_COPY, _STAGING + offset, self._keep(array), size, 0, 0))
        self._shared_bytes += size + -size % _SHARED_ALIGNMENT
        return Pointer(_SHARED + offset)

    def share_each(self, *arrays: NDArray[Any]) -> list[Pointer]:
        return list(map(self.share, arrays))

    def hold(self, owner: object) -> None:
        """Keep the owner of some memory until the work has run."""
        self._held.append(owner)

    def launch(self, kernel: Kernel, grid: tuple[int, int], *arguments: int) -> None:
        """Add a launch. The driver checks no argument, so this does."""
        if [argument >= NULL for argument in arguments] != kernel.takes_pointer:
            raise TypeError(f"{kernel.name} takes ({kernel.parameters}).")
        self._steps.append((LAUNCH, self.gpu.function(kernel), len(self._arguments), kernel.threads, *grid))
        self._arguments += arguments

    def start(self, lane: Lane) -> None:
        """Upload and launch. The lane, and this object, must be kept until `finish` has returned."""
        size = self._shared_bytes
        staging = lane.staging_address(size + self._reply_size)
        buffers = self.gpu.allocate(lane, [(self.scratch_bytes, size), *self._spans])
        self._addresses = [staging, *buffers]
        upload = COPY, _SHARED, _STAGING, size, 0, 0
        download = COPY, _STAGING + size, self._reply, self._reply_size, 0, 0
        self._queue(lane, [*self._stagings, upload, *self._uploads, *self._steps, download], self._arguments)

    def finish(self, lane: Lane) -> NDArray[np.uint8]:
        """Wait for the kernels. Their reply lasts until the lane's next work."""
        self.gpu.check(driver.wait(lane.event))
        return lane.staging[self._shared_bytes :][: self._reply_size]

    def download(self, lane: Lane, pointers: Ints | int, sizes: Ints | int) -> NDArray[np.uint8]:
        """After `finish`: pieces of scratch, end to end on the host."""
        ends = np.cumsum(sizes)
        data = self.gpu.pinned(int(ends[-1]))
        steps = np.column_stack(
            np.broadcast_arrays(COPY, data.ctypes.data + ends - sizes, pointers, sizes, 0, 0)
        )
        self._queue(lane, steps, ())
        self.gpu.check(driver.wait(lane.event))
        return data

    def download_table(self, lane: Lane, pointer: Pointer, shape: tuple[int, ...]) -> NDArray[np.int64]:
        return self.download(lane, pointer, 8 * math.prod(shape)).view(np.int64).reshape(shape)

    def _queue(self, lane: Lane, steps: ArrayLike, arguments: Sequence[int]) -> None:
        self.gpu.check(
            driver.start(lane.stream, lane.event, self.gpu.pool, self._addresses, steps, arguments)
        )

    def _keep(self, array: NDArray[Any]) -> int:
        self.hold(array := np.ascontiguousarray(array))
        return array.ctypes.data
