"""A call depends only on its arguments' present values, and an op's repr shows all of them."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
from oracles import assert_close, counting, noise
from torch.nn import functional as F

import warpfeed as wf
from warpfeed import ops
from warpfeed.ops.functional import batch_norm, conv2d, conv_transpose2d, crop_mirror_normalize

IMAGES = counting(2, 9, 11, 3).to(torch.uint8)
X, WEIGHT = noise(1, 2, 9, 9), noise(2, 2, 3, 3)


def run_crop(**options):
    return crop_mirror_normalize(IMAGES, **{"crop": 4} | options)


def run_convolution(**options):
    return conv2d(X, WEIGHT, **options)


def run_transposed_convolution(**options):
    return conv_transpose2d(X, WEIGHT, stride=3, **options)


def load_images(recipe):
    [(images, _)] = wf.Loader([(image.numpy(), 0) for image in IMAGES], recipe, batch_size=2, device="cpu")
    return images


@pytest.mark.parametrize(
    ("function", "name", "valid", "invalid"),
    [
        (run_crop, "crop", (6, 7), (6.5, 7.0)),
        (run_crop, "crop", 1, True),
        (run_convolution, "stride", 2, 2.0),
        (run_convolution, "stride", (1, 2), (True, 2)),
        (run_convolution, "padding", [1, 1], np.ones(2)),
        (run_convolution, "padding", 0, False),
        (run_convolution, "dilation", 2, torch.tensor(2.0)),
        (run_convolution, "groups", 1, 1.0),
        (run_transposed_convolution, "output_padding", 1, 1.0),
        (run_transposed_convolution, "output_size", (28, 28), (28.0, 28)),
    ],
)
def test_equal_value_of_invalid_type_is_rejected_after_valid_call(function, name, valid, invalid):
    function(**{name: valid})
    with pytest.raises((TypeError, ValueError), match=f"{name} takes whole numbers"):
        function(**{name: invalid})


@pytest.mark.parametrize("crop", [5.0, (5.0, 5), np.full(2, 5, np.float32)])
def test_crop_takes_whole_floats_as_in_dali(crop):
    assert torch.equal(run_crop(crop=crop), run_crop(crop=5))
    assert torch.equal(load_images([ops.CropMirrorNormalize(crop=crop)]), run_crop(crop=5))


@pytest.mark.parametrize(
    "create_container",
    [list, np.array, torch.tensor, lambda values: tuple(map(torch.tensor, values))],
    ids=["list", "array", "tensor", "tuple of tensors"],
)
@pytest.mark.parametrize(
    ("function", "name", "values"),
    [
        (run_crop, "crop", [3, 4]),
        (run_crop, "crop_pos", [0.0, 0.5]),
        (run_crop, "mean", [10.0, 20.0, 30.0]),
        (run_crop, "std", [10.0, 20.0, 30.0]),
        (run_crop, "mirror", [0, 1]),
        (run_convolution, "stride", [1, 2]),
        (run_convolution, "padding", [1, 2]),
        (run_convolution, "dilation", [1, 2]),
        (run_transposed_convolution, "output_padding", [0, 1]),
        (run_transposed_convolution, "output_size", [27, 28]),
    ],
)
def test_function_reads_argument_changed_in_place(function, name, values, create_container):
    container = create_container(values)
    before = function(**{name: container})
    if isinstance(container, tuple):
        container[0].add_(1)
    else:
        container[0] += 1
    after = function(**{name: container})
    assert torch.equal(before, function(**{name: values}))
    assert torch.equal(after, function(**{name: [values[0] + 1, *values[1:]]}))
    assert not torch.equal(before, after)


def test_conv2d_reads_groups_changed_in_place():
    groups = torch.tensor(1)
    run_convolution(groups=groups)
    with pytest.raises(ValueError, match="groups=2"):
        run_convolution(groups=groups.add_(1))


@pytest.mark.parametrize(
    "create_op",
    [
        lambda one: ops.Conv2d(noise(3, 3, 2, 2), stride=(one, one), groups=one),
        lambda one: ops.ConvTranspose2d(noise(3, 3, 2, 2), padding=[one], groups=one),
        lambda one: ops.InstanceNorm(eps=one),
        lambda one: ops.BatchNorm([0] * 3, [1] * 3, eps=one),
        lambda one: ops.CropMirrorNormalize(crop=(one, 2), mean=[one], std=one, mirror=one),
    ],
)
def test_op_is_unaffected_by_argument_changed_in_place(create_op):
    one = torch.tensor(1)
    op = create_op(one)
    text = repr(op)
    one.zero_()
    assert repr(op) == text
    assert torch.equal(load_images([op]), load_images([create_op(1)]))


def test_weights_ignore_default_dtype():
    torch.set_default_dtype(torch.float16)
    try:
        op = ops.InstanceNorm([0.1, 0.2, 70000.0])
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(op.weight.values, torch.tensor([0.1, 0.2, 70000.0]))


@pytest.mark.gpu
def test_wide_convolution_follows_present_tf32_setting(monkeypatch):
    x, weight = noise(2, 64, 16, 16), noise(64, 64, 3, 3)
    for allow_tf32 in True, False:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allow_tf32)
        y = conv2d(x.cuda(), weight.cuda())
    assert_close(y, F.conv2d(x.double(), weight.double()), roundings=5)


def test_activation_parameters_are_not_cached_with_plan(place):
    x, mean, var = torch.full((1, 1, 1, 1), -2.0, device=place), *torch.tensor([[0.0], [1.0]], device=place)
    for alpha in 0.5, 0.25:
        y = batch_norm(x, mean, var, eps=0, activation=ops.Activation("leaky_relu", alpha))
        assert y.item() == -2 * alpha


@pytest.mark.parametrize(
    "op",
    [
        ops.Conv2d(WEIGHT),
        ops.DepthwiseConv2d(WEIGHT[:, :1]),
        ops.ConvTranspose2d(WEIGHT),
        ops.InstanceNorm(),
        ops.BatchNorm([0], [1]),
        ops.Normalize(0, 1),
        ops.CropMirrorNormalize(),
    ],
    ids=lambda op: type(op).__name__,
)
def test_repr_has_every_argument(op):
    for name in inspect.signature(type(op)).parameters:
        assert f"{name}={getattr(op, name)!r}" in repr(op)


def test_activation_repr_evaluates_to_equal_activation():
    activation = ops.Activation("tanh", beta=3)
    assert eval(repr(activation), vars(ops)) == activation


def test_result_version_marks_only_dilated_same_padding():
    op = ops.Conv2d(WEIGHT, padding="same", dilation=(1, 2))
    others = (
        dataclasses.replace(op, weight=WEIGHT, padding=2),
        dataclasses.replace(op, weight=WEIGHT, dilation=1),
    )
    assert [op.result_version, *(other.result_version for other in others)] == [1, 0, 0]


def test_oversized_op_arguments_name_the_limit():
    with pytest.raises(ValueError, match="crop is too large"):
        ops.CropMirrorNormalize(crop=10**30)
    with pytest.raises(ValueError, match="padded image is too large"):
        load_images([ops.Conv2d(noise(1, 3, 2, 2), padding=(0, 2**29, 0, 2**29), stride=2**29)])
