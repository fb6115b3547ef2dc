"""A folder of images, and a folder of their masks."""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from warpfeed.datasets.annotations import Annotated, Frame, Mask, validate_frame
from warpfeed.datasets.files import hash_paths_and_arrays, is_image
from warpfeed.datasets.image_scanner import ImageScanner
from warpfeed.datasets.labels import composed
from warpfeed.datasets.source import Ints, StrPath
from warpfeed.datasets.texts import Texts

MAX_REMAPPED = 65535
MAX_CLASS = 1 << 24

_PAIR = "Pass pair=, a function from an image's name to its mask's, or to None to leave the image out."


class Segmentation(Annotated):
    """The images under a folder, at any depth, each with the mask of the same stem under another.

    A loader yields the masks as int64, with `ignore_index` wherever their images are padded.

    Args:
        pair: From an image's path below `images` to its mask's below `masks`, or to None to leave it out.
        remap: What masks' values become, as a dict or as a list by value. Others stay as they are.
        ignore_index: The value of padding. None is 255, and refuses to pad a mask with values above 255.
        annotation_frame: Whether the masks match a photo's "stored" pixels or its "displayed" ones.
    """

    def __init__(
        self,
        images: StrPath,
        masks: StrPath,
        *,
        pair: Callable[[str], StrPath | None] | None = None,
        remap: Mapping[int, int] | Sequence[int] | None = None,
        ignore_index: int | None = None,
        annotation_frame: Frame | None = None,
    ) -> None:
        self._frame = validate_frame(annotation_frame)
        self._ignore_index = None if ignore_index is None else _validate_ignore_index(ignore_index)
        self._remap = _table({} if remap is None else remap)
        image_files, mask_files = _ImageDirectory(images), _ImageDirectory(masks)
        image_files.scanner.warn_about_omitted_files()
        if pair:
            matches = _match_by_function(pair, image_files, mask_files)
        else:
            mask_files.scanner.warn_about_omitted_files()
            matches = _match_by_stem(image_files, mask_files)
        mask_names = _select_masks(matches, image_files, mask_files)
        if not pair and (unpaired := sorted(set(mask_files.names) - set(mask_names))):
            raise FileNotFoundError(
                f"The mask {mask_files.get_path(unpaired[0])} has no image "
                f"under {image_files.root}{_more(unpaired)}. {_PAIR}"
            )
        self._masks = Texts.of(list(map(mask_files.get_path, mask_names)))
        super().__init__(Texts.of(list(map(image_files.get_path, matches))))

    def __repr__(self) -> str:
        return f"<Segmentation: {len(self):,} images>"

    def _target(self, index: int) -> Mask:
        return Mask(self._masks[index], self._remap, self._ignore_index, self._frame)

    def _hash_annotations(self) -> bytes:
        return hash_paths_and_arrays(self._masks)


class _Match(NamedTuple):
    """The result of looking up an image's mask."""

    pattern: str  # the name that was looked up
    candidates: list[str]
    is_exact: bool  # whether `pair` named the file, extension included


class _ImageDirectory:
    """The image files under `root`. `names` has their paths relative to it."""

    def __init__(self, root: StrPath) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))
        self.scanner = ImageScanner(self.root)
        paths = os.fsdecode(self.scanner.paths(self.root)).split("\0")[:-1]
        self.names = [path[len(self.root) + 1 :] for path in paths]
        if not self.names:
            raise self.scanner.create_empty_error(self.root)

    def get_path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, name))

    def get_subdirectories(self) -> set[str]:
        return set(map(composed, set(map(os.path.dirname, self.names)))) - {""}

    def group_names(self, get_key: Callable[[str], str]) -> dict[str, list[str]]:
        groups = defaultdict[str, list[str]](list)
        for name in self.names:
            groups[get_key(name)].append(name)
        return groups


def _get_relative_stem(name: str) -> str:
    return composed(name.rpartition(".")[0] if is_image(name) else name)


def _get_stem(name: str) -> str:
    return os.path.basename(_get_relative_stem(name))


def _match_by_stem(images: _ImageDirectory, masks: _ImageDirectory) -> dict[str, _Match]:
    """Match by relative path if the two trees have a subdirectory in common, and otherwise by file name."""
    is_mirrored = images.get_subdirectories() & masks.get_subdirectories()
    get_key = _get_relative_stem if is_mirrored else _get_stem
    groups = masks.group_names(get_key)
    return {name: _Match(f"{(key := get_key(name))}.*", groups[key], False) for name in images.names}


def _match_by_function(
    pair: Callable[[str], StrPath | None], images: _ImageDirectory, masks: _ImageDirectory
) -> dict[str, _Match]:
    """Match the exact path. Only if `pair` chose no extension of its own may the mask have another."""
    matches, groups = {}, masks.group_names(_get_relative_stem)
    for image in images.names:
        if (result := pair(image)) is None:
            continue
        path = masks.get_path(os.fspath(result))
        name = path.removeprefix(masks.root + "/")
        candidates = groups[_get_relative_stem(name)]
        if name in candidates or os.path.isfile(path):
            matches[image] = _Match(name, [name], True)
        elif is_image(name) and os.path.splitext(name)[1] != os.path.splitext(image)[1]:
            matches[image] = _Match(
                name, [mask for mask in candidates if composed(mask) == composed(name)], True
            )
        else:
            matches[image] = _Match(name, candidates, False)
    if not matches:
        raise ValueError(f"pair gave None for all images under {images.root}, such as {images.names[0]!r}.")
    return matches


def _select_masks(matches: dict[str, _Match], images: _ImageDirectory, masks: _ImageDirectory) -> list[str]:
    """Return each image's one mask. Images may share a mask only if all of their matches are exact."""
    if unpaired := [image for image, match in matches.items() if not match.candidates]:
        raise FileNotFoundError(
            f"{images.get_path(unpaired[0])} has no mask {matches[unpaired[0]].pattern} "
            f"under {masks.root}{_more(unpaired)}. {_PAIR}"
        )
    owners: dict[str, str] = {}
    for image, (_, candidates, is_exact) in matches.items():
        image_path, mask_path = images.get_path(image), masks.get_path(candidates[0])
        if len(candidates) > 1 or mask_path == image_path:
            raise ValueError(f"The mask of {image_path} could be {' or '.join(candidates[:2])}. {_PAIR}")
        owner = owners.setdefault(mask_path, image)
        if owner != image and not (is_exact and matches[owner].is_exact):
            raise ValueError(f"{mask_path} could be the mask of {owner} or of {image}. {_PAIR}")
    return [match.candidates[0] for match in matches.values()]


def _more(items: Sequence[str]) -> str:
    return f", and nor have {len(items) - 1:,} more" if len(items) > 1 else ""


def _table(remap: Mapping[int, int] | Sequence[int]) -> Ints:
    try:
        pairs = remap.items() if isinstance(remap, Mapping) else enumerate(remap)
        entries = {operator.index(old): operator.index(new) for old, new in pairs}
    except TypeError:
        raise TypeError(
            "remap takes a dict from whole numbers to whole numbers, or a list of them."
        ) from None
    entries = {old: new for old, new in entries.items() if old >= 0}  # Cityscapes lists a class -1
    for old, new in entries.items():
        if old > MAX_REMAPPED or abs(new) > MAX_CLASS:
            raise ValueError(
                f"remap takes values up to {MAX_REMAPPED:,} to at most {MAX_CLASS:,}, not {old} to {new}."
            )
    table = np.arange(max(entries, default=0) + 1)
    table[list(entries)] = list(entries.values())
    return table


def _validate_ignore_index(ignore_index: int) -> int:
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, Integral):
        raise TypeError(f"ignore_index must be an integer, such as 255 or -100, not {ignore_index!r}.")
    if abs(int(ignore_index)) > MAX_CLASS:
        raise ValueError(f"ignore_index must be from {-MAX_CLASS:,} to {MAX_CLASS:,}, not {ignore_index:,}.")
    return int(ignore_index)
