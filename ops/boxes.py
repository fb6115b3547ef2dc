"""Bounding boxes, and what the geometric ops do to them."""

from typing import NamedTuple

import numpy as np

from warpfeed.ops.axis import Pairs
from warpfeed.ops.effects.kinds import Warp
from warpfeed.ops.ragged import Bools, Doubles, Ints

LEAST_SIDE = 1  # of a box that is kept, as in torchvision's SanitizeBoundingBoxes


class Boxes(NamedTuple):
    """All boxes of a batch, by their top left and bottom right corners in [boxes, 2, (x, y)].

    One that has left its image is NaN from then on, so no later op can bring it back.
    """

    corners: Doubles
    images: Ints  # each box's, in ascending order

    def kept(self) -> Bools:
        return np.asarray((self.corners[:, 1] - self.corners[:, 0] >= LEAST_SIDE).all(axis=1))

    def repeat(self, copies: int, count: int) -> "Boxes":
        """For several copies of a batch of `count` images."""
        images = self.images + count * np.arange(copies)[:, None]
        return Boxes(np.tile(self.corners, (copies, 1, 1)), images.ravel())

    def without(self, lost: Bools) -> "Boxes":
        return Boxes(np.where(lost[:, None, None], np.nan, self.corners), self.images)

    def clip(self, sizes: Pairs) -> "Boxes":
        corners = np.minimum(np.maximum(self.corners, 0), self._spread(sizes))
        return Boxes(corners, self.images).without(np.asarray((corners[:, 1] <= corners[:, 0]).any(axis=1)))

    def crop(self, corners: Pairs, sizes: Pairs) -> "Boxes":
        return Boxes(self.corners - self._spread(corners), self.images).clip(sizes)

    def scale(self, factors: Pairs) -> "Boxes":
        return Boxes(self.corners * self._spread(factors), self.images)

    def flip(self, direction: int, chosen: Bools, sizes: Pairs) -> "Boxes":
        flipped = chosen[self.images, None, None] & (np.arange(2) != direction)
        return Boxes(
            np.where(flipped, self._spread(sizes) - self.corners[:, ::-1], self.corners), self.images
        )

    def warp(self, warp: Warp, sizes: Pairs) -> "Boxes":
        """To the upright boxes around the warped ones."""
        matrices = warp.matrices[self.images].astype(float)
        points = self.corners[:, [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1]] - self._spread(sizes) / 2
        points = np.linalg.solve(matrices[..., :2], points.mT - matrices[..., 2:]).mT
        corners = np.stack([points.min(axis=1), points.max(axis=1)], axis=1) + self._spread(warp.sizes) / 2
        corners = np.where(warp.chosen[self.images, None, None], corners, self.corners)
        return Boxes(corners, self.images).clip(warp.sizes)

    def _spread(self, pairs: Pairs) -> Pairs:
        """Each box's (x, y) of values for its image's rows and columns."""
        return pairs.T.take(self.images, axis=0, mode="clip")[:, None, ::-1]
