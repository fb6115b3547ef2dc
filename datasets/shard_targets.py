"""Check that the shards of one dataset agree on their targets and classes, and join the targets."""

import warnings
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpfeed.datasets.index import Index
from warpfeed.datasets.shelf import MissingTargetError
from warpfeed.datasets.store import File


def check_samples(files: list[File], indexes: list[Index], target: str | None) -> None:
    """Raise an error if no sample is valid, or if the target types differ. Warn about omitted contents."""
    shards = list(zip(files, indexes, strict=True))
    messages = [f"{file}: {index.warning}" for file, index in shards if index.warning]
    if not any(len(index.names) for index in indexes):
        raise FileNotFoundError(" ".join([f"{files[0]} holds no images.", *messages[:1]]))
    if not (types := {index.target_type: file for file, index in shards if _has_valid_samples(index)}):
        file, index = next(shard for shard in shards if shard[1].faults)
        row, cause = next(iter(index.faults.items()))
        is_missing = target is not None and not any(index.target_type for index in indexes)
        error_type = MissingTargetError if is_missing else ValueError
        raise error_type(f"No sample can be used. Of {file}#{index.names[row]}: {cause}.")
    if len(declared := [f"{name} in {file}" for name, file in types.items() if name]) > 1:
        raise ValueError(
            f"The target {target!r} has the type {declared[0]}, but {declared[1]}. "
            "Cast the column to one type in all files."
        )
    if messages:
        others = f" The same applies to {len(messages) - 1:,} more shards." if len(messages) > 1 else ""
        warnings.warn(messages[0] + others, stacklevel=1)


def get_common_classes(files: list[File], indexes: list[Index], target: str | None) -> list[str]:
    expected = indexes[0].classes
    for file, index in zip(files, indexes, strict=True):
        if index.classes is not expected:  # equal lists are one object
            if target is None:
                return []
            raise ValueError(
                f"{file} names its classes differently from {files[0]}: "
                f"{_describe_class_difference(index.classes, expected)}. Write both with one class list: "
                "ImageFolder(root, classes=names) before preprocess, or one ClassLabel(names=names) for "
                "all Parquet files."
            )
    return expected


def _describe_class_difference(first: list[str], second: list[str]) -> str:
    pairs = enumerate(zip_longest(map(repr, first), map(repr, second), fillvalue="no class"))
    return next(
        f"label {label} is {a} in the former, but {b} in the latter" for label, (a, b) in pairs if a != b
    )


def _has_valid_samples(index: Index) -> bool:
    return len(index.faults) < len(index.names)


def _join_mixed_numbers(indexes: list[Index]) -> NDArray[Any] | None:
    """Return the targets as uint64, or those of JSON as float64, if that preserves every value.

    A JSON writer may print 2.0 as 2.
    """
    numbers = []
    for index in indexes:
        for row in range(len(index.names)):
            numbers.append(0 if row in index.faults else index.target(row))
            if type(numbers[-1]) not in (int, float):
                return None
    integers = [number for number in numbers if type(number) is int]
    if len(integers) == len(numbers):
        return np.array(numbers, np.uint64) if min(numbers) >= 0 and 2**63 <= max(numbers) < 2**64 else None
    is_json = any(index.target_type == "json" for index in indexes)
    return np.array(numbers, np.float64) if is_json and max(map(abs, integers), default=0) <= 2**53 else None


def join_numeric_targets(indexes: list[Index]) -> NDArray[Any] | None:
    """Return all targets as one array, or None if that would change the type or the value of any."""
    valid = [index.targets for index in indexes if _has_valid_samples(index)]
    arrays = [targets for targets in valid if isinstance(targets, np.ndarray)]
    if len(arrays) < len(valid) or len({(array.dtype.kind, array.shape[1:]) for array in arrays}) > 1:
        return _join_mixed_numbers(indexes)
    return np.concatenate(
        [
            index.targets
            if _has_valid_samples(index)
            else np.zeros_like(arrays[0], shape=(len(index.names), *arrays[0].shape[1:]))
            for index in indexes
        ]
    )
