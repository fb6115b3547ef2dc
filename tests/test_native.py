"""Native reads complete on file systems that return short reads and EINTR."""

import os
import subprocess
import sys

import numpy as np

from warpfeed.datasets import native
from warpfeed.datasets.source import SPAN

UNRELIABLE_LIBC = r"""
#include <cerrno>
#include <cstring>
#include <sys/syscall.h>

static bool interrupt_call() {
  static thread_local int call_count;
  errno = EINTR;
  return call_count++ % 2 == 0;
}

extern "C" {
long syscall(long, ...);

long pread(int file, void* buffer, size_t size, long offset) {
  return interrupt_call() ? -1 : syscall(SYS_pread64, file, buffer, size < 777 ? size : 777, offset);
}

int open(const char* path, int flags, int mode) {
  return strstr(path, ".sample") && interrupt_call() ? -1 : syscall(SYS_openat, -100, path, flags, mode);
}

int statx(int directory, const char* path, int flags, int mask, void* status) {
  return interrupt_call() ? -1 : syscall(SYS_statx, directory, path, flags, mask, status);
}
}
"""
PROGRAM = """
import os, sys, numpy as np
from warpfeed.datasets import native
from warpfeed.datasets.source import SPAN

data = np.random.default_rng(0).bytes(5000)
with open(sys.argv[1], "wb") as file:
    file.write(data)
path = np.frombuffer(os.fsencode(sys.argv[1]) + bytes(1), np.uint8)
spans, buffer = np.zeros(4, SPAN), np.zeros(24_000, np.uint8)
spans["path"] = path.ctypes.data
# The whole file, a byte range, and the whole file as measured before it grew or shrank.
spans["length"], spans["start"][1], spans["file_size"][1] = [0, 3000, 4999, 5001], 100, 5000
native.measure(spans, 1)
native.read(spans, buffer, 6000 * np.arange(4), 1)
assert spans["length"].tolist() == [5000, 3000, 0, 0]
assert (bytes(buffer[:5000]), bytes(buffer[6000:9000])) == (data, data[100:3100])
assert native.sizes_and_times(spans["path"].copy())[:, 0].tolist() == [5000] * 4
"""


def test_short_and_interrupted_reads_are_completed(tmp_path):
    library_path = tmp_path / "unreliable.so"
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library_path]
    subprocess.run(command, input=UNRELIABLE_LIBC, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library_path}"}
    subprocess.run([sys.executable, "-P", "-c", PROGRAM, tmp_path / "a.sample"], env=environment, check=True)


def test_byte_range_is_read_only_if_its_file_has_the_indexed_size_and_times(tmp_path):
    (path := tmp_path / "shard").write_bytes(bytes(range(100)))
    file_times = path.stat().st_ctime_ns + path.stat().st_mtime_ns
    c_path, spans = np.frombuffer(bytes(path) + bytes(1), np.uint8), np.zeros(4, SPAN)
    spans["path"], spans["start"], spans["length"] = c_path.ctypes.data, 10, 20
    spans["file_size"], spans["file_times"] = [100, 100, 100, 99], [file_times, 0, file_times - 1, file_times]
    native.read(spans, np.empty(128, np.uint8), 32 * np.arange(4), 1)
    assert spans["length"].tolist() == [20, 20, 0, 0]
