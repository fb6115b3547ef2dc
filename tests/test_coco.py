"""COCO files as well-known datasets and annotation tools write them."""

import json
import shutil

import pytest
from images import jpeg, textured
from torch.utils.data import ConcatDataset, Subset

import warpfeed as wf
from warpfeed import datasets, ops

IMAGE_COUNT = 4
EXPECTED = [(f"images/{n}.jpg", [[n, 2, n + 10, 14]], [1 + n % 2]) for n in range(IMAGE_COUNT)]


def create_document():
    return {
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 20, "width": 30} for n in range(IMAGE_COUNT)],
        "annotations": [
            {"image_id": n, "category_id": 1 + n % 2, "bbox": [n, 2, 10, 12]} for n in range(IMAGE_COUNT)
        ],
        "categories": [{"id": 1, "name": "owl"}, {"id": 2, "name": "yak"}],
    }


@pytest.fixture
def open_coco(tmp_path):
    (tmp_path / "images").mkdir()
    for n in range(IMAGE_COUNT):
        (tmp_path / f"images/{n}.jpg").write_bytes(jpeg(textured(20, 30, n), progressive=n == 2))

    def open_coco(document, root="images"):
        data = document if isinstance(document, bytes) else json.dumps(document).encode()
        (tmp_path / "objects.json").write_bytes(data)
        return datasets.Coco(tmp_path / root, tmp_path / "objects.json")

    return open_coco


def list_samples(dataset, root):
    return [
        (path.removeprefix(f"{root}/"), target.boxes.tolist(), target.labels.tolist())
        for path, target in dataset
    ]


@pytest.mark.parametrize("root", ["images", "."])
@pytest.mark.parametrize(
    "templates",
    [
        {"coco_url": "http://images.cocodataset.org/images/{}.jpg"},  # LVIS
        {"file_name": "COCO_val2014_{}.jpg", "coco_url": "http://host/images/{}.jpg"},  # LVIS 0.5
        {"file_name": "objects365/v1/images/{}.jpg"},
        {"file_name": "..\\..\\label-studio\\images\\{}.jpg"},
        {"file_name": "/data/upload/images/{}.jpg", "coco_url": ""},
        {"fileName": "https://host/images/{}.jpg?token=secret"},
    ],
)
def test_image_names_resolve_under_the_root(open_coco, tmp_path, templates, root):
    document = create_document()
    for image in document["images"]:
        del image["file_name"]
        image.update({key: template.format(image["id"]) for key, template in templates.items()})
    assert list_samples(open_coco(document, root), tmp_path) == EXPECTED


def test_image_of_another_directory_is_never_substituted(open_coco, tmp_path):
    document = create_document()
    document["images"][1]["file_name"] = "missing/0.jpg"
    assert open_coco(document).name(1).endswith("images/missing/0.jpg")
    for image in document["images"]:
        image["file_name"] = f"video{image['id']}/0.jpg"
    assert open_coco(document).name(1).endswith("images/video1/0.jpg")
    shutil.copytree(tmp_path / "images", tmp_path / "val")
    for image in document["images"]:
        image["file_name"] = f"val/{image['id']}.jpg"
    with pytest.raises(ValueError, match=r"lists 'val/0\.jpg', which is under"):
        open_coco(document)


def capitalize_keys(document):
    document["annotations"].append({"image_id": 0, "category_id": 1, "bbox": [0, 0, 5, 5], "is_crowd": True})
    for section in list(document):
        entries = document.pop(section)
        document[section.title()] = [{k.title().replace("_", ""): v for k, v in e.items()} for e in entries]


def add_tool_metadata(document):
    """Roboflow's parent category, CVAT's attributes, Label Studio's null size and Open Images' crowd flag."""
    document["info"] = {"bbox_format": "xywh"}
    document["categories"].insert(0, {"id": 0, "name": "owl", "supercategory": "none"})
    document["images"][0].update(width=None, height=None, ID="x", coco_url="")
    for annotation, iscrowd in zip(document["annotations"], [False, "false", "0", -1], strict=True):
        annotation.update(iscrowd=iscrowd, attributes={"occluded": False}, fbox=[0, 0, 99, 99])


def convert_to_panoptic(document):
    document["annotations"] = [
        {"image_id": a.pop("image_id"), "segments_info": [a]} for a in document["annotations"]
    ]


def convert_to_corners(document):
    for annotation, (_, [box], _) in zip(document["annotations"], EXPECTED, strict=True):
        annotation.update(bbox=box, bbox_mode=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "convert", [capitalize_keys, add_tool_metadata, convert_to_panoptic, convert_to_corners]
)
def test_dialect_gives_the_same_samples(open_coco, tmp_path, convert):
    convert(document := create_document())
    assert list_samples(open_coco(document), tmp_path) == EXPECTED


def test_text_ids(open_coco):
    document, ids = create_document(), ["1234", "273271,c9db", "a0", "ff"]
    document["categories"] = [{"id": "/m/2", "name": "yak"}, {"id": "/m/1", "name": "owl"}]
    for image, annotation, image_id in zip(document["images"], document["annotations"], ids, strict=True):
        image["id"] = image_id
        annotation.update(image_id=image_id, category_id=f"/m/{annotation['category_id']}")
    dataset = open_coco(document)
    assert dataset.ids == ids
    assert [dataset.categories[target.labels[0]] for _, target in dataset] == ["owl", "yak"] * 2


def test_image_info_file_has_no_objects(open_coco):
    images = [image | {"neg_category_ids": [1]} for image in create_document()["images"]]
    dataset = open_coco({"images": images, "annotations": None})
    assert [len(target.boxes) for _, target in dataset] == [0] * IMAGE_COUNT


def test_unread_boxes_are_named(open_coco):
    document = create_document()
    with pytest.warns(UserWarning, match="objects under 'extra'"):
        open_coco(document | {"extra": document["annotations"]})
    with pytest.raises(ValueError, match="both 'annotations' and 'Annotations'"):
        open_coco(document | {"Annotations": document["annotations"]})
    with pytest.raises(ValueError, match="objects under 'anotations'"):
        open_coco(document | {"annotations": [], "anotations": document["annotations"]})
    document["images"][1]["objects"] = document.pop("annotations")
    with pytest.raises(ValueError, match=r"objects under images\[1\]\['objects'\]"):
        open_coco(document)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"PK\x03\x04\x14\x00", "is a zip archive"),
        (b'{"ID": "a"}\n{"ID": "b"}\n', "JSON Lines"),
        (b'[{"image_id": 1, "score": 0.5}]', "detection results"),
        (b'{"error": "expired"}', r"Its keys are \['error'\]"),
        (b"// note\n{}", "at '// note"),
        (b'{"images": [{"id": 1, "file_name": "a"}], "annotations": [{"caption": ""}]}', "reads only boxes"),
    ],
)
def test_other_file_is_identified(open_coco, data, message):
    with pytest.raises(ValueError, match=rf"objects\.json.*{message}"):
        open_coco(data)


@pytest.mark.parametrize(
    ("section", "fields", "cause"),
    [
        *(
            ("annotations", {"bbox": box}, "its bbox is")
            for box in ([1, 2, -3, 4], [1, 2, None, 4], [1, 2, float("inf"), 4], [1, 2, 3, 4, 5], [], None)
        ),
        ("annotations", {"category_id": 99}, "no category has its category_id 99"),
        ("annotations", {"category_id": None}, "its category_id is None"),
        ("annotations", {"iscrowd": "maybe"}, "its iscrowd is"),
        ("annotations", {"bbox_mode": 4}, "its bbox_mode is"),
        ("images", {"height": "tall"}, "its height is"),
    ],
)
def test_invalid_entry_affects_only_its_sample(open_coco, section, fields, cause):
    document = create_document()
    document[section][1].update(fields)
    dataset = open_coco(document)
    with pytest.raises(OSError, match=rf"objects\.json, {section}\[1\]: {cause}"):
        dataset[1]
    assert [len(dataset[index][1].boxes) for index in (0, 2, 3)] == [1, 1, 1]


def test_loader_and_check_report_invalid_box_as_bad_sample(open_coco, device):
    document = create_document()
    for index in 1, 2:
        document["annotations"].append({"image_id": index, "category_id": 1, "bbox": [1, 2, -3, 4]})
    dataset = open_coco(document)
    options = {"batch_size": IMAGE_COUNT, "seed": 0, "device": device, "return_index": True}
    with pytest.raises(wf.ImageError, match=r"[12]\.jpg: .*annotations\[[45]\]: its bbox is"):
        list(wf.Loader(dataset, **options))
    for source, shuffle in (dataset, False), (ConcatDataset([Subset(dataset, range(IMAGE_COUNT))]), True):
        loader = wf.Loader(source, [ops.Resize((20, 30))], on_error="skip", shuffle=shuffle, **options)
        for _ in range(2):
            [(_, targets, indices)] = loader
            assert set(indices.tolist()) == {0, 3}
            assert [target["boxes"].tolist() for target in targets] == [
                EXPECTED[index][1] for index in indices
            ]
        assert {index for index, _, _ in loader.skipped} == {1, 2}
    assert [index for index, _, _ in wf.check(dataset, device=device, progress=False).bad] == [1, 2]


def test_identity_depends_on_the_objects_but_not_on_the_root(open_coco, tmp_path):
    identity = open_coco(document := create_document()).compute_identity()
    shutil.copytree(tmp_path / "images", tmp_path / "other/copy")
    assert open_coco(document, "other/copy").compute_identity() == identity
    document["annotations"][0]["category_id"] = 2
    assert open_coco(document).compute_identity() != identity


@pytest.mark.parametrize("box_entry", [{}, {"bbox": []}, {"bbox": None}])
def test_polygons_supply_a_missing_box(open_coco, tmp_path, box_entry):
    document = create_document()
    for annotation in document["annotations"]:
        left, top, width, height = annotation.pop("bbox")
        polygons = [[left, 5, left + 1, top, left + 2, 6], [left + width, 5, left + 3, top + height, 9, 9]]
        annotation.update(box_entry, segmentation=polygons)
    assert list_samples(open_coco(document), tmp_path) == EXPECTED


def test_a_crowd_needs_no_image(open_coco, tmp_path):
    document = create_document()
    document["annotations"].append({"image_id": 99, "iscrowd": 1})
    assert list_samples(open_coco(document), tmp_path) == EXPECTED


def test_an_invalid_url_matters_only_without_a_valid_file_name(open_coco, tmp_path):
    document = create_document()
    document["images"][0]["coco_url"] = "http://[host/0.jpg"
    assert list_samples(open_coco(document), tmp_path) == EXPECTED
    document["images"][0]["file_name"] = "x/" * 20_000 + "0.jpg"
    with pytest.raises(ValueError, match=r"images\[0\]: .* up to 4,096 characters"):
        open_coco(document)
