"""Small datasets in each format, in which a sample's label says which image it is."""

import io
import tarfile
import time
from functools import cache

import pyarrow
import reference
import torch
from images import encode, jpeg, textured
from pyarrow import parquet

import warpfeed as wf
from warpfeed import ops

CROP = [ops.CenterCrop(12)]
AUGMENT = [ops.RandomResizedCrop(8), ops.RandomHorizontalFlip()]


@cache
def picture(number):
    """A file's bytes. Some need Pillow."""
    image = textured(14 + number % 5, 20 - number % 7, number)
    return encode(image, "PNG") if number % 9 == 4 else jpeg(image)


def pairs(numbers):
    return [(picture(number), number) for number in numbers]


def members(numbers):
    return [part for n in numbers for part in [(f"{n:05}.jpg", picture(n)), (f"{n:05}.cls", b"%d" % n)]]


def write_tar(path, files, mode="w", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, data in files:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_folder(root, numbers):
    """With the classes even and odd. Returns the paths, in the order of an ImageFolder."""
    paths = sorted((root / ["even", "odd"][n % 2] / f"{n:03}.jpg", n) for n in numbers)
    for path, number in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number))
    return [path for path, _ in paths]


def read_tars(folder):
    """The name and the bytes of every member."""
    members = []
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as tar:
            members += [(info.name, tar.extractfile(info).read()) for info in tar]
    return members


def snapshot(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def write_parquet(path, files, labels, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [file and {"bytes": file, "path": "a.jpg"} for file in files]
    table = pyarrow.table({"image": images, "label": list(labels)}, metadata=metadata)
    parquet.write_table(table, path, **options)
    return path


def checked_labels(dataset, device="cpu", **options):
    """One epoch's, after comparing each image with the picture that its label names."""
    options = {"batch_size": 5, "seed": 0} | options
    return check(wf.Loader(dataset, CROP, device=device, dtype=torch.uint8, **options))


def check(batches):
    labels = []
    for images, targets, *_ in batches:
        for image, label in zip(images, targets.tolist(), strict=True):
            reference.assert_equal(image, cropped(label), f"label {label}")
            labels.append(label)
    return labels


@cache
def cropped(number):
    return reference.transform(reference.decode(picture(number)), CROP)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert condition()


def epochs(loader, count):
    """Their contents."""
    return [contents(loader) for _ in range(count)]


def contents(batches):
    """In a form that == compares."""
    return [[tensor.tolist() for tensor in batch] for batch in batches]
