"""Undoing a sampler's in-place shuffle, which would make each epoch's order depend on all earlier ones."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch


class SamplerSnapshot:
    """Shallow copies of some samplers' attributes, and of the lists, dicts and index arrays within those."""

    def __init__(self, samplers: Iterable[Any], dataset: object) -> None:
        seen_ids = {id(dataset)}
        self._copies = [
            (container, container.copy())
            for sampler in samplers
            for container in _walk_containers(getattr(sampler, "__dict__", None), seen_ids)
        ]

    def is_only_reordered(self) -> bool:
        """Return whether elements have moved, and nothing else has changed, such as a cursor or a counter."""
        changes = self._find_changes()
        return bool(changes) and all(_is_permutation(container, saved) for container, saved in changes)

    def restore_containers(self) -> None:
        for container, saved in self._find_changes():
            if isinstance(container, dict):
                container.clear()
                container.update(saved)
            else:
                container[:] = saved

    def _find_changes(self) -> list[tuple[Any, Any]]:
        return [
            (container, saved) for container, saved in self._copies if not _is_unchanged(container, saved)
        ]


def _walk_containers(value: Any, seen_ids: set[int]) -> Iterator[Any]:
    if not isinstance(value, dict | list | np.ndarray | torch.Tensor) or id(value) in seen_ids:
        return
    seen_ids.add(id(value))
    if isinstance(value, dict | list):
        yield value
    elif (array := _get_index_array(value)) is not None:
        yield array
    if isinstance(value, dict) or (isinstance(value, list) and value and _is_index_sequence(value[0])):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _walk_containers(child, seen_ids)


def _is_index_sequence(value: Any) -> bool:
    return isinstance(value, list) or _get_index_array(value) is not None


def _get_index_array(value: Any) -> Any:
    """Return a NumPy view of a vector or matrix of 32-bit or 64-bit integers in host memory, else None."""
    if type(value) is torch.Tensor and value.is_cpu and not value.is_sparse:
        value = value.numpy() if value.dtype in (torch.int32, torch.int64) else None
    is_integer_array = type(value) is np.ndarray and value.dtype.kind in "iu" and value.itemsize >= 4
    return value if is_integer_array and value.ndim in (1, 2) else None


def _is_unchanged(container: Any, saved: Any) -> bool:
    if isinstance(container, np.ndarray):
        return np.array_equal(container, saved)
    if isinstance(container, dict):
        container, saved = container.values(), saved.values()
    return len(container) == len(saved) and all(map(operator.is_, container, saved))


def _is_permutation(value: Any, saved: Any) -> bool:
    if value is saved:
        return True
    if isinstance(value, int | float) and isinstance(saved, int | float):
        return value == saved
    if isinstance(value, dict) and isinstance(saved, dict):
        return value.keys() == saved.keys() and all(_is_permutation(value[key], saved[key]) for key in saved)
    if isinstance(value, list) and isinstance(saved, list):
        return sorted(map(id, value)) == sorted(map(id, saved))
    array, saved_array = _get_index_array(value), _get_index_array(saved)
    if array is None or saved_array is None:
        return False
    return np.array_equal(np.sort(array, axis=None), np.sort(saved_array, axis=None))
