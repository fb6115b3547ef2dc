"""Damaged JPEG files through the parser and the kernels, on the CPU under AddressSanitizer.

Each must give Pillow's pixels, or an error that names it if Pillow refuses it.
"""

import argparse
import faulthandler
import os
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

ROUND = 250  # files
ROUND_SECONDS = 300  # after which it has hung


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path(".pytest_cache/d/emulator"))
    options = parser.parse_args()
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | sanitizer_settings())

    from mutation import Fuzzer  # only now, since loading torch twice would take seconds

    warnings.simplefilter("ignore")
    options.cache.mkdir(parents=True, exist_ok=True)
    fuzzer, outcomes = Fuzzer(options.cache.absolute()), Counter()
    for first in range(0, options.cases, ROUND):
        faulthandler.dump_traceback_later(ROUND_SECONDS, exit=True)
        outcomes += fuzzer.check([options.seed, first], min(ROUND, options.cases - first))
        print(f"{outcomes.total():,} cases: {dict(outcomes)}", flush=True)


def sanitizer_settings():
    libraries = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "WARPFEED_EMULATOR_FLAGS": "-fsanitize=address --param asan-stack=0",
        "CUDA_VISIBLE_DEVICES": "",
    }


if __name__ == "__main__":
    main()
