"""Images that are already pixels, in one array."""

import hashlib
import numbers
import os
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from warpfeed.datasets.file_types import describe_file
from warpfeed.datasets.source import NO_LABEL, SPAN, Bytes, Fetched, FloatPixel, Ints, Source, StrPath
from warpfeed.ops.alpha import RgbaArray

DTYPES = (np.uint8, np.float16, np.float32)
CHANNELS = (1, 3, 4)
FLOAT_CHANNELS = range(1, 4097)
IDENTITY_SAMPLE_COUNT = 64


class Arrays(Source):
    """Images of one size, which are not copied: uint8 grey, RGB or RGBA, or floats that stay as they are.

    Args:
        images: An NHW, NHWC or NCHW array or tensor, or the path of a `.npy` file, which is memory-mapped.
        targets: One for each image, or the path of a `.npy` file. None gives -1.
        layout: "NHWC" or "NCHW", where the shape fits both, and for floats with other numbers of channels.
        alpha: Whether the fourth channel of uint8 images is alpha. Without it, a fourth channel counts as
            alpha only if its values are 0 and 255.
    """

    def __init__(
        self,
        images: ArrayLike | StrPath,
        targets: Any = None,
        *,
        layout: str | None = None,
        alpha: bool = False,
    ) -> None:
        self._origin = os.fspath(images) if isinstance(images, str | os.PathLike) else "array"
        self.images = _channels_last(_load(images), layout, self._origin)
        if alpha:
            if self.images.dtype != np.uint8 or self.images.shape[3] != 4:
                raise ValueError(
                    f"alpha=True requires uint8 images of 4 channels, but {self._origin} has "
                    f"{self.images.shape[3]} of {self.images.dtype}."
                )
            self.images = self.images.view(RgbaArray)
        self.floats = FloatPixel.of(self.images.dtype, self.images.shape[3])
        self.targets = np.full(len(self.images), NO_LABEL) if targets is None else _load_targets(targets)
        if len(self.targets) != len(self.images):
            raise ValueError(f"There are {len(self.images):,} images, but {len(self.targets):,} targets.")

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Bytes, Any]:
        """A sample's HWC pixels and target."""
        return self.images[index], self.targets[index]

    def __repr__(self) -> str:
        return "<Arrays: {:,} images, {} high and {} wide>".format(*self.images.shape)

    def name(self, index: int) -> str:
        return f"{self._origin}[{index}]"

    def fetch(self, indices: Ints, threads: int) -> Fetched:
        images, rows = self.images, indices
        if not is_dense(images[0]):
            images, rows = np.require(images[indices], requirements="C"), np.arange(len(indices))
        spans = pixel_span(images[0]).repeat(len(rows))
        spans["start"] += rows * images.strides[0]
        if isinstance(self.targets, np.ndarray):
            return Fetched(spans, self.targets[indices], images)
        return Fetched(spans, [self.targets[index] for index in indices.tolist()], images)

    def compute_identity(self) -> bytes:
        """Hash scalar targets, and the middle row of evenly spaced images, since arrays have no names."""
        digest = hashlib.sha256(repr(self.images.shape).encode())
        if isinstance(self.targets, np.ndarray) and self.targets.ndim == 1:
            digest.update(np.ascontiguousarray(self.targets).data)
        for index in range(0, len(self), len(self) // IDENTITY_SAMPLE_COUNT + 1):
            image, target = self[index]
            digest.update(image[len(image) // 2].tobytes())
            if isinstance(target, str):
                digest.update(ascii(target).encode())
            elif isinstance(self.targets, np.ndarray):
                digest.update(target.tobytes())
        return digest.digest()


def is_dense(image: Bytes) -> bool:
    """Whether an HWC array's memory has no gaps, with the channels last or first."""
    return bool(image.flags.c_contiguous or image.transpose(2, 0, 1).flags.c_contiguous)


def pixel_span(image: Bytes) -> NDArray[Any]:
    """Of a dense HWC array."""
    span = np.zeros((), SPAN)
    span["start"], span["length"] = image.ctypes.data, image.nbytes
    span["planar"], span["has_alpha"] = not image.flags.c_contiguous, isinstance(image, RgbaArray)
    span["height"], span["width"], channels = image.shape
    span["channels"] = channels * image.itemsize
    return span


def _load(values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        if values.dtype == torch.bfloat16:
            raise TypeError("Pixels are uint8, float16 or float32, but the tensor holds torch.bfloat16.")
        return values.numpy(force=True)
    if not isinstance(values, str | os.PathLike):
        return np.asarray(values)
    if os.path.isdir(values):
        raise ValueError(
            f"{values} is a folder. For one that warpfeed has preprocessed, use datasets.Shards."
        )
    path = os.path.expanduser(values)
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (ValueError, EOFError) as error:
        if (file_type := describe_file(path)) and ".npy" not in file_type:
            hint = " For a .npz file, pass numpy.load(path)[name]." if "a zip " in file_type else ""
            raise ValueError(f"{values} is not a .npy file, but {file_type}.{hint}") from error
        raise ValueError(f"{values} is not a whole .npy file of plain values: {error}") from error


def check_dtype(dtype: np.dtype[Any], origin: str) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"Pixels are uint8, float16 or float32, but {origin} holds {dtype}.")


def _channels_last(images: NDArray[Any], layout: str | None, origin: str) -> Bytes:
    check_dtype(images.dtype, f"the {origin}")
    if images.ndim == 3:
        images, layout = images[..., None], "NHWC"
    views = {"NHWC": images, "NCHW": images.transpose(0, 2, 3, 1)} if images.ndim == 4 else {}
    channels = FLOAT_CHANNELS if layout and images.dtype != np.uint8 else CHANNELS
    fits = [
        view
        for name, view in views.items()
        if layout in (name, None) and view.shape[3] in channels and all(view.shape[1:])
    ]
    if len(fits) > 1:
        raise ValueError(f"The shape {images.shape} fits both layouts. Pass layout='NHWC' or 'NCHW'.")
    if not fits:
        wanted = layout or "NHW, NHWC or NCHW"
        raise ValueError(f"The shape {images.shape} is not {wanted} with 1, 3 or 4 channels.")
    return fits[0]


def _load_targets(targets: Any) -> NDArray[Any] | list[Any]:
    if isinstance(targets, torch.Tensor) and targets.dtype == torch.bfloat16:  # which NumPy lacks
        return list(targets.detach().cpu())
    if isinstance(targets, str | os.PathLike | np.ndarray | torch.Tensor):
        array = _load(targets)
        if array.dtype.kind in "biuf":
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        targets = array.tolist()
    values = list(targets)
    value_types = set(map(type, values))
    if not all(issubclass(value_type, int | float | np.number) for value_type in value_types):
        return values
    integer_types = {value_type for value_type in value_types if issubclass(value_type, numbers.Integral)}
    array = np.array(values)
    if not integer_types or array.dtype.kind in "biu":
        return array
    integers = [int(value) for value in values if type(value) in integer_types]
    if integer_types != value_types:
        if abs(largest := max(integers, key=abs)) > 2**53:
            raise ValueError(
                f"targets holds floats and the integer {largest}, which float64 would round. "
                "Pass them as strings."
            )
        return array
    for dtype in np.int64, np.uint64:
        with suppress(OverflowError):
            return np.array(integers, dtype)
    raise ValueError(
        f"targets range from {min(integers)} to {max(integers)}, which no 64-bit integer dtype holds. "
        "Pass them as strings."
    )
