"""Per-image standardization, which evens out exposure and colour casts.

Usage: python examples/standardize.py FOLDER. It writes standardize.png.
"""

import sys

from torchvision.utils import save_image

import warpfeed as wf
from warpfeed import datasets, ops

recipe = [ops.RandomResizedCrop(224), ops.InstanceNorm()]
images, _ = next(iter(wf.Loader(datasets.ImageFolder(sys.argv[1], labels=False), recipe, batch_size=32)))

print(f"The mean furthest from 0, of any channel of any image: {images.mean((2, 3)).abs().max():.1e}")
save_image(images, "standardize.png", normalize=True, value_range=(-2.5, 2.5))
