"""Files to normalized float16 batches: warpfeed and a DataLoader, side by side.

Exits with 1 if warpfeed is the slower.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import peers
import torch
from pictures import spread
from PIL import Image, ImageOps
from timing import Rate, measure
from torchvision.transforms import v2

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.prefetch import thread_count

NORMALIZE = ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD)
RECIPES = {
    "training": [ops.RandomResizedCrop(224), ops.RandomHorizontalFlip(), NORMALIZE],
    "validation": [ops.Resize(256), ops.CenterCrop(224), NORMALIZE],
}
LEVEL = 1 / 255 / min(ops.IMAGENET_STD)  # one 8-bit level, normalized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="images at any depth")
    parser.add_argument("--files", type=int, default=12_800, help="copies to spread them over")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seconds", type=float, default=10, help="enough for many rounds of workers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        spread(options.folder, Path(root), options.files)
        device = torch.device(options.device)
        met = [
            compare(root, recipe, options.batch_size, device, options.seconds) for recipe in options.recipes
        ]
    sys.exit(0 if all(met) else 1)


def make_loader(
    root: str, recipe: str, batch_size: int, device: torch.device | str, **more: Any
) -> wf.Loader:
    dataset, shuffle = datasets.ImageFolder(root), recipe == "training"
    options = {"batch_size": batch_size, "shuffle": shuffle, "seed": 0, "dtype": torch.float16}
    return wf.Loader(dataset, RECIPES[recipe], device=device, **options, **more)


def epochs(loader: wf.Loader) -> Iterator[int]:
    """Whole passes, so that the start of each is timed too."""
    return (len(images) for images, _ in chain.from_iterable(repeat(loader)))


def compare(root: str, recipe: str, batch_size: int, device: torch.device, seconds: float) -> bool:
    place, cores = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", thread_count()
    print(f"\n{recipe}, batch {batch_size}, {place}, {cores} cores")
    check_warpfeed(root, recipe, batch_size, device)
    ours = report("warpfeed", measure([epochs(make_loader(root, recipe, batch_size, device))], seconds))
    stream = peers.dataloader_stream(root, recipe, batch_size, cores, device)
    theirs = report(f"DataLoader, {cores} workers", measure([stream], seconds))
    return verdict("times the DataLoader", ours / theirs, least=1)


def check_warpfeed(root: str, recipe: str, batch_size: int, device: torch.device) -> torch.Tensor:
    """Compare a first batch with torchvision's, or for random crops with the Pillow path's. Returns it."""
    images, _ = next(iter(make_loader(root, recipe, batch_size, device)))
    if recipe == "training":
        expected, _ = next(iter(make_loader(root, recipe, batch_size, "cpu")))
    else:
        dataset = datasets.ImageFolder(root)
        transform = v2.Compose([*peers.torchvision_ops(recipe), peers.torchvision_normalize(torch.float16)])
        upright = (ImageOps.exif_transpose(Image.open(dataset.name(i))) for i in range(len(images)))
        expected = torch.stack([transform(image.convert("RGB")) for image in upright])
    torch.testing.assert_close(
        images.cpu(), expected, rtol=0, atol=0 if recipe == "training" else 1.2 * LEVEL
    )
    return expected


def report(name: str, rate: Rate) -> float:
    print(f"  {name:56} {rate.images_per_second:9,.0f} images/s {rate.cores:5.1f} cores", flush=True)
    return rate.images_per_second


def verdict(name: str, value: float, least: float = 0, most: float = math.inf) -> bool:
    met = least <= value <= most
    target = f"at most {most}" if most < math.inf else f"at least {least}"
    print(f"  {value:.3g} {name} ({target}: {'met' if met else 'MISSED'})", flush=True)
    return met


if __name__ == "__main__":
    main()
