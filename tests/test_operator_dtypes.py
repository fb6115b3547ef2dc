"""The operators accept the dtypes that torch or DALI accept for the same argument."""

import numpy as np
import oracles
import pytest
import torch
from oracles import assert_close, counting, noise
from torch.nn import functional as F

import warpfeed as wf
from warpfeed import ops
from warpfeed.ops.functional import (
    batch_norm,
    conv2d,
    conv2d_backward,
    conv_transpose2d,
    crop_mirror_normalize,
    depthwise_conv2d,
    instance_norm,
)

IMAGES = counting(3, 4, 5, 3).to(torch.uint8)


@pytest.mark.parametrize(
    "float32_names", [{"x"}, {"weight", "bias"}, {"bias"}], ids=["x", "parameters", "bias"]
)
@pytest.mark.parametrize(
    ("function", "reference", "options"),
    [
        (conv2d, F.conv2d, {"groups": 3}),
        (depthwise_conv2d, F.conv2d, {}),
        (conv_transpose2d, F.conv_transpose2d, {"groups": 3}),
    ],
    ids=["conv2d", "depthwise", "transposed"],
)
def test_autocast_casts_mixed_dtypes(place, function, reference, options, float32_names):
    shapes = {"x": (2, 3, 6, 7), "weight": (3, 1, 3, 3), "bias": (3,)}
    operands = [
        noise(*shape).to(place, torch.float32 if name in float32_names else torch.bfloat16).requires_grad_()
        for name, shape in shapes.items()
    ]
    with torch.autocast(place, torch.bfloat16):
        y = function(*operands, **options)
    expected = reference(*(operand.bfloat16().double() for operand in operands), groups=3)
    assert_close(y, expected, dtype=torch.bfloat16)
    actual_gradients, expected_gradients = (torch.autograd.grad(z.sum(), operands) for z in (y, expected))
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=2**-7, atol=1e-3)
    with pytest.raises(TypeError, match="must be torch"):
        function(*operands, **options)


def test_autocast_gives_each_gradient_the_dtype_of_its_operand(place):
    x, weight, dy = noise(2, 3, 6, 7).to(place), noise(3, 1, 3, 3).to(place), noise(2, 3, 4, 5).to(place)
    with torch.autocast(place, torch.bfloat16):
        dx, dweight = conv2d_backward(x.bfloat16(), weight, dy.bfloat16(), groups=3)
    expected = conv2d_backward(x.bfloat16(), weight.bfloat16(), dy.bfloat16(), groups=3)
    torch.testing.assert_close((dx, dweight), (expected[0], expected[1].float()), rtol=0, atol=0)


def test_autocast_does_not_cast_float64():
    with torch.autocast("cpu"), pytest.raises(TypeError, match="weight must be"):
        conv2d(noise(1, 1, 3, 3).double(), noise(1, 1, 3, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_norms_accept_parameters_in_dtype_of_x(place, dtype):
    x, (mean, var, weight, bias) = noise(2, 3, 5, 8, dtype=dtype), noise(4, 3, dtype=dtype).abs()
    operands = [tensor.to(place) for tensor in (x, mean, var, weight, bias)]
    expected = F.batch_norm(*(tensor.double() for tensor in (x, mean, var, weight, bias))).relu()
    assert_close(batch_norm(*operands, activation="relu"), expected, dtype=dtype)
    expected = oracles.instance_norm(x, weight, bias)[0]
    assert_close(instance_norm(operands[0], *operands[3:]), expected, dtype=dtype)


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (0, 3), (2, 0, 4), (2, 3, 0, 5)], ids=str)
def test_instance_norm_accepts_empty_input(place, shape):
    x, weight = torch.zeros(shape, device=place), torch.ones(shape[1], device=place, requires_grad=True)
    y, mean, inverse_std = instance_norm(x, weight, return_stats=True)
    assert (y.shape, mean.shape, inverse_std.shape) == (shape, *[(shape[0] * shape[1],)] * 2)
    assert torch.equal(torch.autograd.grad(y.sum(), weight)[0], torch.zeros_like(weight))


@pytest.mark.parametrize(
    ("mirror", "expected"),
    [
        (1, [1, 1, 1]),
        (False, [0, 0, 0]),
        (np.int32(2), [1, 1, 1]),
        (torch.tensor(256), [1, 1, 1]),
        (np.array([1.0, 0.0, 0.0])[::-1], [0, 0, 1]),
        (torch.tensor([[1], [0], [1]], dtype=torch.int8), [1, 0, 1]),
        (torch.tensor([0, 255, 0], dtype=torch.uint8), [0, 1, 0]),
        *(
            (torch.tensor([256, 0, 1], dtype=dtype), [1, 0, 1])
            for dtype in (torch.int32, torch.uint32, torch.int64)
        ),
    ],
    ids=str,
)
def test_mirror_accepts_any_integer_flags(place, mirror, expected):
    y = crop_mirror_normalize(IMAGES.to(place), mirror=mirror, layout="NHWC")
    images = [image.flip(1) if flag else image for image, flag in zip(IMAGES, expected, strict=True)]
    assert torch.equal(y.cpu(), torch.stack(images).float())


@pytest.mark.parametrize("input_type", ["UINT8", "INT16", "UINT16", "INT32", "FLOAT16", "FLOAT"])
@pytest.mark.parametrize("output_type", ["FLOAT", "FLOAT16", "INT8", "UINT8"])
def test_crop_mirror_normalize_matches_dali(input_type, output_type):
    dali = pytest.importorskip("nvidia.dali")
    options = {
        "mean": [60.35, 10.35, 20.35],
        "std": [1.0, 2.0, 4.0],
        "dtype": getattr(dali.types, output_type),
    }
    with dali.Pipeline(3, 1, None, seed=0) as pipeline:
        source = dali.fn.external_source(lambda: IMAGES.numpy(), layout="HWC") * 70
        x, mirror = (
            dali.fn.cast(source / 50, dtype=getattr(dali.types, input_type)),
            dali.fn.random.coin_flip(),
        )
        pipeline.set_outputs(x, mirror, dali.fn.crop_mirror_normalize(x, mirror=mirror, **options))
    x, mirror, expected = pipeline.run()
    for images in x, torch.from_numpy(x.as_array()):
        y = crop_mirror_normalize(images, mirror=mirror, **options)
        torch.testing.assert_close(y, torch.from_numpy(expected.as_array()))


def test_op_accepts_numpy_dtype_and_probability():
    op = ops.CropMirrorNormalize(mirror=np.float32(1), dtype=np.float16)
    [(images, _)] = wf.Loader([(IMAGES[0].numpy(), 0)], [op], dtype=torch.float16, device="cpu")
    assert torch.equal(images, IMAGES[:1].flip(2).movedim(-1, 1).half())


@pytest.mark.gpu
def test_mirror_accepts_cupy_flags_and_scalar_in_cuda_graph():
    import cupy

    x, graph = IMAGES.cuda(), torch.cuda.CUDAGraph()
    expected = crop_mirror_normalize(x.flip(2))
    assert torch.equal(crop_mirror_normalize(x, mirror=cupy.ones(3, cupy.int32)), expected)
    with torch.cuda.graph(graph):
        y = crop_mirror_normalize(x, mirror=1)
    graph.replay()
    assert torch.equal(y, expected)
