"""One job at a time writes to a directory, whatever `flock` does on its file system."""

import errno
import fcntl
import os
import shutil

import pytest
from samples import pairs

import warpfeed as wf
from warpfeed.offline import locking


@pytest.fixture(
    params=[None, errno.ENOSYS, errno.ENOLCK], ids=["host-local", "ENOSYS", "ENOLCK"], autouse=True
)
def ineffective_flock(request, monkeypatch):
    def flock(descriptor, operation):
        if request.param:
            raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.01)


def run_job(output_directory):
    return wf.preprocess(pairs(range(3)), [], output_directory, device="cpu")


def move_to_other_host(monkeypatch):
    monkeypatch.setattr(locking, "_get_pid_namespace", lambda: "other")


@pytest.mark.parametrize("is_remote", [False, True])
def test_second_job_is_refused_and_deletes_no_temporary_file(tmp_path, monkeypatch, is_remote):
    with locking.lock_directory(tmp_path) as lease:
        (lease / "shard").touch()
        if is_remote:
            move_to_other_host(monkeypatch)
        with pytest.raises(FileExistsError, match=f"Another job is writing .* process {os.getpid()} on"):
            run_job(tmp_path)
        assert sorted(tmp_path.rglob("*")) == [lease.parent, lease, lease / "shard"]
    assert run_job(tmp_path).samples == 3


@pytest.mark.parametrize("is_remote", [False, True])
def test_lease_of_a_dead_job_is_removed(tmp_path, monkeypatch, is_remote):
    with locking.lock_directory(tmp_path) as lease:
        owner = locking._Owner(*lease.name.split("+"))
    dead_lease = lease.with_name("+".join(owner._replace(start_time="1")))
    dead_lease.mkdir(parents=True)
    (dead_lease / "shard").touch()
    os.utime(dead_lease, (0, 0))
    if is_remote:
        move_to_other_host(monkeypatch)
    assert run_job(tmp_path).samples == 3
    assert not lease.parent.exists()


def test_job_that_lost_its_lease_publishes_no_shard(tmp_path):
    class TakenOver(list):
        def __getitem__(self, index):
            if (tmp_path / "warpfeed.json").exists():
                shutil.rmtree(tmp_path / locking.LEASES_DIRECTORY, ignore_errors=True)
            return super().__getitem__(index)

    with pytest.raises(FileNotFoundError):
        wf.preprocess(TakenOver(pairs(range(3))), [], tmp_path, device="cpu")
    assert not list(tmp_path.glob("*.tar"))
