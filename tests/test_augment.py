"""Colour changes, filters, warps and policies give torchvision's pixels for the parameters that they drew."""

import inspect

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import encode, jpeg, textured
from PIL import Image
from torchvision.transforms import v2

import warpfeed as wf
from warpfeed import ops
from warpfeed.ops.cuda.work import Work

NORMALIZE = ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD)
FILES = [jpeg(textured(41 + n % 7 * 5, 77 - n % 5 * 6, n)) for n in range(56)]
TURN = ops.RandomRotation(40)

# The largest difference from torchvision, and the share of values that may differ at all.
EXACT = 0, 0
ROUNDING = 1, 0.002  # of a float32 sum that is within its last bits of a level's bound
TIES = 255, 0.002  # of positions halfway between two pixels, which torchvision breaks by the processor

CASES = {
    "brightness": ([ops.ColorJitter(0.9)], EXACT),
    "contrast": ([ops.ColorJitter(contrast=0.9)], ROUNDING),
    "saturation": ([ops.ColorJitter(saturation=(0, 3))], ROUNDING),
    "hue": ([ops.ColorJitter(hue=0.5)], ROUNDING),
    "jitter": ([ops.ColorJitter(0.4, 0.4, 0.2, 0.1)], ROUNDING),
    "two contrasts": ([ops.ColorJitter(0.4, 0.4), ops.ColorJitter(0.1, 0.8)], ROUNDING),
    "distortion": ([ops.RandomPhotometricDistort()], ROUNDING),
    "grey": ([ops.RandomGrayscale(0.5)], ROUNDING),
    "solarize": ([ops.RandomSolarize(100)], EXACT),
    "blur": ([ops.GaussianBlur(23)], ROUNDING),
    "cut-off blur of a crop": ([ops.GaussianBlur((5, 9), (1, 6)), ops.RandomCrop(20)], ROUNDING),
    "erase": ([ops.RandomErasing(0.8, value=77), ops.RandomHorizontalFlip(), ops.RandomErasing()], EXACT),
    "rotate": ([ops.RandomRotation(180, center=(3, 20))], TIES),
    "quarter turn": ([ops.RandomRotation((90, 90), expand=True)], EXACT),
    "rotate and expand": ([ops.RandomRotation(180, "bilinear", expand=True, fill=90)], ROUNDING),
    "affine": (
        [ops.RandomAffine(30, (0.2, 0.3), (0.5, 2), (-20, 20, -10, 10), center=(9, 30), fill=7)],
        TIES,
    ),
    "bilinear affine": ([ops.RandomAffine(30, shear=15, interpolation="bilinear", fill=None)], ROUNDING),
    "RandAugment": ([ops.RandAugment()], TIES),
    "strong RandAugment": ([ops.RandAugment(3, 29, fill=128)], TIES),
    "TrivialAugmentWide": ([ops.TrivialAugmentWide(interpolation="bilinear")], ROUNDING),
    "sizes": (
        [ops.ScaleJitter((64, 80)), ops.RandomShortestSize((40, 50), 70), ops.RandomResize(9, 40)],
        EXACT,
    ),
    "zoom out": ([ops.RandomZoomOut(7, (1, 2))], EXACT),
    "nested choices": (
        [
            ops.RandomChoice(
                [ops.CenterCrop(50), [ops.Resize(20), ops.Pad(2)], ops.RandomApply([TURN, TURN])], [1, 2, 3]
            )
        ],
        TIES,
    ),
}


def load(files, recipe, device, **options):
    options = {"dtype": torch.uint8, "seed": 5} | options
    [(images, _)] = wf.Loader(
        [(file, 0) for file in files], recipe, batch_size=len(files), device=device, **options
    )
    return [image.cpu() for image in images]


def expect(files, recipe, mode="RGB"):
    return [
        reference.transform(reference.decode(file, mode), recipe, 5, 0, n) for n, file in enumerate(files)
    ]


def differences(images, expected):
    assert [image.shape for image in images] == [image.shape for image in expected]
    return torch.cat([(a.float() - b.float()).abs().flatten() for a, b in zip(images, expected, strict=True)])


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("recipe", "tolerance"), CASES.values(), ids=CASES)
def test_op_matches_torchvision(device, recipe, tolerance, mode):
    files = FILES if mode == "RGB" else FILES[:14]
    gaps = differences(load(files, recipe, device, mode=mode), expect(files, recipe, mode))
    assert gaps.max() <= tolerance[0]
    assert gaps.count_nonzero() <= tolerance[1] * len(gaps)


@pytest.mark.parametrize(
    "recipe",
    [
        [ops.RandomRotation((90, 90))],
        [ops.RandomAffine(0, shear=(45, 45))],
        [ops.RandomRotation(30, "bicubic", fill=(9, 99, 199))],
    ],
    ids=str,
)
def test_devices_agree_on_ties_and_on_bicubic_warps(kernels, recipe):
    gaps = differences(load(FILES, recipe, kernels), load(FILES, recipe, "cpu"))
    assert gaps.max() <= (recipe[0].interpolation == "bicubic")
    assert gaps.mean() < 0.002


def test_policies_on_flat_and_tiny_images(device):
    images = [Image.new("RGB", (30, 20), (7, 0, 255)), textured(1, 1), textured(2, 9), textured(3, 3)]
    files, recipe = [encode(image, "PNG") for image in images] * 30, [ops.RandAugment(magnitude=13)]
    assert differences(load(files, recipe, device), expect(files, recipe)).max() <= 1


side = st.integers(3, 40)
plain_op = st.one_of(
    st.builds(ops.Resize, st.tuples(side, side)),
    st.builds(ops.CenterCrop, side),
    st.builds(ops.RandomCrop, side, pad_if_needed=st.just(True)),
    st.builds(ops.Pad, st.integers(0, 4), st.just(9), st.sampled_from(["constant", "reflect"])),
    st.sampled_from(
        [
            *(ops.RandomHorizontalFlip(), ops.RandomVerticalFlip(), ops.RandomErasing(value=(1, 2, 3))),
            *(ops.ColorJitter(0.4, 0.4, 0.4, 0.1), ops.RandomGrayscale(0.5), ops.RandomSolarize(128)),
            *(ops.GaussianBlur(5), ops.RandomRotation(50, expand=True), ops.RandAugment(magnitude=7)),
        ]
    ),
)
any_op = st.recursive(
    plain_op,
    lambda inner: (
        st.builds(ops.RandomApply, st.lists(inner, min_size=1, max_size=2))
        | st.builds(ops.RandomChoice, st.lists(inner, min_size=1, max_size=3))
    ),
    max_leaves=3,
)


@given(recipe=st.lists(any_op, min_size=1, max_size=4), channels_last=st.booleans())
def test_any_recipe(device, recipe, channels_last):
    files = [*FILES[:4], encode(textured(33, 21), "PNG")]
    gaps = differences(load(files, recipe, device, channels_last=channels_last), expect(files, recipe))
    assert (gaps > 1).count_nonzero() <= 0.005 * len(gaps)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "recipe",
    [
        [ops.CenterCrop(37), ops.RandomErasing(0.8, value=(200, 0, 9))],
        [ops.CenterCrop(36), NORMALIZE, ops.RandomErasing(0.8, value=(0.5, -1, 2))],
        [NORMALIZE, ops.RandomRotation(30, "bilinear", fill=(1, 2, 3)), ops.GaussianBlur(5)],
        [
            ops.InstanceNorm(),
            ops.RandomApply([ops.RandomAffine(9, interpolation="bilinear")]),
            ops.RandomErasing(),
        ],
    ],
    ids=["levels", "normalized", "warped", "in the tail"],
)
def test_ops_on_floats(device, recipe, dtype, channels_last):
    images = load(FILES[:9], recipe, device, dtype=dtype, channels_last=channels_last)
    expected = [reference.to_floats(image) for image in expect(FILES[:9], recipe)]
    assert differences(images, expected).max() < (1e-4 if dtype == torch.float32 else 3e-3)


def test_erasing_with_noise(device):
    files, erase = (
        [encode(Image.new("RGB", (60, 50)), "PNG")] * 40,
        ops.RandomErasing(1, (0.2, 0.3), value="random"),
    )
    recipe = [ops.Normalize([0], [1]), erase]
    images = torch.stack(load(files, recipe, device, dtype=torch.float32))
    reference.assert_equal(images, torch.stack(load(files, recipe, "cpu", dtype=torch.float32)))
    noise = images[images != 0]
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert len({image[image != 0][0].item() for image in images}) == len(files)
    levels = torch.stack(load(files, [erase], device)).flatten().bincount()[1:]
    assert len(levels) == 255
    assert levels.min() > levels.max() / 2


def test_a_policy_takes_as_many_launches_for_any_batch(kernels, monkeypatch):
    names, launch = [], Work.launch
    monkeypatch.setattr(
        Work, "launch", lambda work, kernel, *rest: names.append(kernel.name) or launch(work, kernel, *rest)
    )
    load(FILES[:2], [ops.RandAugment()], kernels)
    few = len(names)
    load(FILES, [ops.RandAugment()], kernels)
    assert names[few:] == names[:few]


def test_draws_do_not_depend_on_the_batch_size(device):
    recipe = [ops.RandomResizedCrop(24), ops.RandomApply([ops.ColorJitter(0.4, 0.4)]), ops.RandAugment()]
    loader = wf.Loader(
        [(file, 0) for file in FILES], recipe, batch_size=5, seed=5, device=device, dtype=torch.uint8
    )
    reference.assert_equal(
        torch.cat([images for images, _ in loader]), torch.stack(load(FILES, recipe, device))
    )


def test_only_chosen_images_have_to_fit(device):
    assert (
        differences(
            load(FILES[:3], [ops.RandomApply([ops.RandomCrop(99)], 0)], device), expect(FILES[:3], [])
        ).max()
        == 0
    )
    with pytest.raises(ValueError, match=r"(?s)RandomApply.*does not fit item 0.*41 high.*half the kernel"):
        load(FILES[:3], [ops.RandomApply([ops.GaussianBlur(99)], 1)], device)


@pytest.mark.parametrize("name", sorted(set(ops.__all__) & set(dir(v2)) - {"functional", "Lambda"}))
def test_arguments_and_defaults_are_torchvisions(name):
    def described(kind):
        parameters = inspect.signature(kind).parameters.values()
        return [
            (p.name, getattr(p.default, "value", p.default)) for p in parameters if p.name != "labels_getter"
        ]

    assert described(getattr(ops, name)) == described(getattr(v2, name))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.RandomSolarize(0.5), "0 to 255.*pass 128"),
        (lambda: ops.RandomSolarize(256), "0 to 255"),
        (lambda: ops.ColorJitter(-1), "from 0"),
        (lambda: ops.ColorJitter(hue=0.6), "<= 0.5"),
        (lambda: ops.GaussianBlur(4), "odd"),
        (lambda: ops.GaussianBlur(3, 0), "above 0"),
        (lambda: ops.RandomRotation((9, 1)), "least <= most"),
        (lambda: ops.RandomAffine(0, translate=(2, 0)), "from 0 to 1"),
        (lambda: ops.RandomAffine(np.nan), "finite"),
        (lambda: ops.Pad(2, fill={"others": 0}), "Masks are filled with Segmentation's ignore_index"),
        (lambda: ops.RandomResize(9, 9), "at least 10"),
        (lambda: ops.RandomShortestSize([]), "min_size"),
        (lambda: ops.RandAugment(magnitude=31), "below 31"),
        (lambda: ops.RandomErasing(value="noise"), "'random'"),
        (lambda: ops.RandomApply([]), "at least one"),
        (lambda: ops.RandomApply([v2.ColorJitter()]), "not an op from warpfeed"),
        (lambda: ops.RandomApply([NORMALIZE]), "all images or none"),
        (lambda: ops.RandomChoice([TURN], [1, 2]), "p takes 1"),
        (lambda: ops.RandomChoice([TURN, ops.MixUp()]), "only mixing ops"),
        (lambda: wf.Loader([], [NORMALIZE, ops.RandomApply([ops.ColorJitter(1)])]), "Put it earlier"),
        (lambda: wf.Loader([], [NORMALIZE, ops.RandAugment()]), "Put it earlier"),
        (lambda: wf.Loader([], [ops.RandomErasing(value=0.5)]), "Before Normalize, value is a level"),
        (lambda: wf.Loader([], [ops.RandomRotation(9, fill=(1, 2))]), "each channel"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
