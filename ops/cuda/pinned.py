"""Pinned host memory, under a ceiling."""

import threading
import warnings
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

MAX_BYTES = 3 << 30
SLAB_BYTES = 256 << 20
FIRST_SLAB_BYTES = 32 << 20  # pinning is slow, and a small job needs no more

_ALIGNMENT = 4096


def try_pinning(pin: Callable[[int], Bytes], size: int) -> Bytes | None:
    """Return `pin(size)`, or warn and return None if the system refuses, as WSL2 does past its limit."""
    try:
        return pin(size)
    except (MemoryError, OSError, RuntimeError) as error:
        warnings.warn(
            f"warpfeed cannot pin more host memory ({error}). Uploads from pageable memory are slower, and "
            "cache='host' stops growing; cache='device' needs no pinned memory.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


class PinnedMemory:
    """Hands out pieces of a few slabs. A piece is free again once no view of it is left.

    Torch's own cache has no limit, and keeps the peak of each size. Here, what does not fit is ordinary
    memory, which the driver uploads more slowly. So no thread ever waits for another's piece.
    """

    def __init__(self, pin: Callable[[int], Bytes]) -> None:
        self._pin = pin
        self._slabs: list[_Slab] = []
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(len(slab.memory) for slab in self._slabs)

    def take(self, size: int) -> Bytes:
        with self._lock:
            for slab in self._slabs:
                if (piece := slab.take(size)) is not None:
                    return piece
            more = SLAB_BYTES if self._slabs or size > FIRST_SLAB_BYTES else FIRST_SLAB_BYTES
            if size <= more <= MAX_BYTES - self.size:
                memory = try_pinning(self._pin, more)
                self._slabs.append(_Slab(np.empty(more, np.uint8) if memory is None else memory))
                piece = self._slabs[-1].take(size)
                assert piece is not None
                return piece
        return np.empty(size, np.uint8)


class _Slab:
    def __init__(self, memory: Bytes) -> None:
        self.memory = memory.data
        self._pieces: list[tuple[int, int, weakref.ref[Bytes]]] = []  # start and end, in order

    def take(self, size: int) -> Bytes | None:
        """From the first gap that is large enough."""
        self._pieces = [piece for piece in self._pieces if piece[2]() is not None]
        at, number = 0, 0
        for start, end, _ in self._pieces:
            if start - at >= size:
                break
            at, number = end + -end % _ALIGNMENT, number + 1
        if at + size > len(self.memory):
            return None
        # Views refer to the first array above a buffer of another type, so they keep this one alive.
        piece = np.frombuffer(self.memory[at : at + size], np.uint8)
        self._pieces.insert(number, (at, at + size, weakref.ref(piece)))
        return piece
