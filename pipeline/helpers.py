"""Processes that run Pillow.

Pillow releases the GIL to decode, but holds it to parse headers and to copy pixels. On threads, that limits
it to a few cores and slows the training loop. A helper is a fresh interpreter that imports Pillow alone: it
inherits nothing, starts at once, and ends when its socket closes.
"""

import os
import socket
import subprocess
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any

from warpfeed import helper_main
from warpfeed.chunk import Chunk
from warpfeed.datasets.source import Bytes
from warpfeed.helper_main import receive, receive_header, send_header
from warpfeed.ops import pillow

FILES_WITHOUT = 64  # so few are decoded sooner than a process starts
MAX_LOSSES = 8  # helpers that may die or fail to start, before the threads take over for good

_SOCKET_BYTES = 4 << 20
_GAP_BYTES = 4096  # files this close go in one piece
# Keeps one task's worth of freed memory, which the system would otherwise take back and fault in again.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(4 << 20), "MALLOC_TRIM_THRESHOLD_": str(16 << 20)}

# A file's pixel shape, why it needed Pillow, and its orientation. None leaves the file to this process.
Outcome = tuple[pillow.Shape, str, int] | None

# A fork waits while a helper starts, since the child would hold descriptors that no `_Helper` lists yet.
_spawn_lock = threading.RLock()
_live_helpers: weakref.WeakSet["_Helper"] = weakref.WeakSet()


def _disown_helpers() -> None:
    for helper in _live_helpers:
        helper.disown()
    _spawn_lock.release()


os.register_at_fork(
    before=_spawn_lock.acquire, after_in_parent=_spawn_lock.release, after_in_child=_disown_helpers
)


class Helpers:
    """As many as threads ask for at once. After a fork, the child starts its own.

    `state` is always the result of `capture_state`, which helpers reproduce.
    """

    def __init__(self) -> None:
        self._all: list[_Helper] = []
        self._idle: list[_Helper] = []
        self._files = self._losses = 0
        self._rejected_state: str | None = None
        self.close = weakref.finalize(self, _end_all, self._all)

    def are_worth(self, files: int) -> bool:
        self._files += files
        return self._files > FILES_WITHOUT and self._losses < MAX_LOSSES

    def decode(
        self,
        files: Chunk,
        options: pillow.DecodeOptions,
        state: str,
        budget: int,
        allocate: Callable[[int], Bytes],
    ) -> tuple[list[Outcome], Bytes]:
        """The first files' outcomes, and their pixels end to end. The last one may exceed the budget."""
        helper = None
        try:
            if state != self._rejected_state:
                helper = self._take()
                patched_member = helper.restore_state(state)
                result = None if patched_member else helper.decode(files, [options, budget], allocate)
                self._idle.append(helper)
                if result:
                    return result
                self._rejected_state = state
                warnings.warn(
                    f"{patched_member} has been replaced in this process, so Pillow decodes on threads and "
                    "not in helper processes, which is slower. Undo the patch to use them.",
                    stacklevel=1,
                )
        except (OSError, EOFError):
            self._losses += 1
            if helper:
                helper.end()
        return [None] * len(files.rows), allocate(0)

    def _take(self) -> "_Helper":
        with suppress(IndexError):
            while not (helper := self._idle.pop()).is_owned:
                pass
            return helper
        with _spawn_lock:
            if not self.close.alive:
                raise EOFError
            self._all.append(helper := _Helper())
            _live_helpers.add(helper)
            return helper


def _end_all(helpers: list["_Helper"]) -> None:
    with _spawn_lock:
        for helper in helpers:
            helper.process.kill()
    for helper in helpers:
        helper.end()


class _Helper:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._in_use, self.is_owned = threading.Lock(), True
        self._state: str | None = None
        with theirs:
            for end in self._socket, theirs:
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-S", helper_main.__file__, pillow.__file__],
                stdin=theirs.fileno(),
                env=_MALLOC | os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the loader to handle
            )

    def restore_state(self, state: str) -> str | None:
        """Apply `state` in the process, or return the name of the patched member that prevents this."""
        if state == self._state:
            return None
        with self._in_use:
            send_header(self._socket, state)
            patched_member: str | None = receive_header(self._socket)
        if not patched_member:
            self._state = state
        return patched_member

    def decode(
        self, files: Chunk, parameters: list[Any], allocate: Callable[[int], Bytes]
    ) -> tuple[list[Outcome], Bytes]:
        runs, places, size = _runs(files)
        with self._in_use:
            send_header(self._socket, [*parameters, size, places])
            for start, end in runs:
                self._socket.sendall(files.buffer[start:end].data)
            outcomes = receive_header(self._socket)
            pixels = allocate(sum(prod(outcome[0]) for outcome in outcomes if outcome))
            return outcomes, receive(self._socket, pixels)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        with self._in_use:
            self._socket.close()

    def disown(self) -> None:
        """In a forked child, close its copy of the socket, and keep `end` from killing the process."""
        self._socket.close()
        self._in_use, self.is_owned = threading.Lock(), False
        self.process.returncode = 0


def _runs(files: Chunk) -> tuple[list[Any], list[tuple[int, int]], int]:
    """The parts of the buffer to send, each file's start and length in what is sent, and its size."""
    runs: list[list[int]] = []
    places, size = [], 0
    for start, length in zip(files.offsets.tolist(), files.spans["length"].tolist(), strict=True):
        if not runs or start - runs[-1][1] > _GAP_BYTES:
            runs.append([start, start])
        size += start + length - runs[-1][1]
        runs[-1][1] = start + length
        places.append((size - length, length))
    return runs, places, size
