"""Generated masks and boxes, and torchvision's reference recipes for them in a DataLoader."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import io, tv_tensors
from torchvision.transforms import v2

from warpfeed import datasets

FORMS = "Pillow", "tensors"  # in which the workers decode and transform
OBJECTS = 7  # in an image, as in COCO
VARIETY = 5  # masks of each size


def segmentation_ops(library: Any, **padding: Any) -> list[Any]:
    crop = library.RandomCrop(480, pad_if_needed=True, **padding)
    return [library.RandomResize(260, 1040), library.RandomHorizontalFlip(), crop]


def detection_ops(library: Any) -> list[Any]:
    return [library.RandomShortestSize(tuple(range(480, 801, 32)), 1333), library.RandomHorizontalFlip()]


def write_annotations(images: Path, root: Path) -> tuple[Path, Path]:
    """A folder of palette PNG files with outlined shapes, like Pascal VOC's, and a COCO file."""
    paths = sorted(images.rglob("*.*"))
    (masks := root / "masks").mkdir()

    def annotate(number: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        with Image.open(paths[number]) as image:
            width, height = image.size[:: -1 if image.getexif().get(0x0112, 1) > 4 else 1]
        mask, boxes = _shapes(width, height, number % VARIETY)
        (masks / f"{paths[number].stem}.png").write_bytes(mask)
        entry = {"id": number, "file_name": str(paths[number]), "width": width, "height": height}
        return entry, [{"image_id": number, "category_id": 1 + n, "bbox": box} for n, box in enumerate(boxes)]

    with ThreadPoolExecutor(4) as pool:
        entries, objects = zip(*pool.map(annotate, range(len(paths))), strict=True)
    document = {"images": entries, "annotations": [entry for own in objects for entry in own]}
    (root / "objects.json").write_text(json.dumps(document))
    return masks, root / "objects.json"


@cache
def _shapes(width: int, height: int, seed: int) -> tuple[bytes, list[list[float]]]:
    random, mask, boxes = np.random.default_rng(seed), Image.new("P", (width, height)), []
    mask.putpalette(random.bytes(768))
    for label in range(1, OBJECTS + 1):
        angles, reach = np.linspace(0, 2 * np.pi, 24), random.uniform(0.05, 0.25) * random.uniform(0.7, 1, 24)
        points = (random.uniform(0.25, 0.75, 2) + (reach * [np.cos(angles), np.sin(angles)]).T) * mask.size
        ImageDraw.Draw(mask).polygon(points.ravel().tolist(), fill=label, outline=255)
        boxes.append([*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()])
    mask.save(file := BytesIO(), "PNG")
    return file.getvalue(), boxes


class _Samples(Dataset[Any]):
    """Images and masks stay uint8, which is the least for the workers to send."""

    def __init__(self, dataset: Any, form: str) -> None:
        self.dataset, self.form, self.has_masks = dataset, form, isinstance(dataset, datasets.Segmentation)
        fill = {tv_tensors.Mask: 255, "others": 0}
        steps = (
            segmentation_ops(v2, fill=fill)
            if self.has_masks
            else [*detection_ops(v2), v2.SanitizeBoundingBoxes()]
        )
        self.transform = v2.Compose([*steps, v2.PILToTensor()])

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        path, target = self.dataset[index]
        is_pillow = self.form == "Pillow"
        image = Image.open(path).convert("RGB") if is_pillow else io.decode_image(path, "RGB")
        if self.has_masks:
            return self.transform(image, tv_tensors.Mask(Image.open(target.path)))
        boxes = tv_tensors.BoundingBoxes(
            target.boxes.astype(np.float32), format="XYXY", canvas_size=target.size
        )
        return self.transform(image, {"boxes": boxes, "labels": torch.tensor(target.labels)})


def _pack(samples: list[Any]) -> list[torch.Tensor]:
    """Three tensors for a batch, since each that a worker sends costs a file descriptor."""
    images, targets = zip(*samples, strict=True)
    parts = (
        [image.flatten() for image in images],
        *([target[key] for target in targets] for key in targets[0]),
    )
    return [torch.cat(part) for part in parts]


def dataloader_stream(dataset: Any, batch_size: int, workers: int, form: str) -> Iterator[int]:
    """One endless epoch. The GPU converts the results."""
    samples, normalize = _Samples(dataset, form), peers.torchvision_normalize(torch.float16)
    sampler = RandomSampler(samples, replacement=True, num_samples=10**9)
    collate = None if samples.has_masks else _pack
    for batch in DataLoader(
        samples, batch_size, sampler=sampler, num_workers=workers, collate_fn=collate, pin_memory=True
    ):
        images, *targets = (tensor.to("cuda", non_blocking=True) for tensor in batch)
        images, targets = (
            (normalize(images), targets[0].long()) if samples.has_masks else (images.half() / 255, targets)
        )
        yield batch_size
