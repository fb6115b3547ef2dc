"""The engine's result for a batch whose rows were all dropped."""

import numpy as np
import pytest
import torch
from samples import pairs

from warpfeed import ops
from warpfeed.batch import Request
from warpfeed.datasets.annotations import Mask, Objects
from warpfeed.datasets.items import Items
from warpfeed.engine import Engine
from warpfeed.recipe import Recipe


def load_bad_sample(device, transforms, target=0):
    recipe = Recipe(
        transforms,
        mode="RGB",
        exif=True,
        dtype=torch.float16,
        channels_last=False,
        stack=True,
        on_error="skip",
    )
    source, indices = Items([(b"not an image", target), *pairs([1])], recipe.to_pixels), np.array([0])
    engine = Engine(device)
    return engine.run_once(source, recipe, Request(indices, indices)), engine.device


@pytest.mark.parametrize(
    ("transforms", "expected_shape"),
    [
        ([], (3, 0, 0)),
        ([ops.Resize(8)], (3, 0, 0)),
        ([ops.RandomCrop(9), ops.RandomResize(4, 8)], (3, 0, 0)),
        ([ops.Resize(20), ops.RandomCrop((8, 12)), ops.Pad(1), ops.Resize(20)], (3, 20, 28)),
        ([ops.CenterCrop(8), ops.Conv2d(torch.ones(5, 3, 3, 3))], (5, 6, 6)),
        ([ops.RandomChoice([ops.RandomCrop(6), ops.Resize((6, 6))]), ops.MixUp(num_classes=2)], (3, 6, 6)),
        ([ops.Lambda(lambda images: images / images.max()), ops.CenterCrop(4)], (3, 4, 4)),
    ],
)
def test_images_have_the_recipes_shape_and_dtype(device, transforms, expected_shape):
    result, expected_device = load_bad_sample(device, transforms)
    images = result.images
    assert (images.shape, images.dtype, images.device) == (
        (0, *expected_shape),
        torch.float16,
        expected_device,
    )
    assert len(result.targets) == len(result.indices) == 0


def test_each_view_has_its_images_and_annotations(device):
    transforms = [ops.Views([[ops.CenterCrop(8)], [ops.CenterCrop(8)], [ops.Resize((4, 6))]])]
    result, _ = load_bad_sample(device, transforms, Mask("missing.png", np.arange(1)))
    assert [images.shape for images in result.images] == [(0, 3, 8, 8), (0, 3, 8, 8), (0, 3, 4, 6)]
    assert [masks.shape for masks in result.targets] == [(0, 8, 8), (0, 8, 8), (0, 4, 6)]
    assert {masks.dtype for masks in result.targets} == {torch.int64}
    objects = Objects(np.zeros((0, 4)), np.zeros(0, np.int64), (0, 0))
    assert load_bad_sample(device, transforms, objects)[0].targets == [[], [], []]
