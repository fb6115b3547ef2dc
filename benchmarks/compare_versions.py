"""The training recipe's rate with two installations of warpfeed, which take turns in one run.

Exits with 1 if their batches differ, or if the candidate is more than 5% slower than the baseline.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from loader import epochs, make_loader, verdict
from pictures import spread
from timing import measure

CACHES = None, "device"
MIN_RATIO = 0.95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="images at any depth")
    parser.add_argument("installations", nargs="*", help="the baseline's and the candidate's pip --target")
    parser.add_argument("--files", type=int, default=25_600)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    if not options.installations:
        print(json.dumps(measure_installation(options.directory, options.seconds)))
        return
    results: dict[str, list[dict]] = {installation: [] for installation in options.installations}
    with tempfile.TemporaryDirectory() as root:
        spread(options.directory, Path(root), options.files)
        command = [sys.executable, __file__, root, "--seconds", str(options.seconds)]
        for round_index in range(options.rounds):
            for installation in options.installations[:: -1 if round_index % 2 else 1]:
                output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": installation})
                results[installation].append(json.loads(output))
                print(installation, results[installation][-1], flush=True)
    baseline, candidate = results.values()
    are_met = [verdict("distinct first batches", len({r["hash"] for r in baseline + candidate}), most=1)]
    for cache in map(str, CACHES):
        baseline_rate, rate = (statistics.median(r[cache] for r in runs) for runs in (baseline, candidate))
        name = f"times the baseline with cache={cache}: {rate:,.0f} against {baseline_rate:,.0f} images/s"
        are_met.append(verdict(name, rate / baseline_rate, least=MIN_RATIO))
    sys.exit(0 if all(are_met) else 1)


def measure_installation(root: str, seconds: float) -> dict[str, object]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, _ = next(iter(make_loader(root, "training", 256, device)))
    result: dict[str, object] = {"hash": hashlib.sha256(images.cpu().numpy()).hexdigest()[:8]}
    for cache in CACHES:
        stream = epochs(make_loader(root, "training", 256, device, cache=cache))
        result[str(cache)] = round(measure([stream], seconds).images_per_second)
    return result


if __name__ == "__main__":
    main()
