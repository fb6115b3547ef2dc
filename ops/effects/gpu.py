"""Launching effects on the GPU."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from warpfeed.ops.axis import COLUMNS, ROWS, Pairs
from warpfeed.ops.cuda.work import NULL, Pointer, Work
from warpfeed.ops.effects.kinds import SOURCE, Effect, Recolour, Sharpen, Warp
from warpfeed.ops.jit import jit
from warpfeed.ops.ragged import Bools, Ints, Ragged

_COUNTS = SOURCE.dtype("Counts")
_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_BLOCK_PIXELS = 16 * SOURCE.constant("EFFECT_THREADS")
_VECTOR = 4  # words that one access moves


class Shelf:
    """Scratch for dense images of some sizes, and for what effects make of them.

    An effect that cannot work in place moves its images between two halves, and leaves the others alone.
    """

    def __init__(self, work: Work, sizes: Pairs, effects: Sequence[Effect], planes: int) -> None:
        """`planes` of floats, or 0 for RGBX."""
        self._work, self._effects, self._planes = work, effects, planes
        warped = (effect.sizes for effect in effects if isinstance(effect, Warp))
        room = reduce(_larger, warped, sizes)
        self._sizes, self._origins, self.offsets, self._half, blocks = _lay_out(
            sizes, room, planes, _BLOCK_PIXELS
        )
        self._grid = blocks, len(self.offsets)
        halves = 1 if all(isinstance(effect, Recolour) for effect in effects) else 2
        self.pixels = work.scratch(4 * halves * self._half)

    def apply_effects(self, channels: int) -> Ragged:
        """Add their launches, once the images have been written at their `offsets` in `pixels`."""
        work, kernels, grid = self._work, SOURCE.kernels, self._grid
        sources, sizes = work.share_each(self._origins, self._sizes)
        for effect in self._effects:
            if isinstance(effect, Recolour):
                steps = *work.share_each(effect.kinds, effect.amounts), len(effect.kinds), channels
                counts = work.zeros(grid[1] * _COUNTS.itemsize) if effect.measures else NULL
                for name in ("measure", "recolour") if effect.measures else ("recolour",):
                    work.launch(kernels[name], grid, self.pixels, sources, sizes, *steps, counts)
                continue
            self._origins = _move(self._origins, effect.chosen, self._half)
            shared = self.pixels, sources, sizes, (sources := work.share(self._origins))
            if isinstance(effect, Sharpen):
                work.launch(kernels["sharpen"], grid, *shared, work.share(effect.factors))
            else:
                self._sizes, sizes = effect.sizes, work.share(effect.sizes)
                work.launch(kernels["warp"], grid, *shared, sizes, *self._describe(effect))
        return Ragged.dense(self.pixels, self._origins, self._sizes)

    def _describe(self, warp: Warp) -> tuple[Pointer, int, int, Pointer]:
        share = self._work.share
        fill = NULL if warp.fill is None else share(np.full(self._planes or 3, warp.fill, np.float32))
        return share(warp.matrices), _TAPS[warp.filter], self._planes, fill


@jit
def _larger(sizes: Pairs, others: Pairs) -> Pairs:
    """For each image, the size with more pixels."""
    return np.where(sizes[ROWS] * sizes[COLUMNS] < others[ROWS] * others[COLUMNS], others, sizes)


@jit
def _lay_out(sizes: Pairs, room: Pairs, planes: int, block_pixels: int) -> tuple[Ints, Ints, Ints, int, int]:
    """`sizes` as int64, each image's start in words and in bytes, all words, and the blocks for each."""
    areas, origins, words = room[ROWS] * room[COLUMNS], np.empty(room.shape[1], np.int64), 0
    for image, area in enumerate(areas):
        origins[image] = words
        words += (area * max(planes, 1) + _VECTOR - 1) & -_VECTOR
    # Blocks loop over pixels, so one large image among small ones need not launch idle blocks for all.
    blocks = (min(areas.max(), 4 * areas.sum() // len(areas)) - 1) // block_pixels + 1
    return sizes.astype(np.int64), origins, 4 * origins, words, blocks


@jit
def _move(origins: Ints, chosen: Bools, half: int) -> Ints:
    return (origins + chosen * half) % (2 * half)
