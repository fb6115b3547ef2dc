"""Tell an outage of a source's storage from a bad file, so that `on_error="skip"` never skips an outage."""

import errno
import os
import stat
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from warpfeed.datasets.adapters import parts_of
from warpfeed.datasets.items import Dataset
from warpfeed.datasets.source import FILE_ERRORS, Fetched, Ints, Sample, Sharding, Source, StoreError, StrPath
from warpfeed.datasets.urls import redact_url, redact_urls_in_text
from warpfeed.faults import open_image_file

MIN_OUTAGE_SAMPLES = 10  # under one missing or empty directory. Fewer count as wrong paths in a list.

_MAX_READ_BYTES = 1 << 30  # Pillow reads a larger file itself, and only as far as it needs
_PROBE_BATCH_SIZE = 64
_OUTAGE_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EREMOTEIO, errno.ENODEV, errno.ENOLINK, errno.ECOMM),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.EKEYEXPIRED),
)


class OutageGuard(Source):
    """A source whose `sample` raises StoreError for an outage. An engine calls it after each failed read.

    `initial_sizes` has the result of `measure_samples` for all samples, if the job has taken it.
    """

    def __init__(self, source: Source, dataset: Dataset, initial_sizes: Ints | None) -> None:
        self._source, self._initial_sizes, self.floats = source, initial_sizes, source.floats
        roots = (getattr(part, "root", None) for part in parts_of(dataset))
        self._roots = {Path(os.path.realpath(root)) for root in roots if isinstance(root, str | os.PathLike)}
        self.calls_user_code = not all(isinstance(part, Source) for part in parts_of(dataset))
        self._missing_indices: dict[Path, set[int]] = defaultdict(set)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Sample:
        """Return a sample with its file's bytes in place of its path, so that no read follows."""
        image = None
        try:
            image, target = self._source.sample(index)
            return self._read_file(index, image) if isinstance(image, str | os.PathLike) else image, target
        except StoreError:
            raise
        except OSError as error:
            path = image if isinstance(image, str | os.PathLike) else error.filename
            if cause := self._describe_outage(index, error, path):
                raise StoreError(
                    f"Cannot read {self.name(index)}: {redact_urls_in_text(cause)}. This is an outage of the "
                    "source, not a bad file. Restore it and run the same command again, or remove its "
                    "samples from the dataset."
                ) from error
            raise

    def name(self, index: int) -> str:
        return self.names(np.array([index]))[0]

    def names(self, indices: Ints) -> list[str]:
        names = self._source.names(indices)
        return list(map(redact_url, names)) if self.calls_user_code else names

    def fetch(self, indices: Ints, threads: int) -> Fetched:
        return self._source.fetch(indices, threads)

    def stamp(self, indices: Ints) -> bytes:
        return self._source.stamp(indices)

    def sharding(self) -> Sharding | None:
        return self._source.sharding()

    def hold(self, indices: Ints) -> object:
        return self._source.hold(indices)

    def _read_file(self, index: int, path: StrPath) -> StrPath | bytes:
        with open_image_file(path) as file:
            status = os.fstat(file.fileno())
            if self._initial_sizes is not None and status.st_size < self._initial_sizes[index]:
                raise OSError(f"it is cut to {status.st_size:,} bytes")
            return file.read() if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_READ_BYTES else path

    def _describe_outage(self, index: int, error: OSError, path: object) -> str:
        """Return the cause of an outage, or "" if `error` is the fault of the sample's own file."""
        cause = error.strerror or str(error)
        if error.errno in _OUTAGE_ERRNOS or isinstance(error, ConnectionError | TimeoutError):
            return cause
        path = path if isinstance(path, str | os.PathLike) else None
        if path and isinstance(error, PermissionError | IsADirectoryError) and os.path.exists(path):
            return ""
        if self._initial_sizes is not None and self._initial_sizes[index]:
            return f"{cause}, although it was readable when the job began"
        if path and (directory := _find_absent_directory(path)):
            (indices := self._missing_indices[directory]).add(index)
            holds_root = any(root.is_relative_to(directory) for root in self._roots)
            if holds_root or len(indices) >= min(MIN_OUTAGE_SAMPLES, len(self)):
                return f"{cause}, and {directory} is missing or empty, perhaps because it is not mounted"
        return ""


def measure_samples(source: OutageGuard, indices: Ints) -> Ints:
    """Return each sample's bytes, or 0 if it is unreadable. Raise StoreError for an outage."""
    sizes = np.zeros(len(indices), np.int64)
    for start in range(0, len(indices), _PROBE_BATCH_SIZE):
        rows = slice(start, start + _PROBE_BATCH_SIZE)
        sizes[rows] = source.fetch(indices[rows], 1).spans["length"]
    for row in np.flatnonzero(sizes == 0).tolist():
        try:
            image, _ = source.sample(int(indices[row]))
        except StoreError:
            raise
        except FILE_ERRORS:
            continue
        sizes[row] = len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)
    return sizes


def _find_absent_directory(path: StrPath) -> Path | None:
    """Return the outermost directory above `path` that is missing, or empty like an unused mount point."""
    absent_directory = None
    with suppress(ValueError):  # a null byte in the path
        for directory in Path(os.path.realpath(path)).parents:
            with suppress(OSError), os.scandir(directory) as entries:
                if any(entries):
                    break
            absent_directory = directory
    return absent_directory
