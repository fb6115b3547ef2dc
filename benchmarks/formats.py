"""Files that go through Pillow: warpfeed beside a DataLoader with a worker for each core.

Exits with 1 if a target is missed.
"""

import argparse
import sys

import peers
import torch
from inputs import TRAINING, time_loader
from loader import report, verdict
from pictures import made, open_photos, saved
from timing import measure

from warpfeed import datasets
from warpfeed.prefetch import thread_count

TIMES_DATALOADER = 1

# How a file is made, and how many there are.
CASES = {
    "PNG": (saved(format="PNG"), 12_800),
    "WebP": (saved(format="WEBP", quality=80), 12_800),
    "progressive JPEG": (saved(progressive=True), 12_800),
    "PNG, 64 x 64": (saved((64, 64), format="PNG"), 25_600),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="photographs at any depth")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=6)
    options = parser.parse_args()
    photos, cores, met = open_photos(options.folder), thread_count(), []
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name in options.cases:
        print(name)
        with made(photos, *CASES[name]) as root:
            ours = time_loader("warpfeed", datasets.ImageFolder(root), TRAINING, {}, options.seconds)
            # Workers deliver in waves of a batch each. Small batches keep those from deciding a short timing.
            stream = peers.dataloader_stream(root, "training", 64, cores, device)
            theirs = report(f"DataLoader, {cores} workers", measure([stream], options.seconds))
            del stream
        met.append(verdict("times the DataLoader", ours / theirs, least=TIMES_DATALOADER))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
