"""`Loader` and `decode` on inputs and settings other than the headline's, each checked against Pillow."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from loader import NORMALIZE, RECIPES, epochs, report
from pictures import Maker, made, open_photos, saved
from PIL import Image
from timing import measure

import warpfeed as wf
from warpfeed import datasets, ops

TRAINING = RECIPES["training"]


def turned() -> bytes:
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif.tobytes()


# How a file is made, how many there are, and for each name the ops and the loader's settings.
CASES: list[tuple[Maker, int, dict[str, tuple[list[Any], dict[str, Any]]]]] = [
    (
        saved(),
        12_800,
        {
            "4:2:0 at quality 90": (TRAINING, {}),
            "  float32, channels last": (TRAINING, {"dtype": torch.float32, "channels_last": True}),
            "  bicubic": ([ops.RandomResizedCrop(224, interpolation="bicubic"), NORMALIZE], {}),
        },
    ),
    (saved(restart_marker_rows=1), 12_800, {"  with restart markers": (TRAINING, {})}),
    (saved(exif=turned()), 12_800, {"  turned by EXIF": (TRAINING, {})}),
    (saved((32, 32)), 25_600, {"32 x 32, padded crop": ([ops.RandomCrop(32, padding=4), NORMALIZE], {})}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="JPEG photographs at any depth")
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    source = datasets.ImageFolder(options.folder, labels=False)
    paths = [source.name(number % len(source)) for number in range(1024)]
    photos = open_photos(options.folder)

    print("Loader; unless stated, the training recipe at batch 256 in float16")
    for make, count, ways in CASES:
        with made(photos, make, count) as root:
            for name, (recipe, settings) in ways.items():
                time_loader(name, datasets.ImageFolder(root), recipe, settings, options.seconds)

    print("decode, in milliseconds a call")
    for count in (1, 16, 1024):
        time_decode([Path(path).read_bytes() for path in paths[:count]])


def time_loader(
    name: str, dataset: Any, recipe: list[Any], settings: dict[str, Any], seconds: float
) -> float:
    settings = {"batch_size": 256, "dtype": torch.float16} | settings
    make = partial(wf.Loader, dataset, recipe, shuffle=True, seed=0, **settings)
    images, expected = (next(iter(make(batch_size=16, device=device)))[0].cpu() for device in (None, "cpu"))
    torch.testing.assert_close(images, expected, rtol=0, atol=0)
    return report(name, measure([epochs(make())], seconds))


def time_decode(files: list[bytes]) -> None:
    torch.testing.assert_close(wf.decode(files[:16]), wf.decode(files[:16], device="cpu"), check_device=False)
    tensors = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    peer = partial(torchvision.io.decode_jpeg, tensors, mode="RGB", device=device)
    ours, theirs = milliseconds(partial(wf.decode, files)), milliseconds(peer)
    print(
        f"  {len(files):4} files: warpfeed {ours:7.2f}, torchvision's decode_jpeg {theirs:7.2f}", flush=True
    )


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    main()
