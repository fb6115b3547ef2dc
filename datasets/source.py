"""What a loader asks of a dataset. It asks once for many samples, so that Python does no work per image."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
StrPath = str | os.PathLike[str]
Targets = NDArray[Any] | list[Any]
Sample = tuple[StrPath | bytes | Bytes, Any]  # a file's path, a file's bytes or HWC pixels; and the target

NO_LABEL = -1

# What Pillow raises for a bad file. Anything else from a dataset is taken for a fault in its code.
FILE_ERRORS = (OSError, SyntaxError, Image.DecompressionBombError)

# Where some bytes lie in a file. `packed` is 0 unless they are compressed; snappy.py explains the last three.
EXTENT = np.dtype([("start", "i8"), ("length", "i8"), ("packed", "i4"), ("skip", "i4"), ("literal", "i4")])

# Where an image is. A length of 0 says that only `Source.sample` can give it, or tell what is wrong.
SPAN = np.dtype(
    [
        *EXTENT.descr,
        ("channels", "i2"),  # the bytes of a plain pixel; 0 for an image file's bytes
        ("planar", "i1"),  # whether the pixels are CHW, and not HWC
        ("has_alpha", "i1"),  # whether the fourth channel is declared to be alpha
        ("height", "i4"),
        ("width", "i4"),
        ("path", "i8"),  # the address of a C string, or 0 if `start` is an address in memory
        ("file_size", "i8"),  # when the file was indexed; 0 if the image is the whole file
        ("file_times", "i8"),  # st_ctime_ns + st_mtime_ns when the file was indexed; 0 if unchecked
    ]
)


class FloatPixel(NamedTuple):
    """Of a source whose images are float arrays, which are taken as they are."""

    channels: int
    itemsize: int  # of float16 or float32

    @classmethod
    def of(cls, dtype: np.dtype[Any], channels: int) -> Self | None:
        return cls(channels, dtype.itemsize) if dtype.kind == "f" else None


def as_pixels(values: NDArray[Any], span: Any) -> NDArray[Any]:
    """An HWC view of a span's values."""
    size = span["height"], span["width"]
    return values.reshape(-1, *size).transpose(1, 2, 0) if span["planar"] else values.reshape(*size, -1)


def join_targets(parts: Sequence[Targets]) -> Targets:
    """Concatenate `parts`: into an array if all have one dtype and row shape, else into a list."""
    layouts = {(part.dtype, part.shape[1:]) if isinstance(part, np.ndarray) else None for part in parts}
    if len(layouts) == 1 and None not in layouts:
        return np.concatenate(parts)
    return [target for part in parts for target in part]


def to_json(target: Any) -> str:
    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"A target that is stored must be numbers, text or JSON, not {value!r:.80}.")
        return value.tolist()

    return json.dumps(target, default=plain)


class StoreError(OSError):
    """A shard cannot be had, or has changed. No single image is to blame, so this is never skipped."""


class Fetched(NamedTuple):
    spans: NDArray[Any]
    targets: Targets  # the caller's to change
    owners: object  # of all that the spans point to


class Sharding(NamedTuple):
    """Of samples that are read from copies in a cache."""

    shards: Ints  # each sample's
    sizes: Ints  # each shard's bytes in the cache
    budget: int


class Bounds:
    """Samples that are numbered across parts of these lengths."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._ends = np.cumsum(lengths, dtype=np.int64)
        self.starts, self.total = self._ends - lengths, sum(lengths)

    def parts(self, indices: Ints) -> Ints:
        return self._ends.searchsorted(indices, "right")

    def find(self, index: int) -> tuple[int, int]:
        """A sample's part, and its index there."""
        index = range(self.total)[index]
        part = int(self._ends.searchsorted(index, "right"))
        return part, index - int(self.starts[part])


class Source(ABC):
    """Several threads use a source at once."""

    floats: FloatPixel | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """Where a sample came from."""

    @abstractmethod
    def fetch(self, indices: Ints, threads: int) -> Fetched:
        """Find samples. This keeps quiet about bad ones."""

    def sample(self, index: int) -> Sample:
        """The slow way, for a sample that its span did not deliver. This raises what is wrong with it."""
        return self[index]

    def names(self, indices: Ints) -> list[str]:
        return list(map(self.name, indices.tolist()))

    def stamp(self, indices: Ints) -> bytes:
        """Bytes that change with these samples. A file counts by its size and its time."""
        digest = hashlib.sha256()
        for index in indices.tolist():
            with suppress(*FILE_ERRORS):
                image, target = self.sample(index)
                digest.update(to_json([index, target, getattr(image, "shape", ())]).encode())
                if isinstance(image, str | os.PathLike):
                    status = os.stat(image)
                    image = b"%d %d" % (status.st_size, status.st_mtime_ns)
                digest.update(image if isinstance(image, bytes) else image.tobytes())
        return digest.digest()

    def compute_identity(self) -> bytes:
        """Return a hash of the samples' order and labels, which a saved loader state must match.

        It reads little or no image data, and is the same after the dataset is copied to another directory or
        store. It is empty if the source cannot identify its samples.
        """
        return b""

    def sharding(self) -> Sharding | None:
        return None

    def hold(self, indices: Ints) -> object:
        """Start copying these samples' shards. They stay at hand for as long as the result is kept."""
        return None
