"""Masks and boxes of photos with an EXIF orientation."""

import json

import numpy as np
import pytest
import reference
import torch
from images import encode, exif, textured
from PIL import Image

import warpfeed as wf
from warpfeed import datasets, helpers, ops

ORIENTATIONS = range(1, 9)
BOX = 2, 1, 4, 3  # x, y, width and height, in the stored pixels


def make_mask(height, width):
    values = np.zeros((height, width), np.uint8)
    values[BOX[1] : BOX[1] + BOX[3], BOX[0] : BOX[0] + BOX[2]] = 1
    return Image.fromarray(values)


def display_mask(size, orientation):
    """Apply `orientation` with Pillow."""
    return reference.decode(encode(make_mask(*size), "PNG", exif=exif(orientation)), "L")[0].long()


def find_box(mask):
    rows, columns = mask.nonzero().T
    return [columns.min().item(), rows.min().item(), columns.max().item() + 1, rows.max().item() + 1]


def write_dataset(
    directory, size, image_format, frame, mask_has_exif=False, states_size=True, has_boxes=True
):
    """Write one photo for each orientation, with a mask and a box drawn in `frame`."""
    document = {"images": [], "annotations": []}
    for name in "images", "masks":
        (directory / name).mkdir()
    for orientation in ORIENTATIONS:
        name = f"{orientation}.{image_format.lower()}"
        photo = encode(textured(*size), image_format, exif=exif(orientation))
        (directory / "images" / name).write_bytes(photo)
        mask = display_mask(size, orientation if frame == "displayed" else 1)
        options = {"exif": exif(orientation)} if mask_has_exif else {}
        Image.fromarray(mask.byte().numpy()).save(directory / f"masks/{orientation}.png", **options)
        stated_size = {"height": mask.shape[0], "width": mask.shape[1]} if states_size else {}
        document["images"].append({"id": orientation, "file_name": name, **stated_size})
        left, top, right, bottom = find_box(mask)
        box = [left, top, right - left, bottom - top]
        if has_boxes or orientation == 1:
            document["annotations"].append({"image_id": orientation, "category_id": 1, "bbox": box})
    (directory / "boxes.json").write_text(json.dumps(document))


def open_datasets(directory, **options):
    return (
        datasets.Segmentation(directory / "images", directory / "masks", **options),
        datasets.Coco(directory / "images", directory / "boxes.json", **options),
    )


def load_targets(dataset, device, transforms=(), **options):
    [(_, targets)] = wf.Loader(dataset, transforms, batch_size=8, device=device, **options)
    return targets


def list_skipped_orientations(dataset, device):
    loader = wf.Loader(dataset, batch_size=8, device=device, on_error="skip")
    list(loader)
    assert all("annotation_frame=" in cause and "exif=False" in cause for _, _, cause in loader.skipped)
    return sorted(index + 1 for index, _, _ in loader.skipped)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("frame", ["stored", "displayed"])
@pytest.mark.parametrize("size", [(9, 14), (11, 11)])
def test_annotations_in_a_stated_frame_follow_the_photo(tmp_path, device, size, frame, image_format):
    write_dataset(tmp_path, size, image_format, frame)
    transforms = [ops.Pad((1, 0, 0, 2))]
    masks, objects = (
        load_targets(dataset, device, transforms)
        for dataset in open_datasets(tmp_path, annotation_frame=frame)
    )
    for orientation, mask, target in zip(ORIENTATIONS, masks, objects, strict=True):
        expected = torch.nn.functional.pad(display_mask(size, orientation), (1, 0, 0, 2), value=255)
        reference.assert_equal(mask, expected)
        assert target["boxes"].tolist() == [find_box(expected == 1)]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("size", "frame", "expected"),
    [
        ((9, 14), "displayed", range(2, 5)),
        ((9, 14), "stored", range(2, 9)),
        ((11, 11), "stored", range(2, 9)),
    ],
)
def test_an_ambiguous_annotation_makes_a_bad_sample(tmp_path, device, size, frame, expected, image_format):
    write_dataset(tmp_path, size, image_format, frame)
    for dataset in open_datasets(tmp_path):
        assert list_skipped_orientations(dataset, device) == list(expected)
        with pytest.raises(wf.ImageError, match="EXIF orientation"):
            load_targets(dataset, device)


def test_helper_processes_report_orientations(tmp_path, kernels, monkeypatch):
    monkeypatch.setattr(helpers, "FILES_WITHOUT", 0)
    write_dataset(tmp_path, (9, 14), "PNG", "displayed")
    assert list_skipped_orientations(open_datasets(tmp_path)[0], kernels) == [2, 3, 4]


@pytest.mark.parametrize(("has_boxes", "expected"), [(True, range(2, 9)), (False, ())])
def test_without_a_stated_size_all_rotated_photos_with_boxes_are_ambiguous(tmp_path, has_boxes, expected):
    write_dataset(tmp_path, (9, 14), "JPEG", "stored", states_size=False, has_boxes=has_boxes)
    assert list_skipped_orientations(open_datasets(tmp_path)[1], "cpu") == list(expected)


@pytest.mark.parametrize("frame", [None, "stored", "displayed"])
def test_a_mask_follows_its_own_orientation(tmp_path, device, frame):
    write_dataset(tmp_path, (9, 14), "JPEG", "stored", mask_has_exif=True)
    masks = load_targets(open_datasets(tmp_path, annotation_frame=frame)[0], device)
    for orientation, mask in zip(ORIENTATIONS, masks, strict=True):
        reference.assert_equal(mask, display_mask((9, 14), orientation))


def test_without_exif_annotations_refer_to_the_stored_pixels(tmp_path, device):
    write_dataset(tmp_path, (9, 14), "JPEG", "stored")
    masks = load_targets(open_datasets(tmp_path)[0], device, exif=False)
    reference.assert_equal(masks, display_mask((9, 14), 1).expand(8, -1, -1))
    for dataset in open_datasets(tmp_path, annotation_frame="displayed"):
        with pytest.raises(ValueError, match="Pass exif=True"):
            load_targets(dataset, device, exif=False, on_error="skip")
