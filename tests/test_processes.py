"""Loaders beside other threads, and across a fork."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from warpfeed.datasets.threads import ThreadPool

PROGRAM = """
import os, signal, threading
import torch, warpfeed
from samples import CROP, check, pairs

def make_cpu_loader(dataset):
    return warpfeed.Loader(dataset, CROP, batch_size=10, device="cpu", dtype=torch.uint8)

class BlockingDataset:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 0 and os.getpid() == parent_pid:
            is_blocked.set()
            may_continue.wait()
        return pairs([index])[0]

def finish_epoch():
    threading.main_thread().join()
    print("thread", check(make_cpu_loader(pairs(range(40)))) == list(range(40)))

parent_pid, is_blocked, may_continue = os.getpid(), threading.Event(), threading.Event()
check(make_cpu_loader(pairs(range(40))))
dataset = BlockingDataset()
batches = iter(make_cpu_loader(pairs(range(40))))
first_batch = next(batches)
threading.Thread(target=check, args=[make_cpu_loader(dataset)]).start()
is_blocked.wait()
if not (child_pid := os.fork()):
    signal.alarm(60)
    try:
        next(batches)
    except RuntimeError as error:
        print("inherited", "forked" in str(error))
    print("child", check(make_cpu_loader(dataset)) == list(range(40)))
    raise SystemExit
os.waitpid(child_pid, 0)
may_continue.set()
print("parent", check([first_batch, *batches]) == list(range(40)))
threading.Thread(target=finish_epoch).start()
"""


def test_loaders_work_in_a_forked_child_and_after_the_main_thread_returns():
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=Path(__file__).parent, timeout=120, text=True
    )
    assert output.splitlines() == ["inherited True", "child True", "parent True", "thread True"]


def test_thread_pool_runs_tasks_concurrently_and_reports_errors():
    barrier = threading.Barrier(3, timeout=30)
    with ThreadPool(3, "test") as pool:
        assert sorted(pool.map(lambda _: barrier.wait(), range(3))) == [0, 1, 2]
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)
