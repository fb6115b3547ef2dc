"""Going on past bad samples."""

import errno
import os

import numpy as np
import pytest
import reference
import torch
from images import encode, jpeg, textured
from PIL import Image, ImageFile
from samples import AUGMENT, CROP, check, contents, pairs, picture
from torch.utils import data

import warpfeed as wf
from warpfeed import datasets, ops

BAD = {3: b"", 10: b"<html>", 11: picture(11)[:-30], 27: picture(27)[:200], 31: picture(31)[:-40]}
DATASET = [(BAD.get(label, file), label) for file, label in pairs(range(40))]
GOOD = [label for label in range(40) if label not in BAD]


def make(device, recipe=CROP, dataset=DATASET, **options):
    options = {"seed": 0, "dtype": torch.uint8, "on_error": "skip", "return_index": True} | options
    return wf.Loader(dataset, recipe, device=device, **options)


@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_in_order_bad_rows_are_dropped(device, batch_size):
    loader = make(device, batch_size=batch_size, channels_last=True)
    for _ in range(2):
        batches = list(loader)
        assert check(batches) == torch.cat([indices for *_, indices in batches]).tolist() == GOOD
        assert all(
            len(images) and images.is_contiguous(memory_format=torch.channels_last) for images, *_ in batches
        )
    assert [(index, name) for index, name, _ in loader.skipped] == [(n, f"item {n}") for n in BAD]
    assert "empty" in loader.skipped[0].cause


def test_when_shuffling_a_seeded_substitute_takes_the_slot_and_its_draws(device):
    batches = list(make(device, AUGMENT, batch_size=8, shuffle=True))
    images, labels, indices = (torch.cat(column).cpu() for column in zip(*batches, strict=True))
    assert (len(images), set(labels.tolist())) == (40, set(GOOD))
    assert labels.tolist() == indices.tolist()
    for place, label in enumerate(labels.tolist()):
        expected = reference.transform(reference.decode(picture(label)), AUGMENT, place=place)
        reference.assert_equal(images[place], expected)
    assert contents(make("cpu", AUGMENT, batch_size=40, shuffle=True)) == contents(
        [(images, labels, indices)]
    )


def test_substitutes_come_from_the_samplers_own_samples(device):
    loader = make(device, sampler=data.SubsetRandomSampler([3, 10, 11, 12, 13]))
    labels = check(loader)
    assert (len(labels), set(labels)) == (5, {12, 13})
    assert check(make(device, sampler=[3, 12, 10, 13], batch_size=2)) == [12, 13]


def test_with_nothing_to_substitute_the_error_stands(device):
    with pytest.raises(wf.ImageError, match=r"empty. 100 samples .* are bad too"):
        list(make(device, dataset=[(b"", 0)] * 3, shuffle=True))
    assert list(make(device, dataset=[(b"", 0)] * 9, batch_size=2)) == []


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "recipe", [[], [ops.InstanceNorm()], [*CROP, ops.InstanceNorm()], [ops.InstanceNorm(), *CROP]], ids=str
)
def test_unequal_sizes_and_operators(device, recipe, shuffle):
    for images, labels, _ in make(device, recipe, batch_size=2, shuffle=shuffle, dtype=torch.float32):
        for image, label in zip(images, labels.tolist(), strict=True):
            expected = reference.to_floats(reference.transform(reference.decode(picture(label)), recipe))
            torch.testing.assert_close(image.cpu(), expected, rtol=0, atol=1e-4)


def test_files_that_vanish_and_are_not_files(device, tmp_path):
    for number in range(6):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/a.jpg").write_bytes(picture(number))
    loader = make(device, dataset=datasets.ImageFolder(tmp_path), batch_size=4)
    assert len(check(loader)) == 6
    for number in 1, 4:
        (tmp_path / f"{number}/a.jpg").unlink()
    os.mkfifo(tmp_path / "4/a.jpg")
    assert check(loader) == [0, 2, 3, 5]
    assert loader.skipped[0] == (1, f"{tmp_path}/1/a.jpg", "No such file or directory")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF"])
def test_too_many_pixels_are_refused_from_the_header(device, monkeypatch, format):
    large, small = encode(textured(60, 60), format), jpeg(textured(12, 12))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    loader = make(device, dataset=[(large, 0), (small, 1)])
    assert len(list(loader)) == 1
    assert "3600 pixels) exceeds limit of 2000" in loader.skipped[0].cause


def test_a_substitute_brings_its_own_kind_of_target(device, tmp_path):
    (tmp_path / "owl").mkdir()
    (tmp_path / "owl/a.jpg").touch()
    dataset = data.ConcatDataset(
        [datasets.ImageFolder(tmp_path), datasets.Arrays(np.zeros((1, 9, 9), np.uint8), np.array([[5, 6]]))]
    )
    assert [targets.tolist() for _, targets, _ in make(device, dataset=dataset, shuffle=True)] == [
        [[5, 6]]
    ] * 2


def test_running_out_of_files_is_no_samples_fault(device):
    class Exhausted(list):
        def __getitem__(self, index):
            raise OSError(errno.EMFILE, "Too many open files")

    with pytest.raises(OSError, match="Too many open files"):
        list(make(device, dataset=Exhausted([0])))
