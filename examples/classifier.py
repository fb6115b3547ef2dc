"""What train.py and train_lightning.py share: their options, their loaders and a small network."""

import argparse
from itertools import pairwise
from pathlib import Path

from torch import nn

import warpfeed as wf
from warpfeed import datasets, ops


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="holds train/ and val/, each with a folder for each class")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=128, help="on each rank")
    parser.add_argument("--size", type=int, default=128, help="of the crops")
    parser.add_argument("--out", type=Path, default=Path("checkpoints"), help="a run resumes from here")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def make_loaders(options: argparse.Namespace) -> tuple[wf.Loader, wf.Loader, int]:
    """For training and for validation, and the number of classes."""
    train = datasets.ImageFolder(options.folder / "train")
    val = datasets.ImageFolder(options.folder / "val", classes=train.classes)
    normalize = ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD)
    augment = [ops.RandomResizedCrop(options.size), ops.RandomHorizontalFlip(), normalize]
    centre = [ops.Resize(options.size * 8 // 7), ops.CenterCrop(options.size), normalize]
    shared = {"batch_size": options.batch_size, "distributed": True, "on_error": "skip"}
    training = wf.Loader(train, augment, shuffle=True, drop_last=True, **shared)
    return training, wf.Loader(val, centre, **shared), len(train.classes)


def make_network(classes: int) -> nn.Module:
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(1, after), nn.ReLU())
        for before, after in pairwise([3, 32, 64, 128])
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))
