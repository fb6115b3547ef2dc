"""Whole-batch tensors for images of one size."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.ops.jit import jit
from warpfeed.ops.ragged import Ints
from warpfeed.ops.resample.format import Format, as_bits


class Stacks:
    """An NCHW tensor for each of a bundle's batches, in each of some views. Rows count across the batches.

    A batch's views are parts of one allocation, since each costs turns at the GIL to make and to hand over.
    """

    def __init__(self, counts: Sequence[int], views: int, device: torch.device, format: Format) -> None:
        self.counts, self._views, self.device, self.format = counts, views, device, format
        self.wholes: list[torch.Tensor] = []  # the allocations, from the first `reserve` on
        self._making = threading.Lock()

    def reserve(self, rows: Ints, size: Sequence[int]) -> Ints:
        """The addresses of these rows, in one view after another. The first call sets the size."""
        with self._making:
            if not self.wholes:
                height, width = size
                counts = (self._views * count for count in self.counts)
                self.wholes = [self.format.empty(self.device, height, width, count) for count in counts]
        spans = np.array([(whole.data_ptr(), whole.nbytes) for whole in self.wholes])
        return _addresses(spans, np.array(self.counts), self._views, rows)

    @cached_property
    def tensors(self) -> list[Sequence[torch.Tensor]]:
        """By batch and view. Unlike torch's views, the parts count no shared version."""
        return [whole.unsafe_chunk(self._views) if self._views > 1 else [whole] for whole in self.wholes]

    @cached_property
    def bits(self) -> list[tuple[NDArray[Any], ...]]:
        """By row and view, for NumPy to write to."""
        return [row for views in self.tensors for row in zip(*map(as_bits, views), strict=True)]


@jit
def _addresses(spans: Ints, counts: Ints, views: int, rows: Ints) -> Ints:
    addresses = np.empty(views * len(rows), np.int64)
    batch = begin = 0
    for number, row in enumerate(rows):
        while not begin <= row < begin + counts[batch]:
            batch, begin = (0, 0) if row < begin else (batch + 1, begin + counts[batch])
        step = spans[batch, 1] // (views * counts[batch])
        for view in range(views):
            addresses[view * len(rows) + number] = spans[batch, 0] + step * (
                view * counts[batch] + row - begin
            )
    return addresses
