"""A fixed whitening filter: fit it to 2 x 2 patches once, then let the loader apply it.

Usage: python examples/whitening.py FOLDER. It writes whitening.png, the 12 channels of one image.
"""

import sys

import torch
from torchvision.utils import save_image

import warpfeed as wf
from warpfeed import datasets, ops

dataset = datasets.ImageFolder(sys.argv[1], labels=False)
crop = [ops.Resize(64), ops.CenterCrop(64)]
sample, _ = next(iter(wf.Loader(dataset, crop, batch_size=1024, shuffle=True)))

patches = torch.nn.functional.unfold(sample, 2).transpose(0, 1).flatten(1).double()
variances, directions = torch.linalg.eigh(patches.cov())
weight = (directions / (variances + 1e-7).sqrt()).T
whiten = ops.Conv2d(weight.reshape(12, 3, 2, 2), bias=-weight @ patches.mean(1))

images, _ = next(iter(wf.Loader(dataset, [*crop, whiten], batch_size=1024)))
covariance = images.transpose(0, 1).flatten(1).cov().cpu()
print(f"The channels' covariance is within {(covariance - torch.eye(12)).abs().max():.1e} of the identity")
save_image(images[0, :, None], "whitening.png", nrow=4, normalize=True, value_range=(-3, 3))
