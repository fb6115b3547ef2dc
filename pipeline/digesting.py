"""The output of a recipe with a digest: a row of numbers in place of each image."""

from weakref import WeakKeyDictionary

import numpy as np

from warpfeed.batch import Result
from warpfeed.bundle import Bundle
from warpfeed.ops.cuda.gpu import Gpu, Lane
from warpfeed.ops.cuda.work import Work
from warpfeed.ops.digests import Collect, Digest, Digested
from warpfeed.ops.ragged import Ints, Ragged
from warpfeed.ops.stage import Stage
from warpfeed.output import Output
from warpfeed.track import Track


class DigestOutput(Output):
    def __init__(self, bundle: Bundle, gpu: Gpu, digest: Digest) -> None:
        super().__init__(bundle, gpu)
        self._digest, self._table = digest, np.empty((sum(bundle.batch_sizes), digest.columns), np.int64)
        self._owners: list[object] = []
        self._planned: WeakKeyDictionary[Work, tuple[Ints, Collect]] = WeakKeyDictionary()

    def write(self, work: Work, track: Track, rows: Ints, stage: Stage, images: Ragged) -> None:
        self._planned[work] = rows, self._digest.plan(work, stage, images, track.format.channels)

    def settle(self, work: Work, lane: Lane, rows: Ints) -> None:
        """A row that the kernels gave up on is taken too, and written again or dropped later."""
        rows, collect = self._planned.pop(work)
        self._table[rows], owners = collect(work, lane)
        self._owners.append(owners)

    def finish(self) -> list[Result]:
        return [
            self._bundle.result(number, Digested(self._table[list(rows)], self._owners), [], [])
            for number, rows in enumerate(self._bundle.kept_rows())
        ]
