"""Samples in shards: large files that hold many. Each is indexed once, and then read at random.

A local shard is read where it lies. One that is remote, or compressed as a whole, is read from a copy in the
cache.
"""

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets import native
from warpfeed.datasets.cache import Cache, Hold
from warpfeed.datasets.catalog import Catalog
from warpfeed.datasets.index import Index
from warpfeed.datasets.listing import find_shards
from warpfeed.datasets.shard_targets import check_samples, get_common_classes, join_numeric_targets
from warpfeed.datasets.shelf import Format, Shelf, needs_copy
from warpfeed.datasets.source import (
    EXTENT,
    SPAN,
    Bounds,
    Fetched,
    FloatPixel,
    Ints,
    Sharding,
    Source,
    StoreError,
    StrPath,
    Targets,
    as_pixels,
    to_json,
)
from warpfeed.datasets.store import Store
from warpfeed.datasets.texts import Texts

CACHE_SIZE = 50 * 10**9

# One for each process ID, since a forked child may inherit a locked one.
_revalidation_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


class Options(TypedDict, total=False):
    cache_dir: StrPath | None
    cache_size: int
    storage_options: Mapping[str, Any] | None
    retries: int
    timeout: float


class Archive(Source):
    """
    Args:
        files: A path or URL of a shard or a folder, a glob, a brace range, or a list of those.
        cache_dir: For indexes and copies. None takes `warpfeed` in the user's cache folder.
        cache_size: The bytes that copies may take there.
        storage_options: For fsspec, such as credentials.
        retries: Of a request that fails.
        timeout: The seconds without progress after which a request has failed.
    """

    def __init__(
        self,
        files: StrPath | Iterable[StrPath],
        format: Format,
        *,
        cache_dir: StrPath | None = None,
        cache_size: int = CACHE_SIZE,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = 6,
        timeout: float = 60,
    ) -> None:
        store, self._cache = Store(storage_options or {}, retries, timeout), Cache(cache_dir, cache_size)
        catalog = Catalog(store, format.image, format.target, format.reads_outputs)
        self._files, self.source_directories = find_shards(store, files, format.extensions, catalog)
        self._planes = catalog.get_planes(self._files)
        self.floats = self._planes and FloatPixel.of(self._planes.dtype, self._planes.shape[0])
        self._shelf = Shelf(format, store, self._cache, catalog)
        self._indexes = self._shelf.index_all(self._files)
        self._bounds = Bounds([len(index.names) for index in self._indexes])
        check_samples(self._files, self._indexes, format.target)
        catalog.check_target_types(self._files, self._indexes)
        self.classes = get_common_classes(self._files, self._indexes, format.target)

        self._extents = np.concatenate([index.extents for index in self._indexes])
        self._indexes = [index._replace(extents=np.empty(0, EXTENT)) for index in self._indexes]
        self._numbers = join_numeric_targets(self._indexes)
        self._sizes = np.array([index.size for index in self._indexes])
        shards = list(zip(self._files, self._indexes, strict=True))
        self._copied = np.array([needs_copy(*shard) for shard in shards])
        self._outgrows_cache = self._sizes[self._copied].sum() > self._cache.size
        self._file_times = np.array([file.times for file in self._files]) * ~self._copied
        self._indexed_files = self._files.copy()  # `_files` keeps the first versions, for `stamp`
        self._unverified_shards: set[int] = set()
        self._paths = Texts.of(list(map(self._get_path, range(len(shards)))))

    @property
    def targets(self) -> Targets:
        return self._targets(np.arange(len(self)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Verify local shards on first use, since another node's copies of them have other ctimes."""
        vars(self).update(state, _unverified_shards=set(np.flatnonzero(~state["_copied"]).tolist()))

    def __len__(self) -> int:
        return self._bounds.total

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        """A sample's target, after its image file's bytes or its HWC array."""
        shard, row = self._bounds.find(index)
        if fault := self._indexes[shard].faults.get(row):
            raise OSError(fault)
        while True:  # The shard's times may change again during `_revalidate`.
            times = self._file_times[shard]
            if (image := self._read_image(index, shard)) is not None:
                return image, self._indexes[shard].target(row)
            if not self._copied[shard]:
                self._revalidate(shard)
            if times == self._file_times[shard]:
                raise StoreError(f"Cannot read {self.name(index)} from {self._paths[shard]}.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} images in {len(self._files):,} files>"

    def name(self, index: int) -> str:
        shard, row = self._bounds.find(index)
        return f"{self._files[shard]}#{self._indexes[shard].names[row]}"

    def fetch(self, indices: Ints, threads: int) -> Fetched:
        shards = self._bounds.parts(indices)
        if self._unverified_shards:
            for shard in self._unverified_shards.intersection(np.unique(shards).tolist()):
                self._revalidate(shard)
                self._unverified_shards.discard(shard)
        spans, owners = self._spans(indices, shards), None
        if self._copied.any():
            copied = self._copied_among(shards)
            copies = np.zeros(len(copied), SPAN)
            copies["path"] = self._paths.addresses(copied)
            native.measure(copies, threads)
            needs_hold = copies["length"] == 0
            if self._outgrows_cache:  # a held copy may be evicted before it is read
                needs_hold |= np.array(list(map(self._cache.is_held, self._paths.take(copied))), bool)
            owners = self._redirect(spans, shards, copied[needs_hold])
        return Fetched(spans, self._targets(indices), (self._paths, owners))

    def stamp(self, indices: Ints) -> bytes:
        files = [self._files[shard] for shard in np.unique(self._bounds.parts(indices)).tolist()]
        facts = [(file.size, file.version) for file in files], self._targets(indices)
        return to_json(facts).encode() + self._extents.take(indices).tobytes()

    def compute_identity(self) -> bytes:
        digests = (self._get_index(shard).compute_digest() for shard in range(len(self._files)))
        return hashlib.sha256(b"".join(digests)).digest()

    def sharding(self) -> Sharding | None:
        if not self._copied.any():
            return None
        return Sharding(
            self._bounds.parts(np.arange(len(self))), self._sizes * self._copied, self._cache.size
        )

    def hold(self, indices: Ints) -> object:
        return self._hold(self._copied_among(self._bounds.parts(indices)))

    def _get_index(self, shard: int) -> Index:
        """Return the index of `shard` with its extents, which are stored in one array for all shards."""
        index, start = self._indexes[shard], self._bounds.starts[shard]
        return index._replace(extents=self._extents[start : start + len(index.names)])

    def _get_path(self, shard: int) -> StrPath:
        file = self._files[shard]
        return self._shelf.copy_path(file, self._indexes[shard]) if self._copied[shard] else file.path

    def _read_image(self, index: int, shard: int) -> bytes | NDArray[Any] | None:
        """Return a sample's encoded image or HWC array, or None if the read fails."""
        shards = np.array([shard])
        spans = self._spans(np.array([index]), shards)
        owners = self._redirect(spans, shards, shards[self._copied[shards]], must_open=True)
        length = int(spans["length"][0])
        buffer = np.empty(length + 1, np.uint8)
        native.read(spans, buffer, np.zeros(1, np.int64), 1)
        del owners
        if spans["length"][0] != length:
            return None
        data = buffer[:length]
        return as_pixels(data.view(self._planes.dtype), spans[0]) if self._planes else data.tobytes()

    def _revalidate(self, shard: int) -> None:
        """Accept a local shard's new times, as after touch or chmod, if its contents are unchanged."""
        with _revalidation_locks[os.getpid()]:
            file = self._shelf.revalidate(self._indexed_files[shard], self._get_index(shard))
            self._indexed_files[shard], self._file_times[shard] = file, file.times

    def _spans(self, indices: Ints, shards: Ints) -> NDArray[Any]:
        spans = np.zeros(len(indices), SPAN)
        spans.getfield(EXTENT)[:] = self._extents.take(indices)
        spans["path"], spans["file_size"] = self._paths.addresses(shards), self._sizes[shards]
        spans["file_times"] = self._file_times[shards]
        if self._planes:
            channels, spans["height"], spans["width"] = self._planes.shape
            spans["channels"], spans["planar"] = channels * self._planes.dtype.itemsize, True
        return spans

    def _targets(self, indices: Ints) -> Targets:
        if self._numbers is not None:
            return self._numbers[indices]
        shards = self._bounds.parts(indices)
        rows = indices - self._bounds.starts[shards]
        return [self._indexes[s].target(row) for s, row in zip(shards.tolist(), rows.tolist(), strict=True)]

    def _copied_among(self, shards: Ints) -> Ints:
        return np.unique(shards[self._copied[shards]])

    def _redirect(self, spans: NDArray[Any], shards: Ints, wanted: Ints, must_open: bool = False) -> object:
        """Point the spans in some shards at held copies, waiting for those. Returns what keeps them valid."""
        if not len(wanted):
            return None
        holds = self._hold(wanted, must_open)
        paths, rows = Texts.of([hold.path() for hold in holds]), np.isin(shards, wanted)
        spans["path"][rows] = paths.addresses(wanted.searchsorted(shards[rows]))
        return holds, paths

    def _hold(self, shards: Ints, must_open: bool = False) -> list[Hold]:
        makers = (partial(self._create_copy, shard) for shard in shards.tolist())
        return self._cache.hold(zip(self._paths.take(shards), makers, strict=True), must_open=must_open)

    def _create_copy(self, shard: int) -> AbstractContextManager[Path]:
        return self._shelf.create_copy(self._files[shard], self._get_index(shard))
