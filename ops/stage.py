"""What ops do to a batch, folded into as few passes over the pixels as give the same result.

A stage is, in this order: effects on its source, a window of that, at most one resize or blur, at most one
border, a view of the outcome, pointwise ops, and patches. Crops and flips only move the view. An op that does
not fit that order starts a new stage, which reads this one's output.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warpfeed.ops import axis
from warpfeed.ops.axis import Axes, Pairs
from warpfeed.ops.effects.kinds import Effect, Recolour, Warp
from warpfeed.ops.jit import jit
from warpfeed.ops.patches import Patches
from warpfeed.ops.pointwise import Pointwise, Steps
from warpfeed.ops.ragged import Bools, Doubles, Region

Floats = NDArray[np.float32]

# How far a filter reaches to each side, in pixels of the smaller image.
SUPPORT = {"nearest": 0.5, "bilinear": 1.0, "bicubic": 2.0}
GAUSSIAN = "gaussian"
BORDERS = ("constant", "edge", "reflect", "symmetric")


class Border(NamedTuple):
    mode: str
    fill: tuple[float, ...]  # one value, or one for each channel


class Stage(NamedTuple):
    axes: Axes
    reads_floats: bool = False
    earlier: "Stage | None" = None
    effects: tuple[Effect, ...] = ()  # only with an earlier stage, whose output they may change
    moves: bool = False  # whether the view is any other than the whole source
    filter: str | None = None
    border: Border | None = None
    pointwise: Steps = ()
    patches: tuple[Patches, ...] = ()

    @classmethod
    def start(cls, sizes: Pairs, floats: bool = False, earlier: "Stage | None" = None) -> Self:
        """A stage that passes on images of these heights and widths unchanged."""
        return cls(axis.start(sizes), floats, earlier)

    @property
    def sizes(self) -> Pairs:
        """The heights and the widths of its results."""
        return self.axes["size"]

    @property
    def writes_floats(self) -> bool:
        """Images stay 8-bit until the first pointwise op."""
        return bool(self.pointwise) or self.reads_floats

    @property
    def copies(self) -> bool:
        """Whether its results are its source, after the effects."""
        return not (self.moves or self.pointwise or self.patches)

    @property
    def is_idle(self) -> bool:
        """Whether its results are the original images."""
        return self.copies and not self.earlier

    def crop(self, corners: Pairs, sizes: Pairs) -> "Stage":
        stage = self._next() if self.patches else self
        return stage._replace(axes=axis.crop(stage.axes, corners, sizes), moves=True)

    def flip(self, direction: int, chosen: Bools) -> "Stage":
        """Reverse the order of the ROWS or the COLUMNS of the chosen images."""
        stage = self._next() if self.patches else self
        return stage._replace(axes=axis.flip(stage.axes, direction, chosen), moves=True)

    def resize(self, sizes: Pairs, filter: str) -> "Stage":
        """Resizes of different images with one filter, as in a RandomChoice, share a stage."""
        shares_filter = self.filter == filter and not axis.resizes_twice(self.axes, sizes)
        stage = self._before_filter(shares_filter)
        return stage._replace(axes=axis.resize(stage.axes, sizes), moves=True, filter=filter)

    def blur(self, chosen: Bools, sigmas: Doubles, radii: Pairs) -> "Stage":
        stage = self._before_filter()
        return stage._replace(axes=axis.blur(stage.axes, chosen, sigmas, radii), moves=True, filter=GAUSSIAN)

    def enclose(self, border: Border) -> "Stage":
        """Put a border around the results, for a crop to reach into."""
        stage = self._next() if self.border or self.pointwise or self.patches else self
        return stage._replace(axes=axis.enclose(stage.axes), border=border)

    def then(self, op: Pointwise) -> "Stage":
        stage = self._next() if self.patches else self
        return stage._replace(pointwise=(*stage.pointwise, op))

    def paint(self, patches: Patches) -> "Stage":
        return self._replace(patches=(*self.patches, patches))

    def affect(self, effect: Effect) -> "Stage":
        stage = self if self.earlier and self.copies else self._next()
        effects, axes = stage.effects, axis.start(effect.sizes) if isinstance(effect, Warp) else stage.axes
        last = effects[-1] if effects else None
        if (
            isinstance(last, Recolour)
            and isinstance(effect, Recolour)
            and not (last.measures and effect.measures)
        ):
            steps = _join(last.kinds, effect.kinds), _join(last.amounts, effect.amounts)
            effects, effect = effects[:-1], Recolour(*steps, last.measures or effect.measures)
        return stage._replace(axes=axes, effects=(*effects, effect))

    def needed(self) -> Region:
        """The part of each original image that has to be decoded."""
        first = self.list_stages()[0]
        mirrors = first.border is not None and first.border.mode in ("reflect", "symmetric")
        return Region(*axis.needed(first.axes, SUPPORT.get(first.filter or "", 0.0), mirrors))

    def list_stages(self) -> list["Stage"]:
        """Return all earlier stages and this one, in execution order."""
        stages = [self]
        while earlier := stages[-1].earlier:
            stages.append(earlier)
        return stages[::-1]

    def _before_filter(self, shares_filter: bool = False) -> "Stage":
        has_filter = self.filter and not shares_filter
        return self._next() if has_filter or self.border or self.pointwise or self.patches else self

    def _next(self) -> "Stage":
        return Stage.start(self.sizes, self.writes_floats, earlier=self)


@jit
def _join(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate((first, second))
