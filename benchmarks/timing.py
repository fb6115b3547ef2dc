"""Timing endless streams of batches, and single calls."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch


class Rate(NamedTuple):
    images_per_second: float
    cores: float  # of this process, so without a DataLoader's workers


def measure(streams: Sequence[Iterator[int]], seconds: float) -> Rate:
    """Drain streams of batch sizes, a thread each, after a warm-up of half as long."""

    def drain(stream: Iterator[int], stop: float) -> int:
        count = next(stream)
        while time.perf_counter() < stop:
            count += next(stream)
        return count

    gc.collect()  # or what the last contestant left would be collected in this one's time
    with ThreadPoolExecutor(len(streams)) as pool:
        for duration in (0, seconds / 2, seconds):  # the first batch may compile
            start, cpu = time.perf_counter(), time.process_time()
            count = sum(pool.map(drain, streams, [start + duration] * len(streams)))
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            elapsed = time.perf_counter() - start
    return Rate(count / elapsed, (time.process_time() - cpu) / elapsed)


def microseconds(*contestants: tuple[Callable[..., object], Sequence[Sequence[object]]]) -> list[float]:
    """For each function and its argument sets, the wall time of one of many calls in a row on a GPU.

    It is the median of seven rounds of 10 ms. The functions take turns, since clocks sag under load.
    """

    def one_round(function: Callable[..., object], sets: Sequence[Sequence[object]], calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in range(calls):
            function(*sets[call % len(sets)])
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    for contestant in contestants:
        one_round(*contestant, 4)  # may compile
    plans = [(*contestant, max(int(0.01 / one_round(*contestant, 4)), 4)) for contestant in contestants]
    rounds = [[one_round(*plan) for plan in plans] for _ in range(7)]
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]
