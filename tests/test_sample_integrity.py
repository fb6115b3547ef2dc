"""A sample's image, mask, target and index belong together, whatever the recipe, bad files and limits."""

import random

import numpy as np
import pytest
import reference
import torch
from images import encode, jpeg, textured
from PIL import Image
from torchvision import tv_tensors

import warpfeed as wf
from warpfeed import bundler, canvas, cpu_engine, cpu_tasks, datasets, flights, ops, output, reader
from warpfeed.datasets.annotations import Objects
from warpfeed.ops import plan

SAMPLE_COUNT = 14
MAX_PIXELS = 50_000  # lowered, so that Resize(24) takes a 1 x 99 image past it

CONVOLUTION = ops.DepthwiseConv2d(torch.full((3, 1, 3, 3), 1 / 9), padding=1)
CROP, FLIP = ops.RandomResizedCrop(12), ops.RandomHorizontalFlip()
RECIPES = [
    [CROP, FLIP],
    [FLIP],
    [ops.Resize(24), ops.RandomCrop(26, pad_if_needed=True)],
    [CONVOLUTION, ops.RandomCrop(10, pad_if_needed=True)],
    [FLIP, CONVOLUTION],
    [ops.InstanceNorm(), ops.Resize(24), ops.CenterCrop(12)],
    [ops.RandomChoice([ops.Resize(24), ops.Resize((9, 11)), ops.Pad(2)]), CONVOLUTION, CROP],
]
# Without random ops, each view equals its own recipe. The first two share their launches.
VIEW_RECIPES = [[ops.Resize((9, 11))]] * 2 + [
    [CONVOLUTION, ops.CenterCrop(10)],
    [ops.Resize(24)],
    [CONVOLUTION],
]
LOWERED_LIMITS = [
    (canvas, "WAITING_BYTES", [1, 20_000, 60_000]),
    (output, "MOST_BYTES", [1, 40_000]),
    (flights, "LANE_BYTES", [1, 60_000]),
    (flights, "PILLOW_GROUP_BYTES", [1]),
    (reader, "CHUNK_BYTES", [1, 4000]),
    (reader, "GROUP_PIXELS", [1, 10_000]),
    (bundler, "SINGLE_BATCHES", [0]),
    (cpu_tasks, "TASK_PIXELS", [1, 2000]),
    (cpu_engine, "AHEAD_BYTES", [0]),
]
DEFECTS = ["empty image", "truncated scan", "bad annotation", "bad annotation", "wrong size", "thin image"]


def write_sample(directory, index, size, defect, rng):
    """Return the image's path, its mask's values and its boxes."""
    size = (1, 99) if defect == "thin image" else size
    image = textured(*size, index)
    data = rng.choice([jpeg(image), jpeg(image), jpeg(image, progressive=True), encode(image, "PNG")])
    data = {"empty image": b"", "truncated scan": jpeg(image)[:-40]}.get(defect, data)
    (path := directory / f"images/{index:02}.jpg").write_bytes(data)
    annotation_size = size[0] + (defect == "wrong size"), size[1]
    values = np.random.default_rng(index).integers(200, size=annotation_size, dtype=np.uint8)
    mask_data = b"no mask" if defect == "bad annotation" else encode(Image.fromarray(values), "PNG")
    (directory / f"masks/{index:02}.png").write_bytes(mask_data)
    stated_size = (7, 7) if defect == "bad annotation" else annotation_size
    return path, values, Objects(np.array([[0.0, 0, *size[::-1]]]), np.array([index]), stated_size)


def list_rows(loader, view_count, target_kind):
    """Return two epochs' rows as (index, an (image, target) for each view), and the skipped indices."""
    epochs = [[], []]
    for rows in epochs:
        for images, targets, indices in loader:
            if not view_count:
                images, targets = [images], [targets]
            elif target_kind == "label":
                targets = [targets] * view_count
            views = (zip(*view, strict=True) for view in zip(images, targets, strict=True))
            rows += zip(indices.tolist(), zip(*views, strict=True), strict=True)
    return epochs, sorted(index for index, _, _ in loader.skipped)


@pytest.mark.parametrize("seed", range(36))
def test_fields_belong_together_and_equal_the_cpu_paths(tmp_path, kernels, monkeypatch, seed):
    rng, view_count = random.Random(seed), len(VIEW_RECIPES) if seed >= 28 else 0
    view_recipes = VIEW_RECIPES if view_count else [RECIPES[seed % len(RECIPES)]]
    recipe = [ops.Views(view_recipes)] if view_count else view_recipes[0]
    target_kind = ["mask", "boxes", "mask", "label"][seed % 4]
    monkeypatch.setattr(plan, "MAX_PIXELS", MAX_PIXELS)
    for module, name, values in LOWERED_LIMITS:
        monkeypatch.setattr(module, name, rng.choice([*values, getattr(module, name)]))
    for name in "images", "masks":
        (tmp_path / name).mkdir()
    defects = {index: rng.choice(DEFECTS) for index in rng.sample(range(SAMPLE_COUNT), rng.randint(2, 6))}
    sizes = rng.choice([[(20, 28)], [(20, 28), (33, 17), (24, 24)]])
    paths, masks, objects = zip(
        *(write_sample(tmp_path, i, rng.choice(sizes), defects.get(i), rng) for i in range(SAMPLE_COUNT)),
        strict=True,
    )
    dataset = {
        "mask": datasets.Segmentation(tmp_path / "images", tmp_path / "masks"),
        "boxes": list(zip(paths, objects, strict=True)),
        "label": list(zip(paths, range(SAMPLE_COUNT), strict=True)),
    }[target_kind]
    shuffle = rng.random() < 0.7
    options = {"batch_size": rng.choice([1, 2, 5, 14]), "shuffle": shuffle, "seed": seed}
    options |= {"on_error": "skip", "return_index": True}
    cache = rng.choice([{}, {"cache": "host"}, {"cache": "host", "cache_bytes": 12_000}])

    (epochs, skipped), (expected_epochs, expected_skipped) = (
        list_rows(wf.Loader(dataset, recipe, **options, **device_options), view_count, target_kind)
        for device_options in ({"device": kernels} | cache, {"device": "cpu"})
    )

    assert skipped == expected_skipped
    assert set(skipped) <= set(defects)
    torch.testing.assert_close(epochs, expected_epochs, rtol=0, atol=1e-3, check_device=False)
    for epoch, rows in enumerate(epochs):
        assert {index for index, _ in rows} >= set(range(SAMPLE_COUNT)) - set(defects)
        for position, (index, views) in enumerate(rows):
            key, decoded = (seed, epoch, position if shuffle else index), reference.decode(paths[index])
            for view_recipe, (image, target) in zip(view_recipes, views, strict=True):
                expected = reference.to_floats(reference.transform(decoded, view_recipe, *key))
                torch.testing.assert_close(image.cpu(), expected, rtol=0, atol=1e-3)
                if target_kind == "mask":
                    mask = tv_tensors.Mask(masks[index][None].astype(np.int64))
                    reference.assert_equal(target, reference.transform(mask, view_recipe, *key).data[0])
                else:
                    assert (target["labels"].tolist() if target_kind == "boxes" else [target.item()]) == [
                        index
                    ]


def test_a_substitute_has_its_mask_where_the_dataset_raised_for_the_whole_batch(tmp_path, device):
    class OpeningDataset(datasets.Segmentation):
        def __getitem__(self, index):
            path, mask = super().__getitem__(index)
            return Image.open(path), mask

    for name in "images", "masks":
        (tmp_path / name).mkdir()
    write_sample(tmp_path, 0, (5, 6), "empty image", random.Random(0))
    _, values, _ = write_sample(tmp_path, 1, (5, 6), None, random.Random(0))
    dataset = OpeningDataset(tmp_path / "images", tmp_path / "masks")
    loader = wf.Loader(dataset, shuffle=True, seed=0, on_error="skip", device=device)
    assert [masks.tolist() for _, masks in loader] == [[values.tolist()]] * 2
