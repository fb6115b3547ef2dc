"""`warpfeed preview`: a contact sheet of what a recipe does to a dataset."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from warpfeed.datasets.adapters import as_source, float_pixel
from warpfeed.datasets.annotations import Mask, Objects
from warpfeed.datasets.items import Dataset
from warpfeed.datasets.urls import redact_url
from warpfeed.engine import Device
from warpfeed.loader import Loader
from warpfeed.masks import DEFAULT_FILL
from warpfeed.ops.containers import as_ops
from warpfeed.ops.draws import permutation
from warpfeed.ops.op import Op
from warpfeed.ops.pillow import Background
from warpfeed.pictures import can_draw_text, draw_boxes, draw_mask, lay_out, to_picture, with_caption
from warpfeed.recipe import Recipe

SIDE = 224  # of a tile. Images are shrunk, or enlarged by a whole factor, to fit.
RESULTS = 6  # for each sample, unless its views are more
MAX_ROWS = 256


def preview(
    dataset: Dataset,
    ops: Iterable[Op],
    *,
    rows: int,
    seed: int,
    device: Device,
    background: Background = "white",
    dtype: torch.dtype | None = None,
) -> Image.Image:
    """A row for each of some random samples: as it is stored, and as successive epochs give it."""
    if not 1 <= rows <= MAX_ROWS:
        raise ValueError(f"A sheet has 1 to {MAX_ROWS} rows, not {rows}.")
    ops, indices = as_ops(ops), permutation(seed % 2**64, 0, len(dataset))[:rows].tolist()
    dtype = dtype or torch.float32
    recipe = Recipe(
        ops,
        mode="RGB",
        exif=True,
        dtype=dtype,
        background=background,
        channels_last=False,
        stack=True,
        floats=float_pixel(dataset),
    )
    source = as_source(dataset, recipe.to_pixels)
    painter = _Painter(dataset, source.fetch(np.array(indices[:1]), 1).targets[0])
    stored, changed = (
        Loader(
            dataset,
            used,
            batch_sampler=[indices],
            seed=seed,
            device=device,
            dtype=dtype,
            background=background,
        )
        for used in ((), ops)
    )

    [(images, targets)] = stored
    columns = [list(painter.tiles(images, targets, (), [_get_title(source.name(i), i) for i in indices]))]
    for _ in range(max(RESULTS // len(recipe.views), 1)):
        [(images, targets)] = changed
        for view, track in enumerate(recipe.views):
            own_images = images[view] if recipe.has_views else images
            own_targets = targets[view] if recipe.has_views and painter.annotated else targets
            columns.append(list(painter.tiles(own_images, own_targets, track.ops)))
    return lay_out([tile for row in zip(*columns, strict=True) for tile in row], len(columns))


def _get_title(name: str, index: int) -> str:
    """Return the file name of a sample, or its index if the font cannot draw that name."""
    title = os.path.basename("#".join(map(redact_url, name.split("#"))))
    return title if can_draw_text(title) else f"sample {index}"


class _Painter:
    def __init__(self, dataset: Dataset, first_target: Any) -> None:
        self._kind = type(first_target)
        self.annotated = self._kind in (Mask, Objects)
        ignore_index = first_target.ignore_index if self._kind is Mask else None
        self._ignore_index = DEFAULT_FILL if ignore_index is None else ignore_index
        classes = dict(enumerate(getattr(dataset, "classes", None) or ()))
        names = getattr(dataset, "categories", classes) if self._kind is Objects else classes
        self._names = {label: str(name) for label, name in names.items() if can_draw_text(str(name))}

    def tiles(
        self, images: Any, targets: Any, ops: Sequence[Op], titles: Sequence[str] = ()
    ) -> Iterator[Image.Image]:
        for number, (image, target) in enumerate(zip(images, targets, strict=True)):
            if image.ndim != 3:
                raise ValueError(f"The recipe gives tensors of the shape {tuple(image.shape)}, not images.")
            picture = to_picture(image, ops)
            width, height = picture.size
            picture = ImageOps.scale(picture, max(SIDE // max(width, height), 1), Image.Resampling.NEAREST)
            picture.thumbnail((SIDE, SIDE))
            if self._kind is Mask:
                picture = draw_mask(picture, target, self._ignore_index)
            elif self._kind is Objects:
                draw_boxes(picture, target["boxes"] * picture.width / width, target["labels"], self._names)
            caption = ": ".join(filter(None, [f"{height} x {width}", self._describe(target)]))
            caption = titles[number] if titles else caption
            yield with_caption(picture, caption, SIDE)

    def _describe(self, target: Any) -> str:
        if self.annotated or not isinstance(target, torch.Tensor):
            return str(target) if not self.annotated and can_draw_text(str(target)[:SIDE]) else ""
        if not target.ndim:
            label = target.item()
            return "" if label == -1 else self._names.get(label, str(label))
        shares, labels = (values[:2].tolist() for values in target.flatten().sort(descending=True))
        pairs = zip(shares, labels, strict=True)
        return " + ".join(f"{share:.0%} {self._names.get(label, label)}" for share, label in pairs if share)
