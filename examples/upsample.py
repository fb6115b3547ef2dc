"""Bilinear upsampling as a transposed convolution, here on a batch that is already on the device.

Usage: python examples/upsample.py FOLDER. It writes upsample.png.
"""

import sys

import torch
from torchvision.utils import save_image

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.ops import functional

loader = wf.Loader(datasets.ImageFolder(sys.argv[1], labels=False), [ops.Resize((112, 112))], batch_size=32)
small, _ = next(iter(loader))

tent = torch.tensor([1, 3, 3, 1], device=small.device) / 4
weight = tent.outer(tent).repeat(3, 1, 1, 1)
large = functional.conv_transpose2d(small, weight, stride=2, padding=1, groups=3)
# In a recipe, the same is ops.ConvTranspose2d(weight, stride=2, padding=1, groups=3).

print(f"{tuple(small.shape)} became {tuple(large.shape)}")
save_image(large, "upsample.png")
