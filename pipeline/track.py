"""The ops that make one view of each image."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from warpfeed.batch import ImageError
from warpfeed.ops.axis import Pairs, pair
from warpfeed.ops.boxes import Boxes
from warpfeed.ops.containers import Ops, size_after
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.dense import Images, sizes_of
from warpfeed.ops.draws import Draws
from warpfeed.ops.jit import jit
from warpfeed.ops.op import Batch, FloatOp, Op
from warpfeed.ops.plan import Misfit, Plan, SizeLimitError, TargetPlan, describe
from warpfeed.ops.pointwise import take_steps
from warpfeed.ops.ragged import Ints
from warpfeed.ops.resample.format import Format
from warpfeed.ops.resample.gpu import MAX_IMAGES
from warpfeed.ops.stage import Stage
from warpfeed.ops.tail import run_tail

_VIEW_PLACES = 1 << 48  # a view's own draws are for places so far beyond the last view's
_PROBE_SIZE = 8192, 8192  # of the image that is planned to find an output size; crops of any usual size fit


class OversizedImageError(ImageError):
    """An op would take some images past the pixel limit. `causes` is keyed by their index in `Samples`."""

    causes: dict[int, str]


class Samples(NamedTuple):
    """The key of some samples' draws, and each one's name by its number among them."""

    seed: int
    epoch: int
    places: Ints
    name: Callable[[int], str]

    def select(self, run: slice) -> "Samples":
        return self._replace(places=self.places[run], name=lambda number: self.name(run.start + number))


class Track:
    """Views with the same ops share one, and are planned and launched together.

    The head runs as images are decoded, and stores them in `format`. The tail, from the first op that needs
    tensors, takes them on to `result_format`. The rest, from the first op that takes batches, ends a batch.
    """

    def __init__(self, ops: Ops, shared: int, views: Sequence[int], result: Format, floats: bool) -> None:
        """The first `shared` ops draw alike in all views. `result` has the decoded images' channels, and
        `floats` says that they are no 8-bit levels."""
        self.ops, self._shared, self.views, self._floats = ops, shared, views, floats
        tail = next((number for number, op in enumerate(ops) if op.needs_tensors), len(ops))
        rest = next((number for number, op in enumerate(ops) if op.takes_batches), len(ops))
        self.head, self.tail, self.rest = range(tail), range(tail, rest), range(rest, len(ops))
        for op in ops:
            with _checking(op):
                op.check_dtype(result.dtype)
        _check_values(ops, result.dtype, floats)
        self.result_format = result._replace(channels=_channels_after(ops[:rest], result.channels))
        self.format = result._replace(dtype=torch.float32) if self.tail else result
        self.sets_size = size_after(ops[:tail]) is not None
        self.has_final_size = size_after(ops) is not None

    @cached_property
    def empty_shape(self) -> tuple[int, int, int, int]:
        """The shape of a batch without rows. Height and width are 0 unless the ops fix them.

        A Lambda is not called, and is assumed to keep the shape.
        """
        channels, size = self.result_format.channels, [0, 0]
        with suppress(ValueError):  # the ops after a Lambda may expect another shape
            channels = _channels_after(self.ops[self.rest.start :], channels)
        if self.has_final_size:
            start = max(index for index, op in enumerate(self.ops) if op.size_after(None))
            plan, samples = Plan(pair(_PROBE_SIZE)), Samples(0, 0, np.zeros(1, np.int64), str)
            with suppress(ValueError):
                self._extend(plan, range(start, len(self.ops)), samples, [0])
                size = plan.sizes[:, 0].tolist()
        return 0, channels, size[0], size[1]

    def plan(self, samples: Samples, sizes: Pairs, boxes: Boxes | None) -> Stage:
        """The head, for one view of all samples after another."""
        if (copies := len(self.views)) > 1:
            boxes, sizes = boxes and boxes.repeat(copies, len(samples.places)), np.tile(sizes, copies)
        plan = Plan(sizes, self._floats, boxes)
        self._extend(plan, self.head, samples, self.views)
        if not self.sets_size and (self.tail or self.rest):
            self._check_later_sizes(samples, plan.sizes)
        return plan.stage

    def plan_targets(
        self, view: int, samples: Samples, sizes: Pairs, boxes: Boxes | None = None, fill: int = 0
    ) -> TargetPlan:
        plan = TargetPlan(sizes, boxes, fill)
        self._extend(plan, range(len(self.ops)), samples, [view])
        return plan

    def complete(self, gpu: Gpu | None, view: int, samples: Samples, images: Images) -> Images:
        """Take the results of the head through the tail."""
        return self._run(gpu, self.tail, view, samples, images) if self.tail else images

    def finish(self, gpu: Gpu | None, view: int, samples: Samples, batch: Batch) -> Batch:
        """Take a whole batch through the rest."""
        for takes_batches, run in groupby(self.rest, lambda number: self.ops[number].takes_batches):
            numbers = list(run)
            if takes_batches:
                for op, draws in self._with_draws(numbers, samples, [view]):
                    if op.mixes and not isinstance(batch.images, list):
                        batch = batch._replace(images=self._scale_levels(batch.images))
                    try:
                        batch = op.apply(batch, draws)
                    except Misfit as misfit:
                        raise _error(op, samples, misfit) from None
            else:
                images = self._reenter(gpu, batch.images, [self.ops[number] for number in numbers])
                batch = batch._replace(images=self._run(gpu, numbers, view, samples, images))
        return batch

    def _check_later_sizes(self, samples: Samples, sizes: Pairs) -> None:
        """Raise the OversizedImageError of the ops after the head now, while rows can still be skipped."""
        try:
            self._extend(Plan(sizes, floats=True), range(self.tail.start, len(self.ops)), samples, self.views)
        except OversizedImageError:
            raise
        except ValueError:  # raised again when the op runs, unless a Lambda has changed the size by then
            return

    def _reenter(self, gpu: Gpu | None, images: Images, ops: Sequence[Op]) -> Images:
        """What a user's function has returned, as `ops` take it."""
        first, dtype = images[0], self.result_format.dtype
        if first.ndim != 3 or (dtype == torch.uint8 and (first.dtype != dtype or len(first) not in (1, 3))):
            raise ValueError(
                f"{ops[0]} takes images, but a Lambda before it gave {first.dtype} {tuple(first.shape)}."
            )
        _channels_after(ops, len(first))
        keeps_levels = first.dtype == torch.uint8 and len(first) in (1, 3)  # as the 8-bit kernels require
        _check_values(ops, dtype, floats=not keeps_levels)

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.to(gpu.device if gpu else "cpu")
            return tensor if keeps_levels else self._scale_levels(tensor).float()

        return list(map(convert, images)) if isinstance(images, list) else convert(images)

    def _scale_levels(self, images: torch.Tensor) -> torch.Tensor:
        """In a float loader, convert a Lambda's uint8 result to 0..1. Return other tensors unchanged."""
        if images.dtype == torch.uint8 and self.result_format.dtype.is_floating_point:
            return take_steps((), images.float(), white=255).to(self.result_format.dtype)
        return images

    def _run(
        self, gpu: Gpu | None, numbers: Sequence[int], view: int, samples: Samples, images: Images
    ) -> Images:
        if len(images) > MAX_IMAGES:
            runs = slice(0, MAX_IMAGES), slice(MAX_IMAGES, None)
            parts = [self._run(gpu, numbers, view, samples.select(run), images[run]) for run in runs]
            return self.result_format.gather([image for part in parts for image in part])
        plan = Plan(sizes_of(images), floats=images[0].dtype != torch.uint8)
        self._extend(plan, numbers, samples, [view])
        return run_tail(gpu, plan, images, self.result_format)

    def _extend(self, plan: Plan, numbers: Sequence[int], samples: Samples, views: Sequence[int]) -> None:
        for op, draws in self._with_draws(numbers, samples, views):
            stage = plan.stage
            try:
                op.extend(plan, draws)
            except SizeLimitError as error:
                raise _describe_oversized(op, samples, error) from None
            except Misfit as misfit:
                when = " after the ops before it" if draws.op else ""
                raise _error(
                    op, samples, misfit, f", which is {describe(stage.sizes, misfit.row)}{when}"
                ) from None

    def _with_draws(
        self, numbers: Sequence[int], samples: Samples, views: Sequence[int]
    ) -> Iterator[tuple[Op, Draws]]:
        common = own = samples.places
        if self._shared < len(self.ops) or len(views) > 1:
            common, own = _view_places(samples.places, np.array(views))
        for number in numbers:
            op = self.ops[number]
            places = common if number < self._shared or op.mixes else own
            yield op, Draws(samples.seed, samples.epoch, number, places)


@jit
def _view_places(places: Ints, views: Ints) -> tuple[Ints, Ints]:
    """For one view after another: the samples' places, and those of the views' own draws."""
    offsets = (views + 1).reshape(-1, 1) * _VIEW_PLACES
    return (places + 0 * offsets).ravel(), (places + offsets).ravel()


def _error(op: Op, samples: Samples, misfit: Misfit, detail: str = "") -> ValueError:
    name = samples.name(misfit.row % len(samples.places))
    return ValueError(f"{op} does not fit {name}{detail}.\n{misfit.advice}")


def _describe_oversized(op: Op, samples: Samples, error: SizeLimitError) -> OversizedImageError:
    advice = "Crop it first, or resize it with a max_size or to a (height, width)"
    causes = {
        row % len(samples.places): f"in {op} it {cause}. {advice}" for row, cause in error.causes.items()
    }
    result = OversizedImageError(samples.name(min(causes)), causes[min(causes)])
    result.causes = causes
    return result


@contextmanager
def _checking(op: Op) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{op} does not suit this loader.\n{error}") from None


def _check_values(ops: Sequence[Op], dtype: torch.dtype, floats: bool) -> None:
    """Check `ops` up to a Lambda that may return floats or levels. `_reenter` checks the others."""
    is_image = not floats
    for op in ops:
        with _checking(op):
            op.check_values(floats)
            if is_image:
                op.check_image_statistics()
        if op.takes_batches and dtype.is_floating_point:
            if not op.mixes:
                return
            floats = True
        if isinstance(op, FloatOp):
            floats, is_image = True, False


def _channels_after(ops: Sequence[Op], channels: int) -> int:
    for op in ops:
        with _checking(op):
            channels = op.channels_after(channels)
    return channels
