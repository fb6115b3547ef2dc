"""A long run on a GPU, with bad, slow and huge files among the good ones. Memory must stay flat.

Exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from loader import RECIPES, verdict
from pictures import spread
from PIL import Image

import warpfeed as wf
from warpfeed import datasets
from warpfeed.ops.cuda.gpu import find_gpu

GROWTH_MIB = 128  # from the first half's peak to the second's
DEVICE_GIB = 5

FILES = 25_600
BAD_EVERY, SLOW_EVERY, HUGE_EVERY = 1000, 500, 12_800
REPORTS = 10


class Memory(NamedTuple):
    """In MiB."""

    host: float  # resident, and not pinned
    helpers: float
    pinned: float
    device: float  # reserved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="JPEG photographs at any depth")
    parser.add_argument("--images", type=int, default=10_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        spread(options.folder, Path(root), FILES)
        dataset = datasets.ImageFolder(root)
        bad = spoil(dataset)
        loader = wf.Loader(
            dataset,
            RECIPES["training"],
            batch_size=256,
            shuffle=True,
            seed=0,
            dtype=torch.float16,
            on_error="skip",
            return_index=True,
        )
        samples = run(loader, options.images, bad)
    print(loader.timings())
    half = len(samples) // 2
    met = [
        verdict(
            f"MiB of growth in {name} memory",
            max(values) - max(values[:half]),
            most=GROWTH_MIB,
        )
        for name, values in zip(Memory._fields, zip(*samples, strict=True), strict=True)
    ]
    met.append(verdict("GiB of device memory reserved", samples[-1].device / 1024, most=DEVICE_GIB))
    sys.exit(0 if all(met) else 1)


def spoil(dataset: datasets.ImageFolder) -> set[int]:
    """Returns the indices of the files that are now bad."""
    for index in range(1, FILES, SLOW_EVERY):
        image, options = (
            Image.open(dataset.name(index)).convert("RGB"),
            [{"progressive": True}, {"format": "PNG"}],
        )
        image.save(dataset.name(index), **options[index // SLOW_EVERY % 2])
    for index in range(2, FILES, HUGE_EVERY):
        Image.open(dataset.name(index)).resize((8660, 5774)).save(dataset.name(index), quality=90)
    bad = range(0, FILES, BAD_EVERY)
    for number, index in enumerate(bad):
        path = Path(dataset.name(index))
        data = path.read_bytes()
        path.write_bytes([b"", b"<html>Not found</html>", data[:100], data[:-1000]][number % 4])
    os.sync()
    return set(bad)


def run(loader: wf.Loader, images: int, bad: set[int]) -> list[Memory]:
    """Memory after each epoch. Each is checked: all good samples came, with their labels, and no bad one."""
    targets, samples, start = torch.from_numpy(loader.dataset.targets), [], time.perf_counter()
    epochs = -(-images // FILES)
    for epoch in range(1, epochs + 1):
        batches = [(images[:, 0, 0, 0].clone(), labels, indices) for images, labels, indices in loader]
        corners, labels, indices = (torch.cat(column).cpu() for column in zip(*batches, strict=True))
        assert (len(indices), set(indices.tolist())) == (FILES, set(range(FILES)) - bad)
        assert torch.equal(labels, targets[indices])
        assert corners.abs().max() < 3
        samples.append(memory())
        if epoch == 1 or epoch % -(-epochs // REPORTS) == 0 or epoch == epochs:
            sizes = ", ".join(f"{name} {size:,.0f}" for name, size in samples[-1]._asdict().items())
            print(
                f"  {epoch * FILES:11,} images, {time.perf_counter() - start:4.0f} s; MiB: {sizes}",
                flush=True,
            )
    assert {index for index, _, _ in loader.skipped} == bad
    return samples


def memory() -> Memory:
    helpers = sum(resident(child.pid) for child in psutil.Process().children())
    pinned = find_gpu(None).pinned_memory.size / 2**20
    return Memory(resident(os.getpid()) - pinned, helpers, pinned, torch.cuda.memory_reserved() / 2**20)


def resident(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


if __name__ == "__main__":
    main()
