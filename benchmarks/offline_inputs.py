"""The offline jobs on other inputs and to other formats, called from Python and so without start-up."""

import argparse
import tempfile
import time
from pathlib import Path

from offline import remove
from pictures import made, mosaic, open_photos, saved
from torch.utils.data import Subset

import warpfeed as wf
from warpfeed import datasets, ops

SHRINK = [ops.Shrink(256)]
JOBS = {
    "check": lambda dataset, out: wf.check(dataset),
    "stats": lambda dataset, out: wf.stats(dataset),
    "copy": lambda dataset, out: wf.preprocess(dataset, [], out),
    "jpeg": lambda dataset, out: wf.preprocess(dataset, [], out, format="jpeg"),
    "jpeg, shrunk to 256": lambda dataset, out: wf.preprocess(dataset, SHRINK, out),
    "png, shrunk to 256": lambda dataset, out: wf.preprocess(dataset, SHRINK, out, format="png"),
}
PNG_FILES = 1_500

# How a file is made, and how many there are.
CASES = {
    "4:2:0 at quality 90": (saved(), 40_000),
    "32 x 32": (saved((32, 32)), 100_000),
    "12 megapixels": (mosaic, 800),
}
MILLION = 1_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="JPEG photographs at any depth")
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of files")
    options = parser.parse_args()
    photos = open_photos(options.folder)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        for name, (maker, count) in CASES.items():
            print(name)
            with made(photos, maker, int(count * options.scale)) as root:
                dataset = datasets.ImageFolder(root)
                for job in JOBS:
                    time_job(
                        job,
                        Subset(dataset, range(len(dataset))[:PNG_FILES]) if "png" in job else dataset,
                        out,
                    )
                if name == "32 x 32":
                    time_opening(Subset(dataset, [0] * int(MILLION * options.scale)), out)


def time_job(job: str, dataset: Subset | datasets.ImageFolder, out: Path) -> None:
    for part in Subset(dataset, range(len(dataset) // 20 + 1)), dataset:  # the first may compile
        start = time.perf_counter()
        result = JOBS[job](part, out)
        seconds = time.perf_counter() - start
        assert (len(datasets.Shards(out)) if out.exists() else result.images) == len(part)
        remove(out)
    print(f"  {job:24} {len(dataset) / seconds:9,.0f} images/s", flush=True)


def time_opening(dataset: Subset, out: Path) -> None:
    wf.preprocess(dataset, [], out)
    start = time.perf_counter()
    shards = datasets.Shards(out)
    print(f"  {len(shards):,} samples open in {time.perf_counter() - start:.2f} s", flush=True)
    assert shards[-1][0] == Path(dataset[-1][0]).read_bytes()
    remove(out)


if __name__ == "__main__":
    main()
