"""What is asked for each image."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from warpfeed.datasets.source import FloatPixel
from warpfeed.ops import pillow, plain
from warpfeed.ops.containers import Ops, Views, as_ops
from warpfeed.ops.digests import Digest
from warpfeed.ops.op import Op
from warpfeed.ops.resample.format import DTYPES, Format
from warpfeed.track import Track

OnError = Literal["raise", "skip"]

_CHANNELS = {"RGB": 3, "L": 1}


class Recipe:
    """Checked ops and output settings. `stack=False` gives a list of images even if their sizes are equal.
    `floats` is the source's, if it has such pixels. An `offline`
    recipe's results tell of their originals, and on a GPU a `digest` may take the place of their images.

    `views` has each view's track, and `tracks` has each track once. Without `Views`, there is one view.
    """

    def __init__(
        self,
        ops: Iterable[Op],
        *,
        mode: str,
        exif: bool,
        dtype: torch.dtype,
        channels_last: bool,
        stack: bool,
        background: pillow.Background = "white",
        on_error: OnError = "raise",
        floats: FloatPixel | None = None,
        offline: bool = False,
        digest: Digest | None = None,
    ) -> None:
        if mode not in _CHANNELS:
            raise ValueError(f"mode must be 'RGB' or 'L', not {mode!r}.")
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
        if dtype not in DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, DTYPES))}, not {dtype!r}.")
        if not isinstance(ops, Iterable | Op):
            raise TypeError(f"ops must be a list of ops from warpfeed.ops, not a {type(ops).__name__}.")
        if floats and not dtype.is_floating_point:
            raise ValueError(f"The dataset holds floats, which dtype={dtype} cannot. Choose a float dtype.")
        ops = as_ops(ops)
        self.floats, self.offline = floats, offline
        self.mode, self.exif, self.stack, self.skips = mode, bool(exif), stack, on_error == "skip"
        self.decode_options = pillow.DecodeOptions(mode, self.exif, pillow.parse_background(background))
        shared, views = _take_apart(ops)
        self.has_views = shared < len(ops)
        result = Format(dtype, floats.channels if floats else _CHANNELS[mode], channels_last)
        self.views: list[Track] = []
        for view, own in enumerate(views):
            alike = [number for number, other in enumerate(views) if other == own]
            is_new = alike[0] == view
            self.views.append(
                Track(own, shared, alike, result, bool(floats)) if is_new else self.views[alike[0]]
            )
        self.tracks = list(dict.fromkeys(self.views))
        self.sets_size = all(track.sets_size for track in self.tracks)
        self.ends_at_head = not any(track.tail or track.rest for track in self.tracks)
        self.digest = digest if self.ends_at_head and dtype == torch.uint8 else None

    def to_pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """Of an image that a dataset has opened itself."""
        return plain.to_array(pillow.convert(image, self.decode_options))


def _take_apart(ops: Ops) -> tuple[int, list[Ops]]:
    """How many ops come before `Views`, and all ops of each view."""
    for number, op in enumerate(ops):
        if isinstance(op, Views):
            before, after = ops[:number], ops[number + 1 :]
            if any(isinstance(other, Views) for other in after):
                raise ValueError("A recipe takes one Views.")
            if early := [other for other in before if other.takes_batches]:
                raise ValueError(f"{early[0]} works on finished batches. Put it after Views.")
            return number, [(*before, *own, *after) for own in op.views]
    return len(ops), [ops]
