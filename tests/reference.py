"""The right results, from Pillow and torchvision, one op at a time."""

import io

import drawn
import numpy as np
import oracles
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, Mask

from warpfeed import ops
from warpfeed.ops.activation import as_activation
from warpfeed.ops.draws import Draws
from warpfeed.ops.plan import Plan

_GEOMETRIC = (
    *(ops.Resize, ops.RandomResize, ops.RandomShortestSize, ops.ScaleJitter, ops.RandomResizedCrop),
    *(ops.CenterCrop, ops.RandomCrop, ops.Pad, ops.RandomZoomOut, ops.RandomAffine, ops.RandomRotation),
    *(ops.RandomHorizontalFlip, ops.RandomVerticalFlip, ops.RandomApply, ops.RandomChoice),
    *(ops.RandAugment, ops.TrivialAugmentWide),
)


def decode(item, mode="RGB", exif=True):
    with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item) as image:
        image = ImageOps.exif_transpose(image) if exif else image
        if image.mode.startswith("I;16"):
            image = Image.fromarray(np.rint(np.asarray(image) / 65535 * 255).astype(np.uint8))
        return F.pil_to_tensor(image.convert(mode))


def transform(image, recipe, seed=0, epoch=0, place=0):
    """A uint8 tensor, or float32 after a float op. `image` may be a Mask or BoundingBoxes too."""
    for number, op in enumerate(recipe):
        image = _apply(op, image, Draws(seed, epoch, number, np.array([place])))
    return image


def _apply(op, image, draws):
    height, width = F.get_size(image)
    first, second = draws.uniform(2)[:, 0]
    if isinstance(image, Mask | BoundingBoxes) and not isinstance(op, _GEOMETRIC):
        return image
    match op:
        case ops.RandomApply() | ops.RandomChoice():
            branch, chosen = drawn.branch(op, first)
            for number, part in enumerate(chosen):
                image = _apply(part, image, draws.within(branch).within(number))
            return image
        case ops.RandAugment() | ops.TrivialAugmentWide():
            twin, fill = getattr(v2, type(op).__name__)(), {"others": _fill(op, image)}
            for name, magnitude in drawn.operations(op, height, width, draws):
                image = twin._apply_image_or_video_transform(image, name, magnitude, _mode(op), fill)
            return image
        case ops.RandomAffine():
            options = {"interpolation": _mode(op), "center": op.center, "fill": _fill(op, image)}
            return F.affine(image, **drawn.parameters(op, height, width, draws), **options)
        case ops.RandomRotation():
            angle = drawn.parameters(op, height, width, draws)["angle"]
            return F.rotate(image, angle, _mode(op), op.expand, op.center, _fill(op, image))
        case ops.RandomResize() | ops.RandomShortestSize() | ops.ScaleJitter():
            return _resize(image, drawn.parameters(op, height, width, draws)["size"], op.interpolation)
        case ops.Pad():
            return _pad(image, list(op.padding), op)
        case ops.RandomZoomOut():
            padding = drawn.parameters(op, height, width, draws)["padding"]
            return F.pad(image, padding, _fill(op, image)) if first < op.p else image
        case ops.RandomGrayscale():
            return F.rgb_to_grayscale(image, len(image)) if first < op.p else image
        case ops.RandomSolarize():
            return F.solarize(image, op.threshold) if first < op.p else image
        case ops.GaussianBlur():
            return F.gaussian_blur(image, op.kernel_size, **drawn.parameters(op, height, width, draws))
        case ops.ColorJitter() | ops.RandomPhotometricDistort() | ops.RandomErasing():
            parameters = drawn.parameters(op, height, width, draws, channels=len(image))
            return getattr(v2, type(op).__name__)().transform(image, parameters)
        case ops.Resize():
            size = v2.Resize(op.size, max_size=op.max_size)(torch.empty(1, height, width)).shape[1:]
            return _resize(image, size, op.interpolation)
        case ops.CenterCrop():
            if isinstance(image, Mask | BoundingBoxes):  # it pads masks with 0, and boxes unlike their image
                rows, columns = max(op.size[0] - height, 0), max(op.size[1] - width, 0)
                image = F.pad(image, [columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2], 255)
            return F.center_crop(image, op.size)
        case ops.RandomCrop():
            padding = op.padding and list(op.padding)
            twin = v2.RandomCrop(op.size, padding, op.pad_if_needed)
            image = _pad(image, twin.make_params([image])["padding"], op)
            top, left = (np.subtract(F.get_size(image), op.size) + 1) * (first, second)
            return F.crop(image, int(top), int(left), *op.size)
        case ops.RandomResizedCrop():
            return _resize(
                F.crop(image, *drawn_boxes(op, height, width, draws)[0]), op.size, op.interpolation
            )
        case ops.RandomHorizontalFlip():
            return F.horizontal_flip(image) if first < op.p else image
        case ops.RandomVerticalFlip():
            return F.vertical_flip(image) if first < op.p else image
        case ops.Normalize():
            return F.normalize(to_floats(image), op.mean, op.std)
        case ops.CropMirrorNormalize(crop=None):
            image = F.horizontal_flip(image) if first < (op.mirror or 0) else image
            return F.normalize(to_floats(image) * 255, np.ravel(op.mean), np.ravel(op.std))
    return _operate(op, to_floats(image)[None])[0].float()


def to_floats(image):
    return F.to_dtype(image, torch.float32, scale=True)


def _operate(op, x):
    weight, bias = (weights and weights.values for weights in (op.weight, op.bias))
    if isinstance(op, ops.InstanceNorm):
        return oracles.instance_norm(x, weight, bias, op.eps)[0]
    activation = as_activation(op.activation)
    if isinstance(op, ops.BatchNorm):
        parameters = op.mean.values, op.var.values, weight, bias
        shaped = (p[:, None, None] if p is not None and p.ndim == 1 else p for p in parameters)
        return oracles.batch_norm(x, *shaped, op.eps, activation)
    convolve = oracles.conv_transpose2d if isinstance(op, ops.ConvTranspose2d) else oracles.conv2d
    groups = getattr(op, "groups", x.shape[1])
    return convolve(x, weight, bias, [op.stride] * 2, op.padding, op.dilation, groups, activation)


def drawn_boxes(op, height, width, draws):
    """(top, left, height, width) of a RandomResizedCrop, for each place."""
    plan = Plan(np.outer([height, width], np.ones_like(draws.places)))
    op.extend(plan, draws)
    stage = plan.stage
    return np.concatenate([stage.axes["source_first"], stage.axes["length"]]).T.tolist()


def _resize(image, size, interpolation):
    """Pillow's horizontal pass, then its vertical one."""
    if isinstance(image, BoundingBoxes):
        return F.resize(image, list(size))
    if isinstance(image, Mask):
        return Mask(_resize(image.data.int(), size, "nearest").long())
    method = Image.Resampling[interpolation.upper()]
    planes = [Image.fromarray(plane.numpy()) for plane in image.contiguous()]
    planes = [plane.resize((size[1], plane.height), method).resize(size[::-1], method) for plane in planes]
    return torch.from_numpy(np.stack(planes))


def _pad(image, padding, op):
    left, top, right, bottom = padding
    if op.padding_mode == "constant":
        return F.pad(image, padding, _fill(op, image))
    if max(top, bottom) < image.shape[1] and max(left, right) < image.shape[2]:
        return F.pad(image, padding, padding_mode=op.padding_mode)
    # torchvision refuses tensors whose border is wider than they are, and gives Pillow images to NumPy.
    padded = torch.from_numpy(np.pad(image.numpy(), [(0, 0), (top, bottom), (left, right)], op.padding_mode))
    return Mask(padded) if isinstance(image, Mask) else padded


def _mode(op):
    return v2.InterpolationMode(op.interpolation)


def _fill(op, image):
    return 255 if isinstance(image, Mask) else op.fill and list(op.fill)


def assert_equal(actual, expected, name=""):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, msg=lambda text: f"{name}\n{text}")
