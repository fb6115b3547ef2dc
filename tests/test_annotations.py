"""Masks and boxes follow their images, and their files are paired and checked."""

import json
import re

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import encode, exif, jpeg, textured
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, Mask

import warpfeed as wf
from warpfeed import datasets, flights, helpers, ops
from warpfeed.datasets import items

SIZES = [(40, 61), (57, 33), (48, 48), (35, 70), (40, 61)]


def blocks(height, width, seed, top=21):
    values = np.random.default_rng(seed).integers(top, size=(height // 3 + 1, width // 2 + 1))
    return values.repeat(3, 0).repeat(2, 1)[:height, :width]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else encode(data, "PNG"))


def grey(values):
    return Image.fromarray(values.astype(np.uint8))


@pytest.fixture
def root(tmp_path):
    """Images with masks and boxes. Each image's first label is its number."""
    document = {"images": [], "annotations": [], "categories": [{"id": n, "name": f"c{n}"} for n in range(9)]}
    for n, (height, width) in enumerate(SIZES):
        write(tmp_path / f"images/{n}.jpg", jpeg(textured(height, width, n), progressive=n == 1))
        write(tmp_path / f"masks/{n}.png", grey(blocks(height, width, n)))
        document["images"].insert(
            0, {"id": 10 + n, "file_name": f"{n}.jpg", "height": height, "width": width}
        )
        for number, box in enumerate(np.random.default_rng(n).uniform(1, 25, (4 * (n != 2), 4)).tolist()):
            document["annotations"].append(
                {"image_id": 10 + n, "category_id": n + number, "bbox": box, "iscrowd": 0}
            )
    document["annotations"].append({"image_id": 10, "category_id": 1, "bbox": [1, 1, 9, 9], "iscrowd": 1})
    (tmp_path / "objects.json").write_text(json.dumps(document))
    return tmp_path


def segmentation(root, **options):
    return datasets.Segmentation(root / "images", root / "masks", **options)


def coco(root, change=lambda document: None):
    document = json.loads((root / "objects.json").read_text())
    change(document)
    (root / "changed.json").write_text(json.dumps(document))
    return datasets.Coco(root / "images", root / "changed.json")


def load(dataset, recipe, device, **options):
    [batch] = wf.Loader(dataset, recipe, batch_size=len(dataset), seed=5, device=device, **options)
    return batch


def expected_mask(n, recipe, place=None):
    mask = Mask(torch.from_numpy(blocks(*SIZES[n], n))[None])
    return reference.transform(mask, recipe, 5, 0, n if place is None else place).data[0]


def assert_boxes(root, target, n, recipe, place):
    entries = [
        e
        for e in json.loads((root / "objects.json").read_text())["annotations"][:-1]
        if e["image_id"] == 10 + n
    ]
    boxes = torch.tensor([entry["bbox"] for entry in entries], dtype=torch.float64).view(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes = F.clamp_bounding_boxes(BoundingBoxes(boxes, format="XYXY", canvas_size=SIZES[n]))
    # torchvision would grow a box that an op has cut to a line, unless it is sanitized in between.
    steps = (reference.transform(boxes, recipe[:end], 5, 0, place) for end in range(len(recipe) + 1))
    sides = [(result := step)[:, 2:] - step[:, :2] for step in steps]
    kept = (torch.stack(sides) > 1e-9).all(2).all(0) & (sides[-1] >= 1).all(1)
    assert target.keys() == {"boxes", "labels"}
    torch.testing.assert_close(target["boxes"].cpu(), result.data[kept].float(), rtol=0, atol=1e-3)
    reference.assert_equal(
        target["labels"], torch.tensor([e["category_id"] for e in entries], dtype=int)[kept]
    )


side = st.integers(5, 70)
moving_op = st.one_of(
    st.builds(ops.Resize, st.tuples(side, side) | side, st.sampled_from(["bilinear", "bicubic"])),
    st.builds(ops.CenterCrop, side),
    st.builds(ops.RandomCrop, side, st.integers(0, 5), st.just(True), st.just(77)),
    st.builds(ops.RandomResizedCrop, side),
    st.sampled_from(
        [
            *(
                ops.RandomHorizontalFlip(),
                ops.RandomVerticalFlip(),
                ops.Pad((1, 2, 3, 4)),
                ops.RandomResize(20, 60),
            ),
            *(
                ops.ScaleJitter((50, 50), (0.5, 2)),
                ops.RandomShortestSize((30, 50), 60),
                ops.RandomZoomOut(0, (1, 2)),
            ),
            *(
                ops.RandomAffine(30, (0.2, 0.2), (0.7, 1.4), 9, "bilinear"),
                ops.RandomRotation(90, center=(9, 9)),
            ),
        ]
    ),
)
any_op = (
    moving_op
    | st.builds(ops.RandomApply, moving_op)
    | st.sampled_from([ops.GaussianBlur(3), ops.RandomErasing()])
)
recipes = st.lists(any_op, max_size=4)


@given(recipe=recipes)
def test_masks_follow_any_recipe(root, device, recipe):
    images, masks = load(segmentation(root), recipe, device)
    assert type(masks) is type(images)
    for n, (image, mask) in enumerate(zip(images, masks, strict=True)):
        expected = expected_mask(n, recipe)
        assert (mask.dtype, mask.shape, mask.shape) == (torch.int64, expected.shape, image.shape[1:])
        has_ties = "Affine" in str(recipe) or "Rotation" in str(recipe)
        assert (mask.cpu() != expected).float().mean() <= 0.005 * has_ties


@given(recipe=recipes)
def test_boxes_follow_any_recipe(root, device, recipe):
    for n, target in enumerate(load(coco(root), recipe, device)[1]):
        assert_boxes(root, target, n, recipe, n)


@pytest.mark.parametrize(
    "op",
    [
        ops.RandomRotation(180, expand=True),
        ops.RandomRotation(60, expand=True, center=(30, 20)),
        ops.RandAugment(magnitude=11),
        ops.RandomIoUCrop(),
    ],
    ids=str,
)
def test_boxes_and_masks_stay_on_what_the_image_shows(tmp_path, device, op):
    values = np.zeros((50, 70))
    values[14:32, 24:46] = 1
    write(tmp_path / "images/a.png", grey(140 * values))
    write(tmp_path / "masks/a.png", grey(values))
    objects = {"image_id": 1, "category_id": 1, "bbox": [24, 14, 22, 18]}
    (tmp_path / "objects.json").write_text(
        json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "annotations": [objects]})
    )
    images, targets = load(Subset(coco(tmp_path), [0] * 12), [op], device)
    shown = [image[0] > 0.5 for image in images]
    if not isinstance(op, ops.RandomIoUCrop):
        shown = [mask == 1 for mask in load(Subset(segmentation(tmp_path), [0] * 12), [op], device)[1]]
        assert all((image[0][area] > 0.1).all() for image, area in zip(images, shown, strict=True))
    for area, target in zip(shown, targets, strict=True):
        ys, xs = area.nonzero().T
        bounds = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
        assert (target["boxes"][0] - bounds).abs().max() < (4 if isinstance(op, ops.RandAugment) else 1.5)


def test_annotations_follow_views_operators_and_lambdas(root, device):
    crop, later = ops.RandomResizedCrop(16), [ops.InstanceNorm(), ops.Pad(2, padding_mode="constant")]
    recipe = [
        ops.Views([[crop], [crop], [ops.Resize(9)]]),
        *later,
        ops.Lambda(abs),
        ops.RandomHorizontalFlip(),
    ]
    masks, objects = (load(make(root), recipe, device)[1] for make in (segmentation, coco))
    for view, first in enumerate([crop, crop, ops.Resize(9)]):
        alone = [first, *recipe[1:]]
        for n in range(len(SIZES)):
            reference.assert_equal(masks[view][n], expected_mask(n, alone, n + (view + 1 << 48)))
            assert_boxes(root, objects[view][n], n, alone, n + (view + 1 << 48))


@pytest.mark.parametrize(
    ("make", "op", "message"),
    [
        (segmentation, ops.Conv2d(torch.ones(1, 3, 3, 3)), "masks and boxes cannot follow"),
        (coco, ops.Lambda(lambda x: x[..., 1:]), "masks and boxes cannot follow"),
        (coco, ops.Pad(2, padding_mode="reflect"), "objects without boxes"),
        (segmentation, ops.MixUp(num_classes=21), "must be labels"),
        (segmentation, ops.RandomIoUCrop(), "needs the boxes"),
    ],
)
def test_ops_that_annotations_cannot_follow(root, device, make, op, message):
    with pytest.raises(ValueError, match=message):
        load(make(root), [ops.CenterCrop(30), op], device)


@pytest.mark.parametrize("helped", [False, True])
def test_masks_keep_their_raw_values(tmp_path, device, monkeypatch, helped):
    monkeypatch.setattr(helpers, "FILES_WITHOUT", 0 if helped else 64)
    monkeypatch.setattr(flights, "LANE_BYTES", 9000)
    small, wide, signed = blocks(9, 11, 0), blocks(9, 11, 1, 65536), blocks(9, 11, 2, 200_000) - 9000
    palette = grey(small)
    palette.putpalette(np.random.default_rng(0).bytes(768))
    cases = [
        (palette, small),
        (encode(palette, "PNG", transparency=0), small),
        (grey(small).convert("RGB"), small),
        (grey(small).convert("LA"), small),
        (Image.fromarray(small > 9), (small > 9) * 1),
        (Image.fromarray(wide.astype(np.uint16)), wide),
        (encode(Image.fromarray(signed.astype(np.int32)), "TIFF"), signed),
        (encode(grey(small[::-1, ::-1]), "PNG", exif=exif(3)), small),
    ]
    for n, (mask, _) in enumerate(cases):
        write(tmp_path / f"images/{n}.png", textured(9, 11))
        write(tmp_path / f"masks/{n}.png", mask)
    expected = torch.from_numpy(np.stack([values for _, values in cases]))
    reference.assert_equal(load(segmentation(tmp_path), [], device)[1], expected)
    remapped = load(segmentation(tmp_path, remap={1: -100, int(wide[0, 0]): 7}), [], device)[1]
    reference.assert_equal(remapped, expected.where(expected != 1, -100).where(expected != wide[0, 0], 7))


def test_each_dataset_has_its_remap_and_padding_is_left_alone(root, device):
    parts = [
        Subset(segmentation(root, remap=remap), [0])
        for remap in ({3: 0, 255: 1, -1: -1}, range(100, 121), None)
    ]
    _, masks = load(ConcatDataset(parts), [ops.Pad(1)], device)
    plain = expected_mask(0, [ops.Pad(1)])
    reference.assert_equal(
        masks, torch.stack([plain.where(plain != 3, 0), plain + 100 * (plain != 255), plain])
    )


def test_a_wrapper_keeps_the_masks(root, device, monkeypatch):
    class Decoded(datasets.Segmentation):
        def __getitem__(self, index):
            path, mask = super().__getitem__(index)
            return Image.open(path).convert("RGB"), mask

    monkeypatch.setattr(items, "MAX_PIXEL_BYTES", 1)
    recipe = [ops.RandomCrop(20)]
    expected = load(segmentation(root), recipe, device)
    torch.testing.assert_close(load(Decoded(root / "images", root / "masks"), recipe, device), expected)


BAD_MASKS = {
    "it is 48 high and 48 wide, but its mask .*2.png is 9 high and 48 wide$": grey(blocks(9, 48, 0)),
    "its mask .*2.png cannot be loaded: it holds colours": textured(48, 48),
    "its mask .*2.png cannot be loaded: it is a JPEG": jpeg(textured(48, 48), "grey"),
    "its mask .*2.png cannot be loaded: the file is empty": b"",
}


@pytest.mark.parametrize("cause", BAD_MASKS)
def test_a_bad_mask_makes_a_bad_sample(root, device, cause):
    write(root / "masks/2.png", BAD_MASKS[cause])
    dataset, recipe = segmentation(root), [ops.RandomCrop(30)]
    with pytest.raises(wf.ImageError, match=rf"images/2\.jpg: {cause}"):
        load(dataset, recipe, device)
    write(root / "images/3.jpg", b"bad too")
    write(root / "masks/3.png", b"and so is this")
    for shuffle in False, True:
        loader = wf.Loader(
            dataset,
            recipe,
            batch_size=5,
            seed=5,
            shuffle=shuffle,
            device=device,
            on_error="skip",
            return_index=True,
        )
        [(images, masks, indices)] = loader
        assert sorted(index for index, _, _ in loader.skipped) == [2, 3]
        assert len(images) == len(masks) == (5 if shuffle else 3)
        for place, mask, n in zip(range(5) if shuffle else [0, 1, 4], masks, indices.tolist(), strict=True):
            reference.assert_equal(mask, expected_mask(n, recipe, place))


def test_an_annotation_of_another_size_makes_a_bad_sample(root, device):
    write(root / "images/0.jpg", jpeg(textured(40, 61), exif=exif(6)))
    with pytest.raises(wf.ImageError, match=r"0\.jpg: it is 61 high .* annotation says 40 high.*exif=False"):
        load(coco(root), [], device)
    assert len(load(coco(root), [], device, exif=False)[1]) == 5
    for n, target in zip([1, 2, 3, 4], load(coco(root), [], device, on_error="skip")[1], strict=True):
        assert_boxes(root, target, n, [], n)


def test_annotated_and_plain_samples_do_not_mix(root, device):
    with pytest.raises(TypeError, match="lacks the masks or boxes"):
        load(
            ConcatDataset([segmentation(root), datasets.ImageFolder(root / "images", labels=False)]),
            [],
            device,
        )


def test_cityscapes(tmp_path):
    for city in "aachen", "ulm":
        write(tmp_path / f"leftImg8bit/train/{city}/{city}_000000_000019_leftImg8bit.png", textured(4, 8))
        for kind, value in {"color": 1, "instanceIds": 2, "labelIds": 7}.items():
            write(
                tmp_path / f"gtFine/train/{city}/{city}_000000_000019_gtFine_{kind}.png",
                grey(np.full((4, 8), value)),
            )
    folders = tmp_path / "leftImg8bit/train", tmp_path / "gtFine/train"
    with pytest.raises(
        FileNotFoundError, match=r"aachen_000000_000019_leftImg8bit\.png has no mask.*1 more.*pair="
    ):
        datasets.Segmentation(*folders)
    dataset = datasets.Segmentation(
        *folders, pair=lambda name: name.replace("leftImg8bit", "gtFine_labelIds"), remap={7: 0}
    )
    reference.assert_equal(load(dataset, [], "cpu")[1], torch.zeros(2, 4, 8, dtype=torch.int64))


@pytest.mark.parametrize(
    ("images", "masks", "pair", "outcome"),
    [
        ("a/1.jpg b/1.JPG", "a/1.png b/1.tif", None, "a/1.png b/1.tif"),
        ("a/1.jpg b/2.v1.jpg .hidden.jpg", "1.png 2.v1.png Thumbs.db", None, "1.png 2.v1.png"),
        ("caf\u00e9.jpg", "cafe\u0301.png", None, "cafe\u0301.png"),
        ("1.jpg 2.jpg", "1_m.png 1_m.gif", lambda name: "1_m.gif" if name == "1.jpg" else None, "1_m.gif"),
        ("1.jpg", "m1.png", lambda name: "m" + name, "m1.png"),
        ("1.jpg 2.jpg", "1.png", None, FileNotFoundError("2.jpg has no mask")),
        ("1.jpg", "1.png 2.png", None, FileNotFoundError("2.png has no image")),
        ("1.jpg", "1.png 1.bmp", None, ValueError("could be 1.bmp or 1.png")),
        ("a/1.jpg b/1.jpg", "1.png", None, ValueError("mask of a/1.jpg or of b/1.jpg")),
        ("1.jpg", "1.png", lambda name: None, ValueError("None for all")),
    ],
)
def test_pairing(tmp_path, images, masks, pair, outcome):
    for folder, names in ("images", images), ("masks", masks):
        for name in names.split():
            write(tmp_path / folder / name, b"")
    if isinstance(outcome, Exception):
        with pytest.raises(type(outcome), match=re.escape(str(outcome))):
            segmentation(tmp_path, pair=pair)
    else:
        dataset = segmentation(tmp_path, pair=pair)
        assert [mask.path for _, mask in dataset] == [
            str(tmp_path / "masks" / name) for name in outcome.split()
        ]


def test_coco_as_other_tools_write_it(root):
    def loosen(document):
        document["annotations"].reverse()
        for entry in document["annotations"]:
            entry |= {
                "bbox": list(map(str, entry["bbox"])),
                "image_id": str(entry["image_id"]),
                "segmentation": [[1]],
            }
        for entry in document["images"]:
            entry |= {"file_name": ".\\" + entry["file_name"], "height": float(entry["height"])}

    clean, loose = coco(root), coco(root, loosen)
    assert (loose.ids, loose.categories[3]) == ([10, 11, 12, 13, 14], "c3")
    for first, second in zip(*(load(dataset, [], "cpu")[1] for dataset in (clean, loose)), strict=True):
        torch.testing.assert_close(first, {key: values.flip(0) for key, values in second.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop("images"), "not a COCO annotation file"),
        (lambda d: d["images"][1].pop("file_name"), r"images\[1\]: it has no 'file_name'"),
        (lambda d: d["images"][1].update(id=14), r"images\[1\]: an earlier one has its id 14"),
        (
            lambda d: d["annotations"][2].update(image_id=99),
            r"annotations\[2\]: no image has its image_id 99",
        ),
        (lambda d: d["annotations"].append(7), "not an object"),
        (lambda d: [e.update(bbox=[0.1, 0.2, 0.5, 0.5]) for e in d["annotations"]], "in pixels"),
    ],
)
def test_bad_coco_files(root, change, message):
    with pytest.raises(ValueError, match=message) as caught:
        coco(root, change)
    assert "changed.json" in str(caught.value)
