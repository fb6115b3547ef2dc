"""Deciding how a mask or boxes lie on their image, from the sizes and the image's EXIF orientation."""

from collections.abc import Sequence
from typing import NamedTuple

from warpfeed.datasets.annotations import Frame, Objects
from warpfeed.ops.orientation import SWAPS_AXES

_FRAME_ADVICE = (
    "Pass annotation_frame='stored' to the dataset if its annotations refer to the stored pixels, or "
    "'displayed' if they refer to the photos as viewers show them. exif=False leaves all files as stored"
)


class AlignmentError(ValueError):
    """An annotation does not fit its image, or fits it in two ways. Its sample is bad."""


class Layout(NamedTuple):
    """What is known about the pixels that one annotation refers to."""

    description: str  # for error messages, followed by the size
    size: Sequence[int]  # height and width, each 0 if unknown
    frame: Frame | None


def get_boxes_layout(objects: Objects, exif: bool) -> Layout:
    """Without boxes either frame gives the same result, so it need not be stated."""
    default: Frame | None = "displayed" if exif and not len(objects.boxes) else None
    return Layout("its annotation says", objects.size, objects.frame or default)


def align_annotation(layout: Layout, image_size: Sequence[int], orientation: int, exif: bool) -> int:
    """Return the orientation to apply to an annotation, given the `orientation` applied to its image."""
    if layout.frame == "displayed" and not exif:
        raise ValueError(
            "The dataset has annotation_frame='displayed', but exif=False leaves its photos as stored. "
            "Pass exif=True."
        )
    applied = orientation if layout.frame == "stored" else 1
    expected_size = image_size[::-1] if SWAPS_AXES[applied] else image_size
    if not _is_size_compatible(layout.size, expected_size):
        is_swapped = SWAPS_AXES[orientation] and _is_size_compatible(layout.size, expected_size[::-1])
        raise AlignmentError(
            "it is {} high and {} wide{}, but {} {} high and {} wide{}".format(
                *expected_size,
                " as stored" if SWAPS_AXES[applied] else "",
                layout.description,
                *layout.size,
                f". Its EXIF orientation is {orientation}. {_FRAME_ADVICE}" if is_swapped else "",
            )
        )
    stored_size = image_size[::-1] if SWAPS_AXES[orientation] else image_size
    if layout.frame is None and orientation != 1 and _is_size_compatible(layout.size, stored_size):
        raise AlignmentError(
            f"it has the EXIF orientation {orientation}, and the size of its annotation does not tell "
            f"whether that was drawn before or after the transposition. {_FRAME_ADVICE}"
        )
    return applied


def _is_size_compatible(stated_size: Sequence[int], size: Sequence[int]) -> bool:
    return stated_size[0] in (0, size[0]) and stated_size[1] in (0, size[1])
