"""Measuring a dataset."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from warpfeed.batch import Result, Skipped
from warpfeed.datasets.adapters import class_names
from warpfeed.datasets.items import Dataset
from warpfeed.datasets.source import NO_LABEL
from warpfeed.engine import Device
from warpfeed.offline.sweep import Inputs, Sweep, all_bad, formats_of, progress_bar, samples_in, with_pillow
from warpfeed.ops.dense import tensors_of
from warpfeed.ops.digests import Digested, Sums
from warpfeed.ops.op import Op
from warpfeed.ops.pillow import Background
from warpfeed.ops.sums import SUM_COLUMNS, sums_on_cpu
from warpfeed.recipe import OnError

_WHITE = 255


class Stats(NamedTuple):
    """The counts are of the good samples, before the ops. Sizes and formats come most common first."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    images: int
    classes: dict[str, int]  # by name, or else by the label's digits
    sizes: dict[tuple[int, int], int]  # by height and width
    formats: dict[str, int]
    skipped: list[Skipped]


def stats(
    dataset: Dataset,
    ops: Iterable[Op] = (),
    *,
    mode: str = "RGB",
    exif: bool = True,
    background: Background = "white",
    dtype: torch.dtype | None = None,
    on_error: OnError = "raise",
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
) -> Stats:
    """Each channel's mean and standard deviation over all pixels after `ops`, as `Normalize` takes them.

    8-bit images are summed in integers, and floats in float64. The other arguments are a loader's.
    `dtype=None` takes uint8, or the loader's default, float32, with a float op or a `Lambda`.
    """
    inputs = Inputs.checked(
        dataset, ops, mode=mode, exif=exif, background=background, on_error=on_error, seed=seed, device=device
    )
    sweep, tally = Sweep(inputs, dtype := dtype or inputs.usual_dtype, Sums()), _Tally()
    has_levels = dtype == torch.uint8 and not inputs.has_function
    totals: Any = 0  # of Python's numbers, which cannot overflow
    with sweep.results() as results, progress_bar("Measuring", len(dataset), progress) as advance:
        for result, sums in _sum_levels(results) if has_levels else _sum_floats(results):
            totals = totals + sums.astype(object) if len(result.indices) else totals
            tally.add(result)
            advance(samples_in(result))
    if not tally.formats:
        raise all_bad(tally.skipped[0])
    moments = [_moments(_WHITE if has_levels else 1, *channel) for channel in totals.T]
    mean, std = zip(*moments[: 1 if has_levels and mode == "L" else None], strict=True)
    sizes, formats = dict(tally.sizes.most_common()), dict(tally.formats.most_common())
    return Stats(mean, std, tally.formats.total(), tally.classes(dataset), sizes, formats, tally.skipped)


def _sum_levels(results: Iterator[Result]) -> Iterator[tuple[Result, Any]]:
    """With rows of the channels' pixel counts, sums and sums of squares."""
    for result, sums in with_pillow(results, sums_on_cpu):
        rows = sums.rows if isinstance(sums, Digested) else np.array(sums)
        yield result, rows.reshape(-1, 3, SUM_COLUMNS // 3).sum(axis=0)


def _sum_floats(results: Iterator[Result]) -> Iterator[tuple[Result, Any]]:
    for result in results:
        totals: Any = torch.zeros((), device="cpu")
        for images in tensors_of(result.images) if len(result.indices) else ():
            channels = (images[None] if isinstance(result.images, list) else images).double().transpose(0, 1)
            values = channels.reshape(len(channels), -1) / (_WHITE if images.dtype == torch.uint8 else 1)
            totals = totals + torch.stack([(values**power).sum(dim=1) for power in range(3)])
        yield result, totals.numpy(force=True)


def _moments(white: int, count: float, total: float, squares: float) -> tuple[float, float]:
    if not math.isfinite(squares):
        return math.nan, math.nan
    mean = Fraction(total) / Fraction(count)
    variance = max(Fraction(squares) / Fraction(count) - mean**2, Fraction())
    return float(mean / white), math.sqrt(variance / white**2)


class _Tally:
    def __init__(self) -> None:
        self._labels: Counter[int] = Counter()
        self.sizes: Counter[tuple[int, int]] = Counter()
        self.formats: Counter[str] = Counter()
        self.skipped: list[Skipped] = []

    def add(self, result: Result) -> None:
        assert result.originals
        targets = result.originals.targets
        if isinstance(targets, np.ndarray) and targets.ndim == 1 and targets.dtype.kind in "iu":
            self._labels.update(targets.tolist())
        self.sizes.update(zip(*result.originals.sizes.tolist(), strict=True))
        self.formats.update(formats_of(result))
        self.skipped += result.skipped

    def classes(self, dataset: Dataset) -> dict[str, int]:
        """With those that have no sample."""
        names, counts = dict(enumerate(class_names(dataset))), Counter[str]()
        for label in sorted({*names, *self._labels} - {NO_LABEL}):
            counts[names.get(label, str(label))] += self._labels[label]
        return dict(counts)
