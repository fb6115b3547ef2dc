"""Decoding images on their own, outside a dataset."""

import os
from collections.abc import Iterable

import numpy as np
import torch

from warpfeed.batch import Request
from warpfeed.datasets.items import Item, Items
from warpfeed.engine import Device, Engine
from warpfeed.ops.pillow import Background
from warpfeed.recipe import Recipe
from warpfeed.timings import Timings

_BATCH_SIZE = 128


def decode(
    items: Iterable[Item],
    *,
    device: Device = None,
    mode: str = "RGB",
    exif: bool = True,
    background: Background = "white",
) -> list[torch.Tensor]:
    """Decode paths or files' bytes into a uint8 CHW tensor each, with the pixels of Pillow's `convert(mode)`.

    `device=None` takes the current GPU, if there is one. `exif` turns images upright by their orientation.
    Transparent pixels are composited over `background`, and None drops alpha.
    """
    if isinstance(items, str | bytes | bytearray | memoryview | os.PathLike):
        raise TypeError("decode takes a list of paths or bytes. For one image, write decode([image])[0].")
    recipe = Recipe(
        (), mode=mode, exif=exif, background=background, dtype=torch.uint8, channels_last=False, stack=False
    )
    source = Items([(item, None) for item in items], recipe.to_pixels)
    indices = np.arange(len(source))
    if 0 < len(source) <= _BATCH_SIZE:
        return list(Engine(device).run_once(source, recipe, Request(indices, indices)).images)
    batches = (indices[start : start + _BATCH_SIZE] for start in range(0, len(source), _BATCH_SIZE))
    requests = (Request(rows, rows) for rows in batches)
    results = Engine(device).run(source, recipe, requests, _BATCH_SIZE, Timings())
    return [image for result in results for image in result.images]
