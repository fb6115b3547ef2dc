"""The parameters that an op's random numbers stand for, in the form of torchvision's `make_params`.

Images must match torchvision's with these parameters, and the parameters must follow its distributions.
Since they fix which number serves what, they also keep a seed's batches from changing.
"""

import math

import numpy as np
import torch
from torchvision.transforms import v2

from warpfeed import ops

JITTERS = "brightness", "contrast", "saturation", "hue"
OPERATIONS = (
    *("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color", "Contrast"),
    *("Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize", "Identity"),
)
CHANNEL_ORDERS = [0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]


def numbers(draws, count=25):
    return draws.uniform(count)[:, 0].tolist()


def between(bounds, share):
    return bounds[0] + (bounds[1] - bounds[0]) * share


def branch(op, share):
    if isinstance(op, ops.RandomApply):
        return 0, op.transforms if share < op.p else ()
    weights = np.cumsum(op.p or [1] * len(op.transforms))
    number = int((weights / weights[-1]).searchsorted(share, "right"))
    chosen = op.transforms[number]
    return number, chosen if isinstance(chosen, tuple) else (chosen,)


def operations(op, height, width, draws):
    """Names and magnitudes, the latter from torchvision's own tables."""
    is_trivial, space = (
        isinstance(op, ops.TrivialAugmentWide),
        getattr(v2, type(op).__name__)._AUGMENTATION_SPACE,
    )
    for own in [draws] if is_trivial else map(draws.within, range(op.num_ops)):
        which, strength, sign = numbers(own, 3)
        name = OPERATIONS[int(which * len(space))]
        table, signed = space[name]
        magnitudes = table(op.num_magnitude_bins, height, width)
        at = int(strength * op.num_magnitude_bins) if is_trivial else op.magnitude
        magnitude = 0.0 if magnitudes is None else float(magnitudes[at])
        yield name, -magnitude if signed and sign < 0.5 else magnitude


def parameters(op, height, width, draws, channels=3):
    u = numbers(draws)

    def scaled(factor):
        return {"size": (max(int(height * factor), 1), max(int(width * factor), 1))}

    match op:
        case ops.ColorJitter():
            used, order = [n for n, name in enumerate(JITTERS) if getattr(op, name)], []
            for step, number in enumerate(used):
                order.append(number)
                other = int(u[len(used) + step] * (step + 1))
                order[step], order[other] = order[other], order[step]
            factors = {
                JITTERS[n]: between(getattr(op, JITTERS[n]), share) for n, share in zip(used, u, strict=False)
            }
            return {"fn_idx": order} | {f"{name}_factor": factors.get(name) for name in JITTERS}
        case ops.RandomPhotometricDistort():
            order, applied, (before, *_) = (numbers(draws.within(number), 5) for number in range(3))
            shuffles = applied[4] < op.p and channels == 3
            return {
                f"{name}_factor": between(getattr(op, name), share) if chance < op.p else None
                for name, share, chance in zip(JITTERS, u, applied, strict=False)
            } | {
                "contrast_before": before >= 0.5,
                "channel_permutation": CHANNEL_ORDERS[int(6 * order[0])] if shuffles else None,
            }
        case ops.GaussianBlur():
            return {"sigma": [between(op.sigma, u[0])] * 2}
        case ops.RandomRotation():
            return {"angle": between(op.degrees, u[0])}
        case ops.RandomAffine():
            reach, shear = np.multiply(op.translate or 0, (width, height)), (*(op.shear or (0, 0)), 0, 0)
            return {
                "angle": between(op.degrees, u[0]),
                "translate": tuple(round(between((-most, most), u[1 + n])) for n, most in enumerate(reach)),
                "scale": between(op.scale or (1, 1), u[3]),
                "shear": (between(shear[:2], u[4]), between(shear[2:4], u[5])),
            }
        case ops.RandomResize():
            side = int(between((op.min_size, op.max_size), u[0]))
            return {"size": tuple(v2.Resize(side)(torch.empty(1, height, width)).shape[1:])}
        case ops.RandomShortestSize():
            factor = op.min_size[int(u[0] * len(op.min_size))] / min(height, width)
            return scaled(min(factor, (op.max_size or math.inf) / max(height, width)))
        case ops.ScaleJitter():
            return scaled(
                min(op.target_size[1] / height, op.target_size[0] / width) * between(op.scale_range, u[0])
            )
        case ops.RandomZoomOut():
            rows, columns = (int(side * between(op.side_range, u[1])) - side for side in (height, width))
            top, left = int(rows * u[2]), int(columns * u[3])
            return {"padding": [left, top, columns - left, rows - top]}
        case ops.RandomErasing():
            for attempt in range(10 if u[0] < op.p else 0):
                area = height * width * between(op.scale, u[5 + 2 * attempt])
                aspect = math.exp(between(np.log(op.ratio), u[6 + 2 * attempt]))
                h, w = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
                if h < height and w < width:
                    i, j = int(u[1] * (height - h + 1)), int(u[2] * (width - w + 1))
                    return {"i": i, "j": j, "h": h, "w": w, "v": torch.tensor(op.value)[:, None, None]}
            return {"i": 0, "j": 0, "h": height, "w": width, "v": None}
