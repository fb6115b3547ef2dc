"""Composite four-channel arrays on the host, before the kernels read their first three channels.

Reference: `pillow.convert`, which the CPU path uses.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops.jit import jit_helper, jit_without_gil
from warpfeed.ops.ragged import Bools, Ints


class RgbaArray(np.ndarray[Any, np.dtype[np.uint8]]):
    """Pixels whose fourth channel is declared to be alpha. Views and copies keep the type."""


@jit_without_gil
def composite_arrays(buffer: NDArray[np.uint8], offsets: Ints, spans: Any, background: Ints) -> Bools:
    """Composite each four-channel image in place, and return which images have an ambiguous fourth channel.

    Those are left unchanged. `offsets` must be multiples of 4.
    """
    is_ambiguous = np.zeros(len(spans), np.bool_)
    for index, span in enumerate(spans):
        if span.channels != 4:
            continue
        pixels = buffer[offsets[index] : offsets[index] + span.length]
        if _is_opaque(pixels, span.planar):
            continue
        channels = pixels.reshape(4, -1) if span.planar else pixels.reshape(-1, 4).T
        if span.has_alpha or _is_binary(channels[3]):
            _composite_channels(channels, background)
        else:
            is_ambiguous[index] = True
    return is_ambiguous


@jit_helper
def _is_opaque(pixels: NDArray[np.uint8], is_planar: bool) -> bool:
    """Reduce contiguous memory, which is vectorized. Alpha is the high byte of an interleaved pixel."""
    if is_planar:
        return bool(pixels[len(pixels) // 4 * 3 :].min() == 255)
    return bool(pixels.view(np.uint32).min() >> 24 == 255)


@jit_helper
def _is_binary(alphas: NDArray[np.uint8]) -> bool:
    """Return whether all values are 0 or 255, and not all are 0, as in a channel of padding."""
    has_opaque_pixel = False
    for alpha in alphas:
        if 0 < alpha < 255:
            return False
        has_opaque_pixel |= alpha == 255
    return has_opaque_pixel


@jit_helper
def _composite_channels(channels: NDArray[np.uint8], background: Ints) -> None:
    for index, alpha in enumerate(channels[3]):
        if alpha < 255:
            for channel in range(3):
                total = int(channels[channel, index]) * alpha + background[channel] * (255 - alpha)
                channels[channel, index] = (total + 127) // 255
