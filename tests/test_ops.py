"""Ops in any order give what Pillow and torchvision give one at a time."""

import numpy as np
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from images import SAMPLINGS, encode, exif, jpeg, textured
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

import warpfeed as wf
from warpfeed import ops

NORMALIZE = ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD)
FILTERS = ["nearest", "bilinear", "bicubic"]
BORDERS = ["constant", "edge", "reflect", "symmetric"]

side = st.integers(1, 70)
size = side | st.tuples(side, side)
filters = st.sampled_from(FILTERS)
any_op = st.one_of(
    st.builds(ops.Resize, st.tuples(side, side) | st.integers(1, 12), filters),
    st.builds(ops.CenterCrop, size),
    st.builds(
        ops.RandomCrop,
        size,
        padding=st.none() | st.integers(0, 9) | st.tuples(*[st.integers(0, 30)] * 4),
        pad_if_needed=st.just(True),
        fill=st.integers(0, 255),
        padding_mode=st.sampled_from(BORDERS),
    ),
    st.builds(ops.Pad, st.integers(0, 9), st.integers(0, 255), st.sampled_from(BORDERS)),
    st.builds(ops.RandomResize, st.integers(1, 6), st.integers(7, 12), filters),
    st.builds(ops.RandomResizedCrop, size, interpolation=filters),
    st.sampled_from([ops.RandomHorizontalFlip(), ops.RandomVerticalFlip(), ops.Normalize([0.4], [0.5])]),
)


@st.composite
def any_file(draw):
    image, tags = (
        textured(draw(st.integers(1, 110)), draw(st.integers(1, 110))),
        exif(draw(st.integers(1, 8))),
    )
    sampling = draw(st.sampled_from([*SAMPLINGS, "PNG"]))
    return encode(image, "PNG", exif=tags) if sampling == "PNG" else jpeg(image, sampling, exif=tags)


def assert_like_reference(files, recipe, device, mode="RGB", dtype=torch.float32, **options):
    dataset = [(file, 0) for file in files]
    [(images, _)] = wf.Loader(
        dataset, recipe, batch_size=len(files), seed=5, device=device, mode=mode, dtype=dtype, **options
    )
    floats = any(isinstance(op, ops.Normalize) for op in recipe[:-1])
    for place, (image, file) in enumerate(zip(images, files, strict=True)):
        expected = reference.transform(reference.decode(file, mode), recipe, seed=5, place=place)
        if dtype != torch.uint8:
            expected = v2.functional.to_dtype(expected, torch.float32, scale=True).to(dtype)
        if floats:
            tolerance = 2e-5 if dtype == torch.float32 else 1e-2
            torch.testing.assert_close(
                image.cpu(), expected, rtol=0, atol=tolerance * max(expected.abs().max(), 1)
            )
        else:
            reference.assert_equal(image, expected, f"file {place}")
    return images


@settings(max_examples=3 * settings().max_examples)
@given(
    files=st.lists(any_file(), min_size=1, max_size=4),
    recipe=st.lists(any_op, max_size=5),
    mode=st.sampled_from(["RGB", "RGB", "L"]),
    channels_last=st.booleans(),
)
def test_any_recipe(device, files, recipe, mode, channels_last):
    assert_like_reference(files, recipe, device, mode, channels_last=channels_last)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_windows_inside_a_turned_image(kernels, fallbacks, sampling):
    """Small crops leave most MCUs undecoded, and often end on an MCU's edge."""
    image = textured(70, 90)
    files = [jpeg(image, sampling, exif=exif(n % 8 + 1), restart_marker_blocks=n % 3) for n in range(48)]
    assert_like_reference(files, [ops.RandomCrop((8, 16))], kernels, dtype=torch.uint8)
    assert_like_reference(files, [ops.Resize(41, "bicubic"), ops.RandomCrop(5)], kernels, dtype=torch.uint8)
    assert not fallbacks


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_training_recipe_in_every_format(device, dtype, channels_last):
    files = [jpeg(textured(90, 120, seed)) for seed in range(3)] + [encode(textured(77, 55), "PNG")]
    recipe = [ops.RandomResizedCrop(56), ops.RandomHorizontalFlip(), *[NORMALIZE][: dtype != torch.uint8]]
    images = assert_like_reference(files, recipe, device, dtype=dtype, channels_last=channels_last)
    assert images.is_contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_ops_after_normalize_work_on_floats(device, dtype):
    crop = ops.RandomCrop(40, padding=9, fill=(0.5, -1, 2))
    recipe = [NORMALIZE, ops.Resize(33, "bicubic"), crop, ops.Normalize([1, 2, 3], [4, 5, 6])]
    assert_like_reference([jpeg(textured(50, 60, seed)) for seed in range(3)], recipe, device, dtype=dtype)


@pytest.mark.parametrize("filter", FILTERS)
def test_fine_stripes_shrunk_far(device, filter):
    stripes = Image.fromarray((np.indices((900, 1300)).sum(0) % 3 * 127).astype(np.uint8))
    for target in [(450, 433), (113, 160), (7, 5), (1, 1)]:
        assert_like_reference(
            [encode(stripes, "PNG")], [ops.Resize(target, filter)], device, dtype=torch.uint8
        )


@pytest.mark.parametrize("mode", BORDERS)
@pytest.mark.parametrize("padding", [4, (3, 5), (1, 2, 3, 4)])
def test_a_crop_of_the_whole_padded_image_is_torchvisions(device, mode, padding):
    file = jpeg(textured(20, 30))
    expected = v2.Pad(padding, (9, 99, 199) if mode == "constant" else 0, mode)(reference.decode(file))
    crop = ops.RandomCrop(expected.shape[1:], padding, fill=(9, 99, 199), padding_mode=mode)
    [(images, _)] = wf.Loader([(file, 0)], [crop], device=device, dtype=torch.uint8)
    reference.assert_equal(images[0], expected)


@pytest.mark.parametrize("arguments", [(31,), ([31],), (31, "bilinear", 40), (None, "bicubic", 50)], ids=str)
def test_resize_finds_torchvisions_sizes(arguments):
    files = [jpeg(textured(*size)) for size in [(20, 20), (33, 47), (47, 33), (90, 25), (31, 40)]]
    assert_like_reference(files, [ops.Resize(*arguments)], "cpu")


def test_crops_and_flips_are_uniform_and_independent():
    coordinates = np.dstack([*np.indices((4, 4)), np.zeros((4, 4))]).astype(np.uint8)
    dataset = [(encode(Image.fromarray(coordinates), "BMP"), 0)] * 3600
    recipe = [ops.RandomCrop(2), ops.RandomHorizontalFlip(), ops.RandomVerticalFlip()]
    [(images, _)] = wf.Loader(dataset, recipe, batch_size=3600, seed=0, device="cpu", dtype=torch.uint8)
    _, counts = images.flatten(1).unique(dim=0, return_counts=True)
    assert len(counts) == 3 * 3 * 2 * 2
    assert 65 < counts.min() <= counts.max() < 135


def test_interpolation_takes_torchvisions_and_pillows_names():
    assert (
        ops.Resize(8, InterpolationMode.BICUBIC) == ops.Resize(8, Image.BICUBIC) == ops.Resize(8, "bicubic")
    )
    assert ops.Resize(8, InterpolationMode.NEAREST_EXACT) == ops.Resize(8, 0) == ops.Resize(8, "nearest")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Resize(0), "at least 1"),
        (lambda: ops.Resize(None), "needs a size"),
        (lambda: ops.Resize((8, 8), max_size=9), "shorter side"),
        (lambda: ops.Resize(8, max_size=8), "at least 9"),
        (lambda: ops.Resize(8, InterpolationMode.LANCZOS), "one of nearest"),
        (lambda: ops.Resize(8, antialias=False), "always antialiased"),
        (lambda: ops.CenterCrop(22.4), "whole numbers"),
        (lambda: ops.RandomCrop(8, padding=(1, 2, 3)), "1 or 2 or 4"),
        (lambda: ops.RandomCrop(8, padding_mode="wrap"), "padding_mode"),
        (lambda: ops.RandomResizedCrop(8, scale=(1, 0.5)), "least <= most"),
        (lambda: ops.RandomResizedCrop(8, ratio=(0, 1)), "above 0"),
        (lambda: ops.RandomHorizontalFlip(2), "between 0 and 1"),
        (lambda: ops.Normalize([0.5], [0]), "must not be 0"),
        (lambda: wf.Loader([], [ops.Normalize([0.5, 0.5], [1])]), "each channel"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    "op",
    [
        ops.RandomCrop(8, 2, fill=7, padding_mode="edge"),
        ops.RandomAffine(10, fill=7, center=(1, 2)),
        ops.RandomRotation(10, fill=7, center=(1, 2)),
        ops.RandAugment(num_magnitude_bins=11, fill=7),
        ops.TrivialAugmentWide(fill=7),
        ops.RandomApply([ops.RandomCrop(8, padding_mode="edge")]),
    ],
    ids=lambda op: type(op).__name__,
)
def test_repr_recreates_the_op(op):
    assert eval(repr(op), vars(ops)) == op
