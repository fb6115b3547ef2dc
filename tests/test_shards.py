"""Tars as anyone writes them."""

import os
import pickle
import subprocess
import tarfile

import pytest
from samples import checked_labels, members, picture, write_tar

import warpfeed as wf
from warpfeed import datasets


@pytest.fixture
def tars(tmp_path):
    return [
        write_tar(tmp_path / f"data/part-{n:03}.tar", members(numbers))
        for n, numbers in enumerate([range(7), range(7, 8), range(8, 20)])
    ]


def test_samples_are_those_that_webdataset_reads(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for n in range(6):
            writer.write(
                {"__key__": f"猫/{n}", "jpg": picture(n), "cls": n, "txt": f"é {n}\n", "json": {"n": [n]}}
            )
    theirs = list(
        webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False).decode(only=["cls", "txt", "json"])
    )
    for target in "cls", "txt", "json":
        ours = datasets.Shards(tmp_path / "a.tar", target=target)
        assert list(ours) == [(sample["jpg"], sample[target]) for sample in theirs]
    [(_, targets)] = wf.Loader(ours, batch_size=6, device="cpu")
    assert targets == ours.targets == [{"n": [n]} for n in range(6)]
    assert ours.name(-1) == f"{tmp_path}/a.tar#猫/5.jpg"
    assert datasets.Shards(tmp_path / "a.tar", target=None)[0][1] == -1


def test_ways_to_name_the_files(tars):
    folder = tars[0].parent
    (folder / "._part-000.tar").write_bytes(b"resource fork")
    for files in (
        folder,
        tars,
        f"{folder}/*.tar",
        f"{folder}/part-{{000..002}}.tar",
        f"{folder}/part-00{{0,1,2}}.tar",
    ):
        assert datasets.Shards(files).targets.tolist() == list(range(20))
    with pytest.raises(FileNotFoundError, match=r"part-003\.tar"):
        datasets.Shards(f"{folder}/part-{{000..003}}.tar")
    with pytest.raises(FileNotFoundError, match="has no files that end in"):
        datasets.Shards(f"{folder}/val*")
    odd = folder.rename(folder.with_name("data [1] {a,b}"))
    assert len(datasets.Shards(odd)) == 20


def test_links_to_shards_and_to_folders_are_followed(tars, tmp_path):
    snapshot = tmp_path / ".cache/snapshot"
    snapshot.mkdir(parents=True)
    (snapshot / "a.tar").symlink_to(tars[0].rename(tmp_path / "blob"))
    (snapshot / "more").symlink_to(tars[0].parent)
    for files in snapshot, f"{snapshot}/**/*.tar":
        assert checked_labels(datasets.Shards(files)) == list(range(20))
    (tmp_path / "blob").unlink()
    with pytest.raises(FileNotFoundError, match="blob"):
        datasets.Shards(snapshot)


def test_a_folder_with_several_splits_is_refused(tmp_path):
    for split in "train", "validation":
        write_tar(tmp_path / f"data/set-{split}-0.tar", members(range(2)))
    with pytest.raises(ValueError, match=r"several splits: train, val.*glob"):
        datasets.Shards(tmp_path / "data")
    assert len(datasets.Shards(f"{tmp_path}/data/**/*train*")) == 2


def test_the_first_shuffled_batch_mixes_all_shards(device, tmp_path):
    tars = [write_tar(tmp_path / f"{n}.tar", members(range(20 * n, 20 * n + 20))) for n in range(4)]
    dataset = pickle.loads(pickle.dumps(datasets.Shards(tars)))
    labels = checked_labels(dataset, device, shuffle=True, batch_size=24)
    assert sorted(labels) == list(range(80))
    assert {label // 20 for label in labels[:24]} == {0, 1, 2, 3}


@pytest.mark.parametrize("options", ["--format=gnu", "--format=pax", "--format=ustar", "-z", "-J"])
def test_a_folder_packed_by_tar(tmp_path, options):
    folder = tmp_path / "set" / ("long" * 22)
    folder.mkdir(parents=True)
    for name, data in [*members(range(6)), ("README.md", b"text"), ("._00001.jpg", b"fork")]:
        (folder / name.replace("00002.jpg", "00002.JPG")).write_bytes(data)
    if "ustar" not in options:  # whose links have short names
        for extension in "jpg", "cls":
            os.link(folder / f"00001.{extension}", folder / f"again.{extension}")
            os.symlink(f"00003.{extension}", folder / f"linked.{extension}")
    subprocess.run(["tar", "-c", options, "-f", "a.tar", "./set"], cwd=tmp_path, check=True)
    expected = [0, 1, 2, 3, 4, 5] if "ustar" in options else [0, 1, 1, 2, 3, 3, 4, 5]
    assert sorted(checked_labels(datasets.Shards(tmp_path / "a.tar"))) == expected


def test_samples_with_several_images(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [*members([1]), ("00001.mask.png", picture(4))])
    with pytest.raises(ValueError, match=r"a\.tar: 00001\.jpg and 00001\.mask\.png are one sample.*image="):
        datasets.Shards(tar)
    assert datasets.Shards(tar, image="mask.png")[0] == (picture(4), 1)


def test_incomplete_samples_are_bad_ones(device, tmp_path):
    files = [
        *members([0]),
        ("a.jpg", picture(1)),
        ("b.cls", b"2"),
        ("c.jpg", picture(3)),
        ("c.cls", b"three"),
    ]
    dataset = datasets.Shards(
        write_tar(tmp_path / "a.tar", [*files, ("d.jpg", b""), ("d.cls", b"4"), *members([5])])
    )
    with pytest.raises(wf.ImageError, match=r"a\.tar#a\.jpg: the sample has no cls"):
        checked_labels(dataset, device, batch_size=2)
    loader = wf.Loader(dataset, batch_size=6, device=device, on_error="skip")
    assert [labels.tolist() for _, labels in loader] == [[0, 5]]
    causes = "no cls", "no image", "cls cannot be read", "empty"
    assert all(cause in skipped.cause for cause, skipped in zip(causes, loader.skipped, strict=True))
    with pytest.raises(ValueError, match=r"No sample can be used.*has no txt, only jpg, cls"):
        datasets.Shards(tmp_path / "a.tar", target="txt")


@pytest.mark.parametrize("fault", ["empty", "in data", "in a header", "between members", "header", "joined"])
def test_a_damaged_tar_never_loses_samples_in_silence(tars, fault):
    data = tars[0].read_bytes()
    with tarfile.open(tars[0]) as tar:
        at = tar.getmembers()[4].offset
    cuts = {"empty": 0, "in data": at + 600, "in a header": at + 100, "between members": at}
    damaged = {"header": data[:at] + b"?" + data[at + 1 :], "joined": data * 2}
    tars[0].write_bytes(data[: cuts[fault]] if fault in cuts else damaged[fault])
    with pytest.raises(ValueError, match=r"Cannot index .*part-000\.tar: it is"):
        datasets.Shards(tars)


def test_the_index_is_made_once_in_the_cache_and_follows_the_file(tars, cache_folder, monkeypatch):
    before, opened, open_tar = datasets.Shards(tars), [], tarfile.open
    assert sorted(tars[0].parent.iterdir()) == tars
    next(cache_folder.glob("*.index")).write_bytes(b"PK\3\4 half a file")
    monkeypatch.setattr(tarfile, "open", lambda *a, **k: opened.append(k) or open_tar(*a, **k))
    assert list(datasets.Shards(tars)) == list(before)
    assert len(opened) == 1

    write_tar(tars[1], members(range(30, 50)))
    assert checked_labels(datasets.Shards(tars[1])) == list(range(30, 50))
    with pytest.raises(wf.StoreError, match=r"part-001\.tar has changed"):
        checked_labels(before, on_error="skip")


def test_a_cache_that_cannot_be_written(tars):
    with pytest.raises(wf.StoreError, match="cache_dir="):
        datasets.Shards(tars, cache_dir=tars[0] / "cache")
