"""Drawn parameters follow the distributions of torchvision's."""

from itertools import combinations

import drawn
import numpy as np
import pytest
import reference
import torch
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from warpfeed import ops
from warpfeed.ops.boxes import Boxes
from warpfeed.ops.draws import Draws
from warpfeed.ops.op import Batch
from warpfeed.ops.plan import Plan

COUNT = 2500
ALL = Draws(0, 0, 0, np.arange(COUNT))


def each():
    return (ALL._replace(places=ALL.places[n : n + 1]) for n in range(COUNT))


def assert_alike(ours, theirs):
    """Each column, and the product of each two for their dependence, by Kolmogorov-Smirnov at p = 1e-5."""
    ours, theirs = (np.array(table, float).reshape(COUNT, -1).T.round(5) for table in (ours, theirs))
    ours, theirs = ([*table, *(a * b for a, b in combinations(table, 2))] for table in (ours, theirs))
    for mine, other in zip(map(np.sort, ours), map(np.sort, theirs), strict=True):
        both = np.concatenate([mine, other])
        assert abs(mine.searchsorted(both, "right") - other.searchsorted(both, "right")).max() < 0.07 * COUNT


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ColorJitter", (0.4, (0.2, 3), 1.5, 0.1)),
        ("RandomPhotometricDistort", ()),
        ("GaussianBlur", (9,)),
        ("RandomRotation", ((-10, 50),)),
        ("RandomAffine", (20, (0.1, 0.4), (0.5, 3), (-5, 9, 1, 30))),
        ("RandomErasing", (1, (0.3, 0.9), (0.5, 4))),
        ("RandomResize", (30, 34)),
        ("RandomShortestSize", ((20, 30, 90), 120)),
        ("ScaleJitter", ((70, 100),)),
        ("RandomZoomOut", ()),
    ],
)
def test_parameters(name, arguments):
    op, twin, image = getattr(ops, name)(*arguments), getattr(v2, name)(*arguments), torch.empty(3, 37, 61)

    def flat(parameters):
        if "size" in parameters:
            return parameters["size"][0]  # torchvision's RandomResize has only the shorter side
        values = (-1 if value is None else np.asarray(value) for _, value in sorted(parameters.items()))
        return np.concatenate([np.resize(value, 4) for value in values])

    ours = [flat(drawn.parameters(op, 37, 61, draws)) for draws in each()]
    assert_alike(ours, [flat(twin.make_params([image])) for _ in range(COUNT)])


@pytest.mark.parametrize("shape", [(375, 500), (40, 900), (900, 40)])
def test_random_resized_crop(shape):
    twin, image = v2.RandomResizedCrop(9), [torch.empty(3, *shape)]
    theirs = [list(twin.make_params(image).values()) for _ in range(COUNT)]
    assert_alike(reference.drawn_boxes(ops.RandomResizedCrop(9), *shape, ALL), theirs)


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
def test_policies(name):
    op, twin, theirs = getattr(ops, name)(), getattr(v2, name)(), []
    twin._apply_image_or_video_transform = lambda image, *operation, **_: theirs.append(operation) or image
    for _ in range(COUNT):
        twin(torch.empty(3, 37, 61))
    ours = [operation for draws in each() for operation in drawn.operations(op, 37, 61, draws)]
    assert_alike(
        *([(drawn.OPERATIONS.index(name), amount) for name, amount in used] for used in (ours, theirs))
    )


def test_iou_crop():
    corners = np.array([[5.0, 5, 40, 30], [50, 20, 90, 70], [20, 40, 30, 50]])
    plan = Plan(
        np.tile([[80], [100]], COUNT),
        boxes=Boxes(corners.reshape(3, 2, 2), np.zeros(3, int)).repeat(COUNT, 1),
    )
    ops.RandomIoUCrop(trials=3).extend(plan, ALL)
    ours = np.hstack([plan.stage.axes["first"].T, plan.sizes.T, plan.boxes.kept().reshape(COUNT, 3)])
    sample = [torch.empty(3, 80, 100), BoundingBoxes(corners, format="XYXY", canvas_size=(80, 100))]
    whole = {"top": 0, "left": 0, "height": 80, "width": 100, "is_within_crop_area": [1, 1, 1]}
    theirs = (v2.RandomIoUCrop(trials=3).make_params(sample) or whole for _ in range(COUNT))
    assert_alike(ours, [np.hstack(list(parameters.values())) for parameters in theirs])


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1, 8])
def test_beta(alpha):
    assert_alike([draws.beta(alpha) for draws in each()], np.random.default_rng(0).beta(alpha, alpha, COUNT))


def test_cutmix():
    images, labels = torch.tensor([0.0, 1]).view(2, 1, 1, 1).expand(2, 1, 20, 30), torch.tensor([0, 1])

    def described(mixed, soft):
        return [mixed[0, 0, :5].sum(), mixed[0, 0, :, 20:].sum(), soft[0, 0]]

    batch, twin = Batch(images, labels, [0, 1], False), v2.CutMix(num_classes=2)
    ours = [described(*ops.CutMix(num_classes=2).apply(batch, draws)[:2]) for draws in each()]
    assert_alike(ours, [described(*twin(images, labels)) for _ in range(COUNT)])


def test_a_containers_ops_draw_apart_from_it_and_from_each_other():
    parts = [ALL, ALL._replace(op=1), ALL.within(0), ALL.within(1), ALL.within(0).within(0)]
    correlations = np.corrcoef(np.concatenate([draws.uniform(2) for draws in parts]))
    assert abs(correlations - np.eye(10)).max() < 0.08
