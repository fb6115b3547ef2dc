"""A shard that is replaced by one of equal size never gives another sample's label."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import checked_labels, members, pairs, picture, write_parquet, write_tar
from shard_server import serve_shards  # noqa: F401

import warpfeed as wf
from warpfeed import datasets
from warpfeed.datasets import native
from warpfeed.datasets.shelf import Shelf

FIXTURES = Path(__file__).parent / "fixtures"


def write_shard(path, labels):
    """Every order of `labels` gives the same size, names and offsets."""
    images = [picture(label).ljust(2000, b"\0") for label in labels]
    if path.suffix == ".parquet":
        return write_parquet(path, images, labels, compression="none", write_statistics=False)
    files = [(f"{n}.jpg", image) for n, image in enumerate(images)]
    return write_tar(path, files + [(f"{n}.cls", b"%d" % label) for n, label in enumerate(labels)])


def open_shard(path):
    return (datasets.Parquet if path.suffix == ".parquet" else datasets.Shards)(path)


def overwrite_keeping_mtime(path, source):
    status = path.stat()
    assert source.stat().st_size == status.st_size
    path.write_bytes(source.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def delete_copies(cache_folder):
    for path in cache_folder.glob("*.shard"):
        path.unlink()


@pytest.mark.parametrize("suffix", [".tar", ".parquet"])
@pytest.mark.parametrize("replace", [overwrite_keeping_mtime, lambda path, source: source.replace(path)])
def test_replacement_while_open_raises_and_a_new_dataset_reindexes(device, tmp_path, suffix, replace):
    path, other = (
        write_shard(tmp_path / f"a{suffix}", [0, 1, 2]),
        write_shard(tmp_path / f"b{suffix}", [2, 0, 1]),
    )
    dataset = open_shard(path)
    assert checked_labels(dataset, device) == [0, 1, 2]
    replace(path, other)
    with pytest.raises(wf.StoreError, match="has changed"):
        checked_labels(dataset, device, on_error="skip")
    assert checked_labels(open_shard(path), device) == [2, 0, 1]


def test_new_times_without_new_contents_are_accepted(device, tmp_path):
    wf.preprocess(pairs(range(3)), [], tmp_path / "output", device="cpu", progress=False)
    for path in write_shard(tmp_path / "a.tar", [0, 1, 2]), tmp_path / "output/images-000000.tar":
        dataset = open_shard(path)
        stamp = dataset.stamp(np.arange(3))
        os.utime(path, (1, 1))
        assert checked_labels(dataset, device) == [0, 1, 2]
        assert dataset.stamp(np.arange(3)) == stamp


@pytest.mark.parametrize(
    "change_status",
    [Path.touch, lambda path: path.chmod(0o400), lambda path: os.link(path, path.with_name("backup"))],
    ids=["touch", "chmod", "link"],
)
def test_a_status_change_of_an_open_array_shard_is_accepted(device, tmp_path, change_status):
    output = shutil.copytree(FIXTURES / "checksums", tmp_path / "output")
    loader = wf.Loader(datasets.Shards(output), batch_size=4, dtype=torch.uint8, device=device)
    change_status(output / "images-000000.npy")
    [(images, labels)] = loader
    assert images[:, 0, 0, 0].tolist() == labels.tolist() == [0, 1, 2, 3]


def test_a_touch_during_revalidation_is_accepted(tmp_path, monkeypatch):
    dataset = open_shard(path := write_shard(tmp_path / "a.tar", [0, 1]))
    revalidate, times = Shelf.revalidate, [1, 2]

    def revalidate_and_touch(*arguments):
        file = revalidate(*arguments)
        if times:
            os.utime(path, (0, times.pop()))
        return file

    monkeypatch.setattr(Shelf, "revalidate", revalidate_and_touch)
    os.utime(path, (0, 3))
    assert dataset[1][1] == 1


def test_a_deleted_shard_is_never_skipped(tmp_path):
    dataset = open_shard(path := write_shard(tmp_path / "a.tar", [0, 1]))
    path.unlink()
    with pytest.raises(wf.StoreError, match=r"a\.tar"):
        checked_labels(dataset, on_error="skip")


def test_replacement_behind_http_without_a_version(server, cache_folder):
    write_shard(server.folder / "a.tar", [0, 1, 2])
    dataset = datasets.Shards(f"{server.url}/a.tar")
    write_shard(server.folder / "a.tar", [2, 0, 1])
    assert checked_labels(dataset) == [0, 1, 2]  # from the copy that was indexed
    delete_copies(cache_folder)
    for _ in range(2):  # the second time, the cache holds a copy of the replacement
        with pytest.raises(wf.StoreError, match="has changed"):
            checked_labels(dataset, on_error="skip")
        assert checked_labels(datasets.Shards(f"{server.url}/a.tar")) == [2, 0, 1]


@pytest.mark.parametrize("accepts_ranges", [True, False])
def test_a_new_dataset_probes_a_cached_shard_without_a_version(server, accepts_ranges):
    server.accepts_ranges = accepts_ranges
    for labels in [0, 1, 2], [2, 0, 1]:
        write_shard(server.folder / "a.tar", labels)
        dataset = datasets.Shards(f"{server.url}/a.tar")
    assert checked_labels(dataset) == [2, 0, 1]


def test_a_cached_shard_is_downloaded_again_only_if_its_end_differs(server):
    server.accepts_ranges = True
    for label, download_count in (b"1", 1), (b"1", 1), (b"2", 2):
        write_tar(server.folder / "a.tar", [("a.jpg", bytes(200_000)), ("a.cls", label)])
        assert datasets.Shards(f"{server.url}/a.tar").targets.tolist() == [int(label)]
        assert server.requests["GET", "a.tar"] == download_count


def test_an_unpickled_dataset_accepts_an_equal_copy_before_its_first_read(tmp_path):
    path = write_shard(tmp_path / "a.tar", [0, 1])
    data = pickle.dumps(datasets.Shards(path))
    os.replace(shutil.copy2(path, tmp_path / "b.tar"), path)
    fetched = pickle.loads(data).fetch(np.arange(1), 1)
    native.read(fetched.spans, np.empty(2001, np.uint8), np.zeros(1, np.int64), 1)
    assert fetched.spans["length"].tolist() == [2000]


def test_replacement_of_an_evicted_compressed_shard(tmp_path):
    dataset = datasets.Shards(path := write_tar(tmp_path / "a.tgz", members([0]), "w:gz"))
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(wf.StoreError, match="has changed"):
        checked_labels(dataset, on_error="skip")


@pytest.mark.parametrize("target", [3, "text", [0.5, float("nan")]], ids=["cls", "txt", "json"])
def test_a_prepared_tar_is_compared_with_an_index_without_a_checksum(server, target):
    other_target = [0.7, target[1]] if isinstance(target, list) else type(target)("4".ljust(4))
    for name, value in ("a", target), ("b", other_target):
        wf.preprocess([(picture(0), value)] * 3, [], server.folder / name, device="cpu", progress=False)
    with np.load(index_path := server.folder / "a/images-000000.index.npz") as stored:
        arrays = {name: array for name, array in stored.items() if name != "checksum"}
    np.savez(index_path, **arrays)
    assert datasets.Shards(server.folder / "a")[2][0] == picture(0)
    overwrite_keeping_mtime(server.folder / "a/images-000000.tar", server.folder / "b/images-000000.tar")
    for files in server.folder / "a", f"{server.url}/a/images-000000.tar":
        with pytest.raises(wf.StoreError, match=r"changed since preprocess wrote its index: the sample"):
            datasets.Shards(files)[0]


def test_stored_checksums_detect_a_replaced_array_shard(tmp_path):
    output = shutil.copytree(FIXTURES / "checksums", tmp_path / "output")
    dataset = datasets.Shards(output)
    assert [(int(image[0, 0, 0]), label) for image, label in dataset] == [(n, n) for n in range(4)]
    overwrite_keeping_mtime(output / "images-000000.npy", output / "images-000001.npy")
    for read_sample in lambda: dataset[0], lambda: datasets.Shards(output):
        with pytest.raises(wf.StoreError, match="its checksum differs"):
            read_sample()
