"""Convolutions round once and give the same bits with or without autograd, on our kernels and on torch's."""

import oracles
import pytest
import torch
from oracles import assert_close, noise, stored
from torch.utils.checkpoint import checkpoint

from warpfeed.ops import Activation
from warpfeed.ops.functional import (
    batch_norm,
    conv2d,
    conv2d_backward,
    conv_transpose2d,
    depthwise_conv2d,
    instance_norm,
)

REFERENCES = {conv2d: oracles.conv2d, conv_transpose2d: oracles.conv_transpose2d}
each_route = pytest.mark.parametrize("channel_count", [3, 24], ids=["direct", "wide"])
each_function = pytest.mark.parametrize("function", REFERENCES, ids=lambda function: function.__name__)


def create_leaves(tensors, device, dtype=None):
    return [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in tensors]


@each_route
@each_function
@pytest.mark.parametrize("requires_grad", [False, True])
def test_float16_sum_beyond_range_survives_activation(place, function, channel_count, requires_grad):
    size = 3 if function is conv2d else 1
    x = torch.full((1, channel_count, 3, 3), 255, dtype=torch.float16, device=place)
    weight = x.new_full((channel_count, channel_count, 3, 3), -36 / channel_count).requires_grad_(
        requires_grad
    )
    y = function(x, weight, padding=3 - size, activation="leaky_relu")
    assert y.flatten().tolist() == [-1652] * channel_count


@each_route
def test_bias_is_added_before_rounding(place, channel_count):
    x = torch.full((1, channel_count, 3, 3), 255, dtype=torch.float16, device=place)
    weight = x.new_full((channel_count, channel_count, 3, 3), 36 / channel_count)
    y = conv2d(x, weight, x.new_full((channel_count,), -64000))
    assert y.flatten().tolist() == [18624] * channel_count


@each_route
@each_function
@pytest.mark.parametrize(
    ("dtype", "name"),
    [(torch.float16, "leaky_relu"), (torch.bfloat16, "relu"), (torch.float32, "swish")],
    ids=str,
)
def test_autograd_changes_no_bit_and_gives_true_gradients(place, function, channel_count, dtype, name):
    shapes = (2, channel_count, 6, 7), (channel_count, channel_count, 3, 3), (channel_count,)
    operands, activation = [noise(*shape, dtype=dtype) for shape in shapes], Activation(name)
    leaves, exact = create_leaves(operands, place), create_leaves(operands, "cpu", torch.float64)
    y, expected = (
        function(*leaves, activation=activation),
        REFERENCES[function](*exact, activation=activation),
    )
    with torch.no_grad():
        assert torch.equal(y, function(*leaves, activation=activation))
    assert_close(y, expected, dtype=dtype)
    dy = noise(*y.shape, dtype=dtype, seed=1)
    y.backward(dy.to(place))
    expected.backward(dy.double())
    for leaf, reference in zip(leaves, exact, strict=True):
        assert_close(leaf.grad, reference.grad, dtype=dtype, roundings=2)


@pytest.mark.gpu
@each_route
@pytest.mark.parametrize(
    ("function", "dtype", "layout"),
    [(conv2d, torch.float16, "NCHW"), (conv_transpose2d, torch.float32, "NHWC")],
)
def test_autograd_changes_no_bit_for_any_activation(monkeypatch, function, channel_count, dtype, layout):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    x = stored(noise(2, channel_count, 16, 16, dtype=dtype), "cuda", layout)
    weight = noise(channel_count, channel_count, 3, 3, dtype=dtype).cuda()
    for name in oracles.ACTIVATIONS:
        expected = function(x, weight, activation=name, layout=layout)
        assert torch.equal(
            function(x, weight.clone().requires_grad_(), activation=name, layout=layout), expected
        )


@each_route
def test_conv2d_backward_is_differentiable_and_keeps_its_bits(place, channel_count):
    operands = (
        noise(2, channel_count, 6, 7),
        noise(channel_count, channel_count, 3, 3),
        noise(2, channel_count, 4, 5),
    )
    leaves, exact = create_leaves(operands, place), create_leaves(operands, "cpu", torch.float64)
    gradients = conv2d_backward(*leaves)
    with torch.no_grad():
        assert all(map(torch.equal, gradients, conv2d_backward(*leaves)))
    expected = torch.autograd.grad(oracles.conv2d(*exact[:2]), exact[:2], exact[2], create_graph=True)
    for results in gradients, expected:
        sum(result.square().sum() for result in results).backward()
    for leaf, reference in zip(leaves, exact, strict=True):
        assert_close(leaf.grad, reference.grad, roundings=3)


@pytest.mark.parametrize("channel_counts", [(2, 1), (12, 12)], ids=["direct", "torch weight gradient"])
def test_second_order_gradients_of_transposed_convolution(place, channel_counts):
    options = {"stride": (1, 2), "dilation": (3, 1), "padding": (1, 0, 0, 1), "output_padding": (2, 1)}
    operands, results = (noise(1, channel_counts[0], 4, 4), noise(*channel_counts, 2, 2) / 4), []
    for function, leaves in (
        (conv_transpose2d, create_leaves(operands, place)),
        (oracles.conv_transpose2d, create_leaves(operands, "cpu", torch.float64)),
    ):
        y = function(*leaves, activation=Activation("swish"), **options)
        gradients = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        results.append((*gradients, *torch.autograd.grad(penalty, leaves)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, roundings=3)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_same_gradients(place, use_reentrant):
    def run_layer(x, weight):
        return conv2d(x, weight, activation="swish")

    operands = noise(2, 3, 6, 7), noise(3, 3, 3, 3)
    leaves, checkpointed = create_leaves(operands, place), create_leaves(operands, place)
    run_layer(*leaves).sum().backward()
    checkpoint(run_layer, *checkpointed, use_reentrant=use_reentrant).sum().backward()
    assert all(torch.equal(leaf.grad, other.grad) for leaf, other in zip(leaves, checkpointed, strict=True))


@pytest.mark.parametrize(
    "function",
    [
        conv2d,
        conv_transpose2d,
        lambda x, weight, **options: conv2d(x, weight, activation="swish", **options),
        lambda x, weight, **options: depthwise_conv2d(x, weight[:, :1], **options),
        lambda x, weight, **options: conv2d_backward(x, weight, x, padding=1, **options)[0],
        lambda x, weight, **options: instance_norm(x, weight[0, 0, 0], **options),
        lambda x, weight, **options: batch_norm(x, weight[0, 0, 0], weight[0, 0, 1].exp(), **options),
    ],
    ids=["conv2d", "transposed", "activated", "depthwise", "backward", "instance_norm", "batch_norm"],
)
def test_result_of_permuted_input_can_change_in_place(place, function):
    gradients = []
    for relu in torch.relu_, torch.relu:
        x, weight = create_leaves((noise(2, 3, 6, 7), noise(3, 3, 3, 3)), place)
        relu(function(x.permute(0, 2, 3, 1), weight, layout="NHWC")).sum().backward()
        gradients.append(weight.grad)
    torch.testing.assert_close(*gradients)
