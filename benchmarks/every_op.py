"""Each op with a crop and `Normalize`, on small and large files of unequal sizes, checked against the CPU."""

import argparse
import gc
from typing import Any

import torch
from loader import NORMALIZE
from pictures import made, open_photos, scattered
from recipes import Case, check, make_loader, samples
from timing import measure

from warpfeed import datasets, ops

CROP = ops.RandomResizedCrop(224)
WEIGHT = torch.linspace(-1, 1, 81).view(3, 3, 3, 3)

ON_ANY_SIZE = [
    ops.Resize(256),
    ops.Shrink(256),
    ops.RandomResize(256, 512),
    ops.RandomShortestSize((256, 384), 640),
    ops.ScaleJitter((256, 256)),
    ops.CenterCrop(200),
    ops.RandomCrop(200, pad_if_needed=True),
    ops.RandomHorizontalFlip(),
    ops.RandomVerticalFlip(),
    ops.Pad(8, padding_mode="reflect"),
    ops.RandomZoomOut(side_range=(1, 2)),
    ops.RandomAffine(15, shear=10, interpolation="bilinear"),
    ops.RandomRotation(30),
    ops.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ops.RandomPhotometricDistort(),
    ops.RandomGrayscale(0.5),
    ops.RandomSolarize(128),
    ops.RandAugment(),
    ops.TrivialAugmentWide(),
    ops.GaussianBlur(9),
    ops.RandomErasing(),
    ops.CropMirrorNormalize(mean=128, std=255),
    ops.BatchNorm(torch.zeros(3), torch.ones(3)),
    ops.InstanceNorm(),
    ops.Conv2d(WEIGHT, padding=1),
    ops.DepthwiseConv2d(WEIGHT[:, :1], padding=1),
    ops.ConvTranspose2d(WEIGHT, padding=1),
    ops.Lambda(torch.neg),
]
ON_ONE_SIZE = [ops.MixUp(num_classes=100), ops.CutMix(num_classes=100)]
OPS = {type(op).__name__: op for op in ON_ANY_SIZE + ON_ONE_SIZE}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="JPEG photographs at any depth")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--seconds", type=float, default=0.5)
    options = parser.parse_args()
    photos = open_photos(options.folder)
    with made(photos, scattered(60, 200), 12_800) as one, made(photos, scattered(800, 1600), 2560) as other:
        small, large = datasets.ImageFolder(one), datasets.ImageFolder(other)
        gc.freeze()  # a full collection before each timing would take as long as it
        print(f"{'Images/s':26} small, after the crop   small, before it   large, before it")
        for name in options.ops:
            op = OPS[name]
            cases = [([CROP, op], small, 256), ([op, CROP], small, 256), ([op, CROP], large, 64)]
            rates = (rate(*case, options.seconds) for case in cases[: 1 if op.mixes else None])
            print(f"{name:29}" + "".join(f"{value:19,.0f}" for value in rates), flush=True)


def rate(recipe: list[Any], dataset: Any, batch_size: int, seconds: float) -> float:
    case = Case([*recipe, NORMALIZE], batch_size)
    check(case, dataset, count=3)
    return measure([samples(make_loader(case, dataset))], seconds).images_per_second


if __name__ == "__main__":
    main()
