"""Dividing a rank's samples into windows whose shards fit in the disk cache."""

import warnings
from itertools import pairwise

import numpy as np

from warpfeed.chunk import split
from warpfeed.datasets.source import Sharding, Source
from warpfeed.ops.ragged import Ints

# When shards outgrow their cache, a rank reads a window of them at a time. Its share of the cache also holds
# the next window, which is being fetched, and the last one, which may still be read.
WINDOWS = 3
RANKS_PER_CACHE = 8  # at most, on one machine
WINDOW_SHARDS = 128  # at most, since each is an open file


def get_oversized_sharding(source: Source) -> Sharding | None:
    """Return the sharding of `source` if its shards do not fit in the cache together."""
    if not (sharding := source.sharding()):
        return None
    used = np.flatnonzero(np.bincount(sharding.shards))
    return sharding if sharding.sizes[used].sum() > sharding.budget else None


def find_windows(sharding: Sharding, indices: Ints, world_size: int) -> tuple[slice, ...]:
    """Runs of `indices` whose shards fit in a window's part of the cache, or else are one shard."""
    shards, budget = sharding.shards[indices], sharding.budget // (WINDOWS * min(world_size, RANKS_PER_CACHE))
    starts = np.flatnonzero(np.diff(shards, prepend=-1))
    sizes = sharding.sizes[shards[starts]]
    if np.count_nonzero(sizes) > 2 * np.count_nonzero(sharding.sizes):
        warnings.warn(
            "The shards do not fit in cache_size, and this dataset's order fetches each many times. "
            "Raise cache_size, or sort the Subset's indices.",
            stacklevel=1,
        )
        return ()
    runs = split(np.maximum(sizes, (sizes > 0) * (budget // WINDOW_SHARDS)), budget)
    bounds = [*(int(starts[run.start]) for run in runs), len(indices)]
    return tuple(slice(start, stop) for start, stop in pairwise(bounds))
