"""The operators in a loader's recipe, among the other ops."""

import pickle

import oracles
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import encode, jpeg, textured
from oracles import noise

import warpfeed as wf
from warpfeed import ops
from warpfeed.ops import functional

FILES = [jpeg(textured(40, 52)), encode(textured(33, 29), "PNG"), jpeg(textured(47, 40, seed=1))]
LEVELS = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}


def load(recipe, device, files=FILES, **options):
    [(images, _)] = wf.Loader(
        [(f, 0) for f in files], recipe, batch_size=len(files), seed=5, device=device, **options
    )
    return images


def assert_like_reference(recipe, device, mode="RGB", dtype=torch.float32, **options):
    images = load(recipe, device, mode=mode, dtype=dtype, **options)
    expected = [
        reference.transform(reference.decode(f, mode), recipe, 5, place=n) for n, f in enumerate(FILES)
    ]
    assert isinstance(images, list) == (len({image.shape for image in expected}) > 1)
    for actual, image in zip(images, expected, strict=True):
        assert (actual.movedim(0, -1) if options.get("channels_last") else actual).is_contiguous()
        oracles.assert_close(
            actual, reference.to_floats(image), dtype=dtype, roundings=20 if dtype == torch.float32 else 2
        )


@st.composite
def recipes(draw):
    """A mode, and ops that suit the channels before them."""
    mode, recipe = draw(st.sampled_from(["RGB", "RGB", "L"])), []
    channels = 3 if mode == "RGB" else 1
    for _ in range(draw(st.integers(1, 4))):
        outputs, activation = draw(st.sampled_from([1, 3, 5])), draw(st.sampled_from([None, "relu", "tanh"]))
        mean, var, weight, bias = noise(4, channels)
        op = draw(
            st.sampled_from(
                [
                    ops.Conv2d(
                        noise(outputs, channels, 3, 2) / 3, noise(outputs), padding=1, activation=activation
                    ),
                    ops.DepthwiseConv2d(noise(2 * channels, 1, 3, 3) / 3, stride=2, padding="same"),
                    ops.ConvTranspose2d(noise(channels, outputs, 2, 2) / 2, stride=2, activation=activation),
                    ops.InstanceNorm(weight, bias, eps=0.01),
                    ops.BatchNorm(mean / 4, var.abs() + 0.5, weight, bias, activation=activation),
                    ops.CropMirrorNormalize(mean=100, std=[60] * channels, mirror=0.5),
                    ops.Normalize(mean, [2]),
                    ops.RandomResizedCrop((12, 16)),
                    ops.Resize(14, "bicubic"),
                    ops.RandomCrop(20, padding=3, pad_if_needed=True, fill=list(range(channels))),
                    ops.RandomVerticalFlip(),
                ]
            )
        )
        recipe.append(op)
        channels = op.channels_after(channels)
    return mode, recipe


@given(
    case=recipes(),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float16]),
    channels_last=st.booleans(),
)
def test_any_recipe(device, place, case, dtype, channels_last):
    mode, recipe = case
    assert_like_reference(recipe, device, mode, dtype, channels_last=channels_last)


@pytest.mark.parametrize("mirror", [None, True])
def test_crop_mirror_normalize_gives_the_bits_of_its_function(device, mirror):
    options = {"crop": (20, 24), "crop_pos": (0.29, 0.7), **LEVELS}
    images = load([ops.CropMirrorNormalize(mirror=mirror, **options)], device)
    for image, file in zip(images, FILES, strict=True):
        x = reference.decode(file).movedim(0, -1)[None]
        reference.assert_equal(
            image, functional.crop_mirror_normalize(x, mirror=[bool(mirror)], **options)[0]
        )


@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_norm_for_each_element(device, channels_last):
    mean, var = noise(2, 1, 3, 10, 14)
    recipe = [
        ops.Resize((10, 14)),
        ops.BatchNorm(mean, var.abs() + 0.1, activation="abs"),
        ops.Normalize([1, 2, 3], [3, 2, 1]),
    ]
    assert_like_reference(recipe, device, channels_last=channels_last)


@pytest.mark.parametrize(
    ("operators", "count"),
    [
        ([], 0),
        ([ops.InstanceNorm()], 1),
        ([ops.Conv2d(noise(3, 3, 3, 3), activation="elu")], 1),
        ([ops.Conv2d(noise(80, 3, 1, 1)), ops.Conv2d(noise(3, 80, 1, 1))], 1),
    ],
    ids=["decoding", "instance norm", "convolution", "wide convolutions"],
)
def test_pointwise_ops_fold_into_the_kernel_before_them(kernels, launches, monkeypatch, operators, count):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pointwise = [
        ops.BatchNorm([0.1, 0.2, 0.3], [1, 2, 3], activation="swish"),
        ops.CropMirrorNormalize(**LEVELS),
        ops.BatchNorm([0, 0, 1], [1, 2, 3], activation=ops.Activation("leaky_relu", 0.3)),
    ]
    assert_like_reference([ops.Resize((16, 16)), *operators, *pointwise], kernels, dtype=torch.bfloat16)
    assert len(launches) == count


def test_draws_after_an_operator_do_not_depend_on_batches(device, monkeypatch):
    monkeypatch.setattr("warpfeed.track.MAX_IMAGES", 20)
    recipe = [ops.Resize((16, 16)), ops.InstanceNorm(), ops.RandomCrop(9), ops.RandomHorizontalFlip()]
    dataset = [(file, 0) for file in FILES * 15]
    small, large = (
        torch.cat(
            [images for images, _ in wf.Loader(dataset, recipe, batch_size=size, seed=1, device=device)]
        )
        for size in (2, 45)
    )
    assert torch.equal(small, large)


def test_ops_keep_their_own_weights(device):
    weight = torch.nn.Parameter(torch.ones(1, 3, 1, 1))
    recipe = [ops.CenterCrop(8), ops.Conv2d(weight), ops.Conv2d(weight.detach().numpy()[:, :1, ::-1])]
    weight.data.zero_()
    images = load(pickle.loads(pickle.dumps(recipe)), device)
    assert not images.requires_grad
    torch.testing.assert_close(images, load(recipe[:1], device).sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ([ops.CropMirrorNormalize(crop=30)], "33 high and 29 wide"),
        ([ops.Conv2d(noise(1, 3, 2, 30))], "33 high and 29 wide.\nA filter that spans 2 x 30"),
        ([ops.BatchNorm(*torch.ones(2, 1, 3, 40, 52))], "are for images 40 high and 52 wide"),
        ([ops.Conv2d(noise(1, 3, 2, 2)), ops.RandomCrop(29)], "32 high and 28 wide after the ops before it"),
    ],
)
def test_ops_that_do_not_fit_name_the_file(device, tmp_path, recipe, message):
    paths = [tmp_path / name for name in ("a", "small", "c")]
    for path, file in zip(paths, FILES, strict=True):
        path.write_bytes(file)
    with pytest.raises(ValueError, match=f"(?s)does not fit .*small, which is .*{message}"):
        load(recipe, device, paths)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: [ops.InstanceNorm()], {"dtype": torch.uint8}, "float dtype"),
        (lambda: [ops.InstanceNorm([1, 2, 3])], {"mode": "L"}, r"shape \(1,\)"),
        (lambda: [ops.InstanceNorm(layout="NHWC")], {}, "channels_last=True"),
        (lambda: [ops.InstanceNorm(eps=-1)], {}, "eps"),
        (lambda: [ops.Conv2d(noise(6, 3, 1, 1)), ops.Normalize([0] * 3, [1])], {}, "each channel: 6, not 3"),
        (lambda: [ops.Conv2d(noise(6, 1, 1, 1))], {}, r"Conv2d\(weight=<6 x 1 x 1 x 1 values>(.|\n)*not 3"),
        (lambda: [ops.Conv2d(noise(6, 3, 1, 1), [1, 2])], {}, "bias must have the shape"),
        (lambda: [ops.Conv2d(noise(1, 3, 1, 1) * torch.inf)], {}, "finite"),
        (lambda: [ops.DepthwiseConv2d(noise(4, 1, 1, 1))], {}, "groups=3"),
        (lambda: [ops.ConvTranspose2d(noise(3, 1, 1, 1), dtype=torch.float16)], {}, "dtype to the loader"),
        (lambda: [ops.CropMirrorNormalize(mirror=[0, 1])], {}, "probability"),
        (lambda: [ops.BatchNorm([0], [0], eps=0)], {}, "above 0"),
        (lambda: [ops.BatchNorm([0, 0], [1, 1])], {}, "mean must have the shape"),
        (lambda: [ops.BatchNorm([0] * 3, [1] * 3, activation="gelu")], {}, "activation"),
    ],
)
def test_bad_recipes_fail_before_any_image_is_read(make, options, message):
    with pytest.raises(ValueError, match=message):
        wf.Loader([], make(), **options)
