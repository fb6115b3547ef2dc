"""Detect a `mean` or `std` that is in the wrong units for an image.

Each check reads the largest value over the channels, since one channel of an image may be nearly constant.
"""

import numpy as np
from numpy.typing import ArrayLike

# No image in 0..1 has a statistic above 1, but shifts and scales, such as an inverted Normalize, reach 4.5.
_MAX_FLOAT_MEAN = 4
_MAX_FLOAT_STD = 8
# Values in 0..255 with a mean below 1 have a variance below 255.
_MAX_DARK_STD = 16


def check_float_statistics(mean: ArrayLike, std: ArrayLike, std_name: str = "std") -> None:
    """Raise ValueError if statistics that apply to an image in 0..1 are in 0..255 units."""
    for name, values, limit in ("mean", mean, _MAX_FLOAT_MEAN), (std_name, std, _MAX_FLOAT_STD):
        if (largest := np.abs(values).max()) > limit:
            raise ValueError(
                f"{name} reaches {largest:g}, which suggests 0..255 units, but this op sees the image in "
                f"0..1 units. Divide {name} by 255, or use CropMirrorNormalize, which takes 0..255 units."
            )


def check_uint8_statistics(mean: ArrayLike, std: ArrayLike) -> None:
    """Raise ValueError if statistics that apply to an image in 0..255 are in 0..1 units."""
    max_mean, max_std = np.max(mean), np.abs(std).max()
    could_be_dark_image = 1 < max_std <= _MAX_DARK_STD
    if max_std < 1:
        name, largest = "std", max_std
    elif 0 < max_mean < 1 and not could_be_dark_image:
        name, largest = "mean", max_mean
    else:
        return
    raise ValueError(
        f"{name} is at most {largest:g}, which suggests 0..1 units, but mean and std apply to the image "
        "in 0..255 units. Multiply them by 255, or use ops.Normalize, which takes 0..1 units."
    )
