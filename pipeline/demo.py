"""`warpfeed demo`: the training recipe's speed, and a picture of what it gives."""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from warpfeed import datasets, ops
from warpfeed.console import print_line
from warpfeed.loader import Loader
from warpfeed.ops.op import Op
from warpfeed.pictures import lay_out, to_picture

_BATCH_SIZE = 256
_SAMPLE_PICTURES = 64
_SAMPLE_FILES = 12_800
_THUMBNAIL_REDUCTION = 2


def run_demo(folder: str | None, out: str, device: str | None, seconds: float) -> None:
    with tempfile.TemporaryDirectory(prefix="warpfeed-") as scratch:
        dataset = datasets.ImageFolder(folder or _write_samples(Path(scratch)), labels=False)
        normalize = ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD)
        recipe: list[Op] = [ops.RandomResizedCrop(224), ops.RandomHorizontalFlip(), normalize]
        loader = Loader(
            dataset, recipe, batch_size=_BATCH_SIZE, shuffle=True, device=device, dtype=torch.float16
        )
        place = torch.cuda.get_device_name(loader.device) if loader.device.type == "cuda" else "the CPU"
        print(f"Loading {len(dataset):,} {'' if folder else 'generated '}images on {place}.")
        print("The first run compiles code, which takes some seconds.", flush=True)

        batches = chain.from_iterable(repeat(loader))
        first, _ = next(batches)
        _rate(batches, seconds / 3)  # the first batches also allocate memory
        rate = _rate(batches, seconds)
        print(f"{rate:,.0f} images per second: random resized crop to 224, flip, normalize, float16.")
    _contact_sheet(first, recipe).save(out)
    print_line(f"One batch is drawn in {out}.")


def _rate(batches: Iterator[tuple[Any, Any]], seconds: float) -> float:
    start, count = time.perf_counter(), 0
    while True:
        count += len(next(batches)[0])
        if (elapsed := time.perf_counter() - start) >= seconds:
            return count / elapsed


def _write_samples(folder: Path) -> Path:
    """Grainy shapes, with about the size and the bytes of an ImageNet photograph, linked under many names."""
    random = np.random.default_rng(0)
    for number in range(_SAMPLE_PICTURES):
        corners = Image.fromarray(random.integers(256, size=(2, 2, 3), dtype=np.uint8))
        image = corners.resize((500, 375), Image.Resampling.BICUBIC)
        draw = ImageDraw.Draw(image)
        for x, y, radius, sides in random.integers([0, 0, 10, 3], [500, 375, 90, 9], (14, 4)).tolist():
            colour = tuple(random.integers(256, size=3).tolist())
            draw.regular_polygon((x, y, radius), sides, rotation=x, fill=colour)
        grainy = np.asarray(image) + random.normal(0, 7, (375, 500, 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=95)
    for number in range(_SAMPLE_PICTURES, _SAMPLE_FILES):
        os.link(folder / f"{number % _SAMPLE_PICTURES}.jpg", folder / f"{number}.jpg")
    return folder


def _contact_sheet(batch: torch.Tensor, recipe: list[Op]) -> Image.Image:
    pictures = [to_picture(image, recipe).reduce(_THUMBNAIL_REDUCTION) for image in batch.cpu()]
    return lay_out(pictures, columns=math.ceil(math.sqrt(len(pictures))))
