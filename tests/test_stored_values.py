"""The jobs see a loader's pixels, and store each value unchanged or refuse it."""

import io
import math

import numpy as np
import pytest
import torch
from images import encode
from PIL import Image
from samples import picture

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.offline import sweep


def store_targets(targets, output_directory, **options):
    wf.preprocess([(picture(0), target) for target in targets], [], output_directory, device="cpu", **options)
    return datasets.Shards(output_directory)


def load_first_pixel(dataset, recipe=(), dtype=torch.uint8):
    [(images, _)] = wf.Loader(dataset, recipe, batch_size=1, dtype=dtype, device="cpu")
    return images[0, :, 0, 0].tolist()


@pytest.mark.parametrize("shard_size", [1, 2, 3])
@pytest.mark.parametrize(
    "targets",
    [
        [2**63, 1, 2],
        [2**53 + 1, 0.5, 2],
        [True, 2, 3],
        [math.nan, math.inf, -0.0],
        [{"a": [math.nan]}, None, 2**70],
    ],
    ids=str,
)
def test_targets_keep_type_and_value(tmp_path, targets, shard_size):
    assert repr([target for _, target in store_targets(targets, tmp_path, shard_size=shard_size)]) == repr(
        targets
    )


@pytest.mark.parametrize("dtype", [np.uint64, np.int8, np.float16])
def test_array_targets_keep_their_dtype(tmp_path, dtype):
    assert store_targets(np.ones((3, 2), dtype), tmp_path).targets.dtype == dtype


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([{"a": {1: 2}}], "the dict key 1"),
        ([[(1, 2)]], "a tuple"),
        (torch.ones(2, dtype=torch.bfloat16), "bfloat16"),
        ([np.ones(1, np.float32), np.ones(2, np.float32)], r"float32 values of the shape \(1,\)"),
        ([{"boxes": torch.ones(1, 4)}], "torch.float32"),
        ([np.float32(0.1), 1], "float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_targets_that_json_would_change_are_refused(tmp_path, targets, message):
    with pytest.raises(TypeError, match=f"target of item 0 .*{message}"):
        store_targets(targets, tmp_path)
    assert not list(tmp_path.glob("images-*"))


def test_float16_overflow_is_refused_and_nonfinite_values_are_kept(device, tmp_path):
    images = np.zeros((3, 2, 2, 1), np.float32)
    images[1, 0, :, 0] = math.nan, -math.inf
    options = {"format": "npy", "dtype": torch.float16, "device": device}
    wf.preprocess(datasets.Arrays(images), [], tmp_path / "kept", **options)
    np.testing.assert_array_equal(np.load(tmp_path / "kept/images-000000.npy")[:, 0], images[..., 0])
    images[2, 1, 1] = 70_000
    with pytest.raises(ValueError, match=r"array\[2\] has the value 70000, which overflows in float16"):
        wf.preprocess(datasets.Arrays(images), [], tmp_path / "refused", **options)


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (torch.square, torch.float32, 10),
        (torch.square, torch.uint8, 51 * 51 % 256),
        (lambda images: (images * 510).round().byte(), torch.float32, 102),
    ],
)
def test_lambda_gives_the_same_pixels_in_every_job(device, tmp_path, function, dtype, expected):
    source, recipe = [(Image.new("RGB", (8, 8), (51,) * 3), 0)], [ops.Lambda(function)]
    for format in "jpeg", "png":
        wf.preprocess(source, recipe, tmp_path / format, format=format, dtype=dtype, device=device)
        assert load_first_pixel(datasets.Shards(tmp_path / format)) == [expected] * 3
    mean = wf.stats(source, recipe, dtype=dtype, device=device).mean
    assert mean == pytest.approx([expected / 255] * 3, abs=0.5 / 255)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [255, 255, 255]), ({"background": (0, 0, 255)}, [0, 0, 255]), ({"background": None}, [255, 0, 51])],
    ids=str,
)
def test_transparent_pixels_take_the_background(device, tmp_path, options, expected):
    source = [(encode(Image.new("RGBA", (8, 8), (255, 0, 51, 0)), "PNG"), 0)]
    for format in "png", "npy":
        wf.preprocess(source, [], tmp_path / format, format=format, device=device, **options)
        assert load_first_pixel(datasets.Shards(tmp_path / format)) == expected
    assert wf.stats(source, device=device, **options).mean == tuple(value / 255 for value in expected)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF"])
def test_batches_are_bounded_by_decoded_bytes(monkeypatch, format):
    monkeypatch.setattr(sweep, "MAX_BATCH_BYTES", 300_000)
    small, large = (encode(Image.new("L", (side, side)), format) for side in (8, 200))
    source = [(file, 0) for file in [small] * 70 + [large] * 9 + [b"bad", small]]
    inputs = sweep.Inputs.checked(source, [], exif=True, on_error="skip", device="cpu")
    with sweep.Sweep(inputs, torch.uint8).results() as results:
        byte_counts = [sum(image.nbytes for image in result.images) for result in results]
    assert sum(byte_counts) == 3 * sum(
        math.prod(Image.open(io.BytesIO(file)).size) for file, _ in source if file != b"bad"
    )
    assert max(byte_counts) <= 300_000
    assert len(byte_counts) < 16
