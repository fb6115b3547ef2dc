"""`stats` and `check`."""

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import encode, exif, jpeg, textured
from PIL import Image
from samples import CROP, pairs, picture, write_folder

import warpfeed as wf
from warpfeed import datasets, flights, ops


def assert_moments(result, images, tolerance=1e-14):
    values = torch.cat([image.cpu().double().flatten(1) for image in images], dim=1)
    np.testing.assert_allclose(result.mean, values.mean(1), rtol=0, atol=tolerance)
    np.testing.assert_allclose(result.std, values.std(1, correction=0), rtol=0, atol=tolerance)


@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 200), st.integers(0, 8)), min_size=1, max_size=4),
    st.sampled_from([[], [ops.Resize(9)], CROP]),
    st.sampled_from(["RGB", "L"]),
)
def test_levels_are_summed_exactly(device, shapes, recipe, mode):
    files = [
        jpeg(textured(height, width), exif=exif(turn)) if turn else encode(textured(height, width), "PNG")
        for height, width, turn in shapes
    ]
    result = wf.stats([(file, 0) for file in files], recipe, mode=mode, device=device)
    images = [reference.decode(file, mode) for file in files]
    assert_moments(result, [reference.transform(image, recipe).double() / 255 for image in images])
    assert set(result.sizes) == {tuple(image.shape[1:]) for image in images}


def test_sums_pass_32_bits(device):
    result = wf.stats([(Image.new("RGB", (600, 600), (255, 255, 51)), 0)], device=device)
    assert (result.mean, result.std) == ((1, 1, 0.2), (0, 0, 0))


def test_the_result_normalizes_its_dataset(device):
    found = wf.stats(pairs(range(40)), device=device)
    result = wf.stats(pairs(range(40)), [ops.Normalize(found.mean, found.std)], device=device)
    np.testing.assert_allclose([result.mean, result.std], [[0] * 3, [1] * 3], atol=1e-6)


@pytest.mark.parametrize(
    "last", [ops.Conv2d(np.ones((5, 3, 1, 1))), ops.Lambda(torch.square)], ids=["op", "function"]
)
def test_floats(device, last):
    recipe = [ops.RandomResizedCrop(8), last]
    [(images, _)] = wf.Loader(pairs(range(40)), recipe, batch_size=40, seed=3, device=device)
    assert_moments(wf.stats(pairs(range(40)), recipe, seed=3, device=device), images, 1e-6)


def test_batches_that_go_through_in_parts(kernels, monkeypatch):
    monkeypatch.setattr(flights, "LANE_BYTES", 60_000)
    assert wf.stats(pairs(range(50)), device=kernels) == wf.stats(pairs(range(50)), device="cpu")


@pytest.fixture
def mixed(tmp_path):
    """Six good JPEG files and a PNG, a progressive one, an empty one and one that is cut."""
    paths = write_folder(tmp_path, range(10))
    paths[0].write_bytes(jpeg(textured(15, 19), progressive=True))
    paths[1].write_bytes(b"")
    paths[9].write_bytes(picture(9)[:700])
    return datasets.ImageFolder(tmp_path, classes=["even", "odd", "none"]), list(map(str, paths))


def test_counts(device, mixed):
    dataset, paths = mixed
    with pytest.raises(wf.ImageError, match=r"002\.jpg: the file is empty"):
        wf.stats(dataset, device=device)
    result = wf.stats(dataset, CROP, on_error="skip", device=device)
    assert (result.images, [name for _, name, _ in result.skipped]) == (8, [paths[1], paths[9]])
    assert (result.classes, result.formats) == ({"even": 4, "odd": 4, "none": 0}, {"JPEG": 7, "PNG": 1})
    assert next(iter(result.sizes.items())) == ((15, 19), 2)
    images = [reference.decode(path) for path in [paths[0], *paths[2:9]]]
    assert_moments(result, [reference.transform(image, CROP).double() / 255 for image in images])
    with pytest.raises(ValueError, match="All samples are bad"):
        wf.stats([(b"", 0)], on_error="skip", device=device)


def test_check_lists_bad_and_slow_files(device, mixed):
    dataset, paths = mixed
    images, bad, slow = wf.check(dataset, device=device)
    assert (images, slow) == (10, [(0, paths[0], "progressive JPEG"), (2, paths[2], "PNG")])
    assert [(index, name) for index, name, _ in bad] == [(1, paths[1]), (9, paths[9])]
    assert "truncated" in bad[1].cause


def test_masks_are_checked_and_not_measured(device, tmp_path):
    for folder in "images", "masks":
        (tmp_path / folder).mkdir()
    for name, width in ("a", 8), ("b", 9):
        Image.new("RGB", (8, 8), (51, 0, 255)).save(tmp_path / f"images/{name}.png")
        Image.new("L", (width, 8)).save(tmp_path / f"masks/{name}.png")
    dataset = datasets.Segmentation(tmp_path / "images", tmp_path / "masks")
    [(index, _, cause)] = wf.check(dataset, device=device).bad
    assert (index, "its mask" in cause) == (1, True)
    assert wf.stats(dataset, on_error="skip", device=device)[:3] == ((0.2, 0, 1), (0, 0, 0), 1)
