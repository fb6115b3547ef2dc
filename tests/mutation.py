"""Damaging JPEG files, and comparing what the kernels make of them with Pillow."""

import io
import math
from collections import Counter

import numpy as np
import reference
import torch
from emulator import EmulatedGpu, allocate_apart
from images import SAMPLINGS, SOF, assemble, encode, exif, find, jpeg, take_apart, textured
from PIL import ExifTags, Image
from torchvision.transforms.v2 import functional as F

import warpfeed as wf
from warpfeed import engine, helpers, ops
from warpfeed.ops.cuda import gpu, pinned

RECIPES = [], [ops.RandomResizedCrop(8, scale=(0.02, 1))]


def damage(file, random, start, end=None):
    data, at = bytearray(file), random.integers(start, end or len(file))
    match random.integers(6):
        case 0:
            data[at] ^= 1 << random.integers(8)
        case 1:
            data[at : at + 8] = random.bytes(8)
        case 2:
            data[at:at] = [b"\xff", b"\xff\0\xff\0", b"\xff\xd3", b"\xff\xd9", b"\0"][random.integers(5)]
        case 3:
            del data[at : at + random.integers(1, 40)]
        case 4:
            data[at:] = b"\xff\xd9"
        case 5:
            del data[at:]
    return bytes(data)


def falsify(file, random):
    """A header that lies: about the size, the sampling, a table, or a segment's length."""
    segments, scan = take_apart(file)
    frame, number = find(segments, SOF), random.integers(len(segments))
    contents, side = segments[number][1], 1 + 2 * random.integers(2)
    match random.integers(7):
        case 0:
            size = int.from_bytes(frame[side : side + 2]) + int(random.integers(-20, 21))
            frame[side : side + 2] = max(size, 0).to_bytes(2)
        case 1:
            frame[side : side + 2] = int(2 ** random.uniform(0, 16)).to_bytes(2)
        case 2:
            frame[7] = random.choice([0x11, 0x12, 0x21, 0x22, 0x41, 0x00, 0x33])
        case 3:
            contents[random.integers(len(contents))] = random.integers(256)
        case 4:
            segments.insert(-1, [0xDD, bytearray(int(random.integers(12)).to_bytes(2))])
        case 5:
            segments.insert(random.integers(len(segments)), segments[number])
        case 6:
            data, at = bytearray(file), len(assemble(segments[:number], b"")) + 2
            length = random.choice([0, 1, 2, 65535, len(contents) + random.integers(6)])
            data[at : at + 2] = int(length).to_bytes(2)
            return bytes(data)
    return assemble(segments, scan)


def mutate(file, random):
    header = len(file) - len(take_apart(file)[1])
    kind = random.integers(5)
    if kind == 0:
        return damage(file, random, 0, header)
    file = falsify(file, random) if kind <= 2 else file
    for _ in range(random.integers(kind > 2, 3) if kind > 1 else 0):
        file = damage(file, random, min(header, len(file) - 1))
    return file


def sound_file(random):
    side = 260 if random.integers(40) == 0 else 48  # some span several tiles
    image = textured(*random.integers(side // 3 if side > 48 else 1, side, 2), random.integers(2**32))
    options = {
        "quality": int(random.choice([5, 50, 90, 100])),
        "restart_marker_blocks": int(random.choice([0, 0, 1, 4])),
        "optimize": side == 48 and bool(random.integers(2)),
        "exif": exif(int(random.integers(1, 9))) if random.integers(4) == 0 else b"",
    }
    return jpeg(image, random.choice(SAMPLINGS), **options)


class Fuzzer:
    """Takes over the process: its GPU is the emulator, and each buffer is an allocation of its own."""

    def __init__(self, cache):
        emulated = EmulatedGpu(cache)
        engine.find_gpu, gpu.Gpu.allocate = lambda name: emulated, allocate_apart
        pinned.MAX_BYTES, helpers.FILES_WITHOUT, Image.MAX_IMAGE_PIXELS = 0, math.inf, 200_000

    def check(self, seed, count):
        random = np.random.default_rng(seed)
        originals = [sound_file(random) for _ in range(25)]
        files = [mutate(originals[number % len(originals)], random) for number in range(count)]
        recipe = RECIPES[random.integers(len(RECIPES))]
        options = {
            "batch_size": 50,
            "seed": 0,
            "dtype": torch.uint8,
            "on_error": "skip",
            "return_index": True,
        }
        loader = wf.Loader([(file, 0) for file in files], recipe, **options)
        results = {
            int(i): image for images, _, indices in loader for i, image in zip(indices, images, strict=True)
        }
        refused = {index: name for index, name, _ in loader.skipped}

        for number, file in enumerate(files):
            name = f"file {number} of the round with seed {seed}"
            if (expected := _pillows(file)) is None:
                assert refused.get(number) == f"item {number}", name
            else:
                assert number in results, name
                reference.assert_equal(
                    results[number], reference.transform(expected, recipe, place=number), name
                )
        by_pillow = loader.timings().pillow_files.total()
        return Counter(kernels=len(results) - by_pillow, pillow=by_pillow, refused=len(refused))


def _pillows(file):
    """None if it refuses the file. Damaged metadata is no reason to."""
    try:
        stored = reference.decode(file, exif=False)
    except Exception:
        return None
    try:
        orientation = Image.open(io.BytesIO(file)).getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:
        return stored
    # exif_transpose rewrites the other tags, and fails at a damaged one, so it gets this tag alone.
    is_valid = orientation in range(2, 9)
    return (
        reference.decode(encode(F.to_pil_image(stored), "PNG", exif=exif(int(orientation))))
        if is_valid
        else stored
    )
