"""Indexes can be parsed on several threads at once."""

import ast
import gc
import io
import sys
import time

import numpy as np

from warpfeed.datasets.npz import parse_npz
from warpfeed.datasets.threads import ThreadPool


def test_threads_may_switch_during_garbage_collections():
    def parse_at_depth(depth):
        return parse_at_depth(depth - 1) if depth else parse_npz(file.getvalue())["values"].tolist()

    def release_gil(*_):
        if sys._getframe(1).f_code is ast.parse.__code__:
            time.sleep(0.002)

    np.savez(file := io.BytesIO(), values=np.arange(3))
    thresholds = gc.get_threshold()
    gc.callbacks.append(release_gil)
    gc.set_threshold(1, 10**6)
    try:
        with ThreadPool(4, "test") as pool:
            assert list(pool.map(parse_at_depth, list(range(20)) * 2)) == [[0, 1, 2]] * 40
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(release_gil)
