"""A model's training speed with each loader, as a share of its speed with none. Exits with 1 on a miss."""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import peers
import torch
import torchvision
from loader import RECIPES, verdict
from pictures import spread

import warpfeed as wf
from warpfeed import datasets

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]

BATCH_SIZE = 256
LEAST_SHARES = {"resnet18": 0.93, "resnet50": 0.98}
DALI_SETTINGS = [peers.DaliSetting(1, 12, 0.8), peers.DaliSetting(1, 8, 0.9)]  # 1.0 leaves ResNet-18 waiting
ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="images at any depth")
    parser.add_argument("--models", nargs="+", choices=LEAST_SHARES, default=list(LEAST_SHARES))
    parser.add_argument("--seconds", type=float, default=2, help="of each round")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        spread(options.folder, Path(root), 12_800)
        sys.exit(0 if compare(root, options.models, options.seconds) else 1)


def compare(root: str, models: Iterable[str], seconds: float) -> bool:
    torch.backends.cudnn.benchmark = True
    files = datasets.ImageFolder(root)
    ours = {
        "warpfeed": load(files),
        "warpfeed, host cache": load(files, cache="host"),
        "warpfeed, device cache": load(files, cache="device"),
        "warpfeed, DALI's decoder": load(files, decoder="dali"),
    }
    theirs = {str(setting): peers.dali_batches(root, BATCH_SIZE, setting) for setting in DALI_SETTINGS}
    streams = {"no loader": itertools.repeat(next(ours["warpfeed"]))} | ours | theirs
    met = True
    for model in models:
        step = make_step(model)
        rounds = [[time_steps(step, stream, seconds) for stream in streams.values()] for _ in range(ROUNDS)]
        rates = dict(zip(streams, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        print(f"\n{model}, batch {BATCH_SIZE}, {torch.cuda.get_device_name()}")
        for name, rate in rates.items():
            print(f"  {name:56} {rate:9,.0f} images/s {rate / rates['no loader']:7.1%}")
        met &= verdict(
            "of the speed with no loader", rates["warpfeed"] / rates["no loader"], LEAST_SHARES[model]
        )
        met &= verdict("times DALI's best", rates["warpfeed"] / max(rates[name] for name in theirs), 1)
    return met


def load(dataset: Any, **settings: str) -> Batches:
    """After a first epoch, which fills a cache."""
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "dtype": torch.float16, "channels_last": True}
    loader = wf.Loader(dataset, RECIPES["training"], **options, **settings)
    assert sum(len(images) for images, _ in loader) == len(loader.dataset)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def make_step(name: str) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Eager, in mixed precision and channels last."""
    model = torchvision.models.get_model(name).cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.float16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def time_steps(step: Callable[..., torch.Tensor], batches: Batches, seconds: float) -> float:
    """Images per second, once the loader works at the model's pace and no longer has a head start."""
    for duration in seconds / 4, seconds:
        start, count = time.perf_counter(), 0
        while time.perf_counter() < start + duration:
            images, labels = next(batches)
            loss, count = step(images, labels), count + len(images)
        assert loss.isfinite()  # which also waits for the GPU
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    main()
