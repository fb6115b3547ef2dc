"""Reading one image from the middle of a Snappy stream, which the format's libraries cannot do.

Parquet compresses a hundred images or more as one stream, and a shuffled batch wants one of them. A stream
is a row of elements: literal bytes, and copies of earlier output. Image files hardly compress, so copies are
few, and decoding can start shortly before any image. Its extent says how:

    start    where to begin in the file, which is inside a literal
    literal  how much of that literal is left
    packed   how many bytes to read
    skip     how much output comes before the image
"""

from typing import Any

import numpy as np

from warpfeed.datasets import libc
from warpfeed.datasets.source import Bytes
from warpfeed.ops.jit import jit_helper, jit_without_gil

MAX_SKIP = 1 << 16  # the usual compressors start afresh after so many bytes


@jit_without_gil
def locate(stream: Bytes, extents: Any) -> bool:
    """Turn extents in a sound stream's output into extents in the stream, unless one reaches back too far."""
    at = 1
    while stream[at - 1] & 0x80:  # the output's length comes first
        at += 1
    bodies, distances, outputs = [], [], [0]
    while at < len(stream):
        body, length, distance = _element(stream, at)
        bodies.append(body)
        distances.append(distance)
        outputs.append(outputs[-1] + length)
        at = body if distance else body + length

    last = 0
    for extent in extents:  # in order
        begin, end = extent.start, extent.start + extent.length
        while outputs[last + 1] < end:
            last += 1
        first = last
        while distances[first] or outputs[first] > begin:
            if distances[first]:
                begin = min(begin, outputs[first] - distances[first])
            if extent.start - begin > MAX_SKIP:
                return False
            first -= 1
        extent.skip, extent.start = extent.start - begin, bodies[first] + begin - outputs[first]
        if first < last:
            extent.literal = outputs[first + 1] - begin
            extent.packed = bodies[last] + (0 if distances[last] else end - outputs[last]) - extent.start
    return True


@jit_helper
def unpack(scratch: Bytes, job: Any) -> bool:
    """Decode the packed bytes at the front of `scratch` to the job's destination. They may be anything."""
    packed, size = scratch[: job.packed], job.skip + job.length
    source: Any = np.int64(scratch.ctypes.data)
    out = source + job.packed if job.skip else job.destination
    at, length, distance, done = 0, job.literal, 0, 0
    while True:
        length = min(length, size - done)
        if distance > done or at + (0 if distance else length) > len(packed):
            return False
        if distance:
            for part in range(done, done + length, distance):  # a copy may overlap its own output
                libc.bcopy(out + part - distance, out + part, min(distance, done + length - part))
        else:
            libc.bcopy(source + at, out + done, length)
            at += length
        done += length
        if done == size or at == len(packed):
            break
        at, length, distance = _element(packed, at)
    if job.skip:
        libc.bcopy(out + job.skip, job.destination, job.length)
    return bool(done == size)


@jit_helper
def _element(stream: Bytes, at: int) -> tuple[int, int, int]:
    """Where an element's header ends, the length of its output, and how far back it copies from, or 0."""
    kind, number = int(np.int64(stream[at]) & 3), int(np.int64(stream[at]) >> 2)
    end = at + 1 + (1 << kind - 1 if kind else max(number - 59, 0))
    value = 0
    for byte in range(min(end, len(stream)) - 1, at, -1):
        value = value << 8 | int(np.int64(stream[byte]))
    if kind == 0:
        return end, 1 + (number if number < 60 else value), 0
    if kind == 1:
        return end, 4 + (number & 7), (number >> 3) << 8 | value
    return end, 1 + number, value
