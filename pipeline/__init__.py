"""Compressed images to training batches on the GPU, with Pillow's pixels."""

from warpfeed import datasets, ops
from warpfeed.batch import ImageError
from warpfeed.datasets.source import StoreError
from warpfeed.decoding import decode
from warpfeed.loader import Loader
from warpfeed.offline.checking import check
from warpfeed.offline.preprocessing import preprocess
from warpfeed.offline.statistics import stats

__all__ = ["ImageError", "Loader", "StoreError", "check", "datasets", "decode", "ops", "preprocess", "stats"]
