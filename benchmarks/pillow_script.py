"""The offline jobs as a tuned Pillow script does them, with a process for each core and no torch.

It writes the same images and members, but no index, and does not wait for the disk.
"""

import io
import json
import os
import sys
import tarfile
from functools import partial
from multiprocessing import Pool

import numpy as np
from PIL import Image, ImageOps

RESIZE, CROP, QUALITY = 256, 224, 95
TASK_FILES = 250

Samples = list[tuple[str, int]]


def load(path: str) -> Image.Image:
    image: Image.Image = Image.open(path)
    ImageOps.exif_transpose(image, in_place=True)
    return image if image.mode == "RGB" else image.convert("RGB")


def shrink(image: Image.Image) -> Image.Image:
    if (short := min(image.size)) <= RESIZE:
        return image
    return image.resize([RESIZE * side // short for side in image.size], Image.Resampling.BILINEAR)


def crop(image: Image.Image) -> Image.Image:
    left, top = (round((side - CROP) / 2) if side >= CROP else -((CROP - side) // 2) for side in image.size)
    return image.crop((left, top, left + CROP, top + CROP))


def jpeg(out: str, first: int, samples: Samples) -> int:
    with tarfile.open(f"{out}/{first:09}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for index, (path, label) in enumerate(samples, first):
            shrink(load(path)).save(file := io.BytesIO(), "JPEG", quality=QUALITY, comment=b"")
            note = json.dumps({"origin": path}).encode()
            for extension, data in ("jpg", file.getvalue()), ("cls", b"%d" % label), ("json", note):
                info = tarfile.TarInfo(f"{index:09}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return len(samples)


def npy(out: str, first: int, samples: Samples) -> int:
    images = np.empty((len(samples), 3, CROP, CROP), np.uint8)
    for image, (path, _) in zip(images, samples, strict=True):
        image[:] = np.asarray(crop(shrink(load(path)))).transpose(2, 0, 1)
    np.save(f"{out}/{first:09}.npy", images)
    return len(samples)


def stats(out: str, first: int, samples: Samples) -> np.ndarray:
    return np.sum([load(path).histogram() for path, _ in samples], axis=0)


def check(out: str, first: int, samples: Samples) -> int:
    for path, _ in samples:
        Image.open(path).load()
    return len(samples)


def main(job: str, root: str, out: str) -> None:
    folders = enumerate(f"{root}/{name}" for name in sorted(os.listdir(root)))
    samples = [
        (f"{folder}/{name}", label) for label, folder in folders for name in sorted(os.listdir(folder))
    ]
    tasks = [(first, samples[first : first + TASK_FILES]) for first in range(0, len(samples), TASK_FILES)]
    os.makedirs(out)
    with Pool(len(os.sched_getaffinity(0))) as pool:
        total = sum(pool.starmap(partial(globals()[job], out), tasks, chunksize=1))
    if job == "stats":
        counts, levels = np.reshape(total, (3, 256)), np.arange(256) / 255
        mean, squares = (counts @ levels**power / counts.sum(axis=1) for power in (1, 2))
        print(json.dumps({"mean": mean.tolist(), "std": np.sqrt(squares - mean**2).tolist()}))
    else:
        print(json.dumps({"images": total}))


if __name__ == "__main__":
    main(*sys.argv[1:])
