"""Edge filters: blur a grey image, then take the size of its two Sobel derivatives.

Usage: python examples/edges.py FOLDER. It writes edges.png.
"""

import sys

import torch
from torchvision.utils import save_image

import warpfeed as wf
from warpfeed import datasets, ops

binomial = torch.tensor([1, 4, 6, 4, 1]) / 16
blur = binomial.outer(binomial)[None, None]
across = torch.tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 8
sobel = torch.stack([across, across.T])[:, None]

# Without padding, the two filters take 6 pixels off each size, and the border makes no false edge.
recipe = [
    ops.Resize(256),
    ops.CenterCrop(230),
    ops.DepthwiseConv2d(blur),
    ops.Conv2d(sobel, activation="abs"),
]
loader = wf.Loader(datasets.ImageFolder(sys.argv[1], labels=False), recipe, batch_size=32, mode="L")
slopes, _ = next(iter(loader))

print(f"Horizontal and vertical slopes: {tuple(slopes.shape)}")
save_image(slopes.norm(dim=1, keepdim=True), "edges.png", normalize=True, scale_each=True)
