"""Which epoch each pass over a loader takes, and which pass a saved state describes.

A pass owns its position. It affects later passes only through `PassTracker`, by these rules:

- The pass after a finished one is the following epoch.
- A single process also takes a new epoch after an unfinished pass.
- A rank among others cannot know whether they left that pass too. It stays in the epoch, and so keeps its
  samples, but takes them in another order: the next `attempt`.
- An inspection is a first pass that was left after one batch. On such a rank, or after `set_epoch` or
  `load_state_dict`, the next pass starts where the inspection did.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_OVERTAKES = 2  # longer passes that may end while an open pass stands still, before it counts as abandoned
MAX_RESUMED_INSPECTIONS = 8  # that keep a loaded position. More are taken for a loop that always breaks.


class Position(NamedTuple):
    epoch: int
    step: int = 0  # the number of batches that have been consumed
    attempt: int = 0  # the number of unfinished passes over this epoch before this one


@dataclass(eq=False)
class Pass:
    start: Position
    is_distributed: bool
    step_total: int | None = None  # of the whole epoch, if known
    order_state: dict[str, Any] = field(default_factory=dict)  # what else a state needs to resume this pass
    dataset_identity: str | None = None  # computed for the pass's first saved state
    step_count: int = 0
    is_open: bool = True
    overtake_count: int = 0

    @property
    def position(self) -> Position:
        return self.start._replace(step=self.start.step + self.step_count)


class PassTracker:
    """The passes since the user last chose a position. Earlier ones report to an earlier tracker."""

    def __init__(self, start: Position, is_explicit: bool) -> None:
        self._next, self._is_explicit = start, is_explicit
        self._open_passes: list[Pass] = []
        self._abandoned_pass: Pass | None = None
        self._first_pass: Pass | None = None  # of the epoch, until another begins
        self._epoch_pass_count = self.pass_count = 0

    def __getstate__(self) -> dict[str, Any]:
        """Treat the running passes as abandoned, since a copy has none of their iterators."""
        current = self.get_current_pass()
        return vars(self) | {"_open_passes": [], "_abandoned_pass": current}

    def get_next_position(self, is_concurrent: bool = False) -> Position:
        """Return where a new pass starts. One that `is_concurrent` with a first pass does not repeat that."""
        first = self._first_pass
        if (
            first
            and first.step_count <= 1
            and (first.is_distributed or self._is_explicit)
            and not is_concurrent
        ):
            return first.start
        return self._next

    def get_current_pass(self) -> Pass | None:
        """Return the unfinished pass that a state describes: a running one before any that inspects it."""
        passes = [*self._open_passes, *filter(None, [self._abandoned_pass])]
        return max(passes, key=lambda p: (p.is_open and p.step_count > 1, p.step_count), default=None)

    def begin_pass(self, current: Pass) -> None:
        epoch, _, attempt = current.start
        self._next = Position(epoch, 0, attempt + 1) if current.is_distributed else Position(epoch + 1)
        self._epoch_pass_count += 1
        is_repeat = self._first_pass is not None and self._first_pass.start == current.start
        may_inspect = (
            is_repeat and current.start.step > 0 and self._epoch_pass_count <= MAX_RESUMED_INSPECTIONS
        )
        self._first_pass = current if self._epoch_pass_count == 1 or may_inspect else None
        self._open_passes.append(current)
        self._abandoned_pass = None
        self.pass_count += 1

    def advance_pass(self, current: Pass) -> None:
        current.step_count += 1
        current.overtake_count = 0
        if current not in self._open_passes:
            self._open_passes.append(current)
        # `zip` and `islice` take every batch without exhausting the iterator.
        if current.position.step == current.step_total and current.step_count > 1:
            self._finish_epoch(current)

    def end_pass(self, current: Pass, is_exhausted: bool) -> None:
        if is_exhausted:
            self._finish_epoch(current)
        if is_exhausted or current is self.get_current_pass():
            self._abandoned_pass = None if is_exhausted else current
        current.is_open = False
        for other in self._open_passes:
            if is_exhausted or current.step_count > other.step_count:
                other.overtake_count += MAX_OVERTAKES if other.step_count <= 1 else 1
        self._open_passes = [p for p in self._open_passes if p.is_open and p.overtake_count < MAX_OVERTAKES]

    def _finish_epoch(self, current: Pass) -> None:
        """Undo the effects of passes that came and went during `current`."""
        epoch = max(other.start.epoch for other in [current, *self._open_passes])
        self._next = Position(current.start.epoch + 1 if current.is_distributed else epoch + 1)
        self._first_pass, self._epoch_pass_count, self._is_explicit = None, 0, False
