"""The units and the ownership of a Lambda's results."""

import pytest
import torch
from samples import CROP, check, pairs

import warpfeed as wf
from warpfeed import ops

TO_LEVELS = ops.Lambda(lambda images: (images * 255).round().byte())


def load_batches(transforms, device, **options):
    return list(wf.Loader(pairs(range(6)), transforms, batch_size=3, seed=0, device=device, **options))


@pytest.mark.parametrize("first", [*CROP, ops.Resize(12)], ids=["equal sizes", "unequal sizes"])
@pytest.mark.parametrize(
    "op",
    [
        ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD),
        ops.CropMirrorNormalize(mean=128, std=64),
        ops.Pad(2, fill=128),
        ops.Resize(7),
        ops.ColorJitter(0.5, 0.5),
        ops.RandomErasing(1, value=200),
        ops.Conv2d(torch.ones(2, 3, 3, 3)),
        ops.RandomApply([ops.RandomHorizontalFlip()], p=0),
    ],
    ids=lambda op: type(op).__name__,
)
def test_uint8_results_are_levels(device, first, op):
    actual, expected = (load_batches([first, step, op], device) for step in (TO_LEVELS, ops.Pad(0)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("op", [ops.MixUp(num_classes=6), ops.CutMix(num_classes=6)], ids=str)
def test_uint8_results_are_scaled_before_mixing(device, op):
    torch.testing.assert_close(*(load_batches([*CROP, step, op], device) for step in (TO_LEVELS, ops.Pad(0))))


def test_uint8_results_with_any_channel_count_are_scaled(device):
    duplicate, normalize = ops.Lambda(lambda images: images.repeat(1, 2, 1, 1)), ops.Normalize([0.5], [0.5])
    actual, expected = (
        load_batches([*CROP, *steps, duplicate, normalize], device) for steps in ([TO_LEVELS], [])
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("first_ops", [CROP, []], ids=["equal sizes", "unequal sizes"])
def test_batches_share_no_memory_with_the_functions_state(device, first_ops):
    buffers = {}

    def crop_into_buffer(images):
        buffer = buffers.setdefault("out", images.new_empty(8, 3, 12, 12))
        top, left = (round((length - 12) / 2) for length in images.shape[2:])
        return buffer[: len(images)].copy_(images[..., top : top + 12, left : left + 12])

    transforms = [*first_ops, ops.Lambda(crop_into_buffer)]
    batches = list(wf.Loader(pairs(range(40)), transforms, batch_size=4, dtype=torch.uint8, device=device))
    assert check(batches) == list(range(40))
