"""Statistics in the wrong units are an error where the input is known to be an image, and only there."""

import numpy as np
import pytest
import torch

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.ops.functional import crop_mirror_normalize

FLOAT_MEAN, FLOAT_STD = np.array(ops.IMAGENET_MEAN), np.array(ops.IMAGENET_STD)
UINT8_MEAN, UINT8_STD = 255 * FLOAT_MEAN, 255 * FLOAT_STD
WHITE = np.full((2, 4, 4, 3), 255, np.uint8)

WRONG_OPS = [
    ops.Normalize(UINT8_MEAN, UINT8_STD),
    ops.Normalize(UINT8_MEAN, 1),
    ops.Normalize(0, 255),
    ops.BatchNorm(UINT8_MEAN, UINT8_STD**2),
    ops.BatchNorm(FLOAT_MEAN, UINT8_STD**2),
    ops.BatchNorm(np.full((1, 3, 4, 4), 128), np.ones((1, 3, 4, 4))),
    ops.CropMirrorNormalize(mean=FLOAT_MEAN, std=FLOAT_STD),
    ops.CropMirrorNormalize(mean=0.5, std=0.5),
    ops.CropMirrorNormalize(mean=FLOAT_MEAN),
    ops.CropMirrorNormalize(mean=FLOAT_MEAN, std=UINT8_STD),
    ops.CropMirrorNormalize(mean=UINT8_MEAN, std=FLOAT_STD),
]


def load_images(recipe, dataset=None):
    dataset = dataset or [(image, 0) for image in WHITE]
    [(images, _)] = wf.Loader(dataset, recipe, batch_size=2, device="cpu")
    return images


@pytest.mark.parametrize("op", WRONG_OPS)
@pytest.mark.parametrize(
    "earlier_ops",
    [[], [ops.Resize(4)], [ops.MixUp(num_classes=2)], [ops.Lambda(lambda x: (x * 255).byte())]],
    ids=["first", "resized", "mixed", "uint8 from Lambda"],
)
def test_wrong_units_for_image_are_rejected(earlier_ops, op):
    with pytest.raises(ValueError, match=r"(?s)suggests 0\.\.(1|255) units.*by 255"):
        load_images([*earlier_ops, op])


@pytest.mark.parametrize("op", WRONG_OPS)
def test_any_units_are_accepted_for_floats_of_unknown_range(op):
    expected = load_images([op], datasets.Arrays(np.ones((2, 4, 4, 3), np.float32), layout="NHWC"))
    for earlier_op in ops.Normalize(0, 1), ops.DepthwiseConv2d(torch.ones(3, 1, 1, 1)), ops.Lambda(torch.abs):
        torch.testing.assert_close(load_images([earlier_op, op]), expected)


@pytest.mark.parametrize(
    ("mean", "std"),
    [(0, 1), (0.5, 0.5), (FLOAT_MEAN, 1 / 255), (-1, 2), (-FLOAT_MEAN / FLOAT_STD, 1 / FLOAT_STD)],
)
def test_float_statistics_are_accepted(mean, std):
    for op in ops.Normalize(mean, std), ops.BatchNorm(mean * np.ones(3), np.ones(3) * std**2, eps=0):
        np.testing.assert_allclose(load_images([op])[0, :, 0, 0], (np.ones(3) - mean) / std, rtol=1e-5)


@pytest.mark.parametrize(
    ("mean", "std"),
    [
        (0, 1),
        (0, 255),
        (127.5, 127.5),
        (UINT8_MEAN, 1),
        (-0.5, 256),
        (0.8, 6),
        ([20, 0.1, 0], [30, 0.6, 0.2]),
    ],
)
def test_uint8_statistics_are_accepted(mean, std):
    y = crop_mirror_normalize(torch.from_numpy(WHITE), mean=mean, std=std)
    np.testing.assert_allclose(y[0, :, 0, 0], (np.full(3, 255) - mean) / std, rtol=1e-5)
    assert torch.equal(load_images([ops.CropMirrorNormalize(mean=mean, std=std)]), y)


def test_function_checks_units_only_for_uint8():
    assert crop_mirror_normalize(torch.ones(2, 4, 4, 3), mean=0.5, std=0.5).eq(1).all()
    with pytest.raises(ValueError, match=r"std is at most 0.5, which suggests 0\.\.1 units"):
        crop_mirror_normalize(torch.from_numpy(WHITE), mean=0.5, std=0.5)
