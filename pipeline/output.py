"""Putting a bundle's batches together, from each view's images and from the targets."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch

from warpfeed.batch import Result
from warpfeed.bundle import Bundle
from warpfeed.canvas import Canvas, Tail
from warpfeed.datasets.annotations import Mask
from warpfeed.objects import Followed, follow_objects
from warpfeed.ops.axis import Pairs
from warpfeed.ops.cuda.gpu import Gpu, Lane
from warpfeed.ops.cuda.work import Work
from warpfeed.ops.dense import Images, empty_images, tensors_of
from warpfeed.ops.op import Batch
from warpfeed.ops.ragged import Ints, Ragged
from warpfeed.ops.resample.format import Format
from warpfeed.ops.resample.gpu import MAX_IMAGES, resample
from warpfeed.ops.stage import Stage
from warpfeed.stacks import Stacks
from warpfeed.track import Track

MASK_FORMAT = Format(torch.float32, 1, False)  # until their batch is finished
MOST_BYTES = 640 << 20  # of several batches' images of no set size


class Overgrown(Exception):
    """A bundle's images are far larger than earlier ones, so its batches have to go one at a time."""


class Output:
    def __init__(self, bundle: Bundle, gpu: Gpu | None) -> None:
        self._bundle, self._recipe, self._gpu = bundle, bundle.recipe, gpu
        self.results: list[Result] = []
        self._device = gpu.device if gpu else torch.device("cpu")
        self._shared = {
            track: self._new_stacks(len(track.views), track.format)
            for track in self._recipe.tracks
            if track.sets_size and self._recipe.stack
        }
        self.views = [self._new_canvas(view, track) for view, track in enumerate(self._recipe.views)]
        # Also without masks, since those of a dataset that failed for all rows show only in the substitutes.
        self.masks = [
            Canvas(self._new_stacks(1, MASK_FORMAT), 0, track.has_final_size) for track in self._recipe.views
        ]

    @property
    def nbytes(self) -> int:
        return sum(canvas.nbytes for canvas in self.views + self.masks)

    def can_take(self, track: Track, sizes: Pairs) -> bool:
        """Whether one launch may make images of these sizes, which are those of all of a track's views."""
        return sizes.shape[1] <= MAX_IMAGES and self.views[track.views[0]].can_take(sizes)

    def reserve(self, track: Track, rows: Ints, sizes: Pairs) -> Ints:
        """Make room for one view of these rows after another, and return their addresses."""
        if shared := self._shared.get(track):
            return shared.reserve(rows, sizes[:, 0].tolist())
        is_gamble = len(self._bundle.batch_sizes) > 1 and not track.sets_size
        if is_gamble and self.nbytes + track.format.nbytes(sizes) > MOST_BYTES:
            raise Overgrown
        addresses = [
            self.views[view].reserve(rows, sizes[:, number * len(rows) : (number + 1) * len(rows)])
            for number, view in enumerate(track.views)
        ]
        return np.concatenate(addresses)

    def write(self, work: Work, track: Track, rows: Ints, stage: Stage, images: Ragged) -> None:
        """Add the launches that take these rows' decoded images through a track's head."""
        resample(work, stage, images, self.reserve(track, rows, stage.sizes), track.format)

    def settle(self, work: Work, lane: Lane, rows: Ints) -> None:
        """A work has finished, and these rows' images are written."""
        for canvas in self.views:
            canvas.settle(rows)

    def finish(self) -> list[Result]:
        """Once all rows are written or dropped. After an error, `results` has the batches before it."""
        bundle, kept, annotation = self._bundle, self._bundle.kept_rows(), self._bundle.targets.annotation
        is_idle = bundle.targets.sent and self._recipe.ends_at_head and not annotation
        is_idle = is_idle and all(canvas.is_stacked for canvas in self.views)
        if not bundle.targets.sent:
            bundle.targets.send(kept, self._device)
        followed = [self._follow(view, kept) for view in range(len(self.views))] if annotation else []
        try:
            for number, rows in enumerate(kept):
                self.results.append(self._result(number, rows, [own[number] for own in followed]))
        finally:
            if self._gpu and not is_idle:
                ready = self._gpu.mark_pool()
                self.results = [result._replace(ready=ready) for result in self.results]
        return self.results

    def _new_canvas(self, view: int, track: Track) -> Canvas:
        run = partial(_complete, self._bundle, self._gpu, view)
        tail = Tail(run, track.result_format) if track.tail else None
        shared = self._shared.get(track)
        place = (shared, track.views.index(view)) if shared else (self._new_stacks(1, track.format), 0)
        return Canvas(*place, track.sets_size, self._recipe.stack, tail)

    def _new_stacks(self, views: int, format: Format) -> Stacks:
        return Stacks(self._bundle.batch_sizes, views, self._device, format)

    def _create_empty_batch(self, view: int) -> torch.Tensor:
        track = self._recipe.views[view]
        dtype, _, channels_last = track.result_format
        return empty_images(track.empty_shape, channels_last, dtype, self._device)

    def _follow(self, view: int, kept: Sequence[Sequence[int]]) -> list[Followed]:
        """Each batch's masks or boxes, as they lie in a view."""
        if self._bundle.targets.annotation is not Mask:
            return follow_objects(self._bundle, view, kept, self._device)
        batches = (
            _as_integers(self.masks[view].batch(index, rows) if rows else self._create_empty_batch(view))
            for index, rows in enumerate(kept)
        )
        return [Followed(masks, tensors_of(masks)) for masks in batches]

    def _result(self, number: int, rows: Sequence[int], followed: Sequence[Followed]) -> Result:
        bundle, has_views = self._bundle, self._recipe.has_views
        batches = []
        for view, track in enumerate(self._recipe.views):
            targets = followed[view].targets if followed else bundle.targets.sent[number]
            stored = self.views[view].batch(number, rows) if rows else self._create_empty_batch(view)
            batch = Batch(stored, targets, None, bool(followed))
            if rows and track.rest:
                batch = batch._replace(labels=bundle.targets.of(rows))
                batch = track.finish(self._gpu, view, bundle.samples(np.array(rows)), batch)
            batches.append(batch)
        images, targets = [batch.images for batch in batches], [batch.targets for batch in batches]
        memory = (canvas.memory_of(number, own) for canvas, own in zip(self.views, images, strict=True))
        tensors = list(dict.fromkeys(chain(*memory, *(own.tensors for own in followed))))
        if not (followed or isinstance(targets[0], list)):
            tensors.append(targets[0])
        each_has_own = has_views and followed
        return bundle.result(
            number, images if has_views else images[0], targets if each_has_own else targets[0], tensors
        )


def _complete(bundle: Bundle, gpu: Gpu | None, view: int, rows: Sequence[int], images: Images) -> Images:
    return bundle.recipe.views[view].complete(gpu, view, bundle.samples(np.array(rows)), images)


def _as_integers(masks: Images) -> Images:
    return [mask[0].long() for mask in masks] if isinstance(masks, list) else masks[:, 0].long()
