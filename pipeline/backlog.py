"""Running tasks whose cost in memory is known only afterwards, ahead of a consumer and within a budget."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Generic, TypeVar

Task = TypeVar("Task")
Value = TypeVar("Value")


class _Group(Generic[Task, Value]):
    def __init__(self, run: Callable[[Task], tuple[Value, Sequence[Task]]], tasks: Iterable[Task]) -> None:
        self.run, self.waiting = run, deque(tasks)
        self.started: deque[Future[Value]] = deque()


class Backlog(Generic[Task, Value]):
    """Keeps `width` tasks running: those of the group that the consumer waits for, then the oldest group's.

    A pool's own queue would put what a task leaves to do behind all later groups.
    """

    def __init__(self, pool: Executor, width: int, has_room: Callable[[], bool]) -> None:
        self._pool, self._width, self._has_room = pool, width, has_room
        self._groups: list[_Group[Task, Value]] = []
        self._awaited: _Group[Task, Value] | None = None
        self._running = 0
        self._lock = threading.Lock()

    def start(
        self, run: Callable[[Task], tuple[Value, Sequence[Task]]], tasks: Iterable[Task]
    ) -> Iterator[Value]:
        """Begin at once. `run` gives a value, and further tasks. The result waits for each value in turn."""
        group = _Group(run, tasks)
        with self._lock:
            self._groups.append(group)
            self._fill()
        return self._values(group)

    def _values(self, group: _Group[Task, Value]) -> Iterator[Value]:
        while True:
            with self._lock:
                self._awaited = group
                if group.waiting and not group.started:
                    self._submit(group)
                self._fill()
                if not group.started:
                    self._groups.remove(group)
                    self._awaited = None
                    return
            yield group.started.popleft().result()

    def _fill(self) -> None:
        """Without room, only the awaited group goes on, and no further ahead than keeps the pool busy."""
        while self._running < self._width:
            awaited = self._awaited if self._awaited and self._awaited.waiting else None
            group = awaited or next((group for group in self._groups if group.waiting), None)
            if not group or not ((awaited and len(group.started) < self._width) or self._has_room()):
                return
            self._submit(group)

    def _submit(self, group: _Group[Task, Value]) -> None:
        group.started.append(self._pool.submit(self._run, group, group.waiting[0]))
        group.waiting.popleft()
        self._running += 1

    def _run(self, group: _Group[Task, Value], task: Task) -> Value:
        left: Sequence[Task] = ()
        try:
            value, left = group.run(task)
            return value
        finally:
            with self._lock, suppress(RuntimeError):  # the pool has been shut down
                self._running -= 1
                group.waiting.extendleft(left)
                self._fill()
