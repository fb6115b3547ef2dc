"""Any map-style dataset, read one sample at a time."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
import torch
from PIL import Image

from warpfeed.datasets import native
from warpfeed.datasets.arrays import CHANNELS, is_dense, pixel_span
from warpfeed.datasets.source import (
    FILE_ERRORS,
    SPAN,
    Bytes,
    Fetched,
    Ints,
    Sample,
    Source,
    StoreError,
    StrPath,
)
from warpfeed.datasets.texts import Texts
from warpfeed.datasets.threads import check_stop

Item = StrPath | bytes | bytearray | memoryview | Image.Image | Bytes | torch.Tensor
ToPixels = Callable[[Image.Image], Bytes]

MAX_PIXEL_BYTES = 64 << 20  # that one fetch holds; it leaves the other samples to be asked for one by one
IDENTITY_SAMPLE_COUNT = 4096

# A dataset written for DataLoader's processes may share a file position between calls.
_locks: WeakValueDictionary[int, Any] = WeakValueDictionary()
os.register_at_fork(after_in_child=_locks.clear)  # a thread of the parent may hold one


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Items(Source):
    def __init__(self, dataset: Dataset, to_pixels: ToPixels) -> None:
        self._dataset, self._to_pixels = dataset, to_pixels
        self._one_at_a_time = _locks.setdefault(id(dataset), threading.RLock())

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        with self._one_at_a_time:
            check_stop()
            sample = self._dataset[index]
            if not (isinstance(sample, tuple | list) and len(sample) == 2):
                raise TypeError(
                    f"Sample {index} is a {type(sample).__name__}, not a pair of image and target."
                )
            image = _own(sample[0], index)
            return self._to_pixels(image) if isinstance(image, Image.Image) else image, sample[1]

    def name(self, index: int) -> str:
        if hasattr(self._dataset, "name") and callable(self._dataset.name):
            return str(self._dataset.name(index))
        with suppress(*FILE_ERRORS), self._one_at_a_time:
            item = self._dataset[index][0]
            if isinstance(path := getattr(item, "filename", item), str | os.PathLike) and path:
                return os.fspath(path)
        return f"item {index}"

    def fetch(self, indices: Ints, threads: int) -> Fetched:
        with self._one_at_a_time:  # or later batches would take turns with the one that is awaited
            fetched = self._collect(indices)
        native.measure(fetched.spans, threads)
        return fetched

    def compute_identity(self) -> bytes:
        """Hash evenly spaced samples of a list. Reading those of another dataset could be slow or random."""
        if not isinstance(samples := self._dataset, list | tuple):
            return b""
        samples = samples[:: len(samples) // IDENTITY_SAMPLE_COUNT + 1]
        values = [value for sample in samples if isinstance(sample, tuple | list) for value in sample]
        return hashlib.sha256(ascii(list(map(_summarize_value, values))).encode()).digest()

    def _collect(self, indices: Ints) -> Fetched:
        spans, targets = np.zeros(len(indices), SPAN), [None] * len(indices)
        paths, arrays, pixel_bytes = {}, [], 0
        for row, index in enumerate(indices.tolist()):
            if pixel_bytes >= MAX_PIXEL_BYTES:
                break
            try:
                image, targets[row] = self[index]
            except StoreError:
                raise
            except FILE_ERRORS:
                continue
            if isinstance(image, np.ndarray):
                arrays.append(image)
                spans[row] = pixel_span(image)
                pixel_bytes += image.size
            elif isinstance(image, bytes):
                arrays.append(np.frombuffer(image, np.uint8))
                spans["start"][row], spans["length"][row] = arrays[-1].ctypes.data, len(image)
            else:
                paths[row] = image
        texts = Texts.of(list(paths.values()))
        spans["path"][list(paths)] = texts.addresses(np.arange(len(paths)))
        return Fetched(spans, targets, (texts, arrays))


def _summarize_value(value: Any) -> object:
    """Return what identifies an image or a target in any process, without the directory of a path."""
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)
    if isinstance(value, bytes):
        return len(value)
    return value if type(value) in (int, float) else None


def _own(image: Any, index: int) -> StrPath | bytes | Bytes | Image.Image:
    """The image in a form that the dataset's next call cannot change, or a PIL image to convert at once."""
    if isinstance(image, str | os.PathLike):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, np.ndarray | torch.Tensor):
        return _own_array(image, index)
    if not isinstance(image, Image.Image):
        raise TypeError(
            f"Image {index} is a {type(image).__name__}, not a path, a file's bytes, a PIL image or an array."
        )
    file = getattr(image, "fp", None)  # Pillow drops it when it decodes
    untouched = file and not image.tell() and not getattr(image, "decoderconfig", None)
    if file and untouched and image.format in ("JPEG", "PNG", "WEBP"):
        file.seek(0)
        return bytes(file.read())
    return image


def _own_array(image: Bytes | torch.Tensor, index: int) -> bytes | Bytes:
    if image.dtype not in (np.uint8, torch.uint8):
        raise TypeError(
            f"Image {index} holds {image.dtype}, not uint8. Take the transform off the dataset: "
            "the loader's ops and dtype do its work."
        )
    is_tensor = isinstance(image, torch.Tensor)
    array = image.numpy(force=True) if isinstance(image, torch.Tensor) else image
    if array.ndim == 1:
        return array.tobytes()
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] in CHANNELS and (is_tensor or array.shape[2] not in CHANNELS):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in CHANNELS or not array.size:
        raise TypeError(f"Image {index} has the shape {tuple(image.shape)}, not one of 1, 3 or 4 channels.")
    return array.copy("K" if is_dense(array) else "C")
