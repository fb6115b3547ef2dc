"""Whole training recipes: warpfeed beside DALI or a DataLoader. Exits with 1 if a target is missed."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import annotated
import peers
import torch
from loader import LEVEL, NORMALIZE, report, verdict
from pictures import spread
from timing import measure
from torch.utils._pytree import tree_leaves

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.prefetch import thread_count

FLIP = ops.RandomHorizontalFlip()
JITTER = [FLIP, ops.RandomApply([ops.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), ops.RandomGrayscale(0.2)]
MIX = ops.RandomChoice([ops.MixUp(alpha=0.2, num_classes=1000), ops.CutMix(num_classes=1000)])


def view(size: int, scale: tuple[float, float], blur: float, solarize: float) -> list[Any]:
    crop = ops.RandomResizedCrop(size, scale, interpolation="bicubic")
    last = [ops.RandomSolarize(128, solarize)] if solarize else []
    return [crop, *JITTER, ops.RandomApply([ops.GaussianBlur(peers.BLUR_KERNEL)], blur), *last]


# Around the best of a wider search. Their many launches favour many pipelines.
DALI_SHAPES = [(4, 0.8), (8, 0.8)]


class Case(NamedTuple):
    ops: list[Any]
    batch_size: int
    target: float = 0  # times the peer's rate; without one, warpfeed runs alone
    data: str = "labels"


MULTI_CROP = [ops.Views([view(*settings) for settings in peers.VIEWS]), NORMALIZE]
CASES = {
    "RandAugment": Case([ops.RandomResizedCrop(224), FLIP, ops.RandAugment(), NORMALIZE], 256, 7),
    "multi-crop": Case(MULTI_CROP, 256, 4),
    "multi-crop, batch 64": Case(MULTI_CROP, 64, 4),
    "segmentation": Case([*annotated.segmentation_ops(ops), NORMALIZE], 32, 3, "masks"),
    "detection": Case(annotated.detection_ops(ops), 16, 3, "boxes"),
    "V2": Case(
        [ops.RandomResizedCrop(176), FLIP, ops.TrivialAugmentWide(), NORMALIZE, ops.RandomErasing(0.1), MIX],
        256,
    ),
    "segmentation, batch 8": Case([*annotated.segmentation_ops(ops), NORMALIZE], 8, data="masks"),
    "detection, batch 2": Case(annotated.detection_ops(ops), 2, data="boxes"),
    "large-scale jitter": Case(
        [ops.ScaleJitter((1024, 1024)), ops.RandomCrop(1024, pad_if_needed=True), FLIP], 16, data="boxes"
    ),
    "SSD": Case(
        [ops.RandomPhotometricDistort(), ops.RandomZoomOut(), ops.RandomIoUCrop(), FLIP], 32, data="boxes"
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="images at any depth")
    parser.add_argument("--files", type=int, default=12_800, help="copies to spread them over")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=2, help="for each DALI setting; others run longer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        data = prepare(options.folder, Path(root), options.files)
        print(f"{torch.cuda.get_device_name()}, {thread_count()} cores")
        met = [compare(name, data[CASES[name].data], options.seconds) for name in options.cases]
    sys.exit(0 if all(met) else 1)


def prepare(folder: str, root: Path, files: int) -> dict[str, Any]:
    (images := root / "images").mkdir()
    spread(folder, images, files)
    masks, objects = annotated.write_annotations(images, root)
    return {
        "labels": datasets.ImageFolder(images),
        "masks": datasets.Segmentation(images, masks),
        "boxes": datasets.Coco(images, objects),
    }


def make_loader(case: Case, dataset: Any, **options: Any) -> wf.Loader:
    settings = {"batch_size": case.batch_size, "shuffle": True, "seed": 0, "dtype": torch.float16}
    return wf.Loader(dataset, case.ops, return_index=True, **settings | options)


def samples(loader: wf.Loader) -> Iterator[int]:
    return (len(indices) for _, _, indices in chain.from_iterable(repeat(loader)))


def compare(name: str, dataset: Any, seconds: float) -> bool:
    case = CASES[name]
    print(f"\n{name}: batches of {case.batch_size}")
    images = check(case, dataset)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    ours = report("warpfeed", measure([samples(make_loader(case, dataset))], 2 * seconds))
    print(f"  {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB of device memory reserved")
    if not case.target:
        return True
    if case.data == "labels":
        recipe = name.partition(",")[0]
        time = partial(time_dali, dataset.root, recipe, case.batch_size, seconds, images)
        best = max(map(time, peers.dali_settings(DALI_SHAPES, thread_count())))
        return verdict("times DALI's best", ours / best, least=case.target)
    stream = partial(annotated.dataloader_stream, dataset, case.batch_size, thread_count())
    best = max(
        report(f"DataLoader, {thread_count()} workers, {form}", measure([stream(form)], 5 * seconds))
        for form in annotated.FORMS
    )
    return verdict("times the DataLoader's best", ours / best, least=case.target)


def check(case: Case, dataset: Any, count: int = 24) -> list[torch.Tensor]:
    """Compare a small batch with that of Pillow and torchvision on the CPU. Returns its images."""
    ours, expected = (
        next(iter(make_loader(case, dataset, batch_size=count, device=d))) for d in ("cuda", "cpu")
    )
    torch.testing.assert_close(ours[1:], expected[1:], check_device=False)
    for images, twins in zip(tree_leaves(ours[0]), tree_leaves(expected[0]), strict=True):
        gaps = (images.cpu().float() - twins).abs()
        assert gaps.max() < 8 * LEVEL
        assert (gaps > LEVEL / 2).float().mean() < 0.002
    return tree_leaves(expected[0])


def time_dali(
    root: str,
    recipe: str,
    batch_size: int,
    seconds: float,
    expected: list[torch.Tensor],
    setting: peers.DaliSetting,
) -> float:
    pipelines = [peers.dali_pipeline(root, recipe, batch_size, setting) for _ in range(setting.pipelines)]
    for images, ours in zip(peers.dali_views(pipelines[0]), expected, strict=True):  # its draws are its own
        assert images.shape[1:] == ours.shape[1:]
        torch.testing.assert_close(images.float().std(), ours.float().std(), rtol=0.3, atol=0)
    return report(str(setting), measure([peers.dali_stream(pipeline) for pipeline in pipelines], seconds))


if __name__ == "__main__":
    main()
