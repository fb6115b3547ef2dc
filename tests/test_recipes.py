"""The snippets of docs/recipes.md run, and each recipe is the torchvision one that stands above it."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from images import textured
from PIL import Image
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2

import warpfeed as wf
from warpfeed import ops
from warpfeed.cli import main
from warpfeed.datasets.annotations import Mask, Objects

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
SECTIONS = {
    section.partition("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.S)
    for section in PAGE.split("\n## ")
}
RECIPES = [title for title, snippets in SECTIONS.items() if len(snippets) > 1]
IMPLIED = v2.ToImage, v2.ToDtype, v2.SanitizeBoundingBoxes
CITY_IDS = {7: 0, 26: 13, 4: 255}  # road, car, and a class that is not trained on


@pytest.fixture
def page(tmp_path, monkeypatch):
    """Runs the first snippet of the page, among the files that the others name. Returns its variables."""
    monkeypatch.chdir(tmp_path)
    document = {"images": [], "annotations": []}
    for n in range(4):
        image, stripes = textured(60 + n, 90, n), np.resize(np.uint8(list(CITY_IDS)), (60 + n, 90))
        city = f"cityscapes/{{0}}/train/ulm/ulm_{n}_{{0}}{{1}}.png".format
        files = {
            **dict.fromkeys([f"imagenet/train/{n % 2}/{n}.jpg", f"images/{n}.jpg"], image),
            **dict.fromkeys([f"coco/train2017/{n}.jpg", city("leftImg8bit", "")], image),
            **dict.fromkeys([f"masks/{n}.png", city("gtFine", "_labelIds")], Image.fromarray(stripes)),
            city("gtFine", "_color"): image,
        }
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            content.save(name)
        document["images"].append({"id": n, "file_name": f"{n}.jpg"})
        document["annotations"].append({"image_id": n, "category_id": 3, "bbox": [5, 5, 80, 50]})
    Path("coco/annotations").mkdir()
    Path("coco/annotations/instances_train2017.json").write_text(json.dumps(document))
    torch.manual_seed(0)
    exec(SECTIONS["# Recipes"][0], variables := {})
    return variables


def run(title, variables):
    if title.startswith("Detection with"):
        exec(SECTIONS["Detection"][1], variables)
    for snippet in SECTIONS[title]:
        exec(snippet, variables)
    return variables.get("transforms") or [variables["transform"]]


def assert_twins(ours, theirs):
    theirs = [step for step in theirs if not isinstance(step, IMPLIED)]
    assert [type(op).__name__ for op in ours] == [type(step).__name__ for step in theirs]
    for op, step in zip(ours, theirs, strict=True):
        for name in (field.name for field in dataclasses.fields(op) if field.init):
            own, other = getattr(op, name), getattr(step, name.removeprefix("sampler_"), None)
            other = other["others"] if isinstance(other, dict) else other
            if name == "transforms":
                assert_twins(own, other)
            elif isinstance(own, str):
                assert own == getattr(other, "value", other)
            elif own is not None and not callable(own):
                np.testing.assert_allclose(own, other, err_msg=f"{op}: {name}")


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_has_the_ops_and_arguments_of_its_original(page, title):
    transforms, recipe = run(title, page), page["recipe"]
    views = [[*own, *recipe[1:]] for own in recipe[0].views] if isinstance(recipe[0], ops.Views) else [recipe]
    for ours, transform in zip(views, transforms, strict=True):
        assert_twins(ours, [*transform.transforms, *([page["mix"]] if "mix" in page else [])])


def torchvision_sample(path, target):
    image = Image.open(path)
    if isinstance(target, Mask):
        return image, tv_tensors.Mask(Image.open(target.path))
    if isinstance(target, Objects):
        boxes = tv_tensors.BoundingBoxes(
            np.float32(target.boxes), format="XYXY", canvas_size=image.size[::-1]
        )
        return image, {"boxes": boxes, "labels": torch.tensor(target.labels)}
    return (image,)


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_gives_tensors_like_those_of_its_original(page, title):
    transforms, loader = run(title, page), page["loader"]
    sample, (images, targets) = torchvision_sample(*loader.dataset[0]), next(iter(loader))
    ours = [view[0] for view in images] if len(transforms) > 1 else [images[0], targets[0]][: len(sample)]
    theirs = [transform(*sample) for transform in transforms]
    sets_size = title not in ("Detection", "Detection with SSD")
    for own, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        other = other[0] if isinstance(other, tv_tensors.Mask) else other
        assert (own.dtype, own.ndim, own.device) == (other.dtype, other.ndim, loader.device)
        assert own.shape == other.shape or not sets_size


def test_cityscapes(page):
    run("Segmentation", page)
    [(_, masks), *_] = wf.Loader(page["cityscapes"])
    assert masks[0, 0, :3].tolist() == list(CITY_IDS.values())


@pytest.mark.parametrize("command", re.findall(r"^warpfeed (.*)", PAGE, re.M))
def test_the_commands(page, command):
    Path("train.py").write_text("from warpfeed import ops\nrecipe = [ops.RandomRotation(30)]")
    main(shlex.split(command))
    assert np.std(Image.open("warpfeed-preview.png")) > 30
