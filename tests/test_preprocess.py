"""What a job writes, and reading it back."""

import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from images import encode, textured
from samples import (
    CROP,
    checked_labels,
    members,
    pairs,
    picture,
    read_tars,
    snapshot,
    write_folder,
    write_parquet,
    write_tar,
)
from torch.utils.data import ConcatDataset, Subset

import warpfeed as wf
from warpfeed import bundle, datasets, ops
from warpfeed.datasets import shards
from warpfeed.offline import sweep, tars

FIXTURES = Path(__file__).parent / "fixtures"
NORMALIZE = ops.Normalize(ops.IMAGENET_MEAN, ops.IMAGENET_STD)
EDGES = ops.Conv2d(np.random.default_rng(0).normal(size=(5, 3, 3, 3)))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(sweep, "DIGESTED_BATCH", (1 << 20, 5))
    monkeypatch.setattr(sweep, "UNSIZED_BATCH", (1 << 20, 4))
    monkeypatch.setattr(sweep, "SIZED_IMAGES", 3)
    monkeypatch.setattr(tars, "_BUFFER_BYTES", 4000)


def test_copies_keep_bytes_labels_classes_and_origins(device, tmp_path, out, monkeypatch):
    webdataset = pytest.importorskip("webdataset")
    paths = write_folder(tmp_path / "in", range(23))
    result = wf.preprocess(datasets.ImageFolder(tmp_path / "in"), [], out, shard_size=7, device=device)
    assert result == (23, 4, 4, sum(path.stat().st_size for path in out.glob("*.tar")), [])
    assert not any(str(tmp_path).encode() in data for data in snapshot(out).values())
    origins = [f"{path.parent.name}/{path.name}" for path in paths]
    expected = [(path.read_bytes(), int(path.parent.name == "odd")) for path in paths]

    theirs = list(webdataset.WebDataset(sorted(map(str, out.glob("*.tar"))), shardshuffle=False))
    assert [(sample.get("jpg") or sample["png"], int(sample["cls"])) for sample in theirs] == expected
    assert [json.loads(sample["json"])["origin"] for sample in theirs] == origins
    assert all(
        ("png" in sample) == data.startswith(b"\x89PNG")
        for sample, (data, _) in zip(theirs, expected, strict=True)
    )
    assert list(datasets.Shards(out / "*.tar")) == expected
    assert datasets.Shards(out, target="json")[3][1] == {"origin": origins[3]}

    monkeypatch.setattr(shards._Tar, "scan", lambda *_: pytest.fail("a tar was read through"))
    ours = datasets.Shards(out)
    assert (list(ours), ours.classes) == (expected, ["even", "odd"])
    assert ours.name(8) == f"{out}/images-000001.tar#{origins[8]}"
    assert set(datasets.Shards(out, target=None).targets) == {-1}


def test_tars_are_those_of_pythons_tarfile(tmp_path, out):
    wf.preprocess(pairs(range(9)), [], out, device="cpu")
    ours = (out / "images-000000.tar").read_bytes()
    assert write_tar(tmp_path / "theirs.tar", read_tars(out)).read_bytes().startswith(ours)


@pytest.mark.parametrize("format", ["copy", "png", "npy"])
@pytest.mark.parametrize("kind", ["tar", "gzip", "parquet", "wrapped", "output"])
def test_every_source(device, tmp_path, out, kind, format):
    numbers = list(range(13))
    if kind == "parquet":
        source = datasets.Parquet(write_parquet(tmp_path / "a.parquet", map(picture, numbers), numbers))
    elif kind == "output":
        wf.preprocess(pairs(numbers), [], tmp_path / "first", device="cpu")
        source = datasets.Shards(tmp_path / "first")
    else:
        source = datasets.Shards(
            write_tar(tmp_path / "a.tar", members(numbers), "w:gz" * (kind == "gzip") or "w")
        )
    if kind == "wrapped":
        source = ConcatDataset([pairs(range(4)), Subset(source, range(4, 13))])
    recipe = CROP if format == "npy" else []
    for written in 3, 0:
        assert (
            wf.preprocess(source, recipe, out, format=format, shard_size=6, device=device).written == written
        )
    assert checked_labels(datasets.Shards(out), device) == numbers


def test_files_too_large_for_the_kernels_are_copied(device, tmp_path, out, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_FILE_BYTES", len(picture(4)) - 1)
    paths = write_folder(tmp_path / "in", range(9))
    wf.preprocess(ConcatDataset([datasets.ImageFolder(tmp_path / "in"), pairs([4])]), [], out, device=device)
    assert [data for data, _ in datasets.Shards(out)] == [*map(Path.read_bytes, paths), picture(4)]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@given(st.lists(JSON, min_size=1, max_size=5))
def test_targets_of_any_kind_go_along(tmp_path_factory, targets):
    out = tmp_path_factory.mktemp("out")
    wf.preprocess([(picture(0), target) for target in targets], [], out, shard_size=2, device="cpu")
    assert [target for _, target in datasets.Shards(out)] == targets


@pytest.mark.parametrize(
    ("targets", "member", "data"),
    [
        (["an owl", "ein Bär"], "txt", "ein Bär".encode()),
        ([0.5, 1.25], "target.json", b"1.25"),
        (torch.eye(2), "target.json", b"[0.0, 1.0]"),
    ],
    ids=["text", "float", "vector"],
)
def test_a_loader_gives_the_sources_targets(device, out, targets, member, data):
    source = [(picture(0), target) for target in targets]
    wf.preprocess(source, [], out, device=device)
    [(_, expected)], [(_, found)] = (
        wf.Loader(own, batch_size=2, device="cpu") for own in (source, datasets.Shards(out))
    )
    assert repr(found) == repr(expected)
    assert read_tars(out)[4] == (f"000000001.{member}", data)


@pytest.mark.parametrize(
    "name", ["é 猫.v2.jpg", 'a"b\n\x1b[2J.jpg', "\udcff.jpg", "n" * 240 + ".jpg"], ids=ascii
)
def test_odd_names_stay_text(tmp_path, out, name):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(picture(0))
    wf.preprocess(datasets.ImageFolder(tmp_path / "in", labels=False), [], out, device="cpu")
    assert json.loads(dict(read_tars(out))["000000000.json"]) == {"origin": name}
    assert datasets.Shards(out).name(0).endswith(f".tar#{name}")


@pytest.mark.parametrize(
    ("recipe", "dtype", "stored"),
    [
        (CROP, None, torch.uint8),
        (CROP, torch.float32, torch.float32),
        ([*CROP, NORMALIZE], torch.float16, torch.float16),
        ([*CROP, EDGES], None, torch.float32),
    ],
    ids=str,
)
def test_arrays_are_mapped_by_numpy_and_loaded_unscaled(device, out, recipe, dtype, stored):
    source = pairs(range(11))
    wf.preprocess(source, recipe, out, format="npy", dtype=dtype, shard_size=4, device=device)
    [(expected, _)] = wf.Loader(source, recipe, batch_size=11, dtype=stored, device=device)
    arrays = [np.load(path, mmap_mode="r") for path in sorted(out.glob("*.npy"))]
    written = torch.from_numpy(np.concatenate(arrays))
    torch.testing.assert_close(written, expected.cpu())
    assert np.load(out / "images-000001.index.npz")["targets"].tolist() == [4, 5, 6, 7]

    dataset = datasets.Shards(out)
    [(images, targets)] = wf.Loader(dataset, batch_size=11, dtype=stored, device=device)
    assert torch.equal(images.cpu(), written)
    assert targets.tolist() == list(range(11))
    np.testing.assert_array_equal(dataset[5][0], written[5].permute(1, 2, 0))


def test_a_functions_features_are_stored_but_are_no_images(device, out):
    recipe = [*CROP, ops.Lambda(lambda images: images.double().mean(dim=(2, 3)))]
    wf.preprocess(pairs(range(4)), recipe, out, format="npy", device=device)
    expected = [
        reference.transform(reference.decode(picture(n)), CROP).double().mean((1, 2)) / 255 for n in range(4)
    ]
    np.testing.assert_allclose(np.load(out / "images-000000.npy"), expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"shape \(3,\), not images"):
        datasets.Shards(out)


@pytest.mark.parametrize("format", ["copy", "jpeg", "png", "npy"])
def test_bad_files_stop_the_job_or_are_reported(device, tmp_path, out, format):
    paths = write_folder(tmp_path / "in", range(14))
    bad = {0: b"", 4: b"text", 5: picture(0)[:700], 6: b"", 7: b"", 13: b""}  # with all of a shard
    for index, data in bad.items():
        paths[index].write_bytes(data)
    arguments = datasets.ImageFolder(tmp_path / "in"), [] if format == "copy" else CROP, out
    options = {"format": format, "shard_size": 4, "device": device}
    with pytest.raises(wf.ImageError, match=r"even/000\.jpg: the file is empty"):
        wf.preprocess(*arguments, **options)

    result = wf.preprocess(*arguments, on_error="skip", **options)
    assert [(index, name) for index, name, _ in result.skipped] == [(i, str(paths[i])) for i in bad]
    report = [json.loads(line) for line in (out / "skipped.jsonl").read_text().splitlines()]
    assert report[0] == {"index": 0, "origin": "even/000.jpg", "cause": "the file is empty"}
    assert [row["index"] for row in report] == list(bad)
    kept, good = datasets.Shards(out), [path for i, path in enumerate(paths) if i not in bad]
    assert [kept.name(i)[-7:] for i in range(len(kept))] == [path.name for path in good]
    [(_, labels)] = wf.Loader(kept, batch_size=14, device=device)
    assert labels.tolist() == [int(path.stem) % 2 for path in good]


@pytest.mark.parametrize("format", ["copy", "jpeg", "png", "npy"])
def test_both_devices_write_the_same_bytes(kernels, tmp_path, format):
    recipe = [] if format == "copy" else [ops.RandomResizedCrop(9), ops.RandomHorizontalFlip()]
    for device in "cpu", kernels:
        wf.preprocess(pairs(range(19)), recipe, tmp_path / device, format=format, shard_size=8, device=device)
    assert snapshot(tmp_path / "cpu") == snapshot(tmp_path / kernels)


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ([NORMALIZE], {"format": "jpeg"}, "floats, which the format jpeg cannot hold. Choose npy"),
        ([EDGES], {"format": "png"}, "floats"),
        ([], {"format": "png", "dtype": torch.float16}, "floats"),
        ([ops.Lambda(torch.Tensor.float)], {"dtype": torch.uint8}, "a Lambda before it gave torch.float32"),
        ([ops.Lambda(torch.square)], {}, "format jpeg, a Lambda requires dtype"),
        ([ops.RandomApply([ops.Lambda(torch.square)])], {"format": "png"}, "requires dtype"),
        ([ops.Lambda(torch.exp)], {"dtype": torch.float32}, "item 0 becomes 3 channels from 1.* Clamp"),
        ([], {"format": "copy", "background": "black"}, "keeps the files as they are"),
        ([NORMALIZE], {"format": "npy", "dtype": torch.uint8}, "Choose a float dtype"),
        (CROP, {"format": "npy", "dtype": torch.bfloat16}, "dtype must be one of"),
        ([], {"format": "npy"}, r"item 1 becomes uint8 \(3, 15, 19\).* add a crop"),
        (CROP, {"format": "copy"}, "keeps the files as they are"),
        ([], {"format": "gif"}, "one of copy, jpeg, png, npy"),
        ([], {"format": "png", "quality": 9}, "for the format jpeg"),
        ([], {"quality": 0}, "from 1 to 100"),
        ([], {"shard_size": 0}, "at least 1"),
        ([*CROP, ops.CutMix(num_classes=3)], {}, "mixes"),
        ([ops.Views([CROP, CROP])], {}, "a job for each view"),
    ],
)
def test_refused_settings(out, recipe, options, message):
    with pytest.raises(ValueError, match=message):
        wf.preprocess(pairs(range(3)), recipe, out, device="cpu", **options)
    assert not list(out.glob("images-*"))


def test_refused_sources(tmp_path, out):
    write_folder(tmp_path / "in", range(2))
    folder = datasets.ImageFolder(tmp_path / "in")
    (tmp_path / "a.json").write_text('{"images": [{"id": 1, "file_name": "odd/001.jpg"}], "annotations": []}')
    for dataset, place, message in [
        ([], out, "no samples"),
        ([(textured(9, 9), 0)], out, "item 0 is pixels, with no file to copy"),
        ([(encode(textured(9, 9)), object())], out, "must be numbers, text or JSON"),
        (datasets.Coco(tmp_path / "in", tmp_path / "a.json"), out, "no masks or boxes"),
        (folder, tmp_path / "in/out", "inside the source"),
        (folder, "s3://bucket/out", "not a URL"),
        ("in", out, "not a dataset"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            wf.preprocess(dataset, [], place, device="cpu")


def test_outputs_join_and_open_from_a_remote_store(tmp_path, cache_folder):
    for name, numbers in ("a", range(5)), ("b", range(5, 9)):
        wf.preprocess(pairs(numbers), CROP, tmp_path / name, format="npy", shard_size=3, device="cpu")
    fsspec.filesystem("memory").put(str(tmp_path / "b"), f"/{tmp_path.name}", recursive=True)
    dataset = datasets.Shards([tmp_path / "a", f"memory://{tmp_path.name}"])
    assert not list(cache_folder.glob("*.shard"))
    assert checked_labels(dataset) == list(range(9))
    with pytest.raises(ValueError, match="same shape and dtype"):
        datasets.Shards([tmp_path / "a", write_tar(tmp_path / "c.tar", members([1]))])
    with pytest.raises(ValueError, match=r"use datasets\.Shards"):
        datasets.Arrays(tmp_path / "a")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("images-000001.tar", None, r"images-000001\.tar"),
        ("images-000001.index.npz", None, r"images-000001\.index"),
        ("images-000001.tar", lambda data: data[:-512], "but was written with"),
        ("images-000001.index.npz", lambda data: data[:-9], r"index\.npz is damaged"),
        ("warpfeed.json", lambda data: data[:-9], r"warpfeed\.json is damaged"),
        ("warpfeed.json", lambda data: data.replace(b'n": 1', b'n": 2'), "version 2. Upgrade warpfeed"),
    ],
)
def test_a_damaged_output_does_not_open(out, name, change, message):
    wf.preprocess(pairs(range(5)), [], out, shard_size=2, device="cpu")
    (out / name).write_bytes(change((out / name).read_bytes())) if change else (out / name).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        datasets.Shards(out)


def test_version_1_opens(device, tmp_path):
    """Made from 4 x 6 images of the level 40 * index, of which index 1 was an empty file."""
    shutil.copytree(FIXTURES / "version-1", tmp_path / "old")
    levels = torch.tensor([0, 80, 120.0]).reshape(3, 1, 1, 1).expand(3, 3, 4, 6) / 255
    for name, expected, targets, classes in [
        ("tars", levels, [0, 1, 1], ["owl", "wren"]),
        ("arrays", ((levels - 0.5) / 0.25).half().float(), ["a", {"b": 2}, None], []),
    ]:
        dataset = datasets.Shards(tmp_path / "old" / name)
        [(images, _)] = wf.Loader(dataset, batch_size=3, device=device)
        torch.testing.assert_close(images.cpu(), expected)
        assert (list(dataset.targets), dataset.classes) == (targets, classes)
        assert dataset.name(2).endswith("#wren/3.png")


def test_version_1_with_mcu_files_opens(device):
    directory = FIXTURES / "version-1/marked"
    expected = [data for name, data in read_tars(directory) if name.endswith(".jpg")]
    loader = wf.Loader(datasets.Shards(directory), device=device, dtype=torch.uint8)
    assert expected
    for ([image], _), file in zip(loader, expected, strict=True):
        reference.assert_equal(image, reference.decode(file), "an image of the fixture")


def test_a_job_resumes_beside_mcu_files(tmp_path):
    def run_job():
        return wf.preprocess(pairs(range(6)), [], tmp_path, shard_size=3, device="cpu")

    run_job()
    (tmp_path / "images-000000.index.mcus").write_bytes(bytes(32))
    expected = snapshot(tmp_path)
    (tmp_path / "images-000001.tar").unlink()
    assert (run_job().written, snapshot(tmp_path)) == (1, expected)
