import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import FLOATS, counting, few_examples, layouts, storages, stored
from reference import assert_equal

from warpfeed.ops.functional import crop_mirror_normalize


def pixels(values, place):
    return torch.tensor(values, dtype=torch.uint8, device=place)


def test_worked_examples(place):
    mirror = torch.tensor([0, 1], dtype=torch.int8, device=place)
    x = counting(2, 3, 5, 1, device=place, dtype=torch.uint8)
    y = crop_mirror_normalize(x, crop=(2, 2), mirror=mirror)
    assert y.tolist() == [[[[2, 3], [7, 8]]], [[[18, 17], [23, 22]]]]
    assert crop_mirror_normalize(x).shape == (2, 1, 3, 5)

    x = pixels([[[[10, 20, 30], [40, 50, 60]]]], place)
    y = crop_mirror_normalize(x, mean=[10, 20, 30], std=[2, 4, 8], mirror=[1])
    assert y.tolist() == [[[[15, 0]], [[7.5, 0]], [[3.75, 0]]]]


def test_it_multiplies_by_the_inverse_in_float32(place):
    assert crop_mirror_normalize(pixels([[[[5]]]], place), std=3).item() == np.float32(1.6666667)
    statistics = {"mean": [123.675, 116.28, 103.53], "std": torch.tensor([58.395, 57.12, 57.375])}
    y = crop_mirror_normalize(pixels([[[[255, 128, 0]]]], place), **statistics)
    assert y.view(torch.uint32).flatten().tolist() == [0x400FEE1D, 0x3E521B42, 0xBFE6F809]


@pytest.mark.parametrize(
    ("spare", "position", "offset"),
    [(1, 0.5, 0), (3, 0.5, 1), (5, 0.5, 2), (10, 0.7, 7), (100, 0.29, 29), (100, 0.53, 52)],
)
def test_the_offset_is_a_truncated_float32_product(place, spare, position, offset):
    ramp = counting(1, spare + 1, 1, 1, device=place, dtype=torch.uint8) - 1
    assert crop_mirror_normalize(ramp, crop=1, crop_pos=(position, 0)).item() == offset
    assert crop_mirror_normalize(ramp.transpose(1, 2), crop=1, crop_pos=(0, position)).item() == offset


@few_examples
@given(
    images=st.integers(1, 3),
    size=st.tuples(st.integers(1, 21), st.integers(1, 40) | st.sampled_from([8, 32])),
    spare=st.tuples(st.integers(0, 5), st.integers(0, 5)),
    position=st.tuples(*[st.sampled_from([0, 0.25, 0.5, 1])] * 2),
    channels=st.sampled_from([1, 2, 3, 3, 4, 7, 300]),
    dtype=st.sampled_from(FLOATS),
    layout=layouts,
    storage=storages,
)
def test_any_window(place, images, size, spare, position, channels, dtype, layout, storage):
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (images, size[0] + spare[0], size[1] + spare[1], channels), np.uint8)
    mean, std = random.uniform(1, 200, (2, channels)).astype(np.float32)
    mirror = random.random(images) < 0.5
    top, left = int(spare[0] * position[0]), int(spare[1] * position[1])
    window = x[:, top : top + size[0], left : left + size[1]]
    window = np.where(mirror[:, None, None, None], window[:, :, ::-1], window)
    expected = torch.from_numpy((window - mean) * (1 / std)).to(dtype)

    x = stored(torch.from_numpy(x).movedim(-1, 1), place, "NHWC", storage)
    y = crop_mirror_normalize(
        x, crop=size, crop_pos=position, mean=mean, std=std, mirror=mirror, layout=layout, dtype=dtype
    )
    assert y.is_contiguous()
    assert_equal(y, expected.movedim(-1, 1) if layout == "NCHW" else expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.zeros(2, 3, 5, 3).double()}, TypeError, "x must be torch.uint8"),
        ({"x": torch.zeros(3, 5, 3, dtype=torch.uint8)}, ValueError, "4 axes"),
        ({"x": np.zeros((2, 3, 5, 3), np.uint8)}, TypeError, "torch tensor, a CuPy array or"),
        ({"layout": "CHW"}, ValueError, "layout"),
        ({"mean": [1, 2]}, ValueError, "mean takes one number, or one for each channel: 3, not 2"),
        ({"std": [1, 2, 3, 4]}, ValueError, "std takes one number"),
        ({"std": [1, 0, 1]}, ValueError, "must not be 0"),
        ({"mirror": torch.zeros(2)}, TypeError, "int8"),
        ({"mirror": torch.zeros(3, dtype=torch.int8)}, ValueError, "each of 2 images"),
        ({"mirror": 0.5}, ValueError, "mirror takes bool or integer flags"),
        ({"mirror": ["no", "yes"]}, ValueError, "mirror takes bool or integer flags"),
        ({"mean": [[1, 2], [3, 4]]}, ValueError, "mean takes numbers along one axis"),
        ({"mean": 1e39}, ValueError, "mean takes one finite number"),
        ({"crop": (-1, 2)}, ValueError, "at least 1"),
        ({"crop": (0, 2)}, ValueError, "at least 1"),
        ({"crop": (9, 2)}, ValueError, "does not fit images that are 3 high and 5 wide"),
        ({"crop_pos": (0.5, 1.1)}, ValueError, "from 0 to 1"),
        ({"crop_pos": (-0.1, 1)}, ValueError, "from 0 to 1"),
        ({"crop_pos": (float("nan"), 1)}, ValueError, "from 0 to 1"),
        ({"dtype": torch.int32}, TypeError, "dtype must be"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        crop_mirror_normalize(**{"x": torch.zeros(2, 3, 5, 3, dtype=torch.uint8)} | options)
