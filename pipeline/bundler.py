"""Choosing how many batches are planned at once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from warpfeed.batch import Request, Result
from warpfeed.bundle import Bundle
from warpfeed.flights import Job
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.timings import Timings

# A bundle takes as many batches as fit in all of these, times its scale.
BUNDLE_IMAGES = 512
BUNDLE_OUTPUT_BYTES = 320 << 20
BUNDLE_SCRATCH_BYTES = 640 << 20
UNSIZED_IMAGES = 64  # in place of the first, where the recipe sets no size
VIEWS_OUTPUT_BYTES = 480 << 20  # in place of the second, where unlike views multiply the cost of planning
SINGLE_BATCHES = 2  # at the start of an epoch, where the caller is waiting

# The scale doubles after so many bundles in a row that spent half of their time on what larger ones spare. A
# model that takes longer than the loader thus never pays for them with its memory.
MAX_SCALE = 4
PATIENCE = 12
CHANCES = 500  # bundles from files, and as many from a cache. Later ones do not grow, so memory settles.
FEW_FILES = 1 / 8  # of a bundle's, up to which Pillow is waited for once, and is not the limit
FREE_BYTES = 8 << 30  # that the device must have for each unit of the new scale
READ_BYTES = 80 << 20  # of a bundle that may still grow. With more, copying its files is the limit.


class Batches(NamedTuple):
    requests: Sequence[Request]
    scale: int


class Bundler:
    """Groups a loader's batches by what its latest ones cost."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._images, self.scale = gpu, 0, 1
        self._streak = 0  # of bundles that were too small, or if negative that waited for the consumer
        self._seen = np.zeros(5)
        self._paced: Counter[bool] = Counter()  # bundles, by whether they came from a cache

    def group(self, requests: Iterable[Request]) -> Iterator[Batches]:
        bundle: list[Request] = []
        for step, request in enumerate(requests):
            bundle.append(request)
            if step < SINGLE_BATCHES or (len(bundle) + 1) * len(request.indices) > self._images * self.scale:
                yield Batches(bundle, self.scale)
                bundle = []
        if bundle:
            yield Batches(bundle, self.scale)

    def observe(self, job: Job, results: Sequence[Result] = ()) -> None:
        """Of a job that has started. With ops beyond the head, only `results` tell what it costs."""
        recipe = job.bundle.recipe
        is_bounded = recipe.sets_size or not any(track.tail for track in recipe.tracks)
        if recipe.digest:  # its caller has sized the batches as bundles
            self._images = max(job.bundle.batch_sizes)
        # A job without flights had all its rows dropped.
        elif is_bounded and job.scratch_bytes and bool(results) != recipe.ends_at_head:
            result_bytes = sum(tensor.nbytes for result in results for tensor in result.tensors)
            output_bytes = max(job.output.nbytes, result_bytes, 1)
            most_bytes = VIEWS_OUTPUT_BYTES if len(recipe.tracks) > 1 else BUNDLE_OUTPUT_BYTES
            share = min(most_bytes / output_bytes, BUNDLE_SCRATCH_BYTES / job.scratch_bytes)
            most = BUNDLE_IMAGES if recipe.sets_size else UNSIZED_IMAGES
            self._images = min(most, int(share * sum(job.bundle.batch_sizes)))

    def pace(self, bundle: Bundle, timings: Timings) -> None:
        """After each bundle. Only those whose results have a known size may grow."""
        if not (bundle.recipe.sets_size or bundle.recipe.digest):
            return
        is_cached, step = bool(bundle.cached.any()), self._judge(bundle, timings)
        self._paced[is_cached] += 1
        self._streak = self._streak + step if self._streak * step > 0 else step
        if self._streak <= -PATIENCE:
            self.scale, self._streak = 1, 0
        elif self._streak >= PATIENCE and self.scale < MAX_SCALE and self._paced[is_cached] <= CHANCES:
            has_room = self._gpu.free_memory() >= 2 * self.scale * FREE_BYTES
            is_light = bundle.lengths[~bundle.cached].sum() <= READ_BYTES
            self.scale, self._streak = self.scale * (2 if has_room and is_light else 1), 0

    def _judge(self, bundle: Bundle, timings: Timings) -> int:
        """1 if a larger bundle would have been faster, and -1 if the consumer did not need this one yet.

        Each doubling spares planning. The first also fills the GPU, and halves the waits for odd files.
        """
        now = np.array([timings.planning, timings.gpu, timings.pillow, timings.consumer, timings.total])
        (spared, gpu, pillow, consumer, total), self._seen = (now - self._seen).tolist(), now
        if self.scale == 1:
            spared += gpu + pillow * (len(bundle.pillow_reasons) <= FEW_FILES * len(bundle.lengths))
        return int(spared > total / 2) - int(consumer > total / 2)
