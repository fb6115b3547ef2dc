"""Keep all other jobs out of an output directory, also those on other hosts.

`flock` alone cannot: on NFS a directory's lock is local to one host, and Lustre may have no locks. So each
job creates a lease, which is a directory for its temporary files, and then inspects the other leases. A lease
names its process, and its modification time is a heartbeat for the hosts that cannot see that process.
"""

import fcntl
import hashlib
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

LEASES_DIRECTORY = ".warpfeed-unfinished"

HEARTBEAT_SECONDS = 1.0
LEASE_TIMEOUT_SECONDS = 30.0  # without a heartbeat, after which a job on another host counts as dead

_MIN_MISSED_HEARTBEATS = 3  # that are observed before a lease expires, since hosts' clocks may differ


class _Owner(NamedTuple):
    """The fields of a lease's name."""

    host: str
    pid_namespace: str
    pid: str
    start_time: str
    nonce: str


@contextmanager
def lock_directory(directory: Path) -> Iterator[Path]:
    """Yield a directory for temporary files that exists for as long as this job holds the lock.

    `directory` is created if it is missing. Raise FileExistsError if another job holds it.
    The temporary files of dead jobs are deleted.
    """
    pid = str(os.getpid())
    host = os.uname().nodename.replace("+", "-")
    owner = _Owner(host, _get_pid_namespace(), pid, _get_start_time("self"), uuid.uuid4().hex)
    lease_name = Path(LEASES_DIRECTORY, "+".join(owner))
    lease = directory / lease_name
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):  # a finished job can still be confirmed
        yield lease
        return
    with open_descriptor(directory) as descriptor, ExitStack() as cleanup:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing would not do after a fork
        except BlockingIOError:
            raise FileExistsError(
                f"Another job is writing to {directory}. Wait for it, or stop it."
            ) from None
        except OSError:  # the file system has no flock, and the leases suffice
            pass
        lease.mkdir(parents=True)
        cleanup.callback(_remove_lease, lease_name, descriptor)
        cleanup.enter_context(_send_heartbeats(lease))
        _remove_dead_leases(lease)
        yield lease


@contextmanager
def open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_lease(lease_name: Path, directory_descriptor: int) -> None:
    shutil.rmtree(lease_name, ignore_errors=True, dir_fd=directory_descriptor)
    with suppress(OSError):  # it holds another job's lease
        os.rmdir(LEASES_DIRECTORY, dir_fd=directory_descriptor)


@contextmanager
def _send_heartbeats(lease: Path) -> Iterator[None]:
    def touch_until_stopped() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # the job's next write reports a lost lease
                os.utime(lease)

    stop_event = threading.Event()
    (thread := threading.Thread(target=touch_until_stopped, name="warpfeed-heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _remove_dead_leases(own_lease: Path) -> None:
    others = [path for path in own_lease.parent.iterdir() if path != own_lease]
    for lease in others:
        fields = lease.name.split("+")
        if len(fields) == len(_Owner._fields) and _is_alive(owner := _Owner(*fields), lease, own_lease):
            raise FileExistsError(
                f"Another job is writing to {lease.parents[1]}: process {owner.pid} on {owner.host}. "
                f"Wait for it, or stop it. If its job has ended, delete {lease.parent}."
            )
    for path in others:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:  # a temporary file of warpfeed 0.1
            path.unlink(missing_ok=True)


def _is_alive(owner: _Owner, lease: Path, own_lease: Path) -> bool:
    """Look the owner's process up if it is visible from here, else wait for a heartbeat or the timeout."""
    try:
        if owner.pid_namespace == _get_pid_namespace():
            return _get_start_time(owner.pid) == owner.start_time
        last_heartbeat = _read_heartbeat(lease)
        age = _read_heartbeat(own_lease) - last_heartbeat
        timeout = max(LEASE_TIMEOUT_SECONDS - max(age, 0), _MIN_MISSED_HEARTBEATS * HEARTBEAT_SECONDS)
        deadline = time.monotonic() + timeout
        while _read_heartbeat(lease) == last_heartbeat:
            if time.monotonic() > deadline:
                return False
            time.sleep(HEARTBEAT_SECONDS / 4)
    except (FileNotFoundError, ProcessLookupError):
        return False
    return True


def _read_heartbeat(lease: Path) -> float:
    with open_descriptor(lease) as descriptor:  # opening it bypasses the attribute cache of NFS
        return os.fstat(descriptor).st_mtime


def _get_pid_namespace() -> str:
    """Return a hash that is equal for two processes only if each can look up the other's PID."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(
        f"{boot_id} {os.stat('/proc/self/ns/pid').st_ino} {os.getuid()}".encode()
    ).hexdigest()[:16]


def _get_start_time(pid: str) -> str:
    """Return the start time that tells a process from a later one with its PID, or "" for a zombie."""
    state, *fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
    return "" if state == b"Z" else fields[18].decode()
