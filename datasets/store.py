"""Requests for files on any file system that fsspec supports, with retries and timeouts."""

import copy
import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec
from fsspec.asyn import sync
from fsspec.implementations.local import LocalFileSystem

from warpfeed.datasets.checksums import END_BYTES
from warpfeed.datasets.source import StoreError
from warpfeed.datasets.threads import POLL_SECONDS, check_stop, pause
from warpfeed.datasets.urls import check_url, has_credentials, redact_url, redact_urls_in_text, split_query

Value = TypeVar("Value")

FIRST_PAUSE_SECONDS = 0.5  # each retry waits twice as long as the one before, up to a minute
CONCURRENT_REQUESTS = 16

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "Last-Modified", "created")

# fsspec logs URLs and request headers when it retries. Its event loop inherits the requesting thread's
# context, so these filters drop only the records of this module's requests.
_is_store_request = ContextVar("is_store_request", default=False)
for _logger_name in "fsspec", "fsspec.cached", "fsspec.http":
    logging.getLogger(_logger_name).addFilter(lambda record: not _is_store_request.get())


class File(NamedTuple):
    """A file, a directory or a glob. `Store.describe` sets the fields after `path`."""

    system: Any
    path: str
    size: int = 0
    version: str = ""  # preserved by a copy that preserves modification times
    times: int = 0  # of a local file: SPAN's `file_times`
    is_verified: bool = False  # whether a request for `path` has succeeded

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @property
    def is_http(self) -> bool:
        return "://" in self.path  # only those paths keep their scheme

    @property
    def url(self) -> str:
        """The URL with its credentials. Use `str(file)` in any text that is shown or stored."""
        return self.path if self.is_local else str(self.system.unstrip_protocol(self.path))

    @property
    def bare_path(self) -> str:
        """`path` without an HTTP query."""
        return split_query(self.path)[0] if self.is_http else self.path

    @property
    def name(self) -> str:
        return self.bare_path.rpartition("/")[2]

    @property
    def parent(self) -> "File":
        return self._replace_bare_path(self.bare_path.rpartition("/")[0] or "/")

    def child(self, name: str) -> "File":
        return self._replace_bare_path(f"{self.bare_path.rstrip('/')}/{name}")

    def _replace_bare_path(self, bare_path: str) -> "File":
        path = bare_path + self.path.removeprefix(self.bare_path)
        return File(self.system, path, is_verified=self.is_verified)

    def __repr__(self) -> str:
        return self.url if self.is_local else redact_url(self.url, is_verified=self.is_verified)


class Store:
    """No error that a method raises contains credentials, or is chained to an error that does."""

    def __init__(self, options: Mapping[str, Any], retries: int, timeout: float) -> None:
        self._options, self._retries, self._timeout = options, retries, timeout
        self._creator_pid = os.getpid()

    def parse(self, text: str) -> File:
        if "://" not in text:
            scheme, separator, location = text.partition(":/")
            if separator and scheme in fsspec.available_protocols() and not os.path.exists(text):
                url = redact_url(f"{scheme}://{location}")
                raise ValueError(f"Pass the URL {url} as a str with '://'. pathlib.Path removes one slash.")
            return File(LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        check_url(text)
        token = _is_store_request.set(True)
        try:
            return File(*fsspec.url_to_fs(text, **self._options))  # some file systems connect here
        except Exception as error:
            if not has_credentials(text):
                raise
            failure = _convert_error(error, text, redact_url(text))
        finally:
            _is_store_request.reset(token)
        raise failure

    def get_info(self, file: File) -> Any:
        def get_info(system: Any) -> Any:
            system.invalidate_cache(file.path)
            return system.info(os.path.realpath(file.path) if file.is_local else file.path)

        try:
            return self.request(file, get_info)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise OSError(
                    errno.ELOOP, f"{file} is a symbolic link in a loop. Point it at a shard."
                ) from None
            if error.errno == errno.ENOENT and file.is_local and os.path.islink(file.path):
                raise FileNotFoundError(
                    f"{file} is a broken link to {os.readlink(file.path)}. Restore its target, as with "
                    "git annex get or dvc pull, or remove the link."
                ) from None
            raise

    def describe(self, file: File) -> File:
        """Return `file` with its present size, version and times."""
        status = os.stat(file.path) if file.is_local and os.path.exists(file.path) else None
        info = self.get_info(file)
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        times = status.st_ctime_ns + status.st_mtime_ns if status else 0
        return File(file.system, file.path, info.get("size") or 0, str(version), times, is_verified=True)

    def read(self, file: File) -> bytes:
        """Return the contents of a small file."""
        return bytes(self.request(file, lambda system: system.cat_file(file.path)))

    def read_ends(self, file: File) -> list[bytes]:
        """Return the first `END_BYTES` of a remote `file`, and its last ones if it has ranged reads."""

        def read_ends(system: Any) -> list[bytes]:
            if file.is_http:
                head, has_ranges = sync(system.loop, _read_http_head, system, file.path)
            else:
                head, has_ranges = system.cat_file(file.path, 0, END_BYTES), True
            if not (has_ranges and file.size > END_BYTES):
                return [head]
            return [head, system.cat_file(file.path, file.size - END_BYTES, file.size)]

        return self.request(file, read_ends)

    def request(self, file: File, call: Callable[[Any], Value]) -> Value:
        """Return the result of `call` on the file system of `file`."""
        if file.is_local:
            return call(file.system)
        return self._retry(file, partial(self._watch, lambda: call(self._get_system(file))))

    def download(self, file: File, destination: Path) -> None:
        def get(abandoned: threading.Event, part: Path) -> None:
            self._get_system(file).get_file(file.path, str(part), callback=_Unless(abandoned))
            if (size := part.stat().st_size) < file.size and self._is_unchanged(file):
                raise _TransferError(f"{size:,} of {file.size:,} bytes arrived")

        def attempt() -> None:
            # An attempt that is given up may wake and write on, so each has a file of its own.
            abandoned, part = threading.Event(), destination.with_suffix(f".{time.monotonic_ns()}")
            try:
                self._watch(partial(get, abandoned, part), partial(_size, part))
                part.replace(destination)
            finally:
                abandoned.set()
                part.unlink(missing_ok=True)

        with convert_to_store_error():
            self._retry(file, attempt)
            if not self._is_unchanged(file):
                raise create_changed_error(file)

    def _is_unchanged(self, file: File) -> bool:
        current = self.describe(file)
        return (current.size, current.version) == (file.size, file.version)

    def _get_system(self, file: File) -> Any:
        """Return a file system for this process. An inherited one shares its sockets with the parent."""
        return file.system if os.getpid() == self._creator_pid else _recreate_system(file.system, os.getpid())

    def _retry(self, file: File, attempt: Callable[[], Value]) -> Value:
        tries = 0
        while True:
            tries += 1
            try:
                return attempt()
            except Exception as error:  # each file system has its own types
                failure = _convert_error(error, file.url, str(file), tries)
            # Raised outside the handler, since even `from None` would keep the error as `__context__`.
            if tries > self._retries or not isinstance(failure, StoreError):
                raise failure
            pause(min(FIRST_PAUSE_SECONDS * 2 ** (tries - 1), 60))

    def _watch(self, call: Callable[[], Value], progress: Callable[[], int] = int) -> Value:
        """Give up on a call that makes no progress. Few file systems have a timeout, or can be stopped."""
        outcome: Future[Value] = Future()

        def run() -> None:
            _is_store_request.set(True)
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="warpfeed-request", daemon=True).start()
        seen, since = 0, time.monotonic()
        while not wait([outcome], POLL_SECONDS).done:
            check_stop()
            if (now := progress()) != seen:
                seen, since = now, time.monotonic()
            elif time.monotonic() - since > self._timeout:
                raise _TransferError(f"nothing arrived for {self._timeout:g} seconds")
        return outcome.result()


class _TransferError(OSError):
    """A failed attempt that this module detected. Its message contains no URL."""


class _Unless(fsspec.Callback):  # type: ignore[misc]
    """Ends a download at its next piece."""

    def __init__(self, abandoned: threading.Event) -> None:
        super().__init__()
        self._abandoned = abandoned

    def call(self, *args: Any, **kwargs: Any) -> None:
        if self._abandoned.is_set():
            raise RuntimeError("The download is no longer wanted.")


def create_changed_error(file: File) -> StoreError:
    return StoreError(f"{file} has changed since it was indexed. Make the dataset again.")


@contextmanager
def convert_to_store_error() -> Iterator[None]:
    """Convert errors about a file that was readable when the dataset was created, so that none is skipped."""
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(str(error)) from None


def _convert_error(error: BaseException, url: str, name: str, tries: int = 1) -> Exception:
    """Return an error without credentials for a request's `error`. Only a StoreError is worth a retry."""
    if isinstance(error, ImportError):
        return ImportError(f"Cannot open {name}: {error}")
    # fsspec's HTTP raises FileNotFoundError(url) for any failure, with the true one as the cause.
    if (
        isinstance(error, FileNotFoundError)
        and error.__cause__
        and str(error).startswith(("http:", "https:"))
    ):
        error = error.__cause__
    status, error_number = getattr(error, "status", None), getattr(error, "errno", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError(f"{name} does not exist.")
    if isinstance(error, _TransferError):
        cause = str(error)
    elif has_credentials(url):  # a client or a server may quote any part of the URL, in any encoding
        cause = f"{type(error).__name__}: {status or errno.errorcode.get(error_number or 0, 'no status')}"
    else:  # the message may quote a signed redirect
        cause = f"{type(error).__name__}: {redact_urls_in_text(str(error))}"
    if isinstance(error, PermissionError) or status in (401, 403):
        return PermissionError(f"Access to {name} is denied. {cause}")
    return StoreError(f"Cannot fetch {name} in {tries} tries. {cause}")


async def _read_http_head(system: Any, url: str) -> tuple[bytes, bool]:
    """Return the first `END_BYTES`, and whether the server has ranges. Without them, abort the transfer."""
    session, head = await system.set_session(), b""
    headers = {**system.kwargs.get("headers", {}), "Range": f"bytes=0-{END_BYTES - 1}"}
    async with session.get(system.encode_url(url), **system.kwargs | {"headers": headers}) as response:
        response.raise_for_status()
        while len(head) < END_BYTES and (block := await response.content.read(END_BYTES - len(head))):
            head += block
        return head, response.status == HTTPStatus.PARTIAL_CONTENT


@cache
def _recreate_system(system: Any, pid: int) -> Any:
    """Construct `system` again from its arguments, once for each `pid`."""
    return copy.copy(system)


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
