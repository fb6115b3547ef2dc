"""Effects on one CHW image at a time, by torch and torchvision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfeed.ops.effects import kinds
from warpfeed.ops.effects.kinds import Effect, Recolour, Sharpen, Warp


def functional() -> Any:
    """Importing it takes a second, which only a recipe that needs it should pay."""
    from torchvision.transforms.v2 import functional

    return functional


def apply_effects(effects: Sequence[Effect], number: int, image: Tensor) -> Tensor:
    """With the parameters of the batch's image of that number."""
    for effect in effects:
        if isinstance(effect, Recolour):
            for kind, amount in zip(effect.kinds[:, number], effect.amounts[:, number].tolist(), strict=True):
                image = _recolour(image, kind, amount)
        elif effect.chosen[number] and isinstance(effect, Sharpen):
            image = functional().adjust_sharpness(image, float(effect.factors[number]))
        elif effect.chosen[number] and isinstance(effect, Warp):
            image = _warp(image, effect, number)
    return image


def _recolour(image: Tensor, kind: int, amount: float) -> Any:
    match kind:
        case kinds.BRIGHTNESS:
            return functional().adjust_brightness(image, amount)
        case kinds.CONTRAST:
            return functional().adjust_contrast(image, amount)
        case kinds.SATURATION:
            return functional().adjust_saturation(image, amount)
        case kinds.HUE:
            return functional().adjust_hue(image, amount)
        case kinds.POSTERIZE:
            return functional().posterize(image, int(amount))
        case kinds.SOLARIZE:
            return functional().solarize(image, amount)
        case kinds.AUTOCONTRAST:
            return functional().autocontrast(image)
        case kinds.EQUALIZE:
            return functional().equalize(image)
        case kinds.PERMUTE if len(image) > 1:
            return image[[int(amount) >> 4 * channel & 15 for channel in range(3)]]
    return image


def _warp(image: Tensor, warp: Warp, number: int) -> Any:
    """torchvision's own function takes no matrix."""
    (_, height, width), values = image.shape, image.float()
    y, x = (torch.arange(size, device="cpu") - (size - 1) / 2 for size in warp.sizes[:, number].tolist())
    rows = torch.from_numpy(warp.matrices[number]) / values.new_tensor([[width / 2], [height / 2]])
    # A matrix product would break ties differently on each kind of processor.
    grid = (x.float()[:, None] * rows[:, 0] + y.float()[:, None, None] * rows[:, 1] + rows[:, 2])[None]
    planes = torch.cat([values, values.new_ones(1, height, width)])[None]
    [sampled] = torch.nn.functional.grid_sample(planes, grid, warp.filter, align_corners=False)
    values, covered = sampled[:-1], sampled[-1]
    if warp.fill is not None:
        fill = values.new_tensor(warp.fill)[:, None, None]
        is_nearest = warp.filter == "nearest"
        values = values.where(covered > 0, fill) if is_nearest else (values - fill) * covered + fill
    return values if image.is_floating_point() else values.round().clamp(0, 255).byte()
