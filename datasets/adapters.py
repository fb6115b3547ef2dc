"""Seeing through torch's wrappers, so that a source inside one keeps its speed."""

import sys
from contextlib import suppress
from typing import Any, cast

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from warpfeed.datasets.composite import Composite, ConcatMap, IndexMap, LeafMap, SubsetMap
from warpfeed.datasets.concatenation import TargetTypeChecker, check_classes, find_target_dtype
from warpfeed.datasets.files import Files
from warpfeed.datasets.items import Dataset, Items, ToPixels
from warpfeed.datasets.source import FloatPixel, Ints, Source
from warpfeed.datasets.texts import Texts


def check_dataset(dataset: object) -> None:
    """Raise an error unless `dataset` is one, and the labels of its parts are compatible."""
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str):
        raise TypeError(f"{dataset!r} is not a dataset. For a folder, pass datasets.ImageFolder(folder).")
    if len(parts := _find_labelled_parts(dataset)) > 1:
        check_classes(parts)
        find_target_dtype(parts)


def as_source(dataset: Any, to_pixels: ToPixels) -> Source:
    """Adapt `dataset`. A dataset that several wrappers share is adapted once."""
    leaves: list[Source] = []
    index_maps: dict[int, IndexMap] = {}
    for node in _list_datasets(dataset):
        kind, index_map = _kind(node), cast(IndexMap | None, None)
        if kind is ConcatDataset:
            index_map = ConcatMap([index_maps[id(part)] for part in node.datasets])
        elif kind is Subset:
            with suppress(TypeError, IndexError):  # its indices are keys of another kind
                indices = as_indices(node.indices, len(node.dataset))
                index_map = SubsetMap(index_maps[id(node.dataset)], indices)
        if index_map is None:
            leaves.append(node if kind is Source else _torchvision_files(node) or Items(node, to_pixels))
            index_map = LeafMap(len(leaves) - 1, len(leaves[-1]))
        index_maps[id(node)] = index_map
    if isinstance(root := index_maps[id(dataset)], LeafMap):
        return leaves[-1]
    parts = _find_labelled_parts(dataset)
    target_dtype = find_target_dtype(parts) if len(parts) > 1 else None
    has_undeclared_types = len(leaves) > 1 and any(isinstance(leaf, Items) for leaf in leaves)
    return Composite(leaves, root, target_dtype, TargetTypeChecker() if has_undeclared_types else None)


def parts_of(dataset: Any) -> list[Dataset]:
    """The datasets inside torch's wrappers, each once."""
    return [node for node in _list_datasets(dataset) if _kind(node) not in (Subset, ConcatDataset)]


def float_pixel(dataset: Dataset) -> FloatPixel | None:
    pixels = {cast(Source, part).floats if _kind(part) is Source else None for part in parts_of(dataset)}
    if len(pixels) > 1:
        raise ValueError("Float images can be joined only with others of the same dtype and channels.")
    return pixels.pop()


def class_names(dataset: Dataset) -> list[str]:
    """By label. There are none if a part has none, or if parts that change their own labels disagree."""
    found = (getattr(part, "classes", None) for part in parts_of(dataset))
    names = [[] if own is None else list(map(str, own)) for own in found]
    longest = max(names, key=len)
    return longest if all(own and own == longest[: len(own)] for own in names) else []


def _list_datasets(root: Any) -> list[Any]:
    """List `root` and the datasets inside torch's wrappers: each once, and after those that it wraps."""
    datasets: dict[int, Any] = {}
    stack = [(root, False)]
    while stack:
        dataset, is_expanded = stack.pop()
        if is_expanded:
            datasets[id(dataset)] = dataset
        elif id(dataset) not in datasets:
            kind = _kind(dataset)
            children = (
                [dataset.dataset] if kind is Subset else dataset.datasets if kind is ConcatDataset else []
            )
            stack += [(dataset, True), *((child, False) for child in reversed(children))]
    return list(datasets.values())


def _find_labelled_parts(dataset: Any) -> list[Any]:
    """Find the parts whose attributes describe their targets. A user's `__getitem__` may change those."""
    return [
        part
        for part in parts_of(dataset)
        if _kind(part) in (Source, list, tuple)
        or (_kind(part).__module__.startswith("torchvision.") and not getattr(part, "target_transform", None))
    ]


def _kind(dataset: Dataset) -> type:
    """A subclass that overrides `__getitem__` expects it to be called, so it is read item by item."""
    owner = next(cls for cls in type(dataset).__mro__ if {"fetch", "__getitem__"} & vars(cls).keys())
    return Source if isinstance(dataset, Source) and "fetch" in vars(owner) else owner


def as_indices(values: Any, count: int) -> Ints:
    """Checked, since compiled code trusts them. Negative ones count from the end."""
    indices = np.asarray(values)
    if not indices.size:
        return np.empty(0, np.int64)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise TypeError(f"A dataset's indices must be integers, not like {values[0]!r}.")
    for index in indices.min(), indices.max():
        if not -count <= index < count:
            raise IndexError(f"Index {index} is outside a dataset of {count:,} samples.")
    return indices.astype(np.int64) % count


def _torchvision_files(dataset: Any) -> Files | None:
    """Its ImageFolder would decode each file itself. Without transforms, the paths give the same."""
    folder = sys.modules.get("torchvision.datasets.folder")
    if not (folder and type(dataset) is folder.ImageFolder and dataset.loader is folder.default_loader):
        return None
    if dataset.transform or dataset.target_transform:
        return None
    paths, targets = [path for path, _ in dataset.samples], [target for _, target in dataset.samples]
    return Files(Texts.of(paths), np.array(targets)) if set(map(type, targets)) == {int} else None
