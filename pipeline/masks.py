"""The masks of a segmentation dataset, on their way from files to values."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warpfeed.alignment import Layout
from warpfeed.bundle import Bundle
from warpfeed.chunk import Chunk, read_chunk
from warpfeed.datasets.annotations import Mask
from warpfeed.datasets.files import Files
from warpfeed.datasets.source import Bytes
from warpfeed.datasets.texts import Texts
from warpfeed.faults import cause_of, decode_item
from warpfeed.ops import pillow, plain
from warpfeed.ops.ragged import Ints
from warpfeed.ops.stage import Stage

READ_BYTES = 250 << 20  # of files at once. Pillow reads any others itself.
DEFAULT_FILL = 255  # of the padding, without an ignore_index


class Masks:
    """Those of some rows. Threads may decode them beside their images.

    A bad mask makes its sample bad, but only once the image has proved good. So its error waits here.
    """

    def __init__(self, bundle: Bundle, rows: Ints) -> None:
        self._bundle, self.decode_options = bundle, pillow.DecodeOptions(pillow.MASK, bundle.exif)
        targets = zip(rows.tolist(), bundle.targets.of(rows), strict=True)
        self._masks = {row: target for row, target in targets if isinstance(target, Mask)}
        self._errors: dict[int, Exception | str] = {}
        self.pillow_reasons = bundle.mask_reasons
        self.orientations = np.ones_like(bundle.orientations)  # the masks' own, by row

    def read(self, postponed_rows: Sequence[int] = ()) -> Chunk:
        rows = np.array([row for row in self._masks if row not in postponed_rows], np.int64)
        files = Files(Texts.of([self._masks[row].path for row in rows.tolist()]), rows)
        spans = files.fetch(np.arange(len(rows)), threads=1).spans
        spans["length"][spans["length"].cumsum() > READ_BYTES] = 0
        return read_chunk(rows, spans, lambda size: np.empty(size, np.uint8), threads=1)

    def decode(self, row: int, data: memoryview | Bytes | None) -> Image.Image | None:
        try:
            item = self._masks[row].path if data is None else data
            mask, self.pillow_reasons[row], self.orientations[row] = decode_item(item, self.decode_options)
            return mask
        except Exception as error:  # Pillow's many readers raise many types
            self.reject(row, error)
            return None

    def reject(self, row: int, error: Exception | str) -> None:
        self._errors[row] = error

    def group_valid(self, rows: Ints, sizes: Ints) -> dict[int, list[int]]:
        """Return the indices of the decoded masks that fit a good image, grouped by their padding value.

        The images must be planned. A launch has one padding value, and datasets may differ in theirs.
        """
        groups = defaultdict(list)
        for index, (row, size) in enumerate(zip(rows.tolist(), sizes.T.tolist(), strict=True)):
            mask = self._masks[row]
            frame = mask.frame if self.orientations[row] == 1 else "displayed"  # after its own orientation
            if self._bundle.align(row, Layout(f"its mask {mask.path} is", size, frame)):
                groups[_get_fill(mask)].append(index)
        return groups

    def report(self) -> None:
        """Once all are decoded, and their images planned."""
        for row, error in self._errors.items():
            path = self._masks[row].path
            self._bundle.suspect(row, f"its mask {path} cannot be loaded: {cause_of(error, path)}")


def plan_masks(bundle: Bundle, rows: Ints, values: Sequence[NDArray[Any]]) -> list[Stage]:
    """Return each view's stage for one group from `Masks.group_valid`. `values` precede the remap."""
    masks, sizes, stages = bundle.targets.of(rows), bundle.sizes[:, rows], []
    for view, track in enumerate(bundle.recipe.views):
        plan = track.plan_targets(view, bundle.samples(rows), sizes, fill=_get_fill(masks[0]))
        for index in np.flatnonzero(plan.is_padded).tolist():
            _check_padding(masks[index], values[index])
        stages.append(plan.stage)
    return stages


def _get_fill(mask: Mask) -> int:
    return DEFAULT_FILL if mask.ignore_index is None else mask.ignore_index


def _check_padding(mask: Mask, values: NDArray[Any]) -> None:
    """Raise ValueError if DEFAULT_FILL may be a class. The settings are wrong, so it is never skipped."""
    if mask.ignore_index is not None:
        return
    upper_bound = max(int(values.max()), 0)
    if max(upper_bound, mask.remap[: upper_bound + 1].max()) <= DEFAULT_FILL:
        return
    max_value = int(np.asarray(plain.mask_image(Image.fromarray(values), mask.remap)).max())
    if max_value > DEFAULT_FILL:
        raise ValueError(
            f"The ops pad the mask {mask.path}, which has values up to {max_value:,}, so padding it with "
            f"{DEFAULT_FILL} would label the padding as a class. "
            "Pass Segmentation(ignore_index=) with a value that no class has, such as -100."
        )


def remap_tables(masks: Sequence[Mask]) -> tuple[NDArray[np.float32], list[int]]:
    """The different remaps of some masks as rows of one length, and each mask's row."""
    remaps = {id(mask.remap): mask.remap for mask in masks}
    tables = np.tile(np.arange(max(map(len, remaps.values())), dtype=np.float32), (len(remaps), 1))
    for table, remap in zip(tables, remaps.values(), strict=True):
        table[: len(remap)] = remap
    numbers = {key: number for number, key in enumerate(remaps)}
    return tables, [numbers[id(mask.remap)] for mask in masks]
