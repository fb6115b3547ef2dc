"""Checking that the targets of a ConcatDataset's parts have one meaning and one type."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warpfeed.datasets.source import NO_LABEL, Source


def check_classes(parts: Sequence[Any]) -> None:
    """Raise ValueError if `parts` give one label to different classes, or one class different labels."""
    names: dict[int, tuple[str, Any]] = {}
    labels: dict[str, tuple[set[int], Any]] = {}
    for part in parts:
        part_labels: dict[str, set[int]] = {}  # one dataset may use a name twice, as ImageNet does "crane"
        for label, name in _get_classes(part).items():
            part_labels.setdefault(name, set()).add(label)
            other_name, other = names.setdefault(label, (name, part))
            if other_name != name:
                raise _make_class_error(f"label {label} is {other_name!r}", other, repr(name), part)
        for name, own_labels in part_labels.items():
            other_labels, other = labels.setdefault(name, (own_labels, part))
            if own_labels.isdisjoint(other_labels):
                raise _make_class_error(
                    f"{name!r} has label {min(other_labels)}", other, min(own_labels), part
                )


def find_target_dtype(parts: Sequence[Any]) -> np.dtype[Any] | None:
    """Return the dtype for the numeric targets of all `parts`, so that it does not vary between batches.

    Raise ValueError if that would turn integers into floats. Parts without labels fit any dtype.
    """
    arrays = [(targets, part) for part in parts if (targets := _get_numeric_targets(part)) is not None]
    labelled = [(targets, part) for targets, part in arrays if (targets != NO_LABEL).any()]
    if not (owners := {targets.dtype: part for targets, part in labelled}):
        return None
    if len(labelled) < len(arrays):  # NO_LABEL is negative
        owners.setdefault(np.dtype(np.float16 if np.result_type(*owners).kind == "f" else np.int8), parts[0])
    common = np.result_type(*owners)
    for dtype, part in owners.items():
        if common.kind == "f" and dtype.kind != "f":
            other = next(other for other in owners if np.result_type(dtype, other).kind == "f")
            raise _make_type_error(_describe_part(part), dtype, _describe_part(owners[other]), other)
    return common


class TargetTypeChecker:
    """Compares the first target that each part yields, since a user's dataset does not declare its type."""

    def __init__(self) -> None:
        self._checked_parts: set[int] = set()
        self._examples: dict[str, tuple[Source, int]] = {}  # a part and a sample index, by type name

    def check_target(self, part: Source, index: int, target: Any) -> None:
        if id(part) in self._checked_parts or not (type_name := _get_number_type(target)):
            return
        self._examples.setdefault(type_name, (part, index))
        if len(self._examples) > 1:
            first, second = (
                source.name(row) for source, row in map(self._examples.__getitem__, ("int", "float"))
            )
            raise _make_type_error(f"{first} of one part", "an int", f"{second} of another", "a float")
        self._checked_parts.add(id(part))


def _get_number_type(target: Any) -> str | None:
    """Return "int" or "float" for a number, an array or a tensor, or None for NO_LABEL and other values."""
    if isinstance(target, np.ndarray | np.generic | torch.Tensor) and 0 not in target.shape:
        target = target.reshape(-1)[0].item()
    if isinstance(target, float):
        return "float"
    return "int" if isinstance(target, int) and target != NO_LABEL else None


def _get_classes(part: Any) -> dict[int, str]:
    classes = getattr(part, "classes", getattr(part, "categories", None))
    if not isinstance(classes, Mapping):
        classes = dict(enumerate(() if classes is None else classes))
    return {label: str(name) for label, name in classes.items()}


def _get_numeric_targets(part: Any) -> NDArray[Any] | None:
    if isinstance(part, list | tuple):
        targets: Any = [sample[-1] for sample in part if isinstance(sample, list | tuple) and sample]
    else:
        targets = getattr(part, "targets", None)
    if isinstance(targets, list) and set(map(type, targets)) <= {int, float}:
        targets = np.array(targets)
    return (
        targets if isinstance(targets, np.ndarray) and targets.size and targets.dtype.kind in "biuf" else None
    )


def _describe_part(part: Any) -> str:
    origin = f" of {part.name(0)}" if callable(getattr(part, "name", None)) and len(part) else ""
    return f"the {type(part).__name__}{origin or (f' of {part.root}' if hasattr(part, 'root') else '')}"


def _make_type_error(first: str, first_type: object, second: str, second_type: object) -> ValueError:
    return ValueError(
        f"ConcatDataset requires one type of target, but {first} has {first_type} and {second} has "
        f"{second_type}. Convert one, as with float(target) or Table(label_type=float)."
    )


def _make_class_error(first_fact: str, first: Any, second_fact: object, second: Any) -> ValueError:
    return ValueError(
        f"The parts of a ConcatDataset have different classes: {first_fact} in {_describe_part(first)}, but "
        f"{second_fact} in {_describe_part(second)}. Give each part the same list, as with "
        "datasets.ImageFolder(root, classes=sorted({*a.classes, *b.classes})), or pass labels=False to all. "
        "A torchvision dataset may map its labels with target_transform=."
    )
