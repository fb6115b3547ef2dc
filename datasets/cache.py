"""The user's cache folder, which any number of processes share: indexes, and copies of shards."""

import errno
import fcntl
import os
import re
import resource
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from warpfeed.datasets import threads
from warpfeed.datasets.source import StoreError, StrPath

COPIES_AT_ONCE = 4

_MAX_PROCESS_COPIES = 16  # in progress at once, for all datasets and threads; each uses a few descriptors
_HELD_DESCRIPTOR_FRACTION = 0.25  # of RLIMIT_NOFILE
_NO_FLOCK_ERRORS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_COPY = re.compile(r"[0-9a-f]{40}\.shard")
_UNFINISHED = re.compile(r"unfinished-(\d+)-.*")  # a folder, named for the bytes that it will take
_ABANDONED_SECONDS = 3600

Maker = Callable[[], AbstractContextManager[Path]]  # gives an unfinished copy


class Cache:
    """Copies beyond `size` bytes push out those that were wanted longest ago. Indexes are small, and stay."""

    def __init__(self, folder: StrPath | None, size: int) -> None:
        """The directory is created on the first write."""
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "warpfeed")
        self.folder, self.size = Path(os.path.expanduser(folder or default)).absolute(), int(size)
        self.is_default = not folder

    def create_directory(self) -> None:
        """Raise StoreError if the directory cannot be created or written."""
        with self.lock("room"), self._writing():
            tempfile.TemporaryFile(dir=self.folder).close()

    def index(self, key: str) -> Path:
        return self.folder / f"{key}.index"

    def copy(self, key: str) -> Path:
        return self.folder / f"{key}.shard"

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Exclude other threads and processes, if the file system supports flock.

        Locks only prevent duplicate work, since every file is published by an atomic rename.
        """
        with self._writing():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / "locks").mkdir(exist_ok=True)
            descriptor = os.open(self.folder / "locks" / name, os.O_WRONLY | os.O_CREAT, 0o666)
        state = _state
        state.lock_descriptors.add(descriptor)
        try:
            with self._writing():
                while not _try_flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    threads.pause(threads.POLL_SECONDS / 5)
            yield
        finally:
            if state is _state:
                _try_flock(descriptor, fcntl.LOCK_UN)  # a child that has just forked may share the descriptor
                state.lock_descriptors.remove(descriptor)
                os.close(descriptor)

    @contextmanager
    def unfinished(self, size: int = 0) -> Iterator[Path]:
        """A path to write to and then `keep`, with room made for so many bytes."""
        with self.lock("room"), self._writing():
            if size:
                self._make_room(size)
            folder = tempfile.mkdtemp(prefix=f"unfinished-{size}-", dir=self.folder)
        state = _state
        try:
            yield Path(folder, "file")
        finally:
            if state is _state:
                shutil.rmtree(folder, ignore_errors=True)

    def keep(self, unfinished: Path, path: Path) -> None:
        """A file appears whole or not at all, even if the power fails."""
        with self._writing():
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            with self.lock("room"):
                if _COPY.fullmatch(path.name):
                    self._make_room(0)  # what was unfinished when this began may have become copies since
                unfinished.replace(path)
                shutil.rmtree(unfinished.parent, ignore_errors=True)

    def hold(self, makers: Iterable[tuple[str, Maker]], *, must_open: bool = False) -> list["Hold"]:
        """Retain copies in the background, after calling the maker of each that is missing.

        A descriptor retains a copy, or beyond the process's budget a hard link, unless `must_open` is set.
        """
        pool, holds = threads.ThreadPool(COPIES_AT_ONCE, "warpfeed-copier"), []
        budget = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _HELD_DESCRIPTOR_FRACTION
        with _state.holds_lock:
            for path, make in makers:
                hold = _state.holds.get(path)
                if not hold or hold.has_failed() or (must_open and hold not in _state.open_holds):
                    uses_descriptor = must_open or len(_state.open_holds) < budget
                    retain = partial(self._retain, Path(path), make, uses_descriptor)
                    hold = _state.holds[path] = Hold(pool, retain)
                    if uses_descriptor:
                        _state.open_holds.add(hold)
                holds.append(hold)
        pool.shutdown(wait=False)
        return holds

    def is_held(self, path: str) -> bool:
        return path in _state.holds

    def _retain(self, path: Path, make: Maker, uses_descriptor: bool, stack: ExitStack) -> str:
        """Return a path at which the copy `path` survives its eviction, until `stack` is closed."""

        def create_reference(source: Path) -> str:
            with suppress(OSError):  # the cache may be read-only, or another user's
                os.utime(source)
            if uses_descriptor:
                stack.callback(os.close, descriptor := os.open(source, os.O_RDONLY))
                return f"/dev/fd/{descriptor}"
            source.stat()  # fail before a directory is created
            try:
                os.link(source, link := stack.enter_context(self.unfinished()))
            except FileNotFoundError:
                raise
            except OSError:  # no hard links here: the copy is made again if it is evicted
                return str(path)
            return str(link)

        with _acquire(_state.copy_slots), self._writing():
            with suppress(FileNotFoundError):  # a complete copy needs no lock
                return create_reference(path)
            with self.lock(path.name):
                with suppress(FileNotFoundError):
                    return create_reference(path)
                with make() as unfinished:
                    reference = create_reference(unfinished)
                    self.keep(unfinished, path)  # from now on, a neighbour that needs room may delete it
                    return reference

    def _make_room(self, needed: int) -> None:
        copies = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if _COPY.fullmatch(entry.name):
                    copies.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
                elif match := _UNFINISHED.fullmatch(entry.name):
                    if _is_abandoned(entry) and all(map(_is_abandoned, list(os.scandir(entry)))):
                        shutil.rmtree(entry, ignore_errors=True)
                    else:
                        needed += int(match[1])
        excess = needed + sum(size for _, size, _ in copies) - self.size
        for _, size, path in sorted(copies):
            if excess > 0:
                Path(path).unlink(missing_ok=True)
                excess -= size

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"Cannot fill the cache in {self.folder}: {error}. See cache_dir=.") from error


class Hold:
    """A copy that stays readable if it is evicted from the cache. Dropping it cancels its download."""

    def __init__(self, pool: Executor, retain: Callable[[ExitStack], str]) -> None:
        stop, stack = threading.Event(), ExitStack()

        def run() -> str:
            threads.obey(stop)
            threads.check_stop()
            return retain(stack)

        self._path = pool.submit(run)
        weakref.finalize(self, _release, _state, stop, self._path, stack)

    def has_failed(self) -> bool:
        return self._path.done() and self._path.exception() is not None

    def path(self) -> str:
        """Waits for the copy."""
        return threads.result(self._path)


class _ProcessState:
    """A forked child replaces this, and leaves the locks, files and tasks of the previous one alone."""

    def __init__(self) -> None:
        self.holds: weakref.WeakValueDictionary[str, Hold] = weakref.WeakValueDictionary()
        self.open_holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self.holds_lock = threading.Lock()
        self.copy_slots = threading.Semaphore(_MAX_PROCESS_COPIES)
        self.lock_descriptors: set[int] = set()


def _release(state: _ProcessState, stop: threading.Event, path: Future[str], stack: ExitStack) -> None:
    if state is _state:
        stop.set()
        path.add_done_callback(lambda _: stack.close())


def _is_abandoned(entry: os.DirEntry[str]) -> bool:
    return time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS


def _try_flock(descriptor: int, operation: int) -> bool:
    """Return False if the lock is taken. Without flock support, as on many Lustre mounts, return True."""
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRORS:
            raise
    return True


@contextmanager
def _acquire(semaphore: threading.Semaphore) -> Iterator[None]:
    while not semaphore.acquire(timeout=threads.POLL_SECONDS):
        threads.check_stop()
    try:
        yield
    finally:
        semaphore.release()


def _reset_after_fork() -> None:
    """Close inherited lock files, which would stay locked after the parent's death."""
    global _state
    for descriptor in _state.lock_descriptors:
        os.close(descriptor)
    _state = _ProcessState()


_state = _ProcessState()
os.register_at_fork(after_in_child=_reset_after_fork)
