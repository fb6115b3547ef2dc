"""Telling, without reading a file, whether a dataset still gives the same image for a sample."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from warpfeed.datasets import libc
from warpfeed.datasets.source import Ints
from warpfeed.ops.jit import jit_helper, jit_without_gil


@jit_without_gil
def fingerprints(spans: Any, rows: Ints) -> NDArray[np.uint64]:
    """A hash of each span: of its extent in a shard, or of its length and its path or its bytes in memory."""
    keys, sizes = np.empty(len(rows), np.uint64), np.zeros(len(rows), np.int64)
    for i, row in enumerate(rows):  # a loop of its own, so that the processor fetches many paths at once
        if not (spans[row].file_size or spans[row].channels):
            sizes[i] = libc.strlen(spans[row].path) if spans[row].path else spans[row].length
    for i, row in enumerate(rows):
        span, size = spans[row], sizes[i]
        key = np.uint64(0)
        for number in span.length, span.file_size, span.start * (span.file_size > 0), np.int64(span.skip):
            key = _stir(key, number)
        address = span.path or span.start
        for word in carray(_pointer(address), size // 8, np.uint64):
            key = _stir(key, word)
        for byte in carray(_pointer(address + size - size % 8), size % 8, np.uint8):
            key = _stir(key, byte)
        keys[i] = key
    return keys


@jit_helper
def _stir(key: np.uint64, number: Any) -> np.uint64:
    bits = (key ^ np.uint64(number)) * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ bits >> np.uint64(32)


def _to_pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


_pointer: Any = intrinsic(_to_pointer)
