"""The cache of shards in restricted environments: read-only, without flock, with few descriptors, forked."""

import errno
import fcntl
import os
import resource
import signal
import threading

import numpy as np
import pytest
from samples import checked_labels, members, pairs, picture, wait_until, write_parquet, write_tar
from shard_server import serve_shards  # noqa: F401

import warpfeed as wf
from warpfeed import datasets
from warpfeed.datasets import cache


def test_local_shards_need_no_writable_cache(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "a.tar", members(range(3)))
    wf.preprocess(pairs(range(3)), [], tmp_path / "output", device="cpu", progress=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, so that root cannot create the cache either
    for dataset in (
        datasets.Shards(path),
        datasets.Shards(tmp_path / "output", cache_dir=path),
        datasets.Parquet(write_parquet(tmp_path / "a.parquet", map(picture, range(3)), range(3))),
    ):
        assert checked_labels(dataset) == [0, 1, 2]
    with pytest.raises(wf.StoreError, match="cache_dir="):
        checked_labels(datasets.Shards(write_tar(tmp_path / "a.tgz", members([0]), "w:gz")))


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_the_cache_works_without_flock(tmp_path, monkeypatch, error_number):
    def raise_error(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", raise_error)
    assert checked_labels(datasets.Shards(write_tar(tmp_path / "a.tgz", members([0, 1]), "w:gz"))) == [0, 1]


@pytest.mark.parametrize("cached_shard_count", [1000, 20])
def test_descriptors_do_not_grow_with_the_shard_count(tmp_path, cache_folder, cached_shard_count):
    paths = [write_tar(tmp_path / f"{n}.tgz", members([n % 9]), "w:gz") for n in range(200)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) * 4 // 3 + 128, limits[1]))
    try:
        dataset = datasets.Shards(paths, cache_size=cached_shard_count * 10240)
        assert wf.check(dataset, device="cpu", progress=False).bad == []
        assert checked_labels(dataset, batch_size=100) == [n % 9 for n in range(200)]
        wait_until(lambda: not list(cache_folder.glob("unfinished*")))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_reads_shards_that_the_parent_was_copying(server, cache_folder, monkeypatch):
    dataset, parent_pid = datasets.Shards(f"{server.url}/00.tar"), os.getpid()
    expected = dataset[0]
    next(cache_folder.glob("*.shard")).unlink()
    is_copying, may_finish, keep = threading.Event(), threading.Event(), cache.Cache.keep

    def keep_after_fork(*arguments):
        if os.getpid() == parent_pid:
            is_copying.set()
            may_finish.wait(60)
        keep(*arguments)

    monkeypatch.setattr(cache.Cache, "keep", keep_after_fork)
    holds = dataset.hold(np.arange(1))
    assert is_copying.wait(60)
    with cache._state.holds_lock:
        if not (child_pid := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                del holds
                is_correct = dataset[0] == expected and len(datasets.Shards(f"{server.url}/01.tar")) == 10
                for path in cache_folder.glob("*.shard"):
                    path.unlink()
                os._exit(0 if is_correct and dataset[0] == expected else 1)
            finally:
                os._exit(2)
    may_finish.set()
    assert os.waitpid(child_pid, 0)[1] == 0
    assert dataset[0] == expected
