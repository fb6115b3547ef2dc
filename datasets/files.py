"""Samples that are whole files."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets import native
from warpfeed.datasets.source import SPAN, Fetched, Ints, Sample, Source, to_json
from warpfeed.datasets.texts import Texts
from warpfeed.ops.jit import jit_without_gil

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".jfi", ".pjpeg", ".pjp", ".mpo"),
    *(".png", ".apng", ".webp", ".avif", ".bmp", ".dib", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    *(".tga", ".pcx", ".qoi", ".sgi", ".ras"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


class Files(Source):
    def __init__(self, paths: Texts, targets: NDArray[Any]) -> None:
        self._paths, self.targets = paths, targets
        # Each file's size when it was last measured, or 0. It saves opening the file twice in later epochs.
        self._lengths = np.zeros(len(paths), np.int64)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        """A sample's path and label."""
        return self._paths[index], np.asarray(self.targets[index]).tolist()

    def name(self, index: int) -> str:
        return self._paths[index]

    def fetch(self, indices: Ints, threads: int) -> Fetched:
        spans, is_measured = _spans(self._paths.data.ctypes.data, self._paths.bounds, self._lengths, indices)
        if not is_measured:
            native.measure(spans, threads)
            self._lengths[indices] = spans["length"]
        return Fetched(spans, np.asarray(self.targets)[indices], self._paths)

    def names(self, indices: Ints) -> list[str]:
        return self._paths.take(indices)

    def stamp(self, indices: Ints) -> bytes:
        facts = native.sizes_and_times(self._paths.addresses(indices))
        self._lengths[indices] = facts[:, 0]
        return facts.tobytes() + to_json(np.asarray(self.targets)[indices]).encode()

    def compute_identity(self) -> bytes:
        return hash_paths_and_arrays(self._paths, np.asarray(self.targets))

    def sample(self, index: int) -> Sample:
        self._lengths[index] = 0  # the file may have been rewritten
        return self[index]


def hash_paths_and_arrays(paths: Texts, *arrays: NDArray[Any]) -> bytes:
    """Hash `paths`, relative to the deepest directory that contains them all, and the values of `arrays`."""
    data = b"\0" + paths.data.tobytes()
    directory = data[: data.find(0, 1)].rpartition(b"/")[0]
    while directory and data.count(directory + b"/") < len(paths):
        directory = directory.rpartition(b"/")[0]
    digest = hashlib.sha256(data.replace(directory + b"/", b"\0") if directory else data)
    for array in arrays:
        if not array.dtype.hasobject:  # The bytes of an object array are addresses.
            digest.update(array.tobytes())
    return digest.digest()


@jit_without_gil
def _spans(texts: int, bounds: Ints, lengths: Ints, indices: Ints) -> tuple[Any, bool]:
    """And whether all their lengths are known."""
    spans: Any = np.zeros(len(indices), SPAN)
    is_measured = True
    for row, index in enumerate(indices):
        spans[row].path, spans[row].length = texts + bounds[index], lengths[index]
        is_measured &= lengths[index] > 0
    return spans, is_measured
