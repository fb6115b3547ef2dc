"""Checking ops' arguments, which take the forms that torchvision's do."""

import copy
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from warpfeed.ops.activation import FLOAT32_MAX
from warpfeed.ops.stage import SUPPORT

Size = int | Sequence[int]
Fill = float | Sequence[float] | None
Interpolation = str | int | Enum

_FILTER_ALIASES = {
    "nearest-exact": "nearest",
    0: "nearest",
    2: "bilinear",
    3: "bicubic",
}  # numbers are Pillow's
_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
_SEQUENCE_TYPES = frozenset({tuple, list})
_REAL_TYPES = frozenset({int, float})


def freeze_integers(name: str, value: Any) -> int | tuple[int, ...]:
    """Convert `value` to an int or a tuple of ints, which is safe as a cache key.

    A raw argument is not: 6.0 and True equal valid integers, and a tensor is hashed by identity.
    """
    if type(value) is int:
        return value
    if type(value) in _SEQUENCE_TYPES:
        for item in value:  # faster than all()
            if type(item) is not int:
                break
        else:
            return tuple(value)
    values = frozen(value)
    items = values if isinstance(values, tuple) else (values,)
    if any(isinstance(item, bool) or not hasattr(item, "__index__") for item in items):
        raise TypeError(f"{name} takes whole numbers, not {value!r}.")
    return tuple(map(operator.index, items)) if isinstance(values, tuple) else operator.index(values)


def freeze_floats(name: str, value: Any) -> Any:
    """Convert `value` to a real number or a flat tuple of them, which is safe as a cache key."""
    if type(value) in _REAL_TYPES:
        return value
    if type(value) in _SEQUENCE_TYPES and _REAL_TYPES.issuperset(map(type, value)):
        return tuple(value)
    if hasattr(value, "as_tensor"):
        raise ValueError(f"{name} takes numbers for the whole batch, not a DALI batch of per-sample values.")
    try:
        values = np.asarray(frozen(value), float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} takes a number or a sequence of numbers, not {value!r}.") from None
    if values.squeeze().ndim > 1:
        raise ValueError(f"{name} takes numbers along one axis, not an array of shape {values.shape}.")
    return tuple(values.ravel().tolist())


def copy_argument(value: Any) -> Any:
    """Copy `value`, so that in-place changes do not reach an op. Keep its type, which manifests record."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def convert_dtype(dtype: Any) -> torch.dtype | None:
    """Convert a torch, NumPy, CuPy or DALI dtype to torch's. Return None if torch has no equivalent."""
    if isinstance(dtype, torch.dtype):
        return dtype
    dali_types = sys.modules.get("nvidia.dali.types")
    if dali_types and isinstance(dtype, dali_types.DALIDataType):
        dtype = dali_types.to_numpy_type(dtype)
    return getattr(torch, np.dtype(dtype).name, None)


def integers(name: str, value: Size, counts: Sequence[int], least: int) -> tuple[int, ...]:
    values = freeze_integers(name, value)
    values = values if isinstance(values, tuple) else (values,)
    if len(values) not in counts or min(values) < least:
        amounts = " or ".join(map(str, counts))
        raise ValueError(f"{name} takes {amounts} numbers of at least {least}, not {value!r}.")
    return values


def pair(name: str, value: Size, least: int) -> tuple[int, int]:
    """For the rows and the columns."""
    values = integers(name, value, (1, 2), least)
    return values[0], values[-1]


def per_channel(name: str, value: ArrayLike) -> tuple[float, ...]:
    values = tuple(map(float, np.ravel(freeze_floats(name, value))))
    if not values or not all(abs(number) <= FLOAT32_MAX for number in values):
        raise ValueError(f"{name} takes one finite number, or one for each channel, not {value!r}.")
    return values


def fill(value: Fill) -> tuple[float, ...]:
    if isinstance(value, Mapping):
        raise TypeError(
            "fill takes the images' value or colour alone. "
            "Masks are filled with Segmentation's ignore_index, or 255."
        )
    return per_channel("fill", 0 if value is None else value)


def check_levels(name: str, values: Sequence[float]) -> None:
    for value in values:
        if not (value == 0 or 1 <= value <= 255):
            advice = f" For {value} of white, pass {round(255 * value)}." if 0 < value < 1 else ""
            raise ValueError(f"{name} is a level from 0 to 255, whatever the dtype, not {value}.{advice}")


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, not {p}.")


def divisors(name: str, value: ArrayLike) -> tuple[float, ...]:
    values = per_channel(name, value)
    if not np.all(np.array(values, np.float32)):
        raise ValueError(f"{name} must not be 0, but is {values}.")
    return values


def check_channels(channels: int, **values: ArrayLike) -> None:
    for name, value in values.items():
        if np.size(value) not in (1, channels):
            raise ValueError(
                f"{name} takes one number, or one for each channel: {channels}, not {np.size(value)}."
            )


def check_loader_layout(layout: str) -> None:
    if layout != "NCHW":
        raise ValueError(
            f"A loader's images are NCHW, not {layout!r}. For that order in memory, pass channels_last=True."
        )


def check_loader_dtype(own: Any, dtype: torch.dtype) -> None:
    if own is not None and convert_dtype(own) != dtype:
        raise ValueError(
            f"It has dtype={own}, but the loader has dtype={dtype}. Give the dtype to the loader."
        )


def frozen(value: Any) -> Any:
    """Convert sequences and arrays of any library, at any depth, to tuples of Python scalars."""
    if type(value) in _SCALAR_TYPES:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return tuple(map(frozen, value)) if is_sequence else value


def numbers(
    name: str, value: ArrayLike, counts: Sequence[int], least: float = -math.inf, most: float = math.inf
) -> tuple[float, ...]:
    values = tuple(np.asarray(frozen(value), float).ravel().tolist())
    if len(values) not in counts or not all(least <= x <= most and math.isfinite(x) for x in values):
        bounds = f" from {least} to {most}" if math.isfinite(least) else ""
        raise ValueError(
            f"{name} takes {' or '.join(map(str, counts))} finite numbers{bounds}, not {value!r}."
        )
    return values


def interval(
    name: str, value: ArrayLike, least: float = 0, most: float = math.inf, above: float = -math.inf
) -> tuple[float, float]:
    low, high = numbers(name, value, (2,))
    if not least <= low <= high <= most:
        raise ValueError(
            f"{name} takes (least, most), with {least} <= least <= most <= {most}, not {value!r}."
        )
    if low <= above:
        raise ValueError(f"{name} must be above {above}, not {value!r}.")
    return low, high


def ranges(name: str, value: ArrayLike, counts: Sequence[int] = (2,)) -> tuple[float, ...]:
    """Bounds in pairs, or one number x for (-x, x)."""
    if np.ndim(value):
        values = numbers(name, value, counts)
        return sum((interval(name, bounds, least=-math.inf) for bounds in np.reshape(values, (-1, 2))), ())
    [reach] = numbers(name, value, (1,), least=0)
    return -reach, reach


def filter_name(interpolation: Interpolation, antialias: bool) -> str:
    if not antialias:
        raise ValueError("Resizing is always antialiased, as in Pillow. Leave antialias at True.")
    value = interpolation.value if isinstance(interpolation, Enum) else interpolation
    name = _FILTER_ALIASES.get(value, value)
    if name not in SUPPORT:
        raise ValueError(f"interpolation must be one of {', '.join(SUPPORT)}, not {interpolation!r}.")
    return str(name)
