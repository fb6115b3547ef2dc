"""Making shards readable: an index of each, and a copy in the cache of those that need one."""

import hashlib
import logging
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from warpfeed.datasets.cache import COPIES_AT_ONCE, Cache
from warpfeed.datasets.catalog import Catalog
from warpfeed.datasets.checksums import (
    compute_full_checksum,
    compute_sampled_checksum,
    hash_blocks,
    read_ends,
)
from warpfeed.datasets.index import VERSION, Index
from warpfeed.datasets.source import StoreError, StrPath
from warpfeed.datasets.store import (
    File,
    Store,
    convert_to_store_error,
    create_changed_error,
)
from warpfeed.datasets.threads import thread_pool

_SLOW_INDEX_BYTES = 5 * 10**9  # worth telling the user, who would wonder at the wait


class MissingTargetError(ValueError):
    """No sample has the member or the column that `target` names."""


class Format(ABC):
    """Of a shard. `image` and `target` say which parts of a sample those are."""

    extensions: ClassVar[tuple[str, ...]]
    reads_outputs: ClassVar[bool] = False  # whether `preprocess` writes this format

    def __init__(self, image: str | None, target: str | None) -> None:
        for parameter, value in ("image", image), ("target", target):
            if not isinstance(value, str | None):
                raise TypeError(
                    f"{parameter} must be one name as a str, or None, not the {type(value).__name__} "
                    f"{value!r}. A sample has one image and one target."
                )
        self.image, self.target = image, target

    @abstractmethod
    def scan(self, path: StrPath) -> Index:
        """Read a shard through. Raises ValueError with what is wrong."""

    @abstractmethod
    def unpack(self, path: StrPath, copy: Path) -> None:
        """Write the file that the index is of, if that is not the shard itself."""


def needs_copy(file: File, index: Index) -> bool:
    """Return whether the shard `file` is read from a copy in the cache, and not in place."""
    return index.unpacks or not file.is_local


class Shelf:
    def __init__(self, format: Format, store: Store, cache: Cache, catalog: Catalog) -> None:
        self._format, self._store, self._cache, self._catalog = format, store, cache, catalog

    def _key(self, file: File, *more: object) -> str:
        facts = VERSION, type(self._format).__name__, self._format.image, file.url, file.size, file.version
        return hashlib.sha256(ascii((*facts, *more)).encode()).hexdigest()[:40]

    def copy_path(self, file: File, index: Index) -> Path:
        return self._cache.copy(self._key(file, index.checksum))

    def _index_path(self, file: File) -> Path:
        return self._cache.index(self._key(file, file.times, self._format.target))

    def index_all(self, files: Sequence[File]) -> list[Index]:
        new = [
            file for file in files if not (file in self._catalog or os.path.exists(self._index_path(file)))
        ]
        is_cached = not new or self._prepare_cache(new)
        if (size := sum(file.size for file in new)) > _SLOW_INDEX_BYTES:
            frequency = "once" if is_cached else "on every start, since cache_dir is not writable"
            logging.getLogger("warpfeed").warning(f"Indexing {size / 1e9:,.0f} GB of shards, {frequency}.")
        class_lists: dict[tuple[str, ...], list[str]] = {}

        def load_index(file: File) -> Index:
            index = self._index(file, is_cached)
            return index._replace(classes=class_lists.setdefault(tuple(index.classes), index.classes))

        largest = max((file.size for file in new if not file.is_local), default=0)
        # Ranks that start together begin with different shards, and so share the work.
        order = random.Random(os.urandom(8)).sample(range(len(files)), len(files))
        with thread_pool("indexer", max(min(COPIES_AT_ONCE, self._cache.size // (largest + 1)), 1)) as pool:
            futures = {shard: pool.submit(load_index, files[shard]) for shard in order}
            found = {shard: future.result() for shard, future in futures.items()}
        return [found[shard] for shard in range(len(order))]

    def revalidate(self, file: File, index: Index) -> File:
        """Describe a local shard again. Raise StoreError unless `index` still describes its contents."""
        with convert_to_store_error():
            current = self._store.describe(file)
            if current == file:
                return file
            with suppress(ValueError):
                if current.size == file.size:
                    if file in self._catalog:
                        fresh = self._catalog.load_index(current, verifies_all_rows=True)
                    else:
                        fresh = self._scan(current, current.path)
                    if (fresh.checksum, fresh.compute_digest()) == (index.checksum, index.compute_digest()):
                        return current
        raise create_changed_error(file)

    def _prepare_cache(self, files: Sequence[File]) -> bool:
        """Return whether the cache is writable. Local `files` can be indexed without the default one."""
        try:
            self._cache.create_directory()
        except StoreError:
            if self._cache.is_default and all(file.is_local for file in files):
                return False
            raise
        return True

    def _index(self, file: File, is_cached: bool) -> Index:
        if file in self._catalog:
            return self._catalog.load_index(file)
        if index := self._load_cached_index(file):
            return index
        if not is_cached:
            return self._scan(file, file.path)
        path = self._index_path(file)
        with self._cache.lock(path.name):
            if not (index := self._load_cached_index(file)):
                with self._original(file) as original:
                    index = self._scan(file, original)
                    if not file.is_local:  # it will be wanted soon
                        with self._readable(file, original, index) as copy:
                            self._cache.keep(copy, self.copy_path(file, index))
                with self._cache.unfinished() as unfinished:
                    index.save(unfinished)
                    self._cache.keep(unfinished, path)
        return index

    def _load_cached_index(self, file: File) -> Index | None:
        """Load the index of `file`, unless a sample of its contents shows that the shard was replaced."""
        if not (index := Index.load(self._index_path(file))):
            return None
        if not needs_copy(file, index):
            return index if index.checksum == compute_sampled_checksum(file.path) else None
        checksums = hash_blocks(self._store.read_ends(file)) if index.end_checksums else []
        return index if checksums == list(index.end_checksums[: len(checksums)]) else None

    def _scan(self, file: File, path: StrPath) -> Index:
        try:
            if not os.path.isfile(path):
                raise ValueError("it is a directory, a pipe or a device, and not a regular file")
            index = self._format.scan(path)
        except ValueError as error:
            error_type = MissingTargetError if isinstance(error, MissingTargetError) else ValueError
            raise error_type(f"Cannot index {file}: {error}") from error
        compute_checksum = compute_full_checksum if needs_copy(file, index) else compute_sampled_checksum
        end_checksums = () if file.version else hash_blocks(read_ends(path))
        return index._replace(checksum=compute_checksum(path), end_checksums=end_checksums)

    @contextmanager
    def create_copy(self, file: File, index: Index) -> Iterator[Path]:
        """Yield a verified, uncompressed copy of `file`, for the cache to keep."""
        with self._original(file) as original:
            with convert_to_store_error():
                status = original.stat()
                self._verify_original(file, original, index)
            with self._readable(file, original, index) as copy:
                if original.stat().st_ctime_ns != status.st_ctime_ns:  # while it was unpacked
                    self._verify_original(file, original, index)
                yield copy

    def _verify_original(self, file: File, original: Path, index: Index) -> None:
        if file in self._catalog:
            self._catalog.verify_shard(file, original, index)
        elif compute_full_checksum(original) != index.checksum:
            self._index_path(file).unlink(missing_ok=True)  # the replacement may have the same key
            raise create_changed_error(file)

    @contextmanager
    def _original(self, file: File) -> Iterator[Path]:
        if file.is_local:
            yield Path(file.path)
        else:
            with self._room(file, file.size) as download:
                self._store.download(file, download)
                yield download

    @contextmanager
    def _readable(self, file: File, original: Path, index: Index) -> Iterator[Path]:
        if index.unpacks:
            with self._room(file, index.size) as copy:
                self._format.unpack(original, copy)
                yield copy
        else:
            yield original

    def _room(self, file: File, size: int) -> AbstractContextManager[Path]:
        if size > self._cache.size:
            raise StoreError(f"{file} takes {size:,} bytes, but cache_size is {self._cache.size:,}.")
        return self._cache.unfinished(size)
