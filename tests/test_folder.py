"""ImageFolder's listing."""

import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import torchvision
from images import encode, textured

from warpfeed import datasets
from warpfeed.datasets import native


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listed(dataset):
    return [(os.path.relpath(path, dataset.root), label) for path, label in dataset]


def test_classes_labels_and_order_are_torchvisions(tmp_path):
    names = [
        "10/b.jpg",
        "10/a.JPEG",
        "2/z.png",
        "2/deep/er/x.webp",
        "2/deep-end/x.bmp",
        "2/notes.txt",
        "猫/é.tif",
    ]
    root = make(tmp_path / "train", *names, "Zebra/a b.jpg", "../elsewhere/y.jpg")
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    ours, theirs = datasets.ImageFolder(root), torchvision.datasets.ImageFolder(root)
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert list(ours) == theirs.samples == list(pickle.loads(pickle.dumps(ours)))
    assert ours.targets.tolist() == theirs.targets
    assert ours.name(-1) == theirs.samples[-1][0]


def test_hidden_files_and_link_loops_are_passed_over(tmp_path):
    make(tmp_path, "owl/a.jpg", "owl/._a.jpg", ".ipynb_checkpoints/a.jpg", "owl/.cache/a.jpg", "yak/b.jpg")
    (tmp_path / "owl/loop").symlink_to(tmp_path / "owl")
    (tmp_path / "owl/up").symlink_to(tmp_path)
    assert listed(datasets.ImageFolder(tmp_path)) == [("owl/a.jpg", 0), ("yak/b.jpg", 1)]


def test_images_beside_the_classes(tmp_path):
    make(tmp_path, "owl/a.jpg", "stray.jpg")
    with pytest.warns(UserWarning, match="stray.jpg"):
        assert listed(datasets.ImageFolder(tmp_path)) == [("owl/a.jpg", 0)]
    assert listed(datasets.ImageFolder(tmp_path, labels=False)) == [("stray.jpg", -1), ("owl/a.jpg", -1)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "No such file.*train"),
        (["notes.txt"], "train holds no images"),
        (["owl/a.jpg", "yak/notes.txt"], "train/yak holds no images"),
        (["a.jpg"], "no class folders.*labels=False"),
    ],
)
def test_folders_without_images(tmp_path, names, message):
    with pytest.raises(FileNotFoundError, match=message):
        datasets.ImageFolder(make(tmp_path / "train", *names))


def test_reading_on_many_threads(tmp_path):
    contents = [bytes([number]) * (1000 * number) for number in range(200)]
    for number, data in enumerate(contents):
        (tmp_path / f"{number:03}.jpg").write_bytes(data)
    folder = datasets.ImageFolder(tmp_path, labels=False)
    spans = folder.fetch(np.arange(200), threads=7).spans
    lengths = spans["length"]
    assert lengths.tolist() == list(map(len, contents))

    (tmp_path / "050.jpg").unlink()
    (tmp_path / "199.jpg").write_bytes(b"shorter now")
    (tmp_path / "007.jpg").write_bytes(bytes(9000))
    offsets, buffer = (lengths + 1).cumsum() - lengths, np.zeros(lengths.sum() + 201, np.uint8)
    native.read(spans, buffer, offsets, threads=7)
    contents[7] = contents[50] = contents[199] = b""
    assert [
        buffer[start:][:length].tobytes() for start, length in zip(offsets, lengths, strict=True)
    ] == contents


def test_classes_keep_labels_aligned_when_a_split_lacks_one(tmp_path):
    make(
        tmp_path,
        "train/café/a.jpg",
        "train/owl/a.jpg",
        "train/yak/a.jpg",
        "val/yak/a.jpg",
        "val/owl/notes.txt",
    )
    make(tmp_path, "val/cafe\N{COMBINING ACUTE ACCENT}/a.jpg")
    train = datasets.ImageFolder(tmp_path / "train")
    val = datasets.ImageFolder(tmp_path / "val", classes=train.classes)
    assert (val.classes, val.targets.tolist()) == (train.classes, [0, 2])
    with pytest.raises(ValueError, match="the folder 'owl', which is not among"):
        datasets.ImageFolder(tmp_path / "train", classes=["café", "yak"])


def test_nothing_that_may_be_an_image_is_left_out_in_silence(tmp_path):
    make(tmp_path, "owl/a.JFIF", "owl/b.heic", "__MACOSX/owl/._a.jpg", "owl/@eaDir/a.jpg")
    with pytest.warns(UserWarning, match=r"b\.heic.*extensions="):
        assert listed(datasets.ImageFolder(tmp_path)) == [("owl/a.JFIF", 0)]
    assert listed(datasets.ImageFolder(tmp_path, extensions=["HEIC"])) == [("owl/b.heic", 0)]


def test_a_broken_link_among_the_classes_never_shifts_labels(tmp_path):
    make(tmp_path, "gnu/a.jpg", "yak/a.jpg")
    (tmp_path / "labels.csv").symlink_to("unmounted.csv")
    with pytest.warns(UserWarning, match=r"labels\.csv.*broken link"):
        assert datasets.ImageFolder(tmp_path).classes == ["gnu", "yak"]
    (tmp_path / "owl").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match=r"owl is a broken link to unmounted.*classes="):
        datasets.ImageFolder(tmp_path)
    with pytest.warns(UserWarning, match="broken link"):
        assert datasets.ImageFolder(tmp_path, classes=["gnu", "owl", "yak"]).targets.tolist() == [0, 2]


def test_the_list_holds_no_object_for_each_file(tmp_path):
    make(tmp_path, *(f"{number % 2}/{number}.jpg" for number in range(2000)))
    datasets.ImageFolder(tmp_path)
    blocks = sys.getallocatedblocks()
    folder = datasets.ImageFolder(tmp_path)
    assert sys.getallocatedblocks() - blocks < len(folder) / 10


@pytest.mark.filterwarnings("error")
def test_hidden_directory_with_images_is_a_class_as_in_torchvision(tmp_path):
    make(tmp_path, ".22 LR/a.jpg", "12 gauge/a.jpg", "9mm/a.jpg")
    expected = torchvision.datasets.ImageFolder(tmp_path).samples
    make(tmp_path, ".git/a.jpg", ".settings/a.json", ".gitignore", "9mm/._a.jpg", "9mm/.DS_Store")
    assert list(datasets.ImageFolder(tmp_path)) == expected


@pytest.mark.parametrize(
    ("name", "options", "reported_name"),
    [
        ("owl/.b.jpg", {}, "owl/.b.jpg"),
        ("owl/.old/deep/b.jpg", {}, "owl/.old"),
        (".old/b.jpg", {"classes": ["owl"]}, ".old"),
        (".old/b.jpg", {"labels": False}, ".old"),
        *((f"owl/b.{extension}", {}, f"b.{extension}") for extension in ("psd", "CR2", "3fr", "jpg~", "xyz")),
        ("owl/empty", {}, "owl/empty"),
    ],
)
def test_omitted_file_is_named_in_a_warning(tmp_path, name, options, reported_name):
    make(tmp_path, "owl/a.jpg", name)
    with pytest.warns(UserWarning, match=reported_name):
        assert len(datasets.ImageFolder(tmp_path, **options)) == 1


@pytest.mark.filterwarnings("error")
def test_rare_extensions_and_images_without_extension_are_listed(tmp_path):
    formats = {"a": "JPEG", "b.001": "PNG", "c": "WEBP", "d": "TIFF", "e.tga": "TGA", "f.jp2": "JPEG2000"}
    make(tmp_path, "owl/a.json", "owl/Thumbs.db", "owl/a.jpg:Zone.Identifier")
    (tmp_path / "owl/README").write_text("Photographs of owls\n")
    os.mkfifo(tmp_path / "owl/pipe")
    for name, image_format in formats.items():
        (tmp_path / "owl" / name).write_bytes(encode(textured(8, 8), image_format))
    assert listed(datasets.ImageFolder(tmp_path)) == [(f"owl/{name}", 0) for name in formats]


def test_class_with_only_unsupported_files_names_them(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"yak holds no images.*b\.heic"):
        datasets.ImageFolder(make(tmp_path, "owl/a.jpg", "yak/b.heic"))


def test_link_cycles_add_no_class_and_no_sample(tmp_path):
    root = make(tmp_path / "train", "owl/a.jpg", "../val/owl/b.jpg")
    links = {
        "all": ".",
        "owl/self": "self",
        "owl/x": "y",
        "owl/y": "x",
        "owl/up": "../..",
        "owl/z.jpg": "z.jpg",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    with pytest.warns(UserWarning, match="link") as records:
        dataset = datasets.ImageFolder(root)
    assert (dataset.classes, listed(dataset)) == (["owl"], [("owl/a.jpg", 0), ("owl/z.jpg", 0)])
    messages = " ".join(str(record.message) for record in records)
    assert all(text in messages for text in ("Left out 4 ", "owl/self", "owl/up"))


def test_identity_depends_on_relative_paths_and_labels(tmp_path):
    root = make(tmp_path / "train", "owl/a.jpg", "owl/b.jpg", "owlet/c.jpg")
    identity = datasets.ImageFolder(root).compute_identity()
    copy = shutil.copytree(root, tmp_path / "other/copy")
    assert datasets.ImageFolder(copy).compute_identity() == identity
    assert datasets.ImageFolder(copy, classes=["owlet", "owl"]).compute_identity() != identity
    (copy / "owl/b.jpg").rename(copy / "owl/d.jpg")
    assert datasets.ImageFolder(copy).compute_identity() != identity
