"""Whole offline commands, beside a Pillow script with a process for each core.

Exits with 1 if a target is missed.
"""

import argparse
import json
import math
import mmap
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from loader import verdict

from warpfeed import datasets

CLASS_FILES = 1_000
REAL_CLASSES = 16  # folders of hard links. Further classes are links to them.
DISK_SHARE = 0.8  # of its measured rate, that counts as its limit
BYTES_FOR_A_FILE = 128  # by which memory may grow, for its path and its label

WARPFEED = [sys.executable, "-c", "from warpfeed.cli import main; main()"]
SCRIPT = [sys.executable, str(Path(__file__).with_name("pillow_script.py"))]


class Case(NamedTuple):
    arguments: str
    files: int
    peer_files: int  # fewer, since its rate does not depend on them
    times_pillow: int


CASES = {
    "jpeg": Case("preprocess --resize 256", 400_000, 32_000, 4),
    "npy": Case("preprocess --resize 256 --crop 224 --format npy", 160_000, 32_000, 4),
    "stats": Case("stats", 4_000_000, 48_000, 20),
    "check": Case("check", 4_000_000, 48_000, 20),
}


class Run(NamedTuple):
    seconds: float
    mib: float  # the most that was resident
    result: Any


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="photographs at any depth")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        link_files(options.folder, Path(scratch))
        met = [ok for name in options.cases for ok in compare(name, Path(scratch), options.scale)]
    sys.exit(0 if all(met) else 1)


def compare(name: str, scratch: Path, scale: float) -> list[bool]:
    case, ours, theirs = CASES[name], scratch / "ours", scratch / "theirs"
    files, peer_files = (max(int(count * scale) // CLASS_FILES, 1) * CLASS_FILES for count in case[1:3])
    command, *flags = case.arguments.split()

    def warpfeed(count: int) -> Run:
        remove(ours)
        places = tree(scratch, count), *([ours] if command == "preprocess" else [])
        return run([*WARPFEED, command, *places, *flags, "--json"])

    print(f"\nwarpfeed {case.arguments}")
    peer = run([*SCRIPT, name, tree(scratch, peer_files), theirs])
    check_agreement(name, warpfeed(peer_files).result, peer.result, ours, theirs)  # which also compiles
    remove(theirs)
    start_up = warpfeed(CLASS_FILES).seconds
    tenth, whole = warpfeed(max(files // 10, CLASS_FILES)), warpfeed(files)
    assert whole.result.get("samples", whole.result.get("images")) == files
    rate, peer_rate = files / whole.seconds, peer_files / peer.seconds
    print(f"  Pillow   {peer_files:9,} files in {peer.seconds:5.1f} s: {peer_rate:7,.0f} images/s")
    print(f"  warpfeed {files:9,} files in {whole.seconds:5.1f} s: {rate:7,.0f} images/s")
    busy = whole.seconds - start_up if whole.seconds > 1.5 * start_up else math.nan  # too short to tell
    print(f"  start-up {start_up:.1f} s; without it {files / busy:,.0f} images/s")
    is_fast = verdict("times Pillow", rate / peer_rate, least=case.times_pillow)
    if command == "preprocess":
        began = time.perf_counter()
        assert len(datasets.Shards(ours)) == files
        print(f"  the output opens in {time.perf_counter() - began:.2f} s")
        remove(ours)
        size = whole.result["bytes"]
        written, disk = size / busy, disk_rate(scratch, size // 3)
        print(f"  {size / 1e9:.1f} GB at {written / 1e9:.2f} GB/s; plain writes reach {disk / 1e9:.2f} GB/s")
        if name == "npy" and not is_fast:
            is_fast = verdict("of the disk's rate", written / disk, least=DISK_SHARE)
    print(f"  memory: {tenth.mib:,.0f} MiB for a tenth of the files, {whole.mib:,.0f} MiB for all")
    allowed = round(128 + BYTES_FOR_A_FILE * files / 2**20)
    return [is_fast, verdict("MiB of growth", max(whole.mib - tenth.mib, 0), most=allowed)]


def check_agreement(name: str, ours: Any, theirs: Any, our_folder: Path, their_folder: Path) -> None:
    """Pillow 13 swaps the passes of a resize for some shapes, which moves pixels by a level."""
    if name == "stats":
        np.testing.assert_allclose([ours["mean"], ours["std"]], [theirs["mean"], theirs["std"]], rtol=1e-12)
    elif name == "check":
        assert (ours["images"], ours["bad"]) == (theirs["images"], [])
    elif name == "npy":
        expected = np.load(min(their_folder.iterdir()))
        found = np.load(our_folder / "images-000000.npy", mmap_mode="r")[: len(expected)]
        assert abs(found.astype(int) - expected).max() <= 1
    else:
        with tarfile.open(min(their_folder.iterdir())) as tar:
            files = [tar.extractfile(info).read() for info in tar if info.name.endswith(".jpg")]
        dataset = datasets.Shards(our_folder)
        equal = sum(dataset[index][0] == file for index, file in enumerate(files))
        print(f"  {equal} of the first {len(files)} files are Pillow's, byte for byte")
        assert equal >= 0.95 * len(files)


def run(command: list[Any]) -> Run:
    """Memory is sampled, since the system's own peak for a child begins at its parent's."""
    start, pages = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None:
            pages = max(pages, int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]))
            time.sleep(0.02)
        seconds, _ = time.perf_counter() - start, output.seek(0)
        assert not process.returncode, output.read()
        return Run(seconds, pages * mmap.PAGESIZE / 2**20, json.load(output))


def link_files(folder: str, scratch: Path) -> None:
    photos = datasets.ImageFolder(folder, labels=False)
    copies = [shutil.copyfile(path, scratch / f"{number}.jpg") for number, (path, _) in enumerate(photos)]
    for number in range(REAL_CLASSES * CLASS_FILES):
        (place := scratch / f"class-{number // CLASS_FILES}").mkdir(exist_ok=True)
        os.link(copies[number % len(copies)], place / f"{number:05}.jpg")


def tree(scratch: Path, files: int) -> Path:
    if not (root := scratch / f"files-{files}").exists():
        root.mkdir()
        for label in range(files // CLASS_FILES):
            (root / f"{label:05}").symlink_to(scratch / f"class-{label % REAL_CLASSES}")
    return root


def disk_rate(scratch: Path, size: int) -> float:
    """In bytes a second, of four threads that write a file each and wait for the disk."""
    block, folder = os.urandom(16 << 20), scratch / "disk"
    blocks = size // (4 * len(block)) + 1

    def write(name: str) -> None:
        with (folder / name).open("wb", buffering=0) as file:
            file.writelines([block] * blocks)
            os.fsync(file.fileno())

    folder.mkdir()
    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    seconds = time.perf_counter() - start
    remove(folder)
    return 4 * blocks * len(block) / seconds


def remove(folder: Path) -> None:
    """And let the disk come to rest."""
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()


if __name__ == "__main__":
    main()
