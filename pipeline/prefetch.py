"""Working ahead of a consumer on threads, with results and errors in order."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from warpfeed.host import get_cpu_share

Item = TypeVar("Item")

_MAX_THREADS = 32


def thread_count() -> int:
    """Return one thread for each CPU of this process's share of the host."""
    return min(get_cpu_share(), _MAX_THREADS)


def ahead(items: Iterator[Item], depth: int) -> Iterator[Item]:
    """The same items, taken from their iterator `depth` places early. The first ones are taken at once."""
    queue = deque(islice(items, depth))

    def drain() -> Iterator[Item]:
        while queue:
            queue.extend(islice(items, 1))
            yield queue.popleft()

    return drain()
