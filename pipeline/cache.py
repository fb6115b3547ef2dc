"""A loader's cache of JPEG files, in a form that the kernels decode without a search."""

import threading
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from warpfeed import host
from warpfeed.bundle import Bundle
from warpfeed.chunk import Piece
from warpfeed.datasets.fingerprints import fingerprints
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.jit import jit_without_gil
from warpfeed.ops.jpeg.entries import MAX_ENTRY_BYTES, decode_and_keep, decode_entries, describe_entries
from warpfeed.ops.jpeg.kernels import JPEG
from warpfeed.ops.ragged import Bools, Ints

Place = Literal["host", "device"]

SHARE = 4  # by default, a cache may take one part in so many of its memory
# Memory is taken as it is needed, in slabs that double from the first size to the second.
FIRST_SLAB_BYTES, SLAB_BYTES = 1 << 20, 256 << 20
SPARE_DEVICE_BYTES = 2 << 30

# The host caches without a budget of their own share one.
_default_host_caches: "WeakSet[Cache]" = WeakSet()
_default_host_lock = threading.Lock()


class Claim(NamedTuple):
    """Entries that one flight is to write."""

    files: Piece  # all of the flight's, with an entry's address for each claimed one
    positions: Ints  # of the claimed files in `files`
    indices: Ints  # of their samples


class Cache:
    """Keeps the files that come first, until the budget is spent. Nothing is evicted: in a new order each
    epoch, no file is likelier to be needed than another.

    An entry serves a sample only while its dataset gives the same path or bytes for it.
    It is claimed before its flight, which writes it, and confirmed once that has landed.
    If the flight never starts, the claim is released, and the sample's next claim reuses its memory.
    """

    def __init__(self, gpu: Gpu, place: Place, budget: int | None) -> None:
        self._gpu, self._on_host = gpu, place == "host"
        self._budget = gpu.total_memory // SHARE if budget is None and not self._on_host else budget
        self.size, self.is_full = 0, False
        self._slabs: list[object] = []
        self._free = self._end = 0  # addresses in the latest slab
        self._slots = np.zeros(0, np.int64)  # by sample: its entry's number, negative until confirmed; or 0
        self._entries, self._keys, self._count = np.zeros(1, JPEG), np.zeros(1, np.uint64), 0
        self._released: dict[int, int] = {}  # by sample: the number of an entry that was never written
        self._lock = threading.Lock()
        if self._budget is None:
            with _default_host_lock:
                _default_host_caches.add(self)

    @property
    def accepts_entries(self) -> bool:
        return not self.is_full or bool(self._released)

    def find(self, bundle: Bundle, rows: Ints) -> tuple[Piece, Ints]:
        """Those of the rows that it has, and the others."""
        keys = fingerprints(bundle.spans, rows)
        with self._lock:
            known = self._slots, self._keys, self._entries
            found, entries, others = _find(*known, bundle.indices, rows, keys, bundle.cached)
        return Piece(found, self._on_host, entries, decode_entries), others

    def claim(self, bundle: Bundle, files: Piece) -> Claim | None:
        """Reserve entries for the whole `files` that have none. Follow with `confirm` or `release`."""
        indices, keys = bundle.indices[files.rows], fingerprints(bundle.spans, files.rows)
        entries, positions = describe_entries(files.records), np.unique(indices, return_index=True)[1]
        with self._lock:
            self._slots = _at_least(self._slots, indices.max() + 1)
            is_new = self._slots[indices[positions]] == 0
            positions = positions[is_new & (entries["length"][positions] <= MAX_ENTRY_BYTES)]
            slots = self._allocate_slots(indices[positions], entries["length"][positions].astype(np.int64))
            positions, slots = positions[slots > 0], slots[slots > 0]
            if not len(slots):
                return None
            records = files.records.view(np.uint8).copy().view(JPEG)
            entries["entry"][positions] = records["entry"][positions] = self._entries["entry"][slots]
            self._entries[slots], self._keys[slots] = entries[positions], keys[positions]
            self._slots[indices[positions]] = -slots
        return Claim(files._replace(records=records, decoder=decode_and_keep), positions, indices[positions])

    def confirm(self, claim: Claim, failed: list[int]) -> None:
        """The claim's flight has landed. Files at the positions `failed` stay claimed, without an entry."""
        written = claim.indices[~np.isin(claim.positions, failed)] if failed else claim.indices
        with self._lock:
            self._slots[written] *= -1

    def release(self, claim: Claim) -> None:
        """The claim's flight will never start."""
        with self._lock:
            slots = -self._slots[claim.indices]
            self._released.update(zip(claim.indices.tolist(), slots.tolist(), strict=True))
            self._slots[claim.indices] = 0

    def _allocate_slots(self, indices: Ints, sizes: Ints) -> Ints:
        """Return for each sample the number of an entry with an address for its size, or 0 if none fits."""
        slots = np.zeros(len(indices), np.int64)
        if self._released:
            slots[:] = [self._released.pop(index, 0) for index in indices.tolist()]
            slots[self._entries["length"][slots] < sizes] = 0
        missing = np.flatnonzero(slots == 0)
        addresses = [] if self.is_full else self._place(sizes[missing])
        new_slots = self._count + 1 + np.arange(len(addresses))
        self._count += len(addresses)
        self._entries, self._keys = (_at_least(a, self._count + 1) for a in (self._entries, self._keys))
        slots[missing[: len(addresses)]], self._entries["entry"][new_slots] = new_slots, addresses
        return slots

    def _place(self, sizes: Ints) -> list[int]:
        """Addresses for as many of the first as fit."""
        addresses: list[int] = []
        while len(sizes) and (sizes[0] <= self._end - self._free or self._grow(int(sizes[0]))):
            ends = self._free + sizes.cumsum()
            count = int(ends.searchsorted(self._end, "right"))
            addresses += (ends - sizes)[:count].tolist()
            self._free, sizes = int(ends[count - 1]), sizes[count:]
        return addresses

    def _grow(self, least: int) -> bool:
        size = min(max(min(self.size, SLAB_BYTES), FIRST_SLAB_BYTES, least), self._get_remaining_bytes())
        # Short of free memory, torch would hand over what the model has freed between two of its steps.
        has_room = self._on_host or self._gpu.free_memory() >= size + SPARE_DEVICE_BYTES
        slab = self._gpu.reserve(size, self._on_host) if size >= least and has_room else None
        if slab:
            self._free, owner = slab
            self._end, self.size = self._free + size, self.size + size
            self._slabs.append(owner)
        self.is_full = not slab
        return not self.is_full

    def _get_remaining_bytes(self) -> int:
        """The host's default is evaluated late, since the process group may be created after the loader."""
        if self._budget is not None:
            return self._budget - self.size
        with _default_host_lock:
            return host.get_memory_share() // SHARE - sum(cache.size for cache in _default_host_caches)


def _at_least(array: NDArray[Any], length: int) -> NDArray[Any]:
    """With zeros after it, if it is shorter."""
    if len(array) >= length:
        return array
    longer = np.zeros(max(length, 2 * len(array)), array.dtype)
    longer.view(np.uint8)[: array.nbytes] = array.view(np.uint8)
    return longer


@jit_without_gil
def _find(
    slots: Ints, known: Any, entries: Any, indices: Ints, rows: Ints, keys: Any, is_found: Bools
) -> tuple[Ints, Any, Ints]:
    """In several short loops, so that the processor waits for many places in memory at once."""
    own = np.zeros(len(rows), np.int64)
    for i, row in enumerate(rows):
        own[i] = max(slots[indices[row]], 0) if indices[row] < len(slots) else 0
    for i, row in enumerate(rows):
        is_found[row] = own[i] > 0 and known[own[i]] == keys[i]
    found, others, chosen = np.empty_like(rows), np.empty_like(rows), np.empty(len(rows), entries.dtype)
    count = size = 0
    for i, row in enumerate(rows):
        if is_found[row]:
            found[count], chosen[count] = row, entries[own[i]]
            count += 1
        else:
            others[i - count] = row
    for entry in chosen[:count]:
        entry.file, size = size, size + entry.length
    return found[:count], chosen[:count], others[: len(rows) - count]
