"""Threads that stop soon after their work is no longer wanted, or the interpreter begins to exit."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

Value = TypeVar("Value")

POLL_SECONDS = 0.05

_Task = tuple[Future[Any], Callable[[], Any]]

_current = threading.local()
_exiting = threading.Event()
_workers: dict[threading.Thread, "ThreadPool"] = {}  # the running threads of all pools


class Stopped(BaseException):
    """Unwinds a task whose result nobody waits for."""


def obey(stop: threading.Event) -> None:
    """From now on, `check_stop` on this thread heeds `stop`."""
    _current.stop = stop


def check_stop() -> None:
    if (stop := getattr(_current, "stop", None)) and (stop.is_set() or _exiting.is_set()):
        raise Stopped


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_stop()
        time.sleep(min(left, POLL_SECONDS))


def result(future: Future[Value]) -> Value:
    while not wait([future], POLL_SECONDS).done:
        check_stop()
    return future.result()


class ThreadPool(Executor):
    """An executor that accepts tasks until the last non-daemon thread has ended.

    `ThreadPoolExecutor` refuses them once the main thread returns, while another may still be training.
    """

    def __init__(self, max_workers: int, name: str, initializer: Callable[[], None] = lambda: None) -> None:
        self._max_workers, self._name, self._initializer = max_workers, name, initializer
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()  # None ends the workers
        self._idle_tokens: SimpleQueue[None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock, self._is_shut_down, self._pid = threading.Lock(), False, os.getpid()

    def submit(self, function: Callable[..., Value], /, *arguments: Any, **keywords: Any) -> Future[Value]:
        future: Future[Value] = Future()
        if self._pid != os.getpid():
            raise RuntimeError(f"The {self._name} threads belong to the parent of this forked process.")
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError(f"The {self._name} threads have been shut down.")
            self._tasks.put((future, partial(function, *arguments, **keywords)))
            if len(self._threads) < self._max_workers:
                try:
                    self._idle_tokens.get_nowait()
                except Empty:
                    self._start_worker()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pid != os.getpid():  # the threads were not forked, and may have held a lock
            return
        with self._lock:
            self._is_shut_down = True
        with suppress(Empty):
            while cancel_futures and (task := self._tasks.get_nowait()):
                task[0].cancel()
                task[0].set_running_or_notify_cancel()
        self._tasks.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _start_worker(self) -> None:
        name = f"{self._name}_{len(self._threads)}"
        thread = threading.Thread(target=self._run_worker, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _run_worker(self) -> None:
        _workers[threading.current_thread()] = self
        is_initialized = False
        while task := self._tasks.get():
            if task[0].set_running_or_notify_cancel():
                try:
                    if not is_initialized:
                        self._initializer()
                        is_initialized = True
                    task[0].set_result(task[1]())
                except BaseException as error:
                    task[0].set_exception(error)
            del task  # its arguments and its result may hold large buffers
            if len(self._threads) < self._max_workers:
                self._idle_tokens.put(None)
        self._tasks.put(None)
        del _workers[threading.current_thread()]


@contextmanager
def thread_pool(name: str, threads: int, start: Callable[[], None] = lambda: None) -> Iterator[ThreadPool]:
    """A pool that drops its waiting tasks on exit, and stops the running ones without waiting for them."""
    stop = threading.Event()

    def begin() -> None:
        obey(stop)
        start()

    pool = ThreadPool(threads, f"warpfeed-{name}", begin)
    try:
        yield pool
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


@atexit.register
def _join_workers() -> None:
    """Stop all workers before the interpreter frees the memory that their native calls use."""
    _exiting.set()
    workers = _workers.copy()
    for pool in workers.values():
        pool.shutdown(wait=False, cancel_futures=True)
    for thread in workers:
        thread.join()


os.register_at_fork(after_in_child=_workers.clear)
