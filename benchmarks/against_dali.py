"""`Loader` beside DALI's best setting, from files and caches, on photographs and on awkward inputs.

Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import peers
import pictures
import torch
from loader import LEVEL, check_warpfeed, epochs, make_loader, report, verdict
from timing import measure

from warpfeed.prefetch import thread_count

DEVICE_GIB = 15  # the documented ceiling for the largest bundles, which a consumer that only waits can get


class Way(NamedTuple):
    """One of warpfeed's settings. DALI keeps the case's cores."""

    name: str
    times_dali: float
    options: dict[str, Any]
    cores: int | None = None


class Case(NamedTuple):
    ways: list[Way]
    shapes: list[tuple[int, float]]  # DALI's pipelines and hardware load, around the best of a wider search
    make: pictures.Maker | None = None  # None takes the photographs as they are
    files: int = 12_800
    repeats: int = 8  # of the files in one of warpfeed's epochs
    recipe: str = "training"
    batch_size: int = 256
    cores: int | None = None


def files(times_dali: float) -> list[Way]:
    return [Way("files", times_dali, {})]


USUAL = [(1, 0.8), (2, 0.65), (4, 0.65)]
CACHES = [Way("host cache", 16, {"cache": "host"}, 2), Way("device cache", 25, {"cache": "device"}, 2)]
CASES = {
    "training": Case(
        [*files(12), *CACHES, Way("DALI's decoder", 0, {"decoder": "dali"})], [*USUAL, (2, 0.8)]
    ),
    "validation": Case(files(7), USUAL, recipe="validation"),
    "4 cores": Case(files(4), [(1, 0.8), (1, 0.9), (2, 0.9)], cores=4),
    "batch 32": Case(files(4), [(2, 0.8), (4, 0.65), (8, 0.65)], batch_size=32),
    "64 pixels": Case(files(8), [(4, 0.65), (8, 0.3), (8, 0.65)], pictures.saved((64, 64))),
    "12 megapixels": Case(files(5), USUAL, pictures.mosaic, files=320, batch_size=64),
    "5% progressive": Case(files(2), [(2, 0.65), (4, 0.8)], pictures.one_progressive, repeats=2),
    "product shots": Case(files(3), USUAL, pictures.product_shot, files=6400),
    "documents": Case(files(3), USUAL, pictures.document, files=1280, batch_size=64),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="JPEG photographs at any depth")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--seconds", type=float, default=1, help="for each DALI setting; warpfeed runs longer"
    )
    parser.add_argument("--json", type=Path, help="a file for the rates, which chart.py draws")
    options = parser.parse_args()
    photos, rates, met = pictures.open_photos(options.folder), {}, []
    print(f"{torch.cuda.get_device_name()}, {thread_count()} cores")
    with tempfile.TemporaryDirectory() as originals:
        pictures.spread(options.folder, Path(originals), Case._field_defaults["files"])
        for name in options.cases:
            print(f"\n{name}")
            with ExitStack() as stack:
                case = CASES[name]
                root = (
                    stack.enter_context(pictures.made(photos, case.make, case.files))
                    if case.make
                    else originals
                )
                stack.enter_context(held_to(case.cores))
                rates[name], is_met = compare(case, root, options.seconds)
            met.append(is_met)
            if options.json:
                options.json.write_text(json.dumps(rates, indent=1))
    sys.exit(0 if all(met) else 1)


def compare(case: Case, root: str, seconds: float) -> tuple[dict[str, float], bool]:
    expected = check_warpfeed(root, case.recipe, 32, torch.device("cuda"))
    rates, met = {}, []
    with pictures.repeated(root, case.repeats) as long:
        for way in case.ways:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            rates[way.name] = time_warpfeed(case, way, long, 2 * seconds)
            if not way.options:
                gib = torch.cuda.max_memory_reserved() / 2**30
                met.append(verdict("GiB of device memory reserved", gib, most=DEVICE_GIB))
    settings = peers.dali_settings(case.shapes, thread_count())
    rates["DALI"] = max(time_dali(case, root, setting, seconds, expected) for setting in settings)
    for way in case.ways:
        met.append(verdict(f"times DALI's best, {way.name}", rates[way.name] / rates["DALI"], way.times_dali))
    return rates, all(met)


def time_warpfeed(case: Case, way: Way, root: str, seconds: float) -> float:
    """After a first epoch, which measures the files and fills a cache. Each way is checked against files."""
    loader = make_loader(root, case.recipe, case.batch_size, "cuda", **way.options)
    if "decoder" not in way.options:
        start = time.perf_counter()
        assert sum(len(images) for images, _ in loader) == len(loader.dataset)
        print(
            f"  {way.name}, first epoch: {len(loader.dataset) / (time.perf_counter() - start):,.0f} images/s"
        )
    if way.options:
        loader.set_epoch(0)
        plain = make_loader(root, case.recipe, case.batch_size, "cuda")
        gaps = (next(iter(loader))[0].float() - next(iter(plain))[0]).abs() / LEVEL
        assert gaps.mean() <= (1 if "decoder" in way.options else 0)
        assert bool(loader.timings().cached) == ("cache" in way.options)
        print(f"  {way.name} differs from files by {gaps.mean():.3f} levels, and by {gaps.max():.0f} at most")
    with held_to(way.cores):
        return report(f"warpfeed, {way.name}", measure([epochs(loader)], seconds))


def time_dali(
    case: Case, root: str, setting: peers.DaliSetting, seconds: float, expected: torch.Tensor
) -> float:
    largest = (3000, 4000) if case.make is pictures.mosaic else peers.LARGEST
    pipelines = [
        peers.dali_pipeline(root, case.recipe, case.batch_size, setting, largest)
        for _ in range(setting.pipelines)
    ]
    images = peers.dali_views(pipelines[0])[0].float()
    if case.recipe == "training":  # its crops are its own
        torch.testing.assert_close(images.std(), expected.float().std(), rtol=0.5, atol=0)
    else:
        assert (images[: len(expected)] - expected).abs().mean() < 10 * LEVEL
    return report(str(setting), measure([peers.dali_stream(pipeline) for pipeline in pipelines], seconds))


@contextmanager
def held_to(cores: int | None) -> Iterator[None]:
    """All threads of this process, and so all that they start."""

    def allow(numbers: list[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), numbers)

    before = sorted(os.sched_getaffinity(0))
    allow(before[:cores])
    try:
        yield
    finally:
        allow(before)


if __name__ == "__main__":
    main()
