"""A folder of images, and their objects in a COCO annotation file."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from warpfeed.datasets.annotations import Annotated, Frame, Objects, validate_frame
from warpfeed.datasets.coco_file import CocoFile
from warpfeed.datasets.files import hash_paths_and_arrays
from warpfeed.datasets.paths import PathResolver, select_probes
from warpfeed.datasets.source import StrPath
from warpfeed.datasets.texts import Texts


class Coco(Annotated):
    """All images that `annotations` lists, in the order of their ids, with their objects apart from crowds.

    A loader yields a dict of XYXY `boxes` and `labels` for each image. A label is a category's own id, or
    its index among the sorted ids if they are text. An image with an invalid object is a bad sample.

    Args:
        annotation_frame: Whether the boxes refer to a photo's "stored" pixels or its "displayed" ones.

    Attributes:
        ids: Each image's.
        categories: Names by label.
    """

    def __init__(
        self, images: StrPath, annotations: StrPath, *, annotation_frame: Frame | None = None
    ) -> None:
        self._frame = validate_frame(annotation_frame)
        resolver = PathResolver(images)
        if not os.path.isdir(resolver.root):
            raise FileNotFoundError(f"There is no folder {resolver.root}.")
        file = CocoFile(Path(annotations).expanduser())
        self.categories, self.ids = file.categories, [image.id for image in file.images]
        self._sizes = np.array([image.size for image in file.images])
        order = np.argsort(file.image_indices, kind="stable")
        self._labels, self._boxes = file.labels[order], file.boxes[order]
        self._firsts = file.image_indices[order].searchsorted(np.arange(len(self.ids) + 1))
        names = _select_names(file, resolver)
        super().__init__(Texts.of(list(map(resolver.resolve_path, names))), file.errors)

    def __repr__(self) -> str:
        return f"<Coco: {len(self):,} images, {len(self._labels):,} objects>"

    def _target(self, index: int) -> Objects:
        own, (height, width) = slice(*self._firsts[index : index + 2]), self._sizes[index].tolist()
        return Objects(self._boxes[own], self._labels[own], (height, width), self._frame)

    def _hash_annotations(self) -> bytes:
        return hash_paths_and_arrays(Texts.of([]), self._firsts, self._labels, self._boxes)


def _select_names(file: CocoFile, resolver: PathResolver) -> list[str]:
    """Return the images' names: as written, or else with the leading directories of another machine removed.

    One rule applies to all images, so that a missing image is never replaced by another with its base name.
    """
    names = [image.name for image in file.images]
    if any(map(resolver.is_file, select_probes(names))):
        return names
    best_names, best_count = names, 0
    for full_names in names, [image.url_path or image.name for image in file.images]:
        probes = select_probes(full_names)
        for depth in range(max(name.count("/") for name in probes) + 1, 0, -1):
            found = [name for name in probes if resolver.is_file(_get_tail(name, depth))]
            if len(found) > best_count:
                tails = [_get_tail(name, depth) for name in full_names]
                if len(set(tails)) == len(set(full_names)):
                    _check_same_files(file, resolver, found, depth)
                    best_names, best_count = tails, len(found)
    return best_names


def _get_tail(name: str, depth: int) -> str:
    """Return the last `depth` components of `name`."""
    return "/".join(name.split("/")[-depth:]).lstrip("/")


def _check_same_files(file: CocoFile, resolver: PathResolver, names: Sequence[str], depth: int) -> None:
    """Raise an error if `names` belong to another directory, as "val/1.jpg" does for the root "train"."""
    for parent in Path(resolver.root).parents:
        for name in names:
            named_path = PathResolver(parent).resolve_path(name)
            if os.path.isfile(named_path) and not os.path.samefile(
                named_path, resolver.resolve_path(_get_tail(name, depth))
            ):
                raise ValueError(
                    f"{file.path} lists {name!r}, which is under {parent} and not under {resolver.root}. "
                    f"Pass images={str(parent)!r}, or the annotation file of {resolver.root}."
                )
