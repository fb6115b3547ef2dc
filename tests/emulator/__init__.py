"""A stand-in for `Gpu` that runs the real kernel sources on the CPU, under the product's own launch code."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

from warpfeed.ops.cuda.gpu import LANES, Gpu, Lane

HERE = Path(__file__).parent
LEFTOVERS = 0xFF  # what fresh memory holds: the most misleading byte
COMPILER = ["g++", "-std=c++20", "-O1", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fPIC"]
COMPILER += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # a GPU would stop there too


class EmulatedGpu(Gpu):
    multiprocessors = 2
    total_memory = 8 << 30

    def __init__(self, cache):
        self._cache = cache
        super().__init__(torch.device("cpu"))

    def pinned(self, size):
        memory = super().pinned(size)
        memory.fill(LEFTOVERS)
        return memory

    def _pin(self, size):
        return np.empty(size, np.uint8)

    def reserve(self, size, on_host):
        memory = torch.full((size,), LEFTOVERS, dtype=torch.uint8)
        return memory.data_ptr(), memory

    def free_memory(self):
        return self.total_memory

    def new_pool_lane(self):
        return Lane(self, stream=0, event=0, owner=None)

    def new_lanes(self):
        return [self.new_pool_lane() for _ in range(LANES)]

    def current_stream(self):
        return 0

    def allocate(self, lane, spans):
        addresses = super().allocate(lane, spans)
        for address, (_, size) in zip(addresses, spans, strict=True):
            ctypes.memset(address, LEFTOVERS, size)
        return addresses

    def _select_pool(self):
        pass

    def _use_pool(self):
        return contextlib.nullcontext()

    def mark_pool(self):
        pass

    def hand_over(self, tensors, ready):
        pass

    def check(self, error):
        assert not error

    def _connect(self):
        self._load_driver(self._build((HERE / "driver.cpp").read_text(), ".so", "-shared"))
        precompiled = self._build((HERE / "cuda_on_cpu.h").read_text(), ".h.gch", "-xc++-header")
        self._header = precompiled.removesuffix(".gch")
        return 0

    def _compile(self, source, names):
        exports = "".join(f"EXPORT(launch_{number}, {name})\n" for number, name in enumerate(names))
        library = ctypes.CDLL(self._build(source.text + exports, ".so", "-shared", "-include", self._header))
        return {
            name: ctypes.cast(library[f"launch_{n}"], ctypes.c_void_p).value for n, name in enumerate(names)
        }

    def _build(self, text, suffix, *options):
        command = [*COMPILER, *os.environ.get("WARPFEED_EMULATOR_FLAGS", "").split(), *options]
        result = self._cache / (hashlib.sha256(f"{command}{text}".encode()).hexdigest() + suffix)
        if not result.exists():
            unfinished, source = (result.with_suffix(f".{os.getpid()}{end}") for end in ("", ".cpp"))
            source.write_text(text)
            subprocess.run([*command, source, "-o", unfinished], check=True)
            source.unlink()
            unfinished.rename(result)
        return str(result)


def allocate_apart(gpu, lane, spans):
    """In place of `Gpu.allocate`, since a sanitizer only sees the ends of whole allocations."""
    lane.memory = [torch.empty(size, dtype=torch.uint8, device=gpu.device) for _, size in spans]
    return [buffer.data_ptr() for buffer in lane.memory]
