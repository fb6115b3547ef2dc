"""The same photographs from each kind of source, beside ImageFolder; and how long sources take to open.

Exits with 1 if a target is missed.
"""

import argparse
import io
import os
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch
from inputs import TRAINING, time_loader
from loader import NORMALIZE, epochs, report, verdict
from pictures import open_photos, spread
from PIL import Image
from pyarrow import parquet
from timing import measure
from torch.utils.data import ConcatDataset, Subset

import warpfeed as wf
from warpfeed import datasets, ops

SHARE_OF_FOLDER = 0.8
LISTING_SECONDS = 10

SHARD_SAMPLES = 1600
ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="JPEG photographs at any depth")
    parser.add_argument("--files", type=int, default=12_800, help="copies to spread them over")
    parser.add_argument("--listed", type=int, default=1_300_000, help="empty files to list; 0 for none")
    parser.add_argument("--seconds", type=float, default=0.4, help=f"of each of {ROUNDS} rounds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "tree").mkdir()
        spread(options.folder, root / "tree", options.files)
        met = compare(datasets.ImageFolder(root / "tree"), root, options.seconds)
        time_pixels(open_photos(options.folder), options.seconds * 2)
        met &= not options.listed or time_listing(root, options.listed)
    sys.exit(0 if met else 1)


def compare(folder: datasets.ImageFolder, root: Path, seconds: float) -> bool:
    write_shards(folder, root)
    cache = {"cache_dir": root / "cache"}
    print("Seconds to open, the first time and again")
    held = {
        "Shards": opened("Shards", partial(datasets.Shards, root / "tars", **cache)),
        **{
            f"Parquet, {codec}": opened(f"Parquet, {codec}", partial(datasets.Parquet, root / codec, **cache))
            for codec in ("none", "snappy", "zstd")
        },
    }
    half = len(folder) // 2
    others = {
        "Subsets in a ConcatDataset": ConcatDataset(
            [Subset(folder, range(half)), Subset(folder, range(half, len(folder)))]
        ),
        "A list of paths": list(folder),
    }
    make = partial(wf.Loader, ops=TRAINING, batch_size=256, shuffle=True, seed=0, dtype=torch.float16)
    loaders = {name: make(dataset) for name, dataset in ({"ImageFolder": folder} | held | others).items()}
    for loader in loaders.values():
        torch.testing.assert_close(next(iter(loader)), next(iter(make(folder))), rtol=0, atol=0)

    print(f"The training recipe at batch 256 in float16; medians of {ROUNDS} rounds, taken in turns")
    rounds = [[measure([epochs(loader)], seconds) for loader in loaders.values()] for _ in range(ROUNDS)]
    rates = {
        name: report(name, statistics.median_low(own))
        for name, own in zip(loaders, zip(*rounds, strict=True), strict=True)
    }
    met = [
        verdict(f"of ImageFolder: {name}", rates[name] / rates["ImageFolder"], SHARE_OF_FOLDER)
        for name in held
    ]
    return all(met)


def write_shards(folder: datasets.ImageFolder, root: Path) -> None:
    for name in "tars", "none", "snappy", "zstd":
        (root / name).mkdir()
    for first in range(0, len(folder), SHARD_SAMPLES):
        paths, labels = zip(*map(folder.__getitem__, range(len(folder))[first:][:SHARD_SAMPLES]), strict=True)
        files = [Path(path).read_bytes() for path in paths]
        with tarfile.open(root / f"tars/{first:09}.tar", "w") as tar:
            for number, (file, label) in enumerate(zip(files, labels, strict=True), first):
                for extension, data in ("jpg", file), ("cls", b"%d" % label):
                    info = tarfile.TarInfo(f"{number:09}.{extension}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
        table = pyarrow.table(
            {"image": [{"bytes": file, "path": "a.jpg"} for file in files], "label": labels}
        )
        for codec in "none", "snappy", "zstd":  # without a dictionary, which would store repeated files once
            options = {"compression": codec, "row_group_size": 100, "use_dictionary": False}
            parquet.write_table(table, root / f"{codec}/{first:09}.parquet", **options)
    os.sync()


def opened(name: str, make: Callable[[], Any]) -> Any:
    times = []
    for _ in range(2):
        start = time.perf_counter()
        dataset = make()
        times.append(time.perf_counter() - start)
    print(f"  {name:56} {times[0]:9.2f} {times[1]:6.2f}", flush=True)
    return dataset


def time_pixels(photos: list[Image.Image], seconds: float) -> None:
    print("Images that are already pixels")
    small, large = (np.stack([photo.resize((side, side)) for photo in photos]) for side in (32, 256))
    padded = [ops.RandomCrop(32, padding=4), ops.RandomHorizontalFlip(), NORMALIZE]
    cases = {
        "Arrays, 32 x 32, padded crop": (datasets.Arrays(np.tile(small, (1250, 1, 1, 1))), padded),
        "A list of PIL images, the same": ([(Image.fromarray(image), 0) for image in small] * 320, padded),
        "Arrays, 256 x 256, training recipe": (datasets.Arrays(np.tile(large, (320, 1, 1, 1))), TRAINING),
    }
    for name, (dataset, recipe) in cases.items():
        time_loader(name, dataset, recipe, {}, seconds)


def time_listing(root: Path, count: int) -> bool:
    names = [f"n{number % 1000:08}/n{number % 1000:08}_{number}.JPEG" for number in range(count)]
    firsts: dict[str, str] = {}
    for name in names:  # links are made faster than files
        folder, path = name.partition("/")[0], f"{root}/many/{name}"
        if firsts.setdefault(folder, path) == path:
            Path(path).parent.mkdir(parents=True)
            Path(path).touch()
        else:
            os.link(firsts[folder], path)
    (root / "many/all.csv").write_text("path,label\n" + "".join(f"{name},{name[:9]}\n" for name in names))
    print(f"Seconds to open {count:,} files, the first time and again")
    start = time.perf_counter()
    folder = opened("ImageFolder", partial(datasets.ImageFolder, root / "many"))
    seconds = (time.perf_counter() - start) / 2
    table = opened("Table", partial(datasets.Table, root / "many/all.csv"))
    np.testing.assert_equal(folder.targets, np.sort(np.arange(count) % 1000))
    np.testing.assert_equal(table.targets, np.arange(count) % 1000)
    return verdict("seconds to list", seconds, most=LISTING_SECONDS)


if __name__ == "__main__":
    main()
