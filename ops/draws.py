"""Random numbers that depend only on what they are for.

A number is a hash of the seed, the epoch, the sample's place in the epoch, the op's place in the recipe and
a counter. So threads, batch size and device cannot change what a sample gets, and no library's generator
can change it between versions. The hash is SplitMix64 (Steele, Lea and Flood, 2014).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warpfeed.ops.jit import jit, jit_helper
from warpfeed.ops.ragged import Bools, Doubles, Ints

# In place of an op's number:
_SHUFFLE, SUBSTITUTE, SAMPLER, NOISE = -1, -2, -3, -4


class Draws(NamedTuple):
    """The random numbers of one op for some samples."""

    seed: int
    epoch: int
    op: int
    places: Ints

    def keys(self) -> NDArray[np.uint64]:
        """One for each sample, for compiled code to pass to `draw`."""
        return _keys(np.uint64(self.seed), self.epoch, self.op, self.places)

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Each sample's first `count` numbers, in a column. Each call gives the same, as do those below."""
        return self.between(*[(0, 1)] * count)

    def between(self, *ranges: ArrayLike) -> Doubles:
        """A row for each (least, most)."""
        return _between(np.uint64(self.seed), *self[1:], np.array(ranges, float))

    def below(self, count: int) -> Ints:
        return np.asarray(self.between((0, count))[0], np.int64)

    def chance(self, p: float, after: float = 0) -> Bools:
        """Whether each sample's first number is from `after` up to `p`."""
        return _chance(np.uint64(self.seed), *self[1:], float(after), float(p))

    def beta(self, alpha: float) -> float:
        """From Beta(alpha, alpha), for the first sample."""
        return _beta(self.keys()[0], float(alpha))

    def first(self) -> "Draws":
        """The first sample's, which stand for its batch."""
        return self._replace(places=self.places[:1])

    def within(self, number: int) -> "Draws":
        """Those of a part of this op, which are independent of its own."""
        return Draws(_seed_within(np.uint64(self.seed), self.epoch, self.op), self.epoch, number, self.places)


@jit_helper
def draw(key: np.uint64, counter: int) -> float:
    """A number in [0, 1)."""
    return float(np.int64(_mix(key, counter) >> np.uint64(11))) * 2.0**-53


def permutation(seed: int, epoch: int, count: int) -> Ints:
    return _permutation(np.uint64(seed), epoch, count)


@jit
def _keys(seed: np.uint64, epoch: int, op: int, places: Ints) -> NDArray[np.uint64]:
    keys, op_key = np.empty(len(places), np.uint64), _key(seed, epoch, op)
    for i, place in enumerate(places):
        keys[i] = _mix(op_key, place)
    return keys


@jit
def _seed_within(seed: np.uint64, epoch: int, op: int) -> int:
    return int(_mix(_key(seed, epoch, op), -2) >> np.uint64(1))


@jit
def _between(seed: np.uint64, epoch: int, op: int, places: Ints, ranges: Doubles) -> Doubles:
    keys, numbers = _keys(seed, epoch, op, places), np.empty((len(ranges), len(places)))
    for counter, (least, most) in enumerate(ranges):
        for i, key in enumerate(keys):
            numbers[counter, i] = least + (most - least) * draw(key, counter)
    return numbers


@jit
def _chance(seed: np.uint64, epoch: int, op: int, places: Ints, least: float, most: float) -> Bools:
    chosen = np.empty(len(places), np.bool_)
    for i, key in enumerate(_keys(seed, epoch, op, places)):
        chosen[i] = least <= draw(key, 0) < most
    return chosen


@jit
def _beta(key: np.uint64, alpha: float) -> float:
    """The ratio of two Gamma(alpha) numbers, by their logarithms since a small alpha makes them tiny."""
    logs, counter, shape = np.empty(2), 0, alpha + 2 / 3
    for i in range(2):
        while True:  # Marsaglia and Tsang (2000) for alpha + 1
            radius, angle = math.sqrt(-2 * math.log1p(-draw(key, counter))), math.tau * draw(key, counter + 1)
            normal, trial = radius * math.cos(angle), math.log1p(-draw(key, counter + 2))
            cube = (1 + normal / math.sqrt(9 * shape)) ** 3
            counter += 4
            if cube > 0 and trial <= normal**2 / 2 + shape * (1 - cube + math.log(cube)):
                break
        logs[i] = math.log(cube) + math.log1p(-draw(key, counter - 1)) / alpha
    return float(1 / (1 + np.exp(logs[1] - logs[0])))


@jit
def _permutation(seed: np.uint64, epoch: int, count: int) -> Ints:
    order = np.empty(count, np.int64)
    key = _key(seed, epoch, _SHUFFLE)
    for i in range(count):  # Fisher-Yates, inside out
        other = int(draw(key, i) * (i + 1))
        order[i] = order[other]
        order[other] = i
    return order


@jit_helper
def _key(seed: np.uint64, epoch: int, op: int) -> np.uint64:
    return _mix(_mix(_mix(seed, 0), epoch), op)


@jit_helper
def _mix(key: np.uint64, counter: int) -> np.uint64:
    bits = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
