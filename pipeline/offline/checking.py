"""Decoding all of a dataset, to find what is bad or slow in it."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from warpfeed.batch import Result, Skipped
from warpfeed.datasets.annotations import Mask
from warpfeed.datasets.items import Dataset
from warpfeed.datasets.source import Source
from warpfeed.datasets.threads import thread_pool
from warpfeed.engine import Device
from warpfeed.offline.jpeg_validation import find_scan_errors
from warpfeed.offline.original_files import read_files
from warpfeed.offline.palettes import Palette, find_palette_conflicts, read_used_palette
from warpfeed.offline.sweep import Inputs, ValidationSweep, formats_of, progress_bar, samples_in
from warpfeed.prefetch import ahead, thread_count


class _FindingsTuple(NamedTuple):
    images: int  # that were tried
    bad: list[Skipped]
    slow: list[Skipped]  # that Pillow decodes, and not the kernels


class Findings(_FindingsTuple):
    """Each finding is a sample's index, its name and the cause. It unpacks as `images, bad, slow`."""

    uncertain: Sequence[Skipped] = ()  # whose masks load, but may hold other classes than were meant

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | {"uncertain": list(self.uncertain)}

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, uncertain={list(self.uncertain)})"


def check(dataset: Dataset, *, exif: bool = True, device: Device = None, progress: bool = True) -> Findings:
    """Decode every image, with its mask or boxes. A bad one is a finding, and no error.

    A JPEG file with a damaged scan is bad too, although a loader returns the image that Pillow makes of it.
    """
    inputs = Inputs.checked(dataset, (), exif=exif, on_error="skip", device=device)
    sweep, findings = ValidationSweep(inputs), Findings(len(dataset), [], [])
    indices_by_palette: dict[Palette, list[int]] = defaultdict(list)
    with (
        sweep.results() as results,
        thread_pool("validator", threads := thread_count()) as pool,
        progress_bar("Checking", len(dataset), progress) as advance,
    ):
        stripped = (result._replace(images=None, targets=[], tensors=[]) for result in results)
        for task in ahead(
            (pool.submit(_inspect_batch, sweep.source, result) for result in stripped), threads
        ):
            batch, palettes = task.result()
            findings.bad.extend(batch.bad)
            findings.slow.extend(batch.slow)
            for index, palette in palettes.items():
                indices_by_palette[palette].append(index)
            advance(batch.images)
    conflicts = sorted(find_palette_conflicts(indices_by_palette))
    findings.uncertain = [Skipped(index, sweep.source.name(index), cause) for index, cause in conflicts]
    if conflicts:
        _, name, cause = findings.uncertain[0]
        warnings.warn(f"Uncertain masks: {len(conflicts):,}, such as that of {name}: {cause}.", stacklevel=2)
    return findings


def _inspect_batch(source: Source, result: Result) -> tuple[Findings, dict[int, Palette]]:
    """Return a decoded batch's findings, and the palette of each mask by its sample's index."""
    assert result.originals
    targets, reasons = result.originals.targets, result.originals.pillow_reasons
    damaged = _find_damaged_scans(source, result)
    bad = [*result.skipped, *(Skipped(index, source.name(index), error) for index, error in damaged.items())]
    slow = [
        Skipped(index, source.name(index), reason)
        for index, reason in compress(zip(result.indices.tolist(), reasons, strict=True), reasons)
        if index not in damaged
    ]
    palettes = {}
    if len(targets) and isinstance(targets[0], Mask):
        palettes = {
            index: read_used_palette(mask.path)
            for index, mask in zip(result.indices.tolist(), targets, strict=True)
        }
    return Findings(samples_in(result), sorted(bad), slow), palettes


def _find_damaged_scans(source: Source, result: Result) -> dict[int, str]:
    """Parse the JPEG files that the kernels have not validated. Return the errors by sample index."""
    assert result.originals
    if result.originals.has_valid_scan.all():
        return {}
    is_unchecked = (np.array(formats_of(result), str) == "JPEG") & ~result.originals.has_valid_scan
    indices = result.indices[is_unchecked]
    return {
        int(indices[chunk.rows[position]]): error
        for chunk in read_files(source, indices, result.originals.spans[is_unchecked])
        for position, error in find_scan_errors(
            chunk.buffer, chunk.offsets, chunk.spans["length"].copy()
        ).items()
    }
