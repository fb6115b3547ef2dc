"""Seconds from torch's import to a new process's first batch, with and without compiled kernels.

Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from loader import verdict
from pictures import spread

MOST_SECONDS = {"empty": 20, "full": 3}

PROGRAM = """
import sys, time, torch
start = time.perf_counter()
import warpfeed as wf
from warpfeed import datasets, ops
normalize = ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD)
recipe = [ops.RandomResizedCrop(224), ops.RandomHorizontalFlip(), normalize]
dataset = datasets.ImageFolder(sys.argv[1])
loader = wf.Loader(dataset, recipe, batch_size=256, shuffle=True, dtype=torch.float16)
images, labels = next(iter(loader))
images = images.cpu()
print(time.perf_counter() - start)
assert images.shape == (256, 3, 224, 224) and 0.5 < images.float().std() < 2
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="photographs at any depth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as caches:
        spread(options.folder, Path(root), 2560)
        names = "NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"
        environment = os.environ | {name: f"{caches}/{name}" for name in names}
        command = [sys.executable, "-P", "-c", PROGRAM, root]
        empty, *full = (float(subprocess.check_output(command, env=environment)) for _ in range(4))
    times = {"empty": empty, "full": statistics.median(full)}
    met = [
        verdict(f"seconds with {name} caches", times[name], most=most) for name, most in MOST_SECONDS.items()
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
