"""How Segmentation finds each image's mask, and validates its arguments."""

import os
import shutil

import pytest
from images import encode, textured

from warpfeed import datasets


def create_dataset(root, image_names, mask_names, **options):
    for directory, names in ("images", image_names), ("masks", mask_names):
        for name in names.split():
            (root / directory / name).parent.mkdir(parents=True, exist_ok=True)
            (root / directory / name).write_bytes(encode(textured(4, 4), "PNG"))
    return datasets.Segmentation(root / "images", root / "masks", **options)


def replace_extension(name):
    return name.replace(".jpg", ".png")


@pytest.mark.parametrize(
    ("image_names", "mask_names", "pair", "expected"),
    [
        ("train_images/1.jpg", "train_masks/1.png", None, "train_masks/1.png"),
        ("1 2.tga", "1.png 2", None, "1.png 2"),
        ("a/1.jpg", "a/1.png a/1.bmp b/1.png", replace_extension, "a/1.png"),
        ("1.jpg 2.jpg", "shared.png", lambda name: "./shared.png", "shared.png shared.png"),
        ("1.jpg", "1.png 1.mask", lambda name: "1.mask", "1.mask"),
        ("1.jpg", "caf\u00e9.png cafe\u0301.png", lambda name: "cafe\u0301.png", "cafe\u0301.png"),
        ("1.jpg", "cafe\u0301.png", lambda name: "caf\u00e9.png", "cafe\u0301.png"),
    ],
)
def test_mask_is_found(tmp_path, image_names, mask_names, pair, expected):
    dataset = create_dataset(tmp_path, image_names, mask_names, pair=pair)
    assert [os.path.relpath(mask.path, tmp_path / "masks") for _, mask in dataset] == expected.split()


@pytest.mark.parametrize(
    ("image_names", "mask_names", "pair", "message"),
    [
        ("a/1.jpg b/1.jpg", "b/1.png", replace_extension, "a/1.jpg has no mask a/1.png"),
        ("a/1.jpg", "1.png", replace_extension, "a/1.jpg has no mask a/1.png"),
        ("1.jpg", "b/1.png", replace_extension, "1.jpg has no mask 1.png"),
        ("1.jpg", "1.bmp", replace_extension, "1.jpg has no mask 1.png"),
        ("a/1.jpg b/2.jpg", "b/1.png b/2.png", None, "a/1.jpg has no mask a/1"),
        ("1.jpg 1.png", "1.png", lambda name: name, "mask of 1.jpg or of 1.png"),
        ("1.jpg 1.png", "1.png", None, "mask of 1.jpg or of 1.png"),
        ("1.jpg", "a/1.png b/1.png", None, "could be a/1.png or b/1.png"),
    ],
)
def test_missing_or_ambiguous_mask_is_not_substituted(tmp_path, image_names, mask_names, pair, message):
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        create_dataset(tmp_path, image_names, mask_names, pair=pair)


def test_omitted_pair_is_named_in_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"2\.heic"):
        assert len(create_dataset(tmp_path, "1.jpg 2.heic", "1.png 2.heic")) == 1


def test_options_are_validated_and_passed_to_the_mask(tmp_path):
    [(_, mask)] = create_dataset(tmp_path, "1.jpg", "1.png", ignore_index=-100, annotation_frame="stored")
    assert (mask.ignore_index, mask.frame) == (-100, "stored")
    for name, value in ("ignore_index", 1.5), ("ignore_index", 2**24 + 1), ("annotation_frame", "raw"):
        with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
            create_dataset(tmp_path, "1.jpg", "1.png", **{name: value})


def test_identity_depends_on_the_masks_but_not_on_the_root(tmp_path):
    identity = create_dataset(tmp_path / "a", "1.jpg 2.jpg", "1.png 2.png").compute_identity()
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b/c")
    assert create_dataset(copy, "", "").compute_identity() == identity
    assert create_dataset(copy, "", "", pair=lambda name: "1.png").compute_identity() != identity
