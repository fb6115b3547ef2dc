"""Making datasets of many kinds from some photographs."""

import itertools
import os
import random
import shutil
import string
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from warpfeed import datasets

Maker = Callable[[list[Image.Image], Path], None]

PICTURES = 20


def open_photos(folder: str) -> list[Image.Image]:
    source = datasets.ImageFolder(folder, labels=False)
    return [Image.open(source.name(number % len(source))).convert("RGB") for number in range(2 * PICTURES)]


def spread(folder: str, root: Path, count: int) -> None:
    """Copy images into 100 classes. Links would let the processor's cache hold them all."""
    images = datasets.ImageFolder(folder, labels=False)
    for number in range(count):
        source = Path(images.name(number % len(images)))
        (root / f"{number % 100:03}").mkdir(exist_ok=True)
        shutil.copyfile(source, root / f"{number % 100:03}" / f"{number:07}{source.suffix}")
    os.sync()  # so that writing them out does not fall into a timing


@contextmanager
def made(photos: list[Image.Image], make: Maker, count: int) -> Iterator[str]:
    """A tree of so many files, which repeat a few pictures."""
    with tempfile.TemporaryDirectory() as pictures, tempfile.TemporaryDirectory() as root:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda n: make(photos[n:], Path(pictures, f"{n}.jpg")), range(PICTURES)))
        spread(pictures, Path(root), count)
        yield root


@contextmanager
def repeated(root: str, times: int) -> Iterator[str]:
    """A tree that has all files of another so many times, for longer epochs."""
    with tempfile.TemporaryDirectory() as links:
        for number in range(times):
            Path(links, str(number)).symlink_to(root)
        yield links


def saved(size: tuple[int, int] | None = None, **options: Any) -> Maker:
    return lambda photos, path: (
        photos[0].resize(size or photos[0].size).save(path, **{"quality": 90, **options})
    )


def scattered(least: int, most: int) -> Maker:
    """Each picture draws its width and its height."""

    def make(photos: list[Image.Image], path: Path) -> None:
        width, height = random.Random(path.stem).sample(range(least, most), 2)
        saved((width, height))(photos, path)

    return make


def one_progressive(photos: list[Image.Image], path: Path) -> None:
    saved(progressive=path.stem == "0")(photos, path)


def mosaic(photos: list[Image.Image], path: Path) -> None:
    image = Image.new("RGB", (4000, 3000))
    for photo, corner in zip(
        itertools.cycle(photos), itertools.product(range(0, 4000, 500), range(0, 3000, 375))
    ):
        image.paste(photo.resize((500, 375)), corner)
    image.save(path, quality=90)


def product_shot(photos: list[Image.Image], path: Path) -> None:
    """Every other one has Huffman tables of its own, with which white is a run of zeros."""
    image = Image.new("RGB", (1000, 1000), "white")
    image.paste(photos[0].resize((500, 375)), (250, 300))
    image.save(path, quality=90, optimize=int(path.stem) % 2)


def document(photos: list[Image.Image], path: Path) -> None:
    """An A4 page at 200 dots an inch, more or less full; grey or colour, with either kind of tables."""
    number = int(path.stem)
    page, letters = Image.new("L" if number % 4 < 2 else "RGB", (1654, 2339), "white"), random.Random(number)
    lines = ("".join(letters.choices(string.ascii_lowercase + "     ", k=90)) for _ in range(6 + 2 * number))
    ImageDraw.Draw(page).multiline_text((170, 200), "\n".join(lines), "black", font_size=28, spacing=16)
    page.save(path, quality=75, optimize=number % 2)
