"""Sampling and padding masks."""

import numpy as np
import pytest
import reference
import torch
from PIL import Image
from torch.utils.data import ConcatDataset

import warpfeed as wf
from warpfeed import datasets, ops

WIDE_VALUES = np.arange(100, 356, dtype=np.uint16).reshape(16, 16)
PADDING_OPS = [
    ops.Pad(2),
    ops.CenterCrop(20),
    ops.RandomCrop(32, pad_if_needed=True),
    ops.RandomZoomOut(side_range=(2, 2), p=1),
    ops.RandomAffine((0, 0), scale=(0.5, 0.5)),
    ops.RandomRotation((45, 45), expand=True),
    ops.RandomApply([ops.Pad(1)], p=1),
    ops.RandAugment(num_ops=12),
]


def make_dataset(directory, values, **options):
    """Write one sample, whose image shows the mask's low bytes."""
    for name, pixels in ("images", values.astype(np.uint8)), ("masks", values):
        (directory / name).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(directory / name / "a.png")
    return datasets.Segmentation(directory / "images", directory / "masks", **options)


def load_batch(dataset, transforms, device, **options):
    [batch] = wf.Loader(dataset, transforms, batch_size=len(dataset), seed=0, device=device, **options)
    return batch


@pytest.mark.parametrize("size", [(800, 1200), (160, 427), (72, 1281), (7, 3), (480, 4999)])
def test_masks_are_sampled_as_images_and_as_pillow_does(tmp_path, device, size):
    values = np.random.default_rng(0).integers(255, size=(48, 854), dtype=np.uint8)
    dataset = make_dataset(tmp_path, values)
    images, masks = load_batch(dataset, [ops.Resize(size, "nearest")], device, dtype=torch.uint8, mode="L")
    expected = torch.tensor(np.asarray(Image.fromarray(values).resize(size[::-1], Image.Resampling.NEAREST)))
    reference.assert_equal(images[0, 0], expected)
    reference.assert_equal(masks[0], expected.long())


@pytest.mark.parametrize("op", PADDING_OPS, ids=lambda op: type(op).__name__)
def test_padding_values_above_255_requires_ignore_index(tmp_path, device, op):
    with pytest.raises(ValueError, match=r"masks/a\.png.*355.*ignore_index="):
        load_batch(make_dataset(tmp_path, WIDE_VALUES), [op], device, on_error="skip")
    _, masks = load_batch(make_dataset(tmp_path, WIDE_VALUES, ignore_index=-100), [op], device)
    _, default_masks = load_batch(make_dataset(tmp_path, np.ones((16, 16), np.uint8)), [op], device)
    assert (default_masks == 255).any()
    assert torch.equal(masks == -100, default_masks == 255)


@pytest.mark.parametrize(
    "op",
    [
        ops.RandomCrop(8, pad_if_needed=True),
        ops.Pad(3, padding_mode="reflect"),
        ops.RandomApply([ops.Pad(1), ops.RandomRotation(30)], p=0),
        ops.RandomRotation((90, 90)),
        ops.RandomAffine(5, scale=(2, 2)),
    ],
    ids=lambda op: type(op).__name__,
)
def test_ops_that_add_no_fill_need_no_ignore_index(tmp_path, device, op):
    _, masks = load_batch(make_dataset(tmp_path, WIDE_VALUES + 200), [op], device)
    assert masks.min() >= 300


def test_values_are_compared_with_255_after_the_remap(tmp_path, device):
    values = np.array([[1, 65535]], np.uint16)
    _, masks = load_batch(make_dataset(tmp_path, values, remap={65535: 2, 7: 900}), [ops.Pad((1, 0))], device)
    assert masks.tolist() == [[[255, 1, 2, 255]]]
    with pytest.raises(ValueError, match="ignore_index="):
        load_batch(make_dataset(tmp_path, values.astype(np.uint8), remap={1: 300}), [ops.Pad(1)], device)


def test_each_dataset_has_its_ignore_index(tmp_path, device):
    values = np.ones((1, 1), np.uint8)
    parts = [make_dataset(tmp_path, values, ignore_index=value) for value in (0, None, 2**24, -1, 0)]
    _, masks = load_batch(ConcatDataset(parts), [ops.Pad((1, 0, 0, 0))], device)
    assert masks[:, 0].tolist() == [[0, 1], [255, 1], [2**24, 1], [-1, 1], [0, 1]]


def test_timings_count_masks_among_the_files_left_to_pillow(tmp_path, device):
    loader = wf.Loader(ConcatDataset([make_dataset(tmp_path, WIDE_VALUES)] * 7), device=device)
    list(loader)
    assert loader.timings().pillow_files == {"PNG": 7, "PNG mask": 7}
