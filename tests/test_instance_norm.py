import oracles
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import FLOATS, assert_close, few_examples, layouts, noise, storages, stored

from warpfeed.ops.functional import instance, instance_norm


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_worked_examples(place, dtype):
    def check(x, expected, *parameters, **options):
        arrays = (torch.tensor(values, dtype=dtype, device=place) for values in (x, *parameters))
        tolerance = 1e-5 if dtype == torch.float32 else 1e-6
        for actual, values in zip(
            instance_norm(*arrays, return_stats=True, **options), expected, strict=False
        ):
            torch.testing.assert_close(actual, actual.new_tensor(values), rtol=tolerance, atol=tolerance)

    y = [[[-2.1832708, -0.3944236, 1.3944236, 3.1832708], [-1] * 4]]
    check([[[1, 2, 3, 4], [2] * 4]], [y, [2.5, 2], [0.8944236, 316.22777]], [2, 3], [0.5, -1])
    check([[1, 2], [3, 4]], [[[0.5, -1]] * 2, [1, 2, 3, 4], [316.22777] * 4], [2, 3], [0.5, -1])
    x = [[[0, 2], [0, 4]], [[1, 9], [0, 16]]]
    check(x, [[[[-1, 1]] * 2] * 2, [1, 2, 5, 8], [1, 0.5, 0.25, 0.125]], eps=0)
    check([[[10000, 10001, 10002, 10003]]], [[[[-1.3416354, -0.4472118, 0.4472118, 1.3416354]]]])


def assert_like_torch(place, x, layout, storage="plain", affine=True):
    real = torch.promote_types(x.dtype, torch.float32)
    parameters = list(noise(2, x.shape[1], dtype=real)) if affine else []
    arguments = stored(x, place, layout, storage), *(values.to(place) for values in parameters)
    y, mean, inverse_std = instance_norm(*arguments, layout=layout, return_stats=True)
    expected = oracles.instance_norm(x, *parameters)
    assert_close(y, expected[0], layout, x.dtype, roundings=4 if x.dtype == real else 1)
    assert_close(mean, expected[1], dtype=real)
    assert_close(inverse_std, expected[2], dtype=real)


@given(
    images=st.integers(1, 3),
    channels=st.integers(1, 9) | st.sampled_from([3, 12, 16, 40, 67]),
    size=st.lists(st.integers(1, 13) | st.just(16), max_size=3),
    dtype=st.sampled_from([*FLOATS, torch.float64]),
    layout=layouts,
    storage=storages,
    affine=st.booleans(),
)
def test_any_shape(place, images, channels, size, dtype, layout, storage, affine):
    assert_like_torch(place, noise(images, channels, *size, dtype=dtype), layout, storage, affine)


@few_examples
@given(
    channels=st.sampled_from([1, 3, 3, 6, 10, 40]),
    size=st.tuples(st.integers(130, 150), st.sampled_from([128, 129, 130])),
    dtype=st.sampled_from([*FLOATS, torch.float64]),
    layout=layouts,
)
def test_planes_that_several_blocks_share(place, monkeypatch, channels, size, dtype, layout):
    monkeypatch.setattr(instance, "_LAG_BYTES", 0)  # so that both roles take turns
    instance._plan.cache_clear()
    slope = torch.linspace(-3, 3, size[0])[:, None]  # so that the pieces' means differ
    assert_like_torch(place, (noise(2, channels, *size) + slope).to(dtype), layout)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("side", [7, 150])
def test_flat_planes_become_exactly_zero(place, layout, side):
    x = torch.tensor([0.1, 1000.1, -7e5])[None, :, None, None].expand(2, 3, side, side)
    assert not instance_norm(stored(x, place, layout), layout=layout).any()


@pytest.mark.parametrize("pieces", [4, 31, 700])
@pytest.mark.parametrize("far", [slice(3072), slice(-4, None)], ids=["first", "last"])
def test_a_far_piece_costs_no_precision(place, pieces, far):
    x = noise(1, 1, pieces * 3072 + 4)
    x[..., far] += 1e4
    assert_like_torch(place, x, "NCHW")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_nan_spoils_only_its_own_plane(place, layout):
    x = noise(2, 3, 128, 128, dtype=torch.bfloat16)
    x[1, 1, 100, 5] = torch.nan
    assert_like_torch(place, x, layout)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.zeros(3)}, ValueError, "2 or 3 or 4 or 5 axes"),
        ({"x": torch.zeros([1] * 6)}, ValueError, "axes"),
        ({"x": torch.zeros(2, 3, 4, dtype=torch.int32)}, TypeError, "x must be"),
        ({"weight": torch.zeros(4)}, ValueError, r"weight must have the shape \(3,\)"),
        ({"bias": torch.zeros(1, 3)}, ValueError, "bias must have the shape"),
        ({"bias": torch.zeros(3).double()}, TypeError, "bias must be torch.float32"),
        ({"bias": torch.zeros(3, device="meta")}, ValueError, "bias is on meta"),
        ({"eps": -1e-9}, ValueError, "eps"),
        ({"eps": float("inf")}, ValueError, "eps"),
        ({"eps": float("nan")}, ValueError, "eps"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        instance_norm(**{"x": torch.zeros(2, 3, 4)} | options)
