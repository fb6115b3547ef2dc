"""Ops for a loader's recipe: torchvision v2's transforms, and the operators of `functional`."""

from warpfeed.ops import functional
from warpfeed.ops.activation import Activation
from warpfeed.ops.affine import RandomAffine, RandomRotation
from warpfeed.ops.colour import (
    ColorJitter,
    GaussianBlur,
    RandomGrayscale,
    RandomPhotometricDistort,
    RandomSolarize,
)
from warpfeed.ops.containers import RandomApply, RandomChoice, Views
from warpfeed.ops.convolutions import Conv2d, ConvTranspose2d, DepthwiseConv2d
from warpfeed.ops.custom import Lambda
from warpfeed.ops.detection import RandomIoUCrop, RandomZoomOut
from warpfeed.ops.erasing import RandomErasing
from warpfeed.ops.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
)
from warpfeed.ops.mixing import CutMix, MixUp
from warpfeed.ops.normalize import IMAGENET_MEAN, IMAGENET_STD, CropMirrorNormalize, Normalize
from warpfeed.ops.norms import BatchNorm, InstanceNorm
from warpfeed.ops.policies import RandAugment, TrivialAugmentWide
from warpfeed.ops.resizing import RandomResize, RandomShortestSize, Resize, ScaleJitter, Shrink

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "Activation",
    "BatchNorm",
    "CenterCrop",
    "ColorJitter",
    "Conv2d",
    "ConvTranspose2d",
    "CropMirrorNormalize",
    "CutMix",
    "DepthwiseConv2d",
    "GaussianBlur",
    "InstanceNorm",
    "Lambda",
    "MixUp",
    "Normalize",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomIoUCrop",
    "RandomPhotometricDistort",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "ScaleJitter",
    "Shrink",
    "TrivialAugmentWide",
    "Views",
    "functional",
]
