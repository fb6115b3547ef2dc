"""The tensors that receive one view of a bundle's images, or of its masks."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.ops.axis import Pairs, uniform
from warpfeed.ops.dense import Images, addresses_of, tensors_of
from warpfeed.ops.ragged import Ints
from warpfeed.ops.resample.format import Format, as_bits
from warpfeed.stacks import Stacks

WAITING_BYTES = 256 << 20  # of images of no set size that wait for a recipe's tail


class Tail(NamedTuple):
    run: Callable[[Sequence[int], Images], Images]  # on some rows' images
    format: Format  # of its results


class Canvas:
    """For each batch, one NCHW tensor if its images have the same size, else a CHW tensor for each.

    Rows count across the batches. They arrive in groups and in any order, so unless the recipe sets the
    size, what a batch is may be known only at the end.
    """

    def __init__(
        self, stacks: Stacks, view: int, sets_size: bool, stack: bool = True, tail: Tail | None = None
    ) -> None:
        """`view` is its place in `stacks`, which only views of a set size can share."""
        self._stacks, self._view, self._format = stacks, view, stacks.format
        self._sets_size, self._stack, self._tail = sets_size, stack, tail
        self._loose: dict[int, torch.Tensor] = {}
        self._completed: dict[int, torch.Tensor] = {}  # that have been through the tail
        self._written: set[int] = set()  # loose rows that wait for the tail
        self._reserving = threading.Lock()
        self._has_unbounded_tail = bool(tail) and not sets_size

    @property
    def is_stacked(self) -> bool:
        return not (self._loose or self._completed)

    @property
    def nbytes(self) -> int:
        wholes = () if self._view else self._stacks.wholes  # the first view counts for all that share them
        return sum(tensor.nbytes for tensor in [*wholes, *self._loose.copy().values()])

    def can_take(self, sizes: Pairs) -> bool:
        """Whether images of these sizes are few enough to be stored at once."""
        return not self._has_unbounded_tail or self._format.nbytes(sizes) <= WAITING_BYTES

    def reserve(self, rows: Ints, sizes: Pairs) -> Ints:
        """Make room for images of these sizes, and return their addresses.

        A row that is reserved again, for a repair or a substitute, loses all that was stored for it.
        """
        with self._reserving:
            for row in () if self.is_stacked else rows.tolist():
                self._loose.pop(row, None)
                self._completed.pop(row, None)
                self._written.discard(row)
            if self._fits_stacks(rows, sizes):
                return self._stacks.reserve(rows, sizes[:, 0].tolist())
            images = [self._format.empty(self._stacks.device, *size) for size in sizes.T.tolist()]
            self._loose.update(zip(rows.tolist(), images, strict=True))
            return addresses_of(images)

    def bits(self, row: int) -> NDArray[Any]:
        """A reserved row on the CPU, for NumPy to write to."""
        return as_bits(self._loose[row]) if row in self._loose else self._stacks.bits[row][self._view]

    def settle(self, rows: Ints) -> None:
        """These rows are written. A batch of whole images might not fit, so their tail may run now."""
        if self._has_unbounded_tail:
            self._written.update(row for row in rows.tolist() if row in self._loose)
            if sum(self._loose[row].nbytes for row in self._written) > WAITING_BYTES // 2:
                self._complete_early({row: self._loose.pop(row) for row in sorted(self._written)})
                self._written.clear()

    def batch(self, number: int, rows: Sequence[int]) -> Images:
        """Of the rows that it has kept, once all are written."""
        counts, stack = self._stacks.counts, self._stack_of(number)
        if stack is not None and len(rows) == counts[number] and self.is_stacked:
            return self._complete(rows, stack)
        by_row = dict(enumerate(() if stack is None else stack, sum(counts[:number]))) | self._loose
        waiting = {row: by_row[row] for row in rows if row not in self._completed}
        if self._tail and self._completed:
            self._complete_early(waiting)
            return self._tail.format.gather([self._completed[row] for row in rows])
        images = list(waiting.values())
        return self._complete(rows, self._format.gather(images) if self._stack else images)

    def memory_of(self, number: int, images: Images) -> list[torch.Tensor]:
        """The allocations that hold what became of a batch."""
        return [self._stacks.wholes[number]] if images is self._stack_of(number) else tensors_of(images)

    def _stack_of(self, number: int) -> torch.Tensor | None:
        return self._stacks.tensors[number][self._view] if self._stacks.wholes else None

    def _complete(self, rows: Sequence[int], images: Images) -> Images:
        return self._tail.run(rows, images) if self._tail else images

    def _complete_early(self, images: dict[int, torch.Tensor]) -> None:
        if images:
            results = self._complete(list(images), list(images.values()))
            self._completed.update(zip(images, results, strict=True))

    def _fits_stacks(self, rows: Ints, sizes: Pairs) -> bool:
        """Whether these rows go into whole-batch tensors, which are made when that is sure to pay."""
        if self._sets_size or not self._stack:
            return self._stack
        if wholes := self._stacks.wholes:
            return bool(np.equal(sizes.T, wholes[0].shape[2:]).all())
        return len(rows) == sum(self._stacks.counts) and uniform(sizes)
