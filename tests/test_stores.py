"""Shards on servers that these tests start on loopback: S3, and an HTTP server that misbehaves."""

import subprocess
import sys
import time
from contextlib import suppress

import fsspec
import pytest
import torch
from samples import CROP, check, checked_labels, contents, members, pairs, picture, write_parquet, write_tar
from shard_server import ALL, SAMPLES, SHARDS, serve_shards  # noqa: F401
from torch.utils.data import ConcatDataset, RandomSampler, Subset

import warpfeed as wf
from warpfeed import datasets


def downloads(server):
    """Of each shard, since the last call."""
    counts = [count for (method, _), count in server.requests.items() if method == "GET"]
    server.requests.clear()
    return counts


def clear(cache_folder):
    for copy in cache_folder.glob("*.shard"):
        copy.unlink()


def test_s3(device, tmp_path):
    moto, s3fs = pytest.importorskip("moto.server"), pytest.importorskip("s3fs")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        options = {
            "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
            "key": "k",
            "secret": "s",
        }
        bucket, s3 = f"bucket-{device}", s3fs.S3FileSystem(**options)
        s3.mkdir(bucket)
        for n, numbers in enumerate([range(6), range(6, 15)]):
            s3.put_file(
                write_tar(tmp_path / "a", members(numbers), ["w", "w:gz"][n]), f"{bucket}/tars/{n}.tar"
            )
            table = write_parquet(
                tmp_path / "b", map(picture, numbers), numbers, compression=["snappy", "zstd"][n]
            )
            s3.put_file(table, f"{bucket}/tables/{n}.parquet")
        for dataset in (
            datasets.Shards(f"s3://{bucket}/tars", storage_options=options),
            datasets.Shards(f"s3://{bucket}/tars/{{0..1}}.tar", storage_options=options),
            datasets.Parquet(f"s3://{bucket}/tables/*.parquet", storage_options=options),
        ):
            assert sorted(checked_labels(dataset, device, shuffle=True)) == list(range(15))
        assert dataset.name(0) == f"s3://{bucket}/tables/0.parquet#row 0"

        s3.put_file(write_tar(tmp_path / "a", members(range(20, 26))), f"{bucket}/tars/0.tar")
        assert checked_labels(datasets.Shards(f"s3://{bucket}/tars/0.tar", storage_options=options))[0] == 20
        with pytest.raises(FileNotFoundError, match=f"s3://{bucket}/tars/2.tar does not exist"):
            datasets.Shards(f"s3://{bucket}/tars/{{0..2}}.tar", storage_options=options)
    finally:
        server.stop()


def test_shards_that_fit_are_fetched_once_and_again_if_the_cache_is_cleared(device, server, cache_folder):
    for _ in range(2):
        dataset = datasets.Shards(server.all)
        assert sorted(checked_labels(dataset, device, shuffle=True)) == ALL
    assert downloads(server) == [1] * SHARDS
    clear(cache_folder)
    assert sorted(checked_labels(dataset, device, shuffle=True)) == ALL
    assert downloads(server) == [1] * SHARDS


@pytest.mark.parametrize("shuffle", [True, False])
def test_shards_that_outgrow_the_cache_are_fetched_once_an_epoch(device, server, cache_folder, shuffle):
    size = 6 * server.shard_size
    dataset = datasets.Shards(server.all, cache_size=size)
    loader = wf.Loader(dataset, CROP, batch_size=7, shuffle=shuffle, seed=0, device=device, dtype=torch.uint8)
    epochs = []
    for _ in range(3):
        downloads(server)
        epochs.append([])
        for batch in loader:
            epochs[-1] += check([batch])
            with suppress(FileNotFoundError):
                assert sum(copy.stat().st_size for copy in cache_folder.glob("*.shard")) <= size
        assert sorted(epochs[-1]) == ALL
        assert set(downloads(server)) == {1}
    if shuffle:
        windows = [{label // SAMPLES for label in labels[:SAMPLES]} for labels in epochs]
        assert [len(window) for window in windows] == [2] * 3
        assert windows[0] != windows[1] != windows[2]
    else:
        assert epochs == [ALL] * 3


@pytest.mark.parametrize("world_size", [2, 7])
def test_each_rank_fetches_only_its_own_shards(server, tmp_path, world_size):
    labels = []
    for rank in range(world_size):
        dataset = datasets.Shards(server.all, cache_size=4 * server.shard_size)
        downloads(server)
        labels.append(checked_labels(dataset, shuffle=True, distributed=(rank, world_size)))
        assert sum(downloads(server)) <= SHARDS // world_size + 2
    assert {len(own) for own in labels} == {-(-len(ALL) // world_size)}
    assert set().union(*labels) == set(ALL)


def test_windows_resume_and_reach_through_subsets_and_chains(server):
    def make(shards):
        remote = Subset(datasets.Shards(server.all, cache_size=shards * server.shard_size), ALL[::-2])
        return wf.Loader(
            ConcatDataset([pairs(range(200, 230)), remote]), CROP, batch_size=8, shuffle=True, device="cpu"
        )

    first, second = make(6), make(6)
    downloads(server)
    batches = iter(first)
    seen = contents(next(batches) for _ in range(5))
    state, rest = first.state_dict(), contents(batches)
    assert set(downloads(server)) == {1}
    assert sorted(label for _, labels in seen + rest for label in labels) == [*ALL[1::2], *range(200, 230)]
    second.load_state_dict(state)
    assert contents(second) == rest
    with pytest.raises(ValueError, match="cache_size"):
        make(9).load_state_dict(state)
    with pytest.warns(UserWarning, match="fetches each many times"):
        next(iter(wf.Loader(first.dataset, sampler=RandomSampler(first.dataset), device="cpu")))


def test_an_order_that_jumps_between_outgrown_shards_is_slow_but_right(server):
    order = [number * 11 % len(ALL) for number in range(30)]
    dataset = Subset(datasets.Shards(server.all, cache_size=2 * server.shard_size), order)
    with pytest.warns(UserWarning, match="sort the Subset's indices"):
        assert checked_labels(dataset, batch_size=30) == order


@pytest.mark.parametrize("fault", [503, "close", "stall"])
def test_a_store_that_fails_for_a_while(server, cache_folder, fault):
    server.faults["GET"] += [fault] * 3
    server.faults["HEAD"] += [503] * 3
    dataset = datasets.Shards(server.all, timeout=1)
    clear(cache_folder)
    server.faults["GET"] += [fault] * 3
    assert sorted(checked_labels(dataset, shuffle=True)) == ALL
    assert not server.faults["GET"]
    assert not list(cache_folder.glob("unfinished*"))


@pytest.mark.parametrize(
    ("fault", "cause"), [(503, "503"), ("close", "Payload"), ("stall", "nothing arrived")]
)
def test_a_store_that_stays_down_is_an_error_even_when_skipping(device, server, cache_folder, fault, cause):
    dataset = datasets.Shards(f"{server.url}/00.tar?signature=hunter2", retries=1, timeout=0.5)
    loader = wf.Loader(dataset, CROP, batch_size=SAMPLES, device=device, dtype=torch.uint8, on_error="skip")
    clear(cache_folder)
    downloads(server)
    server.faults["GET"] += [fault] * 50
    with pytest.raises(wf.StoreError, match=rf"00\.tar in 2 tries.*{cause}") as raised:
        list(loader)
    assert "hunter2" not in f"{raised.value} {dataset.name(0)}"
    assert downloads(server) == [2]
    server.faults["GET"].clear()
    assert check(loader) == ALL[:SAMPLES]


def test_missing_changed_and_oversized_shards(server, cache_folder):
    with pytest.raises(FileNotFoundError, match=r"99\.tar does not exist"):
        datasets.Shards(f"{server.url}/99.tar")
    with pytest.raises(wf.StoreError, match="but cache_size is 1,000"):
        datasets.Shards(f"{server.url}/00.tar", cache_size=1000)
    dataset = datasets.Shards(f"{server.url}/00.tar")
    clear(cache_folder)
    write_tar(server.folder / "00.tar", members(range(50)))
    with pytest.raises(wf.StoreError, match="has changed"):
        checked_labels(dataset)


def test_the_cache_deletes_only_its_own_files(server):
    before = sorted(server.folder.iterdir())
    checked_labels(datasets.Shards(server.all, cache_dir=server.folder, cache_size=server.shard_size))
    assert sorted(server.folder.glob("*.tar")) == before


def test_ctrl_c_is_prompt_while_a_store_stalls(server, cache_folder):
    datasets.Shards(server.all)
    clear(cache_folder)
    server.faults["GET"] += ["stall"] * 50
    program = f"import warpfeed as wf; list(wf.Loader(wf.datasets.Shards({server.all!r}), device='cpu'))"
    with subprocess.Popen(
        [sys.executable, "-P", "-c", program], stderr=subprocess.PIPE, text=True
    ) as process:
        while len(server.faults["GET"]) == 50 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(2)
        assert process.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")  # the stall lasts a minute
    assert not list(cache_folder.glob("unfinished*"))


def test_a_store_that_gives_a_reason_for_a_missing_file_is_believed(tmp_path):
    """A folder is asked for a manifest first. This store's "not found" comes from a KeyError."""
    shard = write_tar(tmp_path / "00.tar", members(range(5)))
    fsspec.filesystem("memory").put_file(str(shard), f"/{tmp_path.name}/00.tar")
    assert checked_labels(datasets.Shards(f"memory://{tmp_path.name}", retries=0)) == list(range(5))
