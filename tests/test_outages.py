"""An outage of the source stops a job, even one that skips bad files, and the job then resumes."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from samples import CROP, picture, snapshot, write_folder

import warpfeed as wf
from warpfeed import datasets
from warpfeed.offline import preprocessing


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder(tmp_path / "in", range(40))


def run_job(dataset, output_directory="out", device="cpu"):
    return wf.preprocess(dataset, CROP, output_directory, shard_size=4, on_error="skip", device=device)


def call_before_writing(monkeypatch, function):
    """Call `function` once, after the next job has surveyed its source."""
    write_shards = preprocessing.write_shards

    def call_and_write(*arguments):
        monkeypatch.setattr(preprocessing, "write_shards", write_shards)
        function()
        write_shards(*arguments)

    monkeypatch.setattr(preprocessing, "write_shards", call_and_write)


@pytest.mark.parametrize("missing_path", ["in", "in/odd", "in/odd/021.jpg"])
def test_job_stops_when_seen_files_vanish_and_resumes_whole(paths, monkeypatch, device, missing_path):
    paths[3].write_bytes(b"not an image")
    call_before_writing(monkeypatch, lambda: os.rename(missing_path, "unmounted"))
    with pytest.raises(wf.StoreError, match="readable when the job began"):
        run_job(datasets.ImageFolder("in"), device=device)
    os.rename("unmounted", missing_path)
    for output_directory in "out", "unbroken":
        assert run_job(datasets.ImageFolder("in"), output_directory, device).samples == 39
    assert snapshot(Path("out")) == snapshot(Path("unbroken"))


@pytest.mark.parametrize("size", [0, 700])
def test_job_stops_when_a_seen_file_is_cut(paths, monkeypatch, size):
    call_before_writing(monkeypatch, lambda: os.truncate(paths[9], size))
    with pytest.raises(wf.StoreError, match=f"{paths[9].name}: it is cut to {size} bytes"):
        run_job(datasets.ImageFolder("in"))


@pytest.mark.parametrize("missing_path", ["in", "in/odd"])
@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_missing_directory_stops_all_jobs_before_they_write(paths, missing_path, leaves_mount_point):
    sources = datasets.ImageFolder("in"), [(path, 0) for path in paths]
    shutil.rmtree(missing_path)
    if leaves_mount_point:
        os.mkdir(missing_path)
    for dataset in sources:
        for job in run_job, wf.check, lambda dataset: wf.stats(dataset, on_error="skip"):
            with pytest.raises(wf.StoreError, match="is missing or empty"):
                job(dataset)
    assert not Path("out").exists()


def test_files_that_were_never_there_are_bad_files(paths):
    Path("loop.jpg").symlink_to("loop.jpg")
    os.mkfifo("pipe.jpg")
    names = ["in/odd/missing.jpg", "mistyped/a.jpg", "loop.jpg", "pipe.jpg", "in/odd"]
    output = run_job([(path, 0) for path in [*paths, *names]])
    assert (output.samples, [name for _, name, _ in output.skipped]) == (40, names)


class FlakyDataset:
    def __init__(self, error=None):
        self.error = error

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if self.error and index == 9:
            raise self.error
        return picture(index), index


@pytest.mark.parametrize(
    "code", [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT], ids=errno.errorcode.get
)
def test_storage_errors_are_never_skipped(paths, code):
    with pytest.raises(wf.StoreError, match=f"item 9: {os.strerror(code)}"):
        run_job(FlakyDataset(OSError(code, os.strerror(code))))
    assert run_job(FlakyDataset()).samples == 12


def test_any_read_error_of_a_sample_that_was_readable_is_an_outage(paths, monkeypatch):
    dataset = FlakyDataset()
    call_before_writing(monkeypatch, lambda: setattr(dataset, "error", OSError("503 from the server")))
    with pytest.raises(wf.StoreError, match="503"):
        run_job(dataset)
    assert run_job(FlakyDataset())[:2] == (12, 3)
    assert run_job(dataset, "other").samples == 11
