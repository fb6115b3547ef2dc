"""Re-encoded images are the files that Pillow writes, byte for byte."""

import io
from itertools import count

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import encode, exif, jpeg, take_apart, textured
from PIL import Image
from samples import read_tars

import warpfeed as wf
from warpfeed import ops
from warpfeed.offline.formats import Encoded


@pytest.fixture
def written(tmp_path):
    numbers = count()

    def written(images, recipe=(), format="jpeg", **options):
        out = tmp_path / str(next(numbers))
        wf.preprocess([(image, 0) for image in images], recipe, out, format=format, **options)
        return [data for _, data in read_tars(out)[::3]]

    return written


@pytest.fixture
def by_kernel(written, kernels, monkeypatch):
    monkeypatch.setattr(Encoded, "_encode", lambda *_: pytest.fail("Pillow encoded an image"))
    return lambda *arguments, **options: written(*arguments, device=kernels, **options)


def pattern(kind, height, width, seed):
    random = np.random.default_rng(seed)
    if kind == "textured":
        return np.asarray(textured(height, width, seed))
    if kind == "noise":  # the longest codes, and many stuffed bytes
        return random.integers(2, size=(height, width, 3), dtype=np.uint8) * 255
    rows, columns = np.indices((height, width))
    if kind == "checked":  # long runs of zeros, and the largest differences between blocks
        cell = random.choice([1, 8, 16])
        return np.uint8(((rows // cell + columns // cell) % 2)[..., None] * random.choice([0, 9, 255], 3))
    return np.full((height, width, 3), random.integers(256, size=3), np.uint8)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["textured", "noise", "checked", "flat"]),
            st.integers(1, 130),
            st.integers(1, 130),
            st.integers(0, 99),
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([1, 10, 50, 75, 90, 95, 100]),
    st.sampled_from(["RGB", "L"]),
)
def test_any_size_and_content(by_kernel, patterns, quality, mode):
    images = [Image.fromarray(pattern(*own)) for own in patterns]
    expected = [encode(image.convert(mode), quality=quality) for image in images]
    assert by_kernel(images, quality=quality, mode=mode) == expected


def test_every_way_to_end_inside_an_mcu(by_kernel):
    whole = textured(33, 33)
    images = [whole.crop((0, 0, width, height)) for height in range(16, 33) for width in range(16, 33)]
    assert by_kernel(images) == [encode(image, quality=95) for image in images]


def test_an_image_of_hundreds_of_tasks_among_small_ones(by_kernel):
    side = 4000 if torch.cuda.is_available() else 900
    images = [textured(9, 9), Image.fromarray(pattern("noise", side, side + 3, 0)), textured(200, 300)]
    assert by_kernel(images, quality=100) == [encode(image, quality=100) for image in images]


def test_real_files(by_kernel, corpus):
    paths = [path for path in corpus if path.suffix.lower() == ".jpeg"][
        :: 1 if torch.cuda.is_available() else 12
    ]
    images = wf.Loader([(path, 0) for path in paths], [ops.Shrink(200)], device="cpu", dtype=torch.uint8)
    expected = [encode(as_image(image), quality=95) for [image], _ in images]
    assert by_kernel(paths, [ops.Shrink(200)]) == expected != []


def as_image(tensor):
    return Image.fromarray(tensor.permute(1, 2, 0).squeeze(2).numpy(force=True))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("format", ["jpeg", "png"])
@pytest.mark.parametrize(
    "recipe",
    [
        [],
        [ops.Shrink(20)],
        [ops.RandomResizedCrop(17), ops.RandomHorizontalFlip(), ops.RandomErasing(1)],
        [ops.RandomRotation(30, fill=99), ops.ColorJitter(0.5, 0.5), ops.Pad(3, fill=7)],
        [ops.CenterCrop(16), ops.Lambda(lambda images: 255 - images)],
    ],
    ids=["none", "shrink", "random", "effects", "function"],
)
def test_files_hold_what_a_loader_gives(written, device, recipe, format, mode):
    files = [jpeg(textured(30, 41, n), exif=exif(n)) for n in range(1, 9)] + [encode(textured(19, 9), "PNG")]
    options = {"seed": 5, "device": device, "mode": mode}
    loader = wf.Loader([(file, 0) for file in files], recipe, dtype=torch.uint8, **options)
    expected = [encode(as_image(image), format, quality=95, compress_level=4) for [image], _ in loader]
    assert written(files, recipe, format, dtype=torch.uint8, **options) == expected


@pytest.mark.parametrize("format", ["jpeg", "png"])
def test_turned_images_are_upright_and_lose_their_orientation(written, device, format):
    file = jpeg(textured(20, 40), exif=exif(6))
    [result] = (Image.open(io.BytesIO(data)) for data in written([file], format=format, device=device))
    assert (result.size, dict(result.getexif())) == ((20, 40), {})


def test_a_file_that_the_kernels_flag_is_encoded_from_pillows_pixels(by_kernel):
    sound = jpeg(textured(40, 40))
    scan = take_apart(sound)[1]
    files = [sound, sound.replace(scan, scan[:99] + b"\xff\xd3" + scan[99:]), sound]
    assert by_kernel(files) == [encode(Image.open(io.BytesIO(file)), quality=95) for file in files]


def test_sides_beyond_jpegs_limit(written, device):
    widest = Image.linear_gradient("L").resize((65_500, 1))
    assert written([widest], mode="L", device=device) == [encode(widest, quality=95)]
    with pytest.raises(ValueError, match=r"does not fit item 1, which is 1 high and 65501 wide"):
        written([widest, widest.resize((65_501, 1))], device=device)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 60))
def test_shrink_resizes_only_what_is_larger(device, height, width, size):
    file = jpeg(textured(height, width))
    [([image], _)] = wf.Loader([(file, 0)], [ops.Shrink(size)], device=device, dtype=torch.uint8)
    recipe = [ops.Resize(size)] if min(height, width) > size else []
    reference.assert_equal(image, reference.transform(reference.decode(file), recipe))
