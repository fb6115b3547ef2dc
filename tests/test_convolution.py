from functools import partial

import oracles
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from oracles import FLOATS, assert_close, counting, few_examples, layouts, noise, storages, stored

from warpfeed.ops import Activation
from warpfeed.ops.functional import conv2d, conv2d_backward, conv_transpose2d, depthwise_conv2d


@pytest.fixture
def ramp(place):
    return partial(counting, device=place)


def plain(tensor):
    return tensor.squeeze().tolist()


@pytest.mark.parametrize(
    ("options", "y", "dx", "dweight"),
    [
        ({}, [[37, 47], [67, 77]], [[1, 4, 4], [6, 20, 16], [9, 24, 16]], [[37, 47], [67, 77]]),
        (
            {"stride": 2, "padding": [1, 0, 0, 2]},
            [[11, 9], [67, 33]],
            [[3, 4, 6], [3, 6, 4], [9, 12, 12]],
            [[36, 15], [64, 26]],
        ),
    ],
)
def test_worked_gradients(ramp, options, y, dx, dweight):
    x, weight, dy = ramp(1, 1, 3, 3), ramp(1, 1, 2, 2), ramp(1, 1, 2, 2)
    assert plain(conv2d(x, weight, **options)) == y
    assert list(map(plain, conv2d_backward(x, weight, dy, **options))) == [dx, dweight]
    alone, absent = conv2d_backward(x, weight, dy, needs=(True, False), **options)
    assert (plain(alone), absent) == (dx, None)
    absent, alone = conv2d_backward(x, weight, dy, needs=(False, True), **options)
    assert (absent, plain(alone)) == (None, dweight)


def test_worked_convolutions(ramp):
    x, weight = ramp(1, 1, 3, 3), ramp(1, 1, 2, 2)
    assert plain(conv2d(x, weight, padding="SAME", stride=2)) == [[37, 21], [23, 9]]
    assert plain(conv2d(x, weight, padding="valid", dilation=2)) == 64
    assert plain(conv2d(ramp(1, 4, 1, 1), ramp(4, 2, 1, 1), groups=2)) == [5, 11, 39, 53]


def test_worked_depthwise(ramp):
    x, weight = ramp(1, 2, 2, 3), ramp(2, 1, 2, 2)
    assert plain(depthwise_conv2d(x, weight)) == [[37, 47], [241, 267]]
    dx, dweight = conv2d_backward(x, weight, ramp(1, 2, 1, 2), groups=2)
    assert plain(dx) == [[[1, 4, 4], [3, 10, 8]], [[15, 38, 24], [21, 52, 32]]]
    assert plain(dweight) == [[[5, 8], [14, 17]], [[53, 60], [74, 81]]]
    assert plain(depthwise_conv2d(ramp(1, 2, 1, 1), ramp(4, 1, 1, 1))) == [1, 2, 6, 8]


def test_worked_transposed(ramp):
    x = ramp(1, 1, 2, 2)
    assert plain(conv_transpose2d(x, x)) == [[1, 4, 4], [6, 20, 16], [9, 24, 16]]
    assert plain(conv_transpose2d(x, x, ramp(1) * -6, activation="relu6")) == [
        [0, 0, 0],
        [0, 6, 6],
        [3, 6, 6],
    ]
    assert plain(conv_transpose2d(ramp(1, 4, 1, 1), ramp(4, 2, 1, 1), groups=2)) == [7, 10, 43, 50]

    upsample = partial(conv_transpose2d, x, ramp(1, 1, 3, 3), stride=2, padding=[1, 1])
    expected = [[5, 14, 10, 12], [14, 36, 24, 30], [15, 34, 20, 24], [24, 55, 32, 36]]
    assert plain(upsample(output_padding=[1, 1])) == plain(upsample(output_size=[4, 4])) == expected
    assert plain(upsample()) == [row[:3] for row in expected[:3]]

    row = ramp(1, 1, 1, 3)
    assert plain(conv_transpose2d(row, row, stride=[1, 2], padding="same")) == [2, 5, 4, 9, 6]
    row = ramp(1, 1, 1, 2)
    y = conv_transpose2d(row, row, ramp(1) * 10, stride=[1, 3], output_padding=[0, 1])
    assert plain(y) == [11, 12, 10, 12, 14, 10]


def test_worked_activations_and_bfloat16(place, ramp):
    z, one = torch.tensor([[[[-2, 0.5, 7]]]], device=place), ramp(1, 1, 1, 1)
    assert_close(conv_transpose2d(z, one, activation="leaky_relu").flatten(), [-0.04, 0.5, 7])
    assert_close(conv_transpose2d(z, one, activation="swish").flatten(), [-0.2384058, 0.3112297, 6.9936226])
    assert plain(conv_transpose2d(z, one, activation="")) == [-2, 0.5, 7]
    x, weight = (one * 3).bfloat16(), (one * 0.1).bfloat16()
    assert conv_transpose2d(x, weight).item() == 0.30078125
    assert conv_transpose2d(x, weight, dtype=torch.float32).item() == 0.30029296875


@pytest.mark.parametrize(
    ("length", "taps", "stride", "pads"),
    [(224, 7, 2, (2, 3)), (5, 3, 2, (1, 1)), (4, 3, 2, (0, 1)), (6, 1, 2, (0, 0)), (5, 4, 1, (1, 2))],
)
def test_same_padding(length, taps, stride, pads):
    run = partial(conv2d, counting(1, 1, length, length), counting(1, 1, taps, taps), stride=stride)
    assert torch.equal(run(padding="same"), run(padding=pads * 2))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("kernel_size", "dilation"), [((3, 3), 2), ((2, 4), (3, 1)), ((4, 3), (1, 7))])
def test_same_padding_with_dilation_matches_torch(place, kernel_size, dilation):
    x, weight, dy = noise(2, 3, 9, 10), noise(3, 1, *kernel_size), noise(2, 3, 9, 10, seed=1)
    options = {"padding": "same", "dilation": dilation}
    exact = [tensor.double().requires_grad_() for tensor in (x, weight)]
    expected = torch.nn.functional.conv2d(*exact, groups=3, **options)
    x, weight = x.to(place), weight.to(place)
    assert_close(conv2d(x, weight, groups=3, **options), expected)
    assert_close(depthwise_conv2d(x, weight, **options), expected)
    gradients = conv2d_backward(x, weight, dy.to(place), groups=3, **options)
    for actual, gradient in zip(gradients, torch.autograd.grad(expected, exact, dy.double()), strict=True):
        assert_close(actual, gradient)
    assert_close(conv_transpose2d(dy.to(place), weight, groups=3, **options), gradients[0])


@pytest.mark.parametrize(("length", "taps", "stride", "size"), [(4, 3, 2, 8), (5, 3, 2, 9), (6, 1, 2, 11)])
def test_same_padding_of_a_transposed_convolution(length, taps, stride, size):
    x, weight = counting(1, 1, length, length), counting(1, 1, taps, taps)
    assert conv_transpose2d(x, weight, stride=stride, padding="same").shape == (1, 1, size, size)


def pairs(values):
    return st.tuples(values, values)


@st.composite
def cases(draw):
    """x, the shape of a group's filter, and options."""
    groups, dtype = draw(st.sampled_from([1, 1, 2, 3, 12])), draw(st.sampled_from(FLOATS))
    inputs, outputs = (
        draw(st.sampled_from([1, 1, 2, 3, 3, 4, 9])),
        draw(st.sampled_from([1, 1, 2, 3, 3, 5, 12])),
    )
    size = draw(st.integers(1, 23)), draw(st.integers(1, 30) | st.sampled_from([8, 16, 24]))
    pad = st.integers(0, 4)
    options = {
        "stride": draw(pairs(st.sampled_from([1, 1, 2, 3]))),
        "dilation": draw(pairs(st.sampled_from([1, 1, 2, 3]))),
        "padding": draw(st.sampled_from(["same", "valid"]) | pad | pairs(pad) | st.tuples(*[pad] * 4)),
        "groups": groups,
    }
    x = noise(draw(st.integers(1, 3)), groups * inputs, *size, dtype=dtype)
    return x, (outputs, inputs, *draw(pairs(st.integers(1, 5)))), options


activations = st.sampled_from([None, None, *map(Activation, ["relu", "leaky_relu", "relu6", "swish"])])


def roundings(launches, kernel):
    """cuDNN's half-precision algorithms may round partial sums."""
    return 1 if any(launch.name.startswith(kernel) for launch in launches) else 3


def assert_like_torch(place, launches, x, weight, options, layout="NCHW", storage="plain", activation=None):
    bias, placed = (
        noise(len(weight), dtype=x.dtype),
        (stored(x, place, layout, storage), stored(weight, place, storage=storage)),
    )
    launches.clear()
    y = conv2d(*placed, bias.to(place), activation=activation, layout=layout, **options)
    expected = oracles.conv2d(x, weight, bias, activation=activation, **options)
    assert_close(y, expected, layout, x.dtype, roundings(launches, "convolve"))

    dy, exact = (
        noise(*expected.shape, dtype=x.dtype, seed=1),
        [t.double().requires_grad_() for t in (x, weight)],
    )
    expected = torch.autograd.grad(oracles.conv2d(*exact, **options), exact, dy.double())
    launches.clear()
    dx, dweight = conv2d_backward(*placed, stored(dy, place, layout, storage), layout=layout, **options)
    assert_close(dx, expected[0], layout, x.dtype, roundings(launches, "convolve"))
    assert_close(dweight, expected[1], "NCHW", x.dtype, roundings(launches, "correlate"))


@given(case=cases(), layout=layouts, storage=storages, activation=activations)
def test_any_convolution_and_its_gradients(place, launches, case, layout, storage, activation):
    x, (outputs, inputs, *taps), options = case
    weight = noise(outputs * options["groups"], inputs, *taps, dtype=x.dtype)
    try:
        oracles.conv2d(x, weight, **options)
    except RuntimeError:
        with pytest.raises(ValueError, match="leaves nothing"):
            conv2d(x, weight, **options)
        assume(False)
    assert_like_torch(place, launches, x, weight, options, layout, storage, activation)


@few_examples
@given(
    case=cases(),
    layout=layouts,
    storage=storages,
    activation=activations,
    widen=st.booleans(),
    data=st.data(),
)
def test_any_transposed_convolution(place, launches, case, layout, storage, activation, widen, data):
    x, (outputs, _, *taps), options = case
    dilation = options["dilation"]
    extra = tuple(data.draw(st.integers(0, limit - 1)) for limit in map(max, options["stride"], dilation))
    options = options | {"output_padding": extra, "activation": activation}
    weight, bias = (
        noise(x.shape[1], outputs, *taps, dtype=x.dtype),
        noise(outputs * options["groups"], dtype=x.dtype),
    )
    expected = oracles.conv_transpose2d(x, weight, bias, **options)
    assume(expected.numel())
    dtype = torch.float32 if widen else x.dtype
    launches.clear()
    arrays = stored(x, place, layout, storage), weight.to(place), bias.to(place)
    y = conv_transpose2d(*arrays, layout=layout, dtype=dtype, **options)
    assert_close(y, expected, layout, dtype, roundings(launches, "convolve"))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("channels", "filter", "options"),
    [
        (3, (3, 3, 3, 3), {"padding": 1}),
        (3, (3, 1, 5, 5), {"padding": 2, "groups": 3}),
        (3, (3, 1, 23, 23), {"padding": 11, "groups": 3}),
        (3, (3, 3, 7, 7), {"padding": "same", "stride": (2, 2)}),
        (1, (2, 1, 3, 3), {"padding": 19, "dilation": (19, 19)}),
    ],
    ids=["3 to 3", "depthwise", "large", "strided", "dilated"],
)
def test_narrow_convolutions_are_ours(device, place, launches, channels, filter, options, layout):
    x, weight = noise(5, channels, 45, 64, dtype=torch.float16), noise(*filter, dtype=torch.float16)
    assert_like_torch(place, launches, x, weight, options, layout)
    assert len(launches) == (0 if device == "cpu" else 3)


@pytest.mark.parametrize(
    ("filter", "options"),
    [
        ((32, 16, 3, 3), {"padding": (0, 1, 2, 0)}),
        ((2, 2, 20, 20), {"stride": (20, 20)}),
        ((1, 1, 2, 2), {"dilation": (1, 600)}),
    ],
    ids=["channels", "stride", "dilation"],
)
def test_wide_convolutions(place, launches, filter, options):
    x = noise(2, filter[1], 41, 610 if "dilation" in options else 40)
    assert_like_torch(place, launches, x, noise(*filter), options, activation=Activation("swish"))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_autograd(device, place, launches, layout):
    values = noise(2, 3, 9, 8), noise(6, 1, 3, 2), noise(6)
    options = {"stride": (2, 1), "padding": (1, 0, 2, 1), "activation": Activation("swish")}
    ours = [
        t.requires_grad_()
        for t in (stored(values[0].clone(), place, layout), *(v.to(place, copy=True) for v in values[1:]))
    ]
    exact = [t.double().requires_grad_() for t in values]
    depthwise_conv2d(*ours, layout=layout, **options).square().sum().backward()
    oracles.conv2d(*exact, groups=3, **options).square().sum().backward()
    for actual, expected, order in zip(ours, exact, [layout, "NCHW", "NCHW"], strict=True):
        assert_close(actual.grad, expected.grad, order)
    assert len(launches) == (0 if device == "cpu" else 5)


def test_gradients_of_gradients(place):
    def penalty_gradient(convolve, x, weight):
        x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
        gradients = torch.autograd.grad(
            convolve(x, weight, padding=1).square().sum(), [x, weight], create_graph=True
        )
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), weight)[0]

    x, weight = noise(2, 3, 8, 8), noise(3, 3, 3, 3)
    expected = penalty_gradient(oracles.conv2d, x.double(), weight.double())
    assert_close(penalty_gradient(conv2d, x.to(place), weight.to(place)), expected)


COMMON_ERRORS = [
    ({"x": torch.zeros(4, 5, 5)}, ValueError, "4 axes"),
    ({"x": torch.zeros(1, 4, 5, 5).int()}, TypeError, "x must be"),
    ({"x": torch.zeros(1, 4, 5, 5).half()}, TypeError, "weight must be torch.float16"),
    ({"x": torch.zeros(1, 3, 5, 5)}, ValueError, "takes 4 channels, not 3"),
    ({"weight": torch.zeros(4, 4, 3)}, ValueError, "weight must have the shape"),
    ({"bias": torch.zeros(5)}, ValueError, r"bias must have the shape \(4,\)"),
    ({"padding": (1, 2, 3)}, ValueError, "padding takes"),
    ({"padding": (1, -1)}, ValueError, "at least 0"),
    ({"padding": "full"}, ValueError, "'same', 'valid' or numbers"),
    ({"stride": (1, 0)}, ValueError, "stride takes"),
    ({"stride": (1, 1, 1)}, ValueError, "stride takes"),
    ({"stride": 1.5}, ValueError, "whole numbers"),
    ({"dilation": 0, "padding": "same"}, ValueError, "dilation takes"),
    ({"stride": True}, ValueError, "whole numbers"),
    ({"stride": 2**31}, ValueError, "stride is too large.*the limit is"),
    ({"dilation": (1, 2**63 - 1)}, ValueError, "dilation is too large"),
    ({"padding": 10**30}, ValueError, "padding is too large"),
    ({"groups": 0}, ValueError, "groups takes"),
    ({"groups": 3}, ValueError, "for groups=3"),
    ({"layout": "CHWN"}, ValueError, "layout"),
    ({"activation": "mish"}, ValueError, "activation must be"),
]


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        *((function, *row) for function in (conv2d, conv_transpose2d) for row in COMMON_ERRORS),
        (conv2d, {"dilation": 3, "stride": 4}, ValueError, "spans 7 x 7 leaves nothing of 5 x 5"),
        (depthwise_conv2d, {"weight": torch.zeros(6, 1, 3, 3)}, ValueError, "for groups=4"),
        (
            conv2d_backward,
            {"dy": torch.zeros(1, 4, 5, 5)},
            ValueError,
            r"dy must have the shape \(1, 4, 3, 3\)",
        ),
        (conv2d_backward, {"dy": torch.zeros(1, 4, 3, 3).half()}, TypeError, "dy must be"),
        (conv2d_backward, {"dy": torch.zeros(1, 4, 3, 3), "needs": "dx"}, ValueError, "needs takes a bool"),
        (conv_transpose2d, {"padding": 4}, ValueError, "leaves nothing"),
        (conv_transpose2d, {"output_padding": (0, 1)}, ValueError, "must be below"),
        (conv_transpose2d, {"output_padding": (0, 2), "dilation": 2, "padding": "same"}, ValueError, "below"),
        (conv_transpose2d, {"output_padding": (0, 0, 0)}, ValueError, "output_padding takes"),
        (conv_transpose2d, {"output_size": (7,)}, ValueError, "output_size takes 2"),
        (conv_transpose2d, {"output_size": (11, 13), "stride": 2}, ValueError, "a width from 11 to 12"),
        (conv_transpose2d, {"output_size": (6, 7)}, ValueError, "a height from 7 to 7"),
        (
            conv_transpose2d,
            {"output_size": (12, 12), "output_padding": 1, "stride": 2},
            ValueError,
            "not both",
        ),
        (conv_transpose2d, {"dtype": torch.float16}, TypeError, "dtype must be torch.float32"),
    ],
)
def test_errors(function, options, error, message):
    with pytest.raises(error, match=message):
        function(**{"x": torch.zeros(1, 4, 5, 5), "weight": torch.zeros(4, 4, 3, 3)} | options)
