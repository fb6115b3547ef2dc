"""Where a loader's time goes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

Item = TypeVar("Item")
Phase = Literal["reading", "pillow", "planning", "gpu", "consumer"]

_TITLES = {
    "reading": "waiting for reads",
    "pillow": "waiting for Pillow",
    "planning": "planning and launching",
    "gpu": "waiting for the GPU",
    "consumer": "waiting for the consumer",
}


@dataclass
class Timings:
    """The seconds of the thread that puts batches together, which is always in one of five phases.

    The stages overlap, so a phase is the time for which its stage held the others up.
    """

    reading: float = 0
    pillow: float = 0
    planning: float = 0
    gpu: float = 0
    consumer: float = 0
    stalled: float = 0  # for which the consumer waited for a batch
    images: int = 0
    cached: int = 0  # of them, that came from the loader's cache
    pillow_files: Counter[str] = field(default_factory=Counter)  # that the kernels do not take, by reason

    @property
    def total(self) -> float:
        return self.reading + self.pillow + self.planning + self.gpu + self.consumer

    def __str__(self) -> str:
        seconds = {title: getattr(self, phase) for phase, title in _TITLES.items()}
        total = self.total
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.pillow_files.most_common())
        return "\n".join(
            [
                f"{self.images:,} images in {total:.2f} s; the consumer waited for {self.stalled:.2f} s",
                *(f"  {title:25}{part:9.2f} s {part / (total or 1):4.0%}" for title, part in seconds.items()),
                f"Files left to Pillow: {reasons or 'none'}",
                *([f"Files from the cache: {self.cached:,}"] if self.cached else ()),
            ]
        )


class Stopwatch:
    """Adds one thread's time to the phase that it is in."""

    def __init__(self, timings: Timings) -> None:
        self._timings, self._since = timings, time.perf_counter()
        self._phase: Phase = "planning"

    @contextmanager
    def __call__(self, phase: Phase) -> Iterator[None]:
        earlier = self._switch(phase)
        try:
            yield
        except Exception:  # not when a generator is closed, which may be long after its last use
            self._switch(earlier)
            raise
        self._switch(earlier)

    def next(self, items: Iterator[Item], phase: Phase) -> Item | None:
        with self(phase):
            return next(items, None)

    def _switch(self, phase: Phase) -> Phase:
        earlier, now = self._phase, time.perf_counter()
        vars(self._timings)[earlier] += now - self._since
        self._phase, self._since = phase, now
        return earlier
