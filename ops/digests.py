"""Turning each finished 8-bit image into a row of numbers, in the chain of launches that decodes it.

No image outlives that chain or gets a tensor, so a batch of whole photographs takes little memory and no
Python for each image.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from warpfeed.ops.cuda.gpu import Lane
from warpfeed.ops.cuda.work import Work
from warpfeed.ops.jpeg.encoder import encode_jpegs
from warpfeed.ops.ragged import Ints, Ragged, pack
from warpfeed.ops.resample.gpu import store
from warpfeed.ops.stage import Stage
from warpfeed.ops.sums import SUM_COLUMNS, sum_levels


class Digested(NamedTuple):
    rows: Ints
    owners: object = None  # of the memory that they point to


Collect = Callable[[Work, Lane], Digested]  # once the work has finished, and before its lane takes other work


class Digest:
    """This one keeps nothing, for a caller who only asks whether images decode."""

    columns: ClassVar[int] = 0

    def plan(self, work: Work, stage: Stage, images: Ragged, channels: int) -> Collect:
        """Add the launches that take `images` through `stage`, and digest the results."""
        return lambda work, lane: Digested(np.empty((stage.sizes.shape[1], 0), np.int64))


class Sums(Digest):
    columns = SUM_COLUMNS

    def plan(self, work: Work, stage: Stage, images: Ragged, channels: int) -> Collect:
        sums = sum_levels(work, store(work, stage, images, channels), stage.sizes)
        return lambda work, lane: Digested(
            work.download_table(lane, sums, (stage.sizes.shape[1], SUM_COLUMNS))
        )


@dataclass(frozen=True)
class Jpegs(Digest):
    """A row is a file's address in host memory, and its length."""

    quality: int
    columns = 2

    def plan(self, work: Work, stage: Stage, images: Ragged, channels: int) -> Collect:
        results = store(work, stage, images, channels)
        files, sizes = encode_jpegs(work, results, stage.sizes, channels == 1, self.quality)

        def collect(work: Work, lane: Lane) -> Digested:
            lengths = work.download_table(lane, sizes, files.shape)
            data = work.download(lane, files, lengths)
            return Digested(np.column_stack([data.ctypes.data + pack(lengths)[0], lengths]), data)

        return collect
