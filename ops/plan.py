"""What a recipe's ops have asked for a batch so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.ops import axis
from warpfeed.ops.axis import Pairs
from warpfeed.ops.boxes import Boxes
from warpfeed.ops.cuda.gpu import Gpu
from warpfeed.ops.dense import Dense
from warpfeed.ops.effects.kinds import Recolour, Sharpen, Warp
from warpfeed.ops.jit import jit
from warpfeed.ops.patches import Patches
from warpfeed.ops.pillow import MAX_PIXELS
from warpfeed.ops.pointwise import Ending, Pointwise, Steps
from warpfeed.ops.ragged import Bools, Doubles, Ints
from warpfeed.ops.stage import Border, Stage


class Misfit(Exception):
    """An op cannot be applied to the image in `row`. The planner adds the file's name."""

    def __init__(self, row: int, advice: str) -> None:
        super().__init__(row, advice)
        self.row, self.advice = row, advice


class SizeLimitError(Misfit):
    """An op would make some images larger than MAX_PIXELS. `causes` has a description by row."""

    def __init__(self, rows: Ints, sizes: Pairs) -> None:
        self.causes = {
            row: f"would become {describe(sizes, row)}, and the limit is {MAX_PIXELS:,} pixels"
            for row in rows.tolist()
        }
        super().__init__(int(rows[0]), f"It {self.causes[rows[0]]}.")


class Operator(Protocol):
    def run(self, gpu: Gpu | None, images: Dense, ending: Ending) -> torch.Tensor:
        """The results for float32 images of one size, in their order in memory."""


class Operation(NamedTuple):
    """An operator, such as a convolution, and the pointwise ops that fold into it."""

    operator: Operator
    sizes: Pairs
    pointwise: Steps = ()


class Plan:
    """Ops call its verbs with parameters for all images. Within `only`, the verbs pass some images over."""

    def __init__(self, sizes: Pairs, floats: bool = False, boxes: Boxes | None = None) -> None:
        self.stage, self.boxes = Stage.start(sizes, floats), boxes
        self._earlier: list[Stage | Operation] = []  # up to the latest operator
        self._chosen: Bools | None = None

    @property
    def sizes(self) -> Pairs:
        """The images' heights and widths by now."""
        return self.stage.sizes

    @property
    def chosen(self) -> Bools:
        return np.ones(self.stage.axes.shape[1], bool) if self._chosen is None else self._chosen

    @property
    def passes(self) -> list[Stage | Operation]:
        """From tensors to tensors, each. An idle stage on 8-bit images stays, to convert them to floats."""
        return (
            self._earlier if self.stage.is_idle and self.stage.reads_floats else [*self._earlier, self.stage]
        )

    @contextmanager
    def only(self, chosen: Bools) -> Iterator[None]:
        outer, self._chosen = self._chosen, self._among(chosen)
        yield
        self._chosen = outer

    def check_fit(self, unfit: Bools, advice: str) -> None:
        """`unfit` has a row for the heights and one for the widths."""
        if (row := _first_unfit(self._among(unfit))) >= 0:
            raise Misfit(row, advice)

    def crop(self, corners: Pairs, sizes: Pairs) -> None:
        corners, sizes = self._or(corners, 0), self._or(sizes, self.sizes)
        self.stage = self.stage.crop(corners, sizes)
        self.boxes = self.boxes and self.boxes.crop(corners, sizes)

    def flip(self, direction: int, chosen: Bools) -> None:
        chosen = self._among(chosen)
        self.stage = self.stage.flip(direction, chosen)
        self.boxes = self.boxes and self.boxes.flip(direction, chosen, self.sizes)

    def resize(self, sizes: Pairs, filter: str) -> None:
        sizes = _checked(self._or(sizes, self.sizes))
        self.boxes = self.boxes and self.boxes.scale(sizes / self.sizes)
        self.stage = self.stage.resize(sizes, filter)

    def pad(self, before: Pairs, after: Pairs, border: Border) -> None:
        before, after = self._or(before, 0), self._or(after, 0)
        if before.any() or after.any():
            if self.boxes and border.mode != "constant":
                raise Misfit(0, "Its border would show objects without boxes. Use padding_mode='constant'.")
            sizes = _checked(self.sizes + (before + after))
            self.stage = self.stage.enclose(border)
            self.crop(-before, sizes)

    def warp(self, warp: Warp) -> None:
        warp = warp._replace(
            chosen=self._among(warp.chosen), sizes=_checked(self._or(warp.sizes, self.sizes))
        )
        self.boxes = self.boxes and self.boxes.warp(warp, self.sizes)
        self.stage = self.stage.affect(warp)

    def recolour(self, steps: Recolour) -> None:
        self.stage = self.stage.affect(steps._replace(kinds=self._among(steps.kinds)))

    def sharpen(self, sharpen: Sharpen) -> None:
        self.stage = self.stage.affect(sharpen._replace(chosen=self._among(sharpen.chosen)))

    def blur(self, sigmas: Doubles, radii: Pairs) -> None:
        self.stage = self.stage.blur(self.chosen, sigmas, radii)

    def paint(self, patches: Patches) -> None:
        self.stage = self.stage.paint(patches._replace(boxes=self._among(patches.boxes.T).T))

    def then(self, op: Pointwise) -> None:
        if self._earlier and self.stage.is_idle and isinstance(last := self._earlier[-1], Operation):
            self._earlier[-1] = last._replace(pointwise=(*last.pointwise, op))
        else:
            self.stage = self.stage.then(op)

    def apply(self, operator: Operator, sizes: Pairs) -> None:
        """Its results have these sizes."""
        self._earlier = [*self.passes, Operation(operator, _checked(sizes))]
        self.stage = Stage.start(sizes, floats=True)

    def _among(self, values: NDArray[Any]) -> NDArray[Any]:
        """With zeros for the images that are passed over, along the last axis."""
        return values if self._chosen is None else _zero_others(values, self._chosen)

    def _or(self, pairs: Pairs, others: Pairs) -> Pairs:
        return pairs if self._chosen is None else np.where(self._chosen, pairs, others)


class TargetPlan(Plan):
    """The same ops' plan for the images' boxes, and for their masks as floats: the geometry alone.

    Masks get `fill` wherever their images show a fill colour, and `is_padded` marks those masks.
    """

    def __init__(self, sizes: Pairs, boxes: Boxes | None = None, fill: int = 0) -> None:
        super().__init__(sizes, floats=True, boxes=boxes)
        self._fill, self.is_padded = (float(fill),), np.zeros(sizes.shape[1], bool)

    def resize(self, sizes: Pairs, filter: str) -> None:
        super().resize(sizes, "nearest")

    def pad(self, before: Pairs, after: Pairs, border: Border) -> None:
        if border.mode == "constant":
            self.is_padded |= self.chosen & (before + after).any(axis=0)
        super().pad(before, after, border._replace(fill=self._fill))

    def warp(self, warp: Warp) -> None:
        self.is_padded |= self.chosen & warp.samples_outside(self.sizes)
        super().warp(warp._replace(filter="nearest", fill=self._fill))

    def apply(self, operator: Operator, sizes: Pairs) -> None:
        self.check_fit(sizes != self.sizes, "It changes the size, and masks and boxes cannot follow it.")

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    recolour = sharpen = blur = paint = then = _ignore


def describe(sizes: Pairs, row: int) -> str:
    return "{} high and {} wide".format(*sizes[:, row])


def _checked(sizes: Pairs) -> Pairs:
    if rows := axis.find_oversized(sizes, MAX_PIXELS):
        raise SizeLimitError(np.array(rows), sizes)
    return sizes


@jit
def _first_unfit(unfit: Bools) -> int:
    rows = np.flatnonzero(unfit.sum(axis=0))
    return int(rows[0]) if len(rows) else -1


@jit
def _zero_others(values: NDArray[Any], chosen: Bools) -> NDArray[Any]:
    return np.asarray(values * chosen, values.dtype)
