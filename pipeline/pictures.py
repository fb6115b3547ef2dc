"""Drawing a loader's results for a person to look at."""

import colorsys
import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from warpfeed.ops.normalize import Normalize
from warpfeed.ops.op import FloatOp, Op

_GOLDEN_TURN = 0.618034  # between the hues of consecutive labels, which keeps any few of them apart
_STRIPE = 4  # pixels


def to_picture(image: Tensor, ops: Sequence[Op]) -> Image.Image:
    """Of a CHW result of `ops`. `Normalize` is undone, and other operators' results are stretched."""
    values = image.cpu().float() / (255 if image.dtype == torch.uint8 else 1)
    for op in reversed(ops):
        if isinstance(op, Normalize):
            values = (
                values * values.new_tensor(op.std)[:, None, None] + values.new_tensor(op.mean)[:, None, None]
            )
        elif isinstance(op, FloatOp):
            values = (values - values.min()) / (values.max() - values.min())
            break
    planes = values.nan_to_num()[[0, 1, 2] if len(values) >= 3 else [0, 0, 0]]
    return Image.fromarray((planes * 255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())


def draw_mask(picture: Image.Image, mask: Tensor, ignore_index: int) -> Image.Image:
    """A tint for each class but 0, and stripes where it is ignored. The picture may have another size."""
    [[values]] = torch.nn.functional.interpolate(
        mask.cpu().float()[None, None], picture.size[::-1], mode="nearest-exact"
    )
    classes, numbers = np.unique(values.numpy(), return_inverse=True)
    stripes = np.indices(numbers.shape).sum(axis=0) // _STRIPE % 2 * 255
    tints = np.array([_colour(int(label)) for label in classes])[numbers]
    tints = np.where((classes == ignore_index)[numbers, None], stripes[..., None], tints)
    pixels = np.asarray(picture)
    pixels = np.where((classes == 0)[numbers, None], pixels, (pixels + tints) // 2)
    return Image.fromarray(pixels.astype(np.uint8))


def draw_boxes(picture: Image.Image, boxes: Tensor, labels: Tensor, names: Mapping[int, str]) -> None:
    draw = ImageDraw.Draw(picture)
    for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
        draw.rectangle(box, outline=_colour(label), width=2)
        draw.text(
            (box[0] + 3, box[1] + 1),
            names.get(label, str(label)),
            "white",
            stroke_width=1,
            stroke_fill="black",
        )


def with_caption(picture: Image.Image, text: str, side: int) -> Image.Image:
    """In the middle of a square, with a margin and a line of text below."""
    tile = Image.new("RGB", (side + 8, side + 22), "white")
    tile.paste(picture, (4 + (side - picture.width) // 2, 4 + (side - picture.height) // 2))
    draw, text = ImageDraw.Draw(tile), " ".join(text[:side].split())
    while draw.textlength(text) > side:
        text = text[:-2] + "\N{HORIZONTAL ELLIPSIS}"
    draw.text((4 + side // 2, side + 6), text, "black", anchor="ma")
    return tile


def can_draw_text(text: str) -> bool:
    """Return whether Pillow's default font has a glyph for each character, and draws no replacement box."""
    return all(
        character.isspace()
        or (character.isprintable() and _render_glyph(character) != _render_glyph("\uffff"))
        for character in text
    )


@cache
def _render_glyph(character: str) -> bytes:
    image = Image.new("L", (32, 32))
    ImageDraw.Draw(image).text((8, 8), character, 255)
    return image.tobytes()


def lay_out(tiles: Sequence[Image.Image], columns: int) -> Image.Image:
    """Tiles of one size, row by row."""
    width, height = tiles[0].size
    sheet = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height), "white")
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % columns * width, number // columns * height))
    return sheet


def _colour(label: int) -> tuple[int, ...]:
    return tuple(int(255 * share) for share in colorsys.hsv_to_rgb(label * _GOLDEN_TURN % 1, 0.9, 1))
