"""Arrays that name their own axes are read by those names. All sizes are 3, so any order would fit."""

import pytest
import torch
from oracles import counting, noise
from torchvision import tv_tensors

from warpfeed.ops.functional import (
    batch_norm,
    conv2d,
    conv2d_backward,
    conv_transpose2d,
    crop_mirror_normalize,
    depthwise_conv2d,
    instance_norm,
)

X, WEIGHT = noise(3, 3, 3, 3), noise(3, 3, 3, 3, seed=1)
IMAGES = counting(3, 3, 3, 3).to(torch.uint8)
FUNCTIONS = {
    "instance_norm": instance_norm,
    "batch_norm": lambda x, **options: batch_norm(x, WEIGHT[0, 0, 0], torch.ones(3), **options),
    "conv2d": lambda x, **options: conv2d(x, WEIGHT, padding=1, **options),
    "depthwise_conv2d": lambda x, **options: depthwise_conv2d(x, WEIGHT[:, :1], padding=1, **options),
    "conv_transpose2d": lambda x, **options: conv_transpose2d(x, WEIGHT, **options),
    "conv2d_backward": lambda x, **options: conv2d_backward(x, WEIGHT, x, padding=1, **options)[0],
}


def create_dali_batch(tensor, sample_layout):
    backend = pytest.importorskip("nvidia.dali.tensors")
    return backend.TensorListCPU(tensor.contiguous().numpy(), sample_layout)


def create_dali_tensor(tensor, sample_layout):
    return pytest.importorskip("nvidia.dali.tensors").TensorCPU(
        tensor.contiguous().numpy(), f"N{sample_layout}"
    )


def create_named_tensor(tensor, sample_layout):
    if not hasattr(tensor, "rename"):
        pytest.skip("this version of torch has no named tensors")
    return tensor.rename("N", *sample_layout)


each_array_type = pytest.mark.parametrize(
    "create_array",
    [create_dali_batch, create_dali_tensor, create_named_tensor],
    ids=["batch", "tensor", "named"],
)
pytestmark = pytest.mark.filterwarnings("ignore:Named tensors")


@each_array_type
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize(("layout", "other_layout"), [("NCHW", "NHWC"), ("NHWC", "NCHW")])
def test_stated_layout_is_default_and_cannot_be_contradicted(create_array, function, layout, other_layout):
    x, expected = create_array(X, layout[1:]), function(X, layout=layout)
    assert torch.equal(function(x), expected)
    assert torch.equal(function(x, layout=layout), expected)
    with pytest.raises(ValueError, match=f"x states the layout '{layout}', but layout='{other_layout}'"):
        function(x, layout=other_layout)


@each_array_type
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_crop_mirror_normalize_reads_planar_input(create_array, layout):
    options = {"crop": (2, 3), "mean": [10, 20, 30], "mirror": True, "layout": layout}
    y = crop_mirror_normalize(create_array(IMAGES.movedim(-1, 1), "CHW"), **options)
    assert torch.equal(y, crop_mirror_normalize(IMAGES, **options))


@each_array_type
def test_other_operands_are_read_by_their_own_layouts(create_array):
    dy = noise(3, 3, 3, 3, seed=2)
    x, weight = (create_array(tensor.movedim(1, -1), "HWC") for tensor in (X, WEIGHT))
    dx, dweight = conv2d_backward(x, weight, dy=create_array(dy, "CHW"), padding=1)
    torch.testing.assert_close((dx.movedim(-1, 1), dweight), conv2d_backward(X, WEIGHT, dy, padding=1))


def test_torchvision_image_states_planar_layout():
    y = crop_mirror_normalize(tv_tensors.Image(IMAGES))
    assert torch.equal(y, IMAGES.float())
    with pytest.raises(ValueError, match="x states the layout 'NCHW'"):
        instance_norm(tv_tensors.Image(X), layout="NHWC")
    with pytest.raises(ValueError, match="x states the layout 'CHW'"):
        instance_norm(tv_tensors.Image(X[0]))


@pytest.mark.parametrize(("shape", "axes"), [((3, 3, 3), "HW"), ((3,) * 4, "WHC"), ((3,) * 5, "FCHW")])
def test_unsupported_stated_layout_is_rejected(shape, axes):
    with pytest.raises(ValueError, match=f"x states the layout 'N{axes}'"):
        instance_norm(create_dali_batch(noise(*shape), axes))


def test_dali_batch_without_layout_follows_layout_argument():
    assert torch.equal(
        instance_norm(create_dali_batch(X, ""), layout="NHWC"), instance_norm(X, layout="NHWC")
    )


def test_per_sample_mean_is_not_read_as_per_channel():
    mean = create_dali_batch(torch.tensor([[10.0], [20.0], [30.0]]), "")
    with pytest.raises(ValueError, match="mean takes"):
        crop_mirror_normalize(create_dali_batch(IMAGES, "HWC"), mean=mean)
