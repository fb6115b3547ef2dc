"""Views, MixUp, CutMix and Lambda."""

import numpy as np
import pytest
import reference
import torch
from images import encode, jpeg, textured
from torch.nn import functional as F
from torchvision.transforms import v2

import warpfeed as wf
from warpfeed import bundler, chunk, ops, output
from warpfeed.datasets import Arrays

NORMALIZE = ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD)
CROP = ops.RandomResizedCrop(20)
FILES = [
    encode(textured(40 + n % 3 * 9, 70 - n % 4 * 7, n), "PNG" if n % 5 == 2 else "JPEG") for n in range(24)
]
DATASET = [(file, n % 7) for n, file in enumerate(FILES)]


def batches(recipe, device, dataset=DATASET, **options):
    return to_cpu(list(wf.Loader(dataset, recipe, device=device, **{"batch_size": 6, "seed": 5} | options)))


def to_cpu(value):
    return value.cpu() if isinstance(value, torch.Tensor) else [to_cpu(part) for part in value]


def test_each_view_is_its_own_ops_with_its_own_draws(device):
    small = [ops.RandomResizedCrop(9, scale=(0.05, 0.2)), ops.RandomApply([ops.RandomSolarize(128, 1)])]
    views = [
        small,
        [CROP, ops.RandomHorizontalFlip()],
        small,
        [ops.Resize(11)],
        small,
        [CROP, ops.InstanceNorm()],
    ]
    loaded = batches([ops.Views(views), NORMALIZE], device)
    assert [labels.tolist() for _, labels in loaded] == np.reshape(np.arange(24) % 7, (4, 6)).tolist()
    for view, own in enumerate(views):
        images = [image for batch, _ in loaded for image in batch[view]]
        for place, (image, file) in enumerate(zip(images, FILES, strict=True)):
            expected = reference.transform(
                reference.decode(file), [*own, NORMALIZE], 5, 0, place + (view + 1 << 48)
            )
            torch.testing.assert_close(image, expected, rtol=0, atol=2e-4)


def test_ops_before_views_draw_once_for_all(device):
    [(plain, _), *_] = batches([CROP], device)
    [((first, second, flipped), _), *_] = batches(
        [CROP, ops.Views([[], [], [ops.RandomVerticalFlip(1)]])], device
    )
    reference.assert_equal(torch.stack([first, second, flipped.flip(2)]), plain.expand(3, -1, -1, -1, -1))


def test_views_share_one_decode(kernels, monkeypatch):
    decoded, decode_jpegs = [], chunk.decode_jpegs
    monkeypatch.setattr(
        chunk,
        "decode_jpegs",
        lambda *arguments: decoded.append(len(arguments[2])) or decode_jpegs(*arguments),
    )
    batches([ops.Views([[CROP], [ops.CenterCrop(9)]] * 3)], kernels)
    assert sum(decoded) == 19


def test_views_of_a_batch_that_loses_a_row(device):
    recipe = [ops.Views([[CROP], [CROP]])]
    [(whole, _)] = batches(recipe, device, DATASET[:4])
    [(views, labels)] = batches(recipe, device, [*DATASET[:2], (b"no image", 2), DATASET[3]], on_error="skip")
    assert labels.tolist() == [0, 1, 3]
    reference.assert_equal(torch.stack(views), torch.stack(whole)[:, [0, 1, 3]])


def test_more_views_than_a_grid_has_rows(device, monkeypatch):
    recipe = [ops.Views([[CROP]] * 4), ops.InstanceNorm(), ops.RandomHorizontalFlip()]
    expected = batches(recipe, device)
    for module in "output", "track":
        monkeypatch.setattr(f"warpfeed.{module}.MAX_IMAGES", 5)
    torch.testing.assert_close(batches(recipe, device), expected)


@pytest.mark.parametrize("channels_last", [False, True])
def test_mixing_is_torchvisions(device, channels_last):
    mixup, cutmix = ops.MixUp(alpha=2, num_classes=7), ops.CutMix(num_classes=7)
    plain = batches([CROP, NORMALIZE], device, batch_size=3)
    mixed = batches(
        [CROP, NORMALIZE, ops.RandomChoice([mixup, cutmix])],
        device,
        batch_size=3,
        channels_last=channels_last,
    )
    kinds, shares = set(), set()
    for (images, labels), (results, soft) in zip(plain, mixed, strict=True):
        share, changed = soft[0, labels[0]].item(), (results != images).any(1).any(0)
        is_cut = ((results == images) | (results == images.roll(1, 0))).all().item()
        parameters = {
            "labels": labels,
            "batch_size": 3,
            "lam": share,
            "lam_adjusted": 1 - changed.float().mean(),
        }
        if is_cut:
            ys, xs = changed.nonzero().T
            parameters["box"] = (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1) if len(xs) else (0, 0, 0, 0)
        twin = (v2.CutMix if is_cut else v2.MixUp)(num_classes=7)
        torch.testing.assert_close((results, soft), [twin.transform(x, parameters) for x in (images, labels)])
        assert results.is_contiguous(
            memory_format=torch.channels_last if channels_last else torch.contiguous_format
        )
        kinds.add(is_cut)
        shares.add(share)
    assert len(kinds) == 2
    assert len(shares) > 5


def test_mixing_resumes_and_is_the_same_on_each_device(kernels):
    recipe = [
        CROP,
        ops.RandomApply([ops.RandomChoice([ops.MixUp(num_classes=7), ops.CutMix(num_classes=7)])], 0.7),
    ]
    expected = batches(recipe, "cpu", batch_size=2, shuffle=True)
    assert {labels.ndim for _, labels in expected} == {1, 2}
    first, second = (
        wf.Loader(DATASET, recipe, batch_size=2, shuffle=True, seed=5, device=kernels) for _ in range(2)
    )
    begun = [batch for _, batch in zip(range(5), first, strict=False)]
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(to_cpu([*begun, *second]), expected)


def test_mixing_soft_labels_twice_and_after_views(device):
    dataset = [(file, F.one_hot(torch.tensor(label), 7)) for file, label in DATASET]
    [(views, soft), *_] = batches(
        [CROP, ops.Views([[], []]), ops.CutMix(), ops.MixUp(num_classes=7)], device, dataset
    )
    reference.assert_equal(views[0], views[1])
    torch.testing.assert_close(soft.sum(1), torch.ones(6))
    assert soft[0].nonzero().flatten().tolist() == [0, 4, 5]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ([CROP, ops.MixUp(num_classes=4)], r"(?s)does not fit item 4.*label is 4, not one of 0 to 3"),
        ([CROP, ops.MixUp()], "num_classes"),
        ([ops.CutMix(num_classes=7)], r"(?s)does not fit item 1.*one size"),
        ([CROP, ops.Lambda(lambda x: x[0])], "a row for each of 6 images"),
        ([CROP, ops.Lambda(lambda x: x.flatten(1)), NORMALIZE], "takes images"),
        ([CROP, ops.Lambda(lambda x: x[:, :2]), NORMALIZE], "each channel: 2"),
        ([CROP, ops.RandomApply([ops.Lambda(lambda x: x[:, :2])])], "keep their shape"),
        ([CROP, ops.Lambda(abs), ops.ColorJitter(1)], "Put it earlier"),
        ([ops.Lambda(abs), ops.Views([[]])], "Put it after Views"),
        ([ops.Views([[]]), ops.Views([[]])], "one Views"),
        ([ops.Views([[CROP], [ops.RandomCrop(45)], [ops.RandomCrop(45)]])], "does not fit item 0"),
    ],
)
def test_errors(device, recipe, message):
    with pytest.raises(ValueError, match=message):
        batches(recipe, device)


def test_mixup_needs_floats():
    with pytest.raises(ValueError, match="Choose a float dtype"):
        wf.Loader([], [ops.MixUp()], dtype=torch.uint8)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32], ids=str)
def test_lambda_sees_the_batch_as_it_would_be_yielded(device, dtype):
    seen = []
    expected = batches([CROP], device, dtype=dtype)
    results = batches(
        [CROP, ops.Lambda(lambda x: seen.append(x.clone()) or x.flatten(1))], device, dtype=dtype
    )
    torch.testing.assert_close(to_cpu(seen), [images for images, _ in expected], rtol=0, atol=0)
    torch.testing.assert_close([images for images, _ in results], [x.flatten(1) for x in to_cpu(seen)])


@pytest.mark.parametrize("first", [CROP, ops.Resize(30)], ids=["equal sizes", "unequal sizes"])
def test_ops_after_lambda(device, first):
    swap, same = ops.Lambda(lambda x: x.flip(2)), ops.RandomVerticalFlip(1)
    for later, options in [
        ([ops.RandAugment(), ops.RandomResizedCrop(15)], {"dtype": torch.uint8}),
        ([ops.RandomCrop(15), NORMALIZE, ops.InstanceNorm()], {"channels_last": True}),
    ]:
        results, expected = (batches([first, op, *later], device, **options) for op in (swap, same))
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("first", [CROP, ops.Resize(30)], ids=["equal sizes", "unequal sizes"])
def test_lambda_in_random_apply_draws_for_each_image(device, first):
    swap, same = ops.Lambda(lambda x: x.flip(2)), ops.RandomVerticalFlip(1)
    torch.testing.assert_close(*(batches([first, ops.RandomApply([op])], device) for op in (swap, same)))


def test_an_error_in_a_lambda_reaches_the_caller(device):
    with pytest.raises(ZeroDivisionError):
        batches([ops.Lambda(lambda x: 1 / 0)], device)


@pytest.mark.gpu
def test_lambda_runs_on_a_side_stream_that_the_consumer_waits_for():
    streams = set()

    def slow(images):
        streams.add(torch.cuda.current_stream())
        torch.cuda._sleep(20_000_000)
        return images + 1

    dataset = Arrays(np.zeros((64, 8, 8, 3), np.uint8))
    assert all((images == 1).all() for images, _ in wf.Loader(dataset, [ops.Lambda(slow)], batch_size=8))
    assert torch.cuda.current_stream() not in streams


def test_small_batches_of_no_set_size_are_bundled_until_their_images_grow(kernels, monkeypatch):
    counts, finish = [], output.Output.finish
    monkeypatch.setattr(
        output.Output, "finish", lambda self: counts.append(len(results := finish(self))) or results
    )
    monkeypatch.setattr(output, "MOST_BYTES", 60_000)
    monkeypatch.setattr(bundler, "UNSIZED_IMAGES", 8)
    dataset = [(jpeg(textured(9, 9 + n % 3)), n) for n in range(48)] + [(file, 0) for file in FILES[:8]]
    results = batches([], kernels, dataset, batch_size=2)
    assert (max(counts), counts[-4:]) == (4, [1] * 4)
    torch.testing.assert_close(results, batches([], "cpu", dataset, batch_size=2))


def test_equal_views_stay_apart_in_bundled_batches(kernels):
    recipe = [ops.Views([[CROP], [ops.RandomResizedCrop(9)], [CROP], [CROP]])]
    ours, expected = (
        list(wf.Loader(DATASET * 3, recipe, batch_size=5, seed=5, device=device))
        for device in (kernels, "cpu")
    )
    torch.testing.assert_close(to_cpu(ours), expected, rtol=0, atol=0)
    (first, _, second, _), _ = ours[-1]
    assert not torch.equal(first, second)
    weight = first.new_ones((), requires_grad=True)
    loss = (weight * first).sum()
    second.zero_()  # autograd would object if that counted as a change of the first
    loss.backward()
    torch.testing.assert_close(weight.grad, first.sum())
