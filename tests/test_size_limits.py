"""Absurd arguments, extreme aspect ratios, long recipes, and the CPU engine's memory."""

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import encode, jpeg, textured
from PIL import Image

import warpfeed as wf
from warpfeed import cpu_engine, cpu_tasks, datasets, ops
from warpfeed.ops.resample.partial import resize_region

VALIDATION = [ops.Resize(256), ops.CenterCrop(224)]
CONSTRUCTORS = {
    "Pad": ops.Pad,
    "Pad on one side": lambda size: ops.Pad((0, 0, 0, size)),
    "CenterCrop": ops.CenterCrop,
    "RandomCrop": ops.RandomCrop,
    "RandomCrop padding": lambda size: ops.RandomCrop(4, size),
    "RandomResizedCrop": ops.RandomResizedCrop,
    "Resize": ops.Resize,
    "Resize to a pair": lambda size: ops.Resize((1, size)),
    "Resize max_size": lambda size: ops.Resize(None, max_size=size),
    "RandomResize": lambda size: ops.RandomResize(4, size),
    "RandomShortestSize": ops.RandomShortestSize,
    "ScaleJitter": ops.ScaleJitter,
    "ScaleJitter scale": lambda size: ops.ScaleJitter(4, (1, size)),
    "RandomZoomOut": lambda size: ops.RandomZoomOut(side_range=(1, size)),
    "RandomRotation": lambda size: ops.RandomRotation(9, expand=True, center=(0, -size)),
    "GaussianBlur": ops.GaussianBlur,
    "RandAugment": ops.RandAugment,
    "RandomIoUCrop": lambda size: ops.RandomIoUCrop(trials=size),
    "MixUp": lambda size: ops.MixUp(num_classes=size),
}


def load_images(files, transforms, device, **options):
    options = {"batch_size": len(files), "seed": 0, "dtype": torch.uint8} | options
    [(images, _)] = wf.Loader([(file, 0) for file in files], transforms, device=device, **options)
    return images


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_absurd_arguments_are_refused_with_the_limit(name):
    for size in 2**31 + 1, 2**63 - 1, 10**30 + 1:
        with pytest.raises(ValueError, match=r"the limit is \d"):
            CONSTRUCTORS[name](size)


@pytest.mark.parametrize("bound", [2**63 - 1, 10**30])
def test_huge_upper_bounds_have_no_effect(bound):
    files = [jpeg(textured(20, 30))]
    for op in ops.Resize(10, max_size=bound), ops.RandomShortestSize(10, bound):
        assert load_images(files, [op, ops.Shrink(bound)], "cpu").shape == (1, 3, 10, 15)


@given(
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    resized=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    interpolation=st.sampled_from(["nearest", "bilinear", "bicubic"]),
    dtype=st.sampled_from([np.uint8, np.float32]),
    data=st.data(),
)
def test_a_region_of_a_resize_has_pillows_pixels(size, resized, interpolation, dtype, data):
    values = np.random.default_rng(0).uniform(0, 256, size).astype(dtype)
    rows, columns = (
        tuple(sorted(data.draw(st.sets(st.integers(0, length), min_size=2, max_size=2))))
        for length in resized
    )
    method = Image.Resampling[interpolation.upper()]
    expected = np.asarray(
        Image.fromarray(values).resize((resized[1], size[0]), method).resize(resized[::-1], method)
    )
    actual = resize_region(values[..., None], resized, rows, columns, interpolation)[..., 0]
    np.testing.assert_allclose(actual, expected[slice(*rows), slice(*columns)], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("size", [(1, 4000), (4000, 1)])
@pytest.mark.parametrize(
    "crop", [ops.CenterCrop(224), ops.RandomCrop(224, padding=9), ops.CenterCrop(257)], ids=str
)
def test_only_the_crop_of_a_thin_image_is_computed(kernels, monkeypatch, size, crop):
    monkeypatch.setattr(Image.Image, "resize", None)
    files, transforms = (
        [encode(Image.fromarray(np.resize(np.arange(0, 250, 50, np.uint8), size)), "PNG")],
        [ops.Resize(240), crop],
    )
    reference.assert_equal(load_images(files, transforms, kernels), load_images(files, transforms, "cpu"))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(3, 200), (200, 3)])
def test_the_crop_of_a_thin_image_has_pillows_pixels(device, size, interpolation):
    file, transforms = encode(textured(*size), "PNG"), [ops.Resize(70, interpolation), ops.RandomCrop(64)]
    expected = reference.transform(reference.decode(file), transforms)
    reference.assert_equal(load_images([file], transforms, device)[0], expected)


@pytest.mark.parametrize(
    "first_ops",
    [[], [ops.InstanceNorm()], [ops.Lambda(abs)], [ops.Views([[], [ops.RandomHorizontalFlip()]])]],
    ids=["head", "after an operator", "after a Lambda", "views"],
)
def test_an_image_that_would_pass_the_limit_is_a_bad_file(device, first_ops):
    thin, ordinary = textured(1, 8000), jpeg(textured(9, 12))
    dataset = [(file, 0) for file in (ordinary, jpeg(thin), encode(thin, "PNG"), ordinary, jpeg(thin)[:-9])]
    options = {"ops": [*first_ops, *VALIDATION], "batch_size": 5, "device": device, "return_index": True}
    with pytest.raises(wf.ImageError, match=r"item 1: in Resize.*2048000 wide.*the limit is 268,435,456"):
        list(wf.Loader(dataset, **options))
    loader = wf.Loader(dataset, on_error="skip", **options)
    assert [indices.tolist() for _, _, indices in loader] == [[0, 3]]
    assert [index for index, _, _ in loader.skipped] == [1, 2, 4]


def test_an_oversized_float_image_is_a_bad_file(device):
    dataset = datasets.Arrays(np.zeros((2, 1, 8000, 3), np.float32), layout="NHWC")
    with pytest.raises(wf.ImageError, match="the limit is"):
        list(wf.Loader(dataset, VALIDATION, device=device))


@pytest.mark.parametrize(
    "transforms",
    [
        [ops.RandomChoice([ops.Resize(size) for size in range(8, 68)])],
        [ops.RandomHorizontalFlip(), ops.RandomChoice([ops.RandomResizedCrop(n) for n in range(8, 68)])],
        [ops.RandomChoice([ops.Resize(8 + n % 20, ["bilinear", "bicubic"][n % 2]) for n in range(520)])],
        [ops.Resize((9 + n % 2, 12)) for n in range(70)],
    ],
    ids=["resizes", "crops", "alternating filters", "in sequence"],
)
def test_recipes_with_many_resizes(device, transforms):
    files = [jpeg(textured(20, 24 + index, index)) for index in range(4)]
    for position, image in enumerate(load_images(files, transforms, device)):
        reference.assert_equal(
            image, reference.transform(reference.decode(files[position]), transforms, place=position)
        )


def test_a_choice_of_resizes_takes_one_launch(kernels, chained):
    choice = ops.RandomChoice([ops.Resize(size) for size in range(8, 68)])
    load_images([jpeg(textured(20, 30))] * 16, [choice], kernels)
    assert chained.count("resample_bytes") == 1


def test_the_cpu_engines_work_ahead_is_bounded_by_decoded_bytes(monkeypatch, fallbacks):
    monkeypatch.setattr(cpu_engine, "thread_count", lambda: 4)
    monkeypatch.setattr(cpu_tasks, "TASK_PIXELS", 1)
    monkeypatch.setattr(cpu_engine, "AHEAD_BYTES", 0)
    monkeypatch.setattr(cpu_engine, "TASK_BYTES", 1 << 30)
    dataset = [(encode(Image.new("1", (64, 64)), "PNG"), 0)] * 400
    batches = iter(wf.Loader(dataset, batch_size=20, device="cpu"))
    next(batches)
    assert len(fallbacks) <= 2 * 20 + 8 * 4 < 8 * 20
    assert len(list(batches)) == 19
