"""Find masks whose palettes suggest that their values are not their classes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from warpfeed.faults import decode_item
from warpfeed.ops import pillow

Color = tuple[int, ...]  # empty for a mask without a palette


class PaletteEntry(NamedTuple):
    value: int
    color: Color


Palette = tuple[PaletteEntry, ...]


def read_used_palette(path: str) -> Palette:
    """Return an entry for each value that occurs in an 8-bit mask."""
    mask = decode_item(path, pillow.DecodeOptions(pillow.MASK, exif=False)).image
    if mask.mode not in ("L", "P"):
        return ()
    colors = mask.getpalette() or []
    values = [value for value, count in enumerate(mask.histogram()) if count]
    return tuple(PaletteEntry(value, tuple(colors[3 * value : 3 * value + 3])) for value in values)


def find_palette_conflicts(indices_by_palette: Mapping[Palette, list[int]]) -> Iterator[tuple[int, str]]:
    """Yield the index of each sample whose palette contradicts its values or other masks, with the cause."""
    consensus = _Consensus(indices_by_palette)
    for palette, indices in indices_by_palette.items():
        if conflict := consensus.describe_conflict(palette) or _describe_renumbered_greys(palette):
            cause = f"{conflict}. A mask's indices are loaded as its classes, so save all with one palette"
            yield from ((index, cause) for index in indices)


class _Consensus:
    """How often the masks give each colour to each value."""

    def __init__(self, indices_by_palette: Mapping[Palette, list[int]]) -> None:
        self._colors_by_value: dict[int, Counter[Color]] = defaultdict(Counter)
        self._values_by_color: dict[Color, Counter[int]] = defaultdict(Counter)
        self._shared_colors: set[Color] = set()  # that one mask gives to several classes
        mask_counts = Counter[bool]()
        for palette, indices in indices_by_palette.items():
            entries = [entry for entry in palette if entry.color]
            mask_counts[bool(entries)] += len(indices)
            self._shared_colors.update(
                color for color, count in Counter(entry.color for entry in entries).items() if count > 1
            )
            for value, color in entries:
                self._colors_by_value[value][color] += len(indices)
                self._values_by_color[color][value] += len(indices)
        self._is_palette_common = mask_counts[True] >= mask_counts[False]

    def describe_conflict(self, palette: Palette) -> str:
        for value, color in palette:
            if not color:
                if self._is_palette_common and value not in self._colors_by_value:
                    return f"its mask has no palette, and has the value {value}, which no palette mask has"
                continue
            [(common_color, _)] = self._colors_by_value[value].most_common(1)
            [(common_value, _)] = self._values_by_color[color].most_common(1)
            if color != common_color:
                return f"in its mask's palette index {value} has the colour {color}, in others {common_color}"
            if value != common_value and color not in self._shared_colors:
                return f"in its mask's palette the colour {color} has index {value}, in others {common_value}"
        return ""


def _describe_renumbered_greys(palette: Palette) -> str:
    """PNG optimizers turn a grey mask into a palette one, whose colours are then the classes."""
    if all(len(set(color)) == 1 for _, color in palette):
        for value, (grey, *_) in palette:
            if grey not in (value, 0, 255):
                return f"its mask's palette is grey, and index {value} has the grey value {grey}"
    return ""
